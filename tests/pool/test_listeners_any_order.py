"""Listeners and batch work in a seeded random order: no slot or place is oversold or leaked, and everything ends."""

import contextlib
import random

import pytest

from tests.pool.puppets import Puppets
from workerpool import QueueFull, TTSError
from workerpool.messages import Accepted, Admitted, Pace, Prefilled, Refused
from workerpool.pool import Listener
from workerpool.pool.request import Standing

HOLDS_THREE = Pace(fixed=0.01, each=0.03)
TEXTS = "Hi.", "One. [pause 1s] Two."


class Callers:
    def __init__(self, seed, **flags):
        self.pool, self.draw = Puppets(pace=HOLDS_THREE, batch_per_worker=2, **flags), random.Random(seed)
        self.requests, self.replies = [], {priority: Listener() for priority in (None, "live")}

    def submit(self):
        choice = self.draw.choice
        priority, stream = choice([None, None, "live", "batch"]), choice([True, True, False])
        reply = choice([None, None, self.replies.get(priority)]) if stream else None
        with contextlib.suppress(QueueFull):
            how = {"stream": stream, "priority": priority, "listener": reply, "owner": "a" if reply else choice("ab")}
            self.requests.append(self.pool.submit(choice(TEXTS), patient=True, **how))

    def running(self):
        return [(worker, job) for worker in self.pool.workers for _, job in worker.jobs.values() if not job.paused]

    def work(self, endings=(None, None, None, None, "stop", "early", "refused")):
        if not (running := self.running()):
            return
        (worker, record), ending = self.draw.choice(running), self.draw.choice(endings)
        job = next(each for each in self.pool.jobs(worker.jobs[record.id][0]) if each.id == record.id)
        if not worker.decodes:
            self.pool.say(worker, Accepted(job.id), Admitted(job.id), Prefilled(job.id, 1, b"kv"))
        elif ending == "refused" and job.refusable and not record.admitted:
            self.pool.say(worker, Refused(job.id))
        elif ending in ("stop", "early") and record.samples:
            self.pool.finish(job, ending)
        else:
            self.pool.begin(job, seconds=self.draw.choice([1, 1, 7, 16]))

    def read(self, requests=None):
        for request in requests or self.draw.sample(self.requests, len(self.requests) // 2):
            with contextlib.suppress(TTSError):
                while request.is_stream and request.take():
                    pass

    def cancel(self):
        if self.requests:
            self.draw.choice(self.requests).cancel()

    def wait(self):
        self.pool.wait(self.draw.choice([0.3, 1, 3]))

    def crash(self):
        if (worker := self.draw.choice(self.pool.workers)).state == "ready":
            self.pool.lose(worker, killed=True)


@pytest.mark.parametrize("flags", [{}, {"workers": 2}, {"workers": 2, "prefill_workers": 1}], ids=str)
def test_nothing_is_oversold_or_leaked_and_a_held_listener_who_is_playing_has_a_slot(flags):
    for seed in range(8):
        callers = Callers(seed, **flags)
        pool, actions = callers.pool, {"submit": 12, "work": 30, "read": 4, "cancel": 3, "wait": 12, "crash": 1}
        for action in callers.draw.choices(list(actions), list(actions.values()), k=200):
            getattr(callers, action)()
            assert all(worker.slots_taken().total() <= 4 and worker.places <= 3 for worker in pool.workers), seed
            for request in pool.dispatcher.requests:
                if request.standing is Standing.HELD and request.paused_since is None:
                    assert not any(job.paused for job in request.jobs.running), seed
        for _ in range(2000):
            if pool.dispatcher.requests:
                callers.work(endings=["stop"])
                callers.read(list(pool.dispatcher.requests) or None)
                pool.wait(0.1)
        for reply in callers.replies.values():
            reply.close()
        pool.wait(0)
        assert not pool.dispatcher.requests, seed
        assert not any(worker.places or worker.jobs for worker in pool.workers), seed
