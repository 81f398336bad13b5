"""A dispatcher and a supervisor whose workers say only what the test tells them to, on the test's own clock."""

from functools import cache

from workerpool.audio import VoiceLibrary
from workerpool.messages import Accepted, Admitted, Audio, Capabilities, Died, Finished, Job, Pace, Prefilled, Ready
from workerpool.options import Options
from workerpool.pool import Request
from workerpool.pool.buffers import SECOND
from workerpool.pool.dispatcher import Dispatcher
from workerpool.pool.prepared import prepare
from workerpool.pool.supervisor import Supervisor, plan_workers
from workerpool.settings import Settings
from workerpool.text.lexicon import Lexicon

LONG_FORM = Capabilities(context=65_536, speakers=4, voices="recordings", steps=10, cfg_scale=1.3, turn_positions=20)
# Like the Realtime model, but with the bundled recordings for voices.
ONE_SPEAKER = Capabilities(context=8192, speakers=1, voices="recordings", steps=5, cfg_scale=1.5, takes_pieces=True)

INSTANT = Pace()

library = cache(VoiceLibrary)


class Sent(list):
    """A link that keeps its commands."""

    send = list.append

    def kill(self):
        pass

    def __bool__(self):
        return True


class Puppets:
    """A method that takes a request acts on its first running job, unless it is given one."""

    def __init__(self, capabilities=LONG_FORM, frame_seconds=0.0, gpus=(), warm=True, pace=INSTANT, **flags):
        self.settings, self.now, self.ended = Settings.checked(**flags), 1.0, []
        self.ready = Ready(1, "cpu", "eager", capabilities, frame_seconds, pace=pace)
        self.library = library(self.settings.voices_folder)
        self.workers = plan_workers(self.settings, gpus)
        self.dispatcher = Dispatcher(self.settings, self.workers, self.ended.append)
        self.supervisor = Supervisor(self.dispatcher, self.library, lambda _: Sent())
        self.wait(0, warm)

    def wait(self, seconds, warm=True):
        """Time passes, with a heartbeat from every worker. If `warm`, those that are starting get ready."""
        self.now += seconds
        for worker in self.workers:
            self.say(worker)
        self.supervisor.tick(self.now)
        for worker in self.workers:
            if warm and worker.state == "starting":
                self.say(worker, self.ready)

    def submit(self, text="Hi.", **options):
        [request] = self.submit_takes(text, **options)
        return request

    def submit_takes(self, text="Hi.", final=True, patient=False, owner="", listener=None, **options):
        options = Options.checked({"text": text, **options})
        prepared = prepare(options, self.library, Lexicon(), self.supervisor.model, self.settings)
        takes = [Request(prepared, take, "id", self.now, self, final=final) for take in range(options.n)]
        for take in takes:
            take.patient, take.owner = patient, owner
        self.dispatcher.submit(takes, self.now, listener)
        return takes

    def reader_changed(self, request):
        self.dispatcher.reader_changed(request, self.now)

    def extend(self, request, tail, final):
        self.dispatcher.extend(request, tail, self.now, final=final)

    def jobs(self, request):
        """The messages that started its running jobs."""
        return [
            next(sent for sent in reversed(self.workers[job.worker].link) if type(sent) is Job and sent.id == job.id)
            for job in request.jobs.running
        ]

    def job(self, of):
        return of if isinstance(of, Job) else self.jobs(of)[0]

    def holder(self, of):
        if isinstance(of, Job):
            return next((worker for worker in self.workers if of.id in worker.jobs), None)
        return next((worker for worker in self.workers if of in worker.requests), None)

    def say(self, worker, *events):
        self.supervisor.handle(worker, list(events), self.now)

    def begin(self, of, seconds=1, pcm=None):
        job = self.job(of)
        audio = Audio(job.id, bytes(seconds * SECOND) if pcm is None else pcm)
        self.say(self.holder(job), Accepted(job.id), Admitted(job.id), Prefilled(job.id, 1), audio)

    def finish(self, of, ending="stop", segments=()):
        job = self.job(of)
        self.say(self.holder(job), Finished(job.id, ending, list(segments)))

    def lose(self, worker, killed=False):
        self.say(worker, Died("it is gone", killed))
