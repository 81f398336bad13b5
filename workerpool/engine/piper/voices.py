"""The Piper models behind the bundled voices: fetching them, and text to samples at our rate."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import av
import numpy as np
import regex

from workerpool.audio import BUNDLED_FOLDER
from workerpool.audio.samples import Samples
from workerpool.engine.worker.loop import Report
from workerpool.errors import SetupError
from workerpool.model import hub
from workerpool.text import split_sentences
from workerpool.units import SAMPLE_RATE

if TYPE_CHECKING:
    from piper import PiperVoice

REPOSITORY = "rhasspy/piper-voices"
MAX_PHONEMES = 300  # About 15 s. A run-on is cut here, as the model's time and memory grow faster than its input.

# Piper takes [[this]] for phonemes, and eSpeak takes a control character for a command or for the end of the text.
_NOT_TEXT = regex.compile(r"\p{Control}|(?<=\[)(?=\[)")


@dataclass(frozen=True)
class Reader:
    """Playing speech at `shift` times its rate moves pitch and formants together; `length_scale` restores the pace."""

    model: "PiperVoice"
    shift: float

    def read(self, text: str) -> Iterator[Samples]:
        """Each sentence, made when it is asked for."""
        from piper import SynthesisConfig

        pace = SynthesisConfig(length_scale=self.model.config.length_scale * self.shift)
        for sentence in split_sentences(_NOT_TEXT.sub(" ", text)):
            for phonemes in self.model.phonemize(sentence):
                for clause in _clauses(phonemes):
                    samples = self.model.phoneme_ids_to_audio(self.model.phonemes_to_ids(clause), pace)
                    yield _resampled(cast(Samples, samples), round(self.model.config.sample_rate * self.shift))


def load_readers(threads: int, report: Report = lambda stage, fraction=None: None) -> dict[str, Reader]:
    """One for each bundled voice. Voices that differ only by their shift share a model."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reports to its makers unless told not to.
    try:
        import onnxruntime
        from piper import PiperConfig, PiperVoice
    except ImportError as error:
        raise SetupError(f"--model piper needs `pip install '.[piper]'` in the clone ({error})") from None

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or one model's idle threads slow the next.
    recipes = json.loads((BUNDLED_FOLDER / "voices.json").read_text())
    paths = sorted({recipe["piper"] for recipe in recipes.values()})
    models = {}
    for done, path in enumerate(paths):
        report("loading Piper's voices", done / len(paths))
        weights, config = (hub.fetch_file(REPOSITORY, name) for name in (path, f"{path}.json"))
        session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        models[path] = PiperVoice(session, PiperConfig.from_dict(json.loads(config.read_bytes())))
    return {name: Reader(models[recipe["piper"]], recipe["shift"]) for name, recipe in recipes.items()}


def _clauses(phonemes: list[str]) -> Iterator[list[str]]:
    """Pieces of at most MAX_PHONEMES, cut after a clause or else a word."""
    while len(phonemes) > MAX_PHONEMES:
        gaps = [at for at in range(MAX_PHONEMES // 2, MAX_PHONEMES) if phonemes[at] == " "]
        end = max(gaps, key=lambda at: (phonemes[at - 1] in ",;:", at), default=MAX_PHONEMES - 1) + 1
        yield phonemes[:end]
        phonemes = phonemes[end:]
    if any(map(str.isalpha, phonemes)):
        yield phonemes


def _resampled(samples: Samples, rate: int) -> Samples:
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = rate
    resampler = av.AudioResampler(rate=SAMPLE_RATE)
    frames = resampler.resample(frame) + resampler.resample(None)
    return np.concatenate([frame.to_ndarray()[0] for frame in frames], dtype=np.float32)
