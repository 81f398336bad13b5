"""The real engine in the test's own process, stepped by hand."""

import contextlib
import itertools
from collections import defaultdict
from functools import cache
from unittest import mock

from workerpool.audio import VoiceLibrary
from workerpool.engine.compilation import use_disk_cache
from workerpool.engine.load import load_vibevoice
from workerpool.messages import Audio, Failed, Finished, Start
from workerpool.options import Options
from workerpool.pool import Order
from workerpool.settings import Settings

library = cache(VoiceLibrary)
use_disk_cache()  # Before any test imports Inductor, so that all share what the daemons compiled.


@contextlib.contextmanager
def bfloat16_products():
    """Load as for a GPU: torch's own product, with bfloat16 inputs and KV, even where a CPU must emulate them."""
    with (
        mock.patch("workerpool.engine.budget.cpu_has_bfloat16", lambda: True),
        mock.patch("workerpool.model.kernels.available", lambda: False),
    ):
        yield


class Rig:
    def __init__(self, model, voices, role="direct", sharers=1, device="cpu", **settings):
        self.settings = Settings.checked(**{"model": model, "no_compile": True, "batch_per_worker": 8} | settings)
        self.engine = load_vibevoice(Start(self.settings, role, device, 0, sharers), lambda *_: None)
        self.audio, self.endings, self.events = defaultdict(bytes), {}, []
        self._voices, self._ids = voices, itertools.count()

    def job(self, text, **options):
        order = Order.prepare(Options.checked({"text": text, **options}), library(self._voices))
        return order.job(next(self._ids), 0, self.settings)

    def add(self, text, **options):
        self.engine.add(job := self.job(text, **options))
        return job.id

    def step(self):
        for event in self.engine.step():
            self.events.append(event)
            if isinstance(event, Audio):
                self.audio[event.id] += event.pcm
            elif isinstance(event, Finished | Failed):
                assert event.id not in self.endings
                self.endings[event.id] = event

    def finish(self):
        while self.engine.busy:
            self.step()

    def say(self, text, **options):
        job_id = self.add(text, **options)
        self.finish()
        return self.audio[job_id]
