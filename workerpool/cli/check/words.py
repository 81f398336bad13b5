"""`check --words`: the engine speaks, as it does for any request, and Whisper writes down what it hears."""

from collections.abc import Iterator

from workerpool.audio.whisper import WHISPER_RATE, Whisper, word_errors
from workerpool.cli.speaking import only_adapter
from workerpool.errors import EngineError
from workerpool.options import Options
from workerpool.pool import Pool
from workerpool.pool.streams import encoded
from workerpool.settings import Settings

MOST_SECONDS = 15  # Of a sentence.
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


def listen(settings: Settings, whisper: Whisper) -> Iterator[str]:
    """A line for each sentence that was misheard, and then the rate."""
    errors = total = 0
    for sentence, pcm in zip(SENTENCES, _speak(settings), strict=True):
        said, heard = whisper.words(sentence), whisper.transcribe(pcm, "en") if pcm else ""
        if wrong := word_errors(said, whisper.words(heard)):
            yield f"{wrong} wrong: {sentence}\n  heard: {heard:.200}"
        errors, total = errors + wrong, total + len(said)
    yield f"Word error rate: {errors / total:.1%} ({errors} of {total} words)"


def _speak(settings: Settings) -> Iterator[bytes]:
    """Each sentence in the default voice. One that the engine gives up on is silence, so all its words count."""
    lora = only_adapter(settings.adapters)
    pool = Pool(settings, warn_if_slow=False)
    pool.start()
    try:
        pool.wait_ready()
        for seed, text in enumerate(SENTENCES):
            options = {"format": "pcm", "sample_rate": WHISPER_RATE, "max_seconds": MOST_SECONDS, "stream": True}
            prepared = pool.prepare(Options.checked({"text": text, "seed": seed, "lora": lora, **options}))
            try:
                yield b"".join(encoded(pool.submit(prepared, patient=True)[0]))
            except EngineError:
                yield b""
    finally:
        pool.stop()
