"""Long scripts, and a checkpoint on which a short one is long."""

import json
import random
import shutil
from pathlib import Path

from tests.support import READBACK, TONES

WORDS = "the a boat lake village morning café naïve quiet chair 1984 crosses reads prefers mountain book view"


def dialogue(size: int, seed: int = 0) -> list[tuple[str, str]]:
    """(voice, text) for turns that add up to `size` bytes. No voice has two turns in a row."""
    draw, turns, voice = random.Random(seed), [], None
    while size > 0:
        voice = draw.choice([name for name in TONES if name != voice])
        sentences = (" ".join(draw.choices(WORDS.split(), k=draw.randint(2, 9))) for _ in range(draw.randint(1, 4)))
        turns.append((voice, " ".join(f"{sentence.capitalize()}." for sentence in sentences)))
        size -= len(turns[-1][1].encode()) + 1
    return turns


def script_of(turns: list[tuple[str, str]]) -> str:
    return "\n".join(f"Speaker {list(TONES).index(voice) + 1}: {text}" for voice, text in turns)


def with_context(positions: int, folder: Path) -> Path:
    """A copy of the readback checkpoint whose context holds only so much."""
    shutil.copytree(READBACK, folder)
    config = json.loads((folder / "config.json").read_text())
    config["decoder_config"]["max_position_embeddings"] = positions
    (folder / "config.json").write_text(json.dumps(config))
    return folder
