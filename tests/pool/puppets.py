"""A dispatcher and a supervisor whose workers say only what the test tells them to, on the test's own clock."""

import itertools

from tests.engine.rig import library
from workerpool.messages import Accepted, Admitted, Audio, Died, Finished, Prefilled, Ready
from workerpool.options import Options
from workerpool.pool import Order, Request
from workerpool.pool.dispatcher import Dispatcher
from workerpool.pool.request import SECOND
from workerpool.pool.supervisor import Supervisor, plan_workers
from workerpool.settings import Settings


class Sent(list):
    """A link that keeps its commands."""

    send = list.append

    def kill(self):
        pass

    def __bool__(self):
        return True


class Puppets:
    def __init__(self, **flags):
        self.settings, self.now, self.ended = Settings.checked(**flags), 1.0, []
        self.workers = plan_workers(self.settings)
        self.dispatcher = Dispatcher(self.settings, self.workers, self.ended.append)
        self.supervisor = Supervisor(self.dispatcher, lambda _: Sent())
        self._ids = itertools.count()
        self.wait(0)

    def wait(self, seconds, warm=True):
        """Time passes, with signs of life from every worker. If `warm`, those that are starting get ready."""
        self.now += seconds
        for worker in self.workers:
            self.say(worker)
        self.supervisor.tick(self.now)
        for worker in self.workers:
            if warm and worker.state == "starting":
                self.say(worker, Ready(1, "cpu", "eager"))

    def submit(self, **options):
        order = Order.prepare(Options.checked({"text": "Hi.", **options}), library(self.settings.voices_folder))
        job = order.job(next(self._ids), 0, self.settings)
        request = Request(order, job, "id", self.now, lambda r: self.dispatcher.heed_reader(r, self.now))
        self.dispatcher.submit([request])
        return request

    def holder(self, request):
        return next((worker for worker in self.workers if request in worker.requests.values()), None)

    def say(self, worker, *events):
        self.supervisor.hear(worker, list(events), self.now)

    def begin(self, request, seconds=1):
        job = request.job.id
        self.say(
            self.holder(request), Accepted(job), Admitted(job), Prefilled(job, 1), Audio(job, bytes(seconds * SECOND))
        )

    def finish(self, request):
        self.say(self.holder(request), Finished(request.job.id, "stop", []))

    def lose(self, worker, killed=False):
        self.say(worker, Died("it is gone", killed))
