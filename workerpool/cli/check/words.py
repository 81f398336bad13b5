"""`check --words`: the engine speaks, as it does for any request, and Whisper writes down what it hears."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from workerpool.errors import EngineError, SetupError, one_line
from workerpool.options import Options
from workerpool.pool import Pool
from workerpool.pool.streams import encoded
from workerpool.settings import Settings

WHISPER_RATE = 16_000
MOST_SECONDS = 15  # Of a sentence. Whisper hears no more than 30.
SENTENCES = [
    "The train to the coast leaves at half past nine.",
    "Could you close the window before it starts to rain?",
    "She painted the old fence green and planted roses beside it.",
    "Our meeting has moved to Thursday afternoon.",
    "Add two cups of flour, then stir until the mixture is smooth.",
    "Nobody expected the small team to win the final game.",
    "Turn left at the bridge and follow the river for a mile.",
    "Thank you for calling, how can I help you today?",
    "The museum is closed on Mondays, but the garden stays open.",
    "He forgot his umbrella and came home completely wet.",
    "Scientists measured the temperature of the ocean every week.",
    "Please keep your ticket until the end of the journey.",
    "My brother is learning to play the piano.",
    "Why did the lights go out in the middle of the night?",
    "A warm wind blew across the fields as the sun went down.",
    "The package weighs twelve pounds and should arrive tomorrow.",
    "Children often ask questions that adults cannot answer.",
    "If the battery is low, charge it for at least an hour.",
    "We walked through the market and bought bread, cheese and apples.",
    "That was the best story I have heard all year!",
]


class Whisper:
    def __init__(self, name: str) -> None:
        try:
            import transformers
        except ImportError:
            raise SetupError("--words needs the Whisper extra: pip install '.[whisper]' in the clone") from None
        library: Any = transformers  # Its own annotations are partial.
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
        try:
            self._processor = library.WhisperProcessor.from_pretrained(name)
            self._model = library.WhisperForConditionalGeneration.from_pretrained(name).float()
        except (OSError, ValueError) as error:
            raise SetupError(f"--whisper: cannot load {name!r}: {one_line(error):.300}") from None

    def transcribe(self, pcm: bytes) -> str:
        samples = np.frombuffer(pcm, "<i2").astype(np.float32) / 32768
        features = self._processor(samples, sampling_rate=WHISPER_RATE, return_tensors="pt").input_features
        english = {"language": "en"} if self._model.generation_config.is_multilingual else {}
        text: str = self._processor.decode(self._model.generate(features, **english)[0], skip_special_tokens=True)
        return text.strip()

    def words(self, text: str) -> list[str]:
        """With case, punctuation, numbers and British spellings evened out, by Whisper's own rules."""
        normal: str = self._processor.tokenizer.normalize(text)
        return normal.split()


def listen(settings: Settings, whisper: Whisper) -> Iterator[str]:
    """A line for each sentence that was misheard, and then the rate."""
    errors = total = 0
    for sentence, pcm in zip(SENTENCES, _speak(settings), strict=True):
        said, heard = whisper.words(sentence), whisper.transcribe(pcm) if pcm else ""
        if wrong := word_errors(said, whisper.words(heard)):
            yield f"{wrong} wrong: {sentence}\n  heard: {heard:.200}"
        errors, total = errors + wrong, total + len(said)
    yield f"Word error rate: {errors / total:.1%} ({errors} of {total} words)"


def word_errors(said: list[str], heard: list[str]) -> int:
    """The fewest substitutions, insertions and deletions that turn one into the other."""
    row = list(range(len(heard) + 1))
    for count, word in enumerate(said, 1):
        above, row = row, [count]
        for place, other in enumerate(heard):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[place] + 1))
    return row[-1]


def _speak(settings: Settings) -> Iterator[bytes]:
    """Each sentence in the default voice. One that the engine gives up on is silence, so all its words count."""
    pool = Pool(settings, warn_if_slow=False)
    pool.start()
    try:
        pool.wait_ready()
        for seed, text in enumerate(SENTENCES):
            options = {"format": "pcm", "sample_rate": WHISPER_RATE, "max_seconds": MOST_SECONDS, "stream": True}
            prepared = pool.prepare(Options.checked({"text": text, "seed": seed, **options}))
            try:
                yield b"".join(encoded(pool.submit(prepared, patient=True)[0]))
            except EngineError:
                yield b""
    finally:
        pool.stop()
