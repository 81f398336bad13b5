"""The real engine in the caller's own process, stepped by hand."""

import contextlib
import itertools
from collections import defaultdict
from unittest import mock

import torch

from workerpool.audio import VoiceLibrary
from workerpool.engine.runtime.load import load_vibevoice
from workerpool.messages import Audio, Failed, Finished, Job, Start
from workerpool.model.formats import TorchFormat
from workerpool.model.inductor import use_disk_cache
from workerpool.model.placement import Placement
from workerpool.settings import Settings
from workerpool.text import parse_script

use_disk_cache()  # Before anything imports Inductor, so that all share what the daemons compiled.


@contextlib.contextmanager
def torch_products(dtype, stored=None):
    """Load as for a GPU: torch's own product, with inputs and KV of this type, even where a CPU must emulate it."""
    placement = Placement(torch.device("cpu"), dtype, TorchFormat(stored or dtype, dtype))
    with mock.patch("workerpool.engine.runtime.load.choose_placement", lambda *_: placement):
        yield


class Rig:
    def __init__(self, model, voices, role="direct", sharers=1, device="cpu", brief=False, **settings):
        self.settings = Settings.checked(**{"model": model, "batch_per_worker": 8} | settings)
        self.engine = load_vibevoice(Start(self.settings, role, device, sharers, brief), lambda *_: None)
        self.family, self.model = self.engine.family, self.engine.ready.model
        self.library = VoiceLibrary(voices)
        self.library.use(self.model)
        self.audio, self.endings, self.events = defaultdict(bytes), {}, []
        self._ids = itertools.count()

    def job(self, text, voice=None, normalize=True, seed=42, cfg_scale=None, ddpm_steps=None, **fields):
        """The one generation of a script with no pauses."""
        script = parse_script(text, voice, normalize=normalize)
        [passage] = script.passages
        guard = self.model.guard_frames(passage.turns)
        frames = fields.pop("max_frames", guard)
        return Job(
            id=next(self._ids),
            turns=fields.pop("turns", passage.turns),
            voices=self.library.cast([speaker.voice for speaker in script.speakers]),
            seed=seed,
            cfg_scale=self.model.cfg_scale if cfg_scale is None else cfg_scale,
            steps=ddpm_steps or self.model.steps,
            max_frames=frames,
            required_frames=min(frames, guard),
            **fields,
        )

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
