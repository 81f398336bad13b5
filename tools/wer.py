"""Send sentences to a running server, transcribe its replies with Whisper, and print the word error rate.

Needs `pip install transformers`. A key for the server is read from WORKERPOOL_API_KEY.
"""

import argparse
import io
import itertools
import json
import os
import sys
import urllib.error
import urllib.request
from pathlib import Path

import av
import numpy as np

from workerpool.text import decode_text

WHISPER_RATE = 16_000
WHISPER_SECONDS = 30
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


def ask(url: str, path: str, body: dict | None = None) -> bytes:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("WORKERPOOL_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    request = urllib.request.Request(url.rstrip("/") + path, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request) as reply:
            return reply.read()
    except urllib.error.HTTPError as error:
        sys.exit(f"The server answered {error.code}: {error.read().decode(errors='replace')[:300]}")
    except OSError as error:
        sys.exit(f"Cannot reach {url}: {error}")


def decoded(audio: bytes) -> np.ndarray:
    resampler = av.AudioResampler("flt", "mono", WHISPER_RATE)
    with av.open(io.BytesIO(audio)) as file:
        frames = [out for frame in [*file.decode(audio=0), None] for out in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def word_errors(said: list[str], heard: list[str]) -> int:
    """The fewest substitutions, insertions and deletions that turn one into the other."""
    row = list(range(len(heard) + 1))
    for count, word in enumerate(said, 1):
        above, row = row, [count]
        for place, other in enumerate(heard):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[place] + 1))
    return row[-1]


class Whisper:
    def __init__(self, name: str) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        self._processor = transformers.WhisperProcessor.from_pretrained(name)
        self._model = transformers.WhisperForConditionalGeneration.from_pretrained(name)

    def transcribe(self, samples: np.ndarray) -> str:
        features = self._processor(samples, sampling_rate=WHISPER_RATE, return_tensors="pt").input_features
        english = {"language": "en"} if self._model.generation_config.is_multilingual else {}
        return self._processor.decode(self._model.generate(features, **english)[0], skip_special_tokens=True)

    def words(self, text: str) -> list[str]:
        """With case, punctuation, numbers and British spellings evened out, by Whisper's own rules."""
        return self._processor.tokenizer.normalize(text).split()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--format", default="wav", choices=["wav", "mp3", "opus", "aac", "flac"])
    parser.add_argument("--speed", type=float, default=1.0)
    parser.add_argument("--voice", default="hazel,rowan,ivy,oak", help="names that take turns (default: the bundled)")
    parser.add_argument("--file", type=Path, help="English sentences, one a line (default: 20 built in)")
    parser.add_argument("--whisper", default="openai/whisper-base", help="hub name or folder")
    parser.add_argument("--limit", type=float, default=10, help="exit 1 at this many percent or more (default: 10)")
    args = parser.parse_args()
    lines = decode_text(args.file.read_bytes())[0].splitlines() if args.file else SENTENCES
    ask(args.url, "/ready")
    whisper, errors, total = Whisper(args.whisper), 0, 0
    for sentence, voice in zip(filter(whisper.words, lines), itertools.cycle(args.voice.split(","))):
        body = {"text": sentence, "voice": voice, "format": args.format, "speed": args.speed}
        samples = decoded(ask(args.url, "/tts", body))
        if len(samples) > WHISPER_SECONDS * WHISPER_RATE:
            print(f"Only the first {WHISPER_SECONDS} s are heard of: {sentence}")
        heard, said = whisper.transcribe(samples), whisper.words(sentence)
        if wrong := word_errors(said, whisper.words(heard)):
            print(f"{wrong} wrong, {voice}: {sentence}\n  heard: {heard.strip()}")
        errors, total = errors + wrong, total + len(said)
    if not total:
        sys.exit(f"{args.file} has no words")
    print(f"Word error rate: {errors / total:.1%} ({errors} of {total} words; {args.format}, speed {args.speed:g})")
    return 1 if 100 * errors / total >= args.limit else 0


if __name__ == "__main__":
    sys.exit(main())
