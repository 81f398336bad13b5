"""Requests of many jobs, with each worker's events, deaths and cancellations in a seeded random order."""

import io
import random

import pytest

from tests.pool.puppets import Puppets
from workerpool.messages import Accepted, Admitted, Audio, Finished, Hold, Job, Pause, Prefilled
from workerpool.pool import State
from workerpool.pool.buffers import SECOND

FRAME = 6400  # Bytes.


def events_of(job, worker):
    """Two frames of the job's only letter."""
    yield from (Accepted(job.id), Admitted(job.id), Prefilled(job.id, 1, None if worker.decodes else b"kv"))
    yield from [Audio(job.id, job.turns[0].text.encode() * FRAME)] * 2
    yield Finished(job.id, "stop", [])


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends_once_with_its_own_audio_in_order(seed, monkeypatch):
    monkeypatch.setattr("workerpool.pool.dispatcher.PAUSE_AT", 0.6)
    monkeypatch.setattr("workerpool.pool.dispatcher.RESUME_AT", 0.3)
    draw = random.Random(seed)
    batch = draw.choice([1, 2, 4])
    pool = Puppets(workers=draw.randint(1, 2), prefill_workers=draw.randint(0, 1), batch_per_worker=batch)
    wanted, heard, attempts, disturbed = {}, {}, {}, set()

    def submit():
        parts = [(draw.choice("ABCDEF"), draw.choice([0, 0.5, 1])) for _ in range(draw.randint(1, 6))]
        text = " ".join(f"{letter} [pause {pause}s]" for letter, pause in parts)
        request = pool.submit(text, format="pcm", stream=draw.random() < 0.5)
        wanted[request] = b"".join(letter.encode() * 2 * FRAME + bytes(int(pause * SECOND)) for letter, pause in parts)
        heard[request] = b""

    def work(worker):
        if worker.jobs:
            job_id = draw.choice(list(worker.jobs))
            sent = [command for command in worker.link if command.id == job_id and not isinstance(command, Hold)]
            if sent[-1] != Pause(job_id, paused=True):
                starts = [command for command in sent if isinstance(command, Job)]
                attempt = job_id, worker.id, worker.epoch, len(starts)
                pool.say(worker, next(attempts.setdefault(attempt, events_of(starts[-1], worker))))

    def read(request):
        while request.unread_seconds:
            heard[request] += request.take()

    for step in range(5000):
        chance, busy = draw.random(), step < 300
        if step == 0 or (busy and chance < 0.05):
            submit()
        elif busy and chance < 0.06:
            disturbed |= (worker := draw.choice(pool.workers)).requests
            if worker.state == "ready":
                pool.lose(worker, killed=draw.random() < 0.5)
        elif busy and chance < 0.07:
            disturbed.add(request := draw.choice(list(wanted)))
            request.cancel()
        elif chance < 0.12:
            pool.wait(0.5)
        elif chance < 0.3 and pool.dispatcher.requests:
            read(draw.choice(list(pool.dispatcher.requests)))
        else:
            work(draw.choice(pool.workers))
        for worker in pool.workers:
            assert sum(not request.is_stream for request, _ in worker.jobs.values()) <= batch
            assert worker.slots_taken().total() <= 2 * batch
        if not busy and not pool.dispatcher.requests:
            break

    assert sorted(map(id, pool.ended)) == sorted(map(id, wanted))
    assert not any(worker.jobs for worker in pool.workers)
    for request, audio in wanted.items():
        read(request)
        if request.state is not State.DONE:
            assert (request in disturbed, audio.startswith(heard[request])) == (True, True), request.error
        elif request.is_stream:
            assert heard[request] == audio
        else:
            request.save(file := io.BytesIO())
            assert file.getvalue() == audio
