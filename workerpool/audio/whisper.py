"""Whisper writes down what it hears, so that speech can be compared with its text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import regex

from workerpool.errors import SetupError, one_line

WHISPER_RATE = 16_000
_WINDOW_SAMPLES = 30 * WHISPER_RATE
_BRACKETS = regex.compile(r"[][()<>]")  # Whisper's rules drop the words between them.


class Whisper:
    def __init__(self, name: str, flag: str) -> None:
        """`flag` is the one that needs it."""
        try:
            import transformers
        except ImportError:
            raise SetupError(f"{flag} needs the Whisper extra: pip install '.[whisper]' in the clone") from None
        library: Any = transformers  # Its own annotations are partial.
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
        self.name = name
        try:
            self._processor = library.WhisperProcessor.from_pretrained(name)
            self._model = library.WhisperForConditionalGeneration.from_pretrained(name).float()
        except (OSError, ValueError) as error:
            raise SetupError(f"--whisper: cannot load {name!r}: {one_line(error):.300}") from None

    def transcribe(self, pcm: bytes, language: str) -> str:
        """Audio of any length, at WHISPER_RATE. A language that is empty, or unknown to Whisper, is detected."""
        samples = np.frombuffer(pcm, "<i2").astype(np.float32) / 32768
        long = len(samples) > _WINDOW_SAMPLES  # Whisper then finds its way from window to window by timestamps.
        features = self._processor(samples, sampling_rate=WHISPER_RATE, return_tensors="pt", truncation=not long)
        code = language.lower().partition("-")[0]
        known = f"<|{code}|>" in (getattr(self._model.generation_config, "lang_to_id", None) or ())
        tokens = self._model.generate(features.input_features, return_timestamps=long, language=code if known else None)
        text: str = self._processor.decode(tokens[0], skip_special_tokens=True)
        return text.strip()

    def words(self, text: str) -> list[str]:
        """With case, punctuation, numbers and British spellings evened out, by Whisper's own rules."""
        normal: str = self._processor.tokenizer.normalize(_BRACKETS.sub(" ", text))
        return normal.split()


def word_errors(said: Sequence[str], heard: Sequence[str]) -> int:
    """The fewest substitutions, insertions and deletions that turn one into the other."""
    row = list(range(len(heard) + 1))
    for count, word in enumerate(said, 1):
        above, row = row, [count]
        for place, other in enumerate(heard):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[place] + 1))
    return row[-1]
