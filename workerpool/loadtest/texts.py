"""What the requests say, and for how long."""

import itertools
import math
from collections.abc import Iterator

from workerpool.units import FRAME_SECONDS, MAX_SECONDS

STANDARD_SECONDS = 5.34  # 40 frames.
SHORTEST_SENTENCE_SECONDS = 5  # 300 words a minute, about twice the usual pace.
FRAMES_PER_BYTE = 1.2  # The Realtime model makes six frames for five tokens, and a token is at least a byte.

# One phrase from each row makes a sentence of 25 words.
_PHRASES = (
    (
        "Early on a cold morning,",
        "Long after the rain stopped,",
        "Just before the market closed,",
        "During the last summer storm,",
        "While the whole village slept,",
        "Soon after the bells rang,",
        "At the end of winter,",
    ),
    (
        "the keeper of the lighthouse",
        "a tired but cheerful baker",
        "our oldest and dearest neighbour",
        "the captain of the ferry",
        "a student from the coast",
        "the new night train conductor",
        "a gardener with muddy boots",
        "the town's only piano tuner",
    ),
    (
        "carried a basket of apples",
        "pushed a heavy wooden cart",
        "followed a small grey dog",
        "brought three boxes of letters",
        "wheeled an old green bicycle",
        "led a very patient horse",
        "chased a runaway paper kite",
        "hauled two sacks of flour",
        "took a bundle of maps",
    ),
    (
        "across the narrow stone bridge",
        "along the quiet river path",
        "through the empty town square",
        "past the shuttered flower shop",
        "up the steep cobbled lane",
    ),
    (
        "and then stopped for tea.",
        "without saying a single word.",
        "while humming a familiar tune.",
        "as the clouds rolled away.",
        "and waved to everyone there.",
        "before anyone else had noticed.",
        "with a broad, contented smile.",
        "and never once looked back.",
        "in search of some breakfast.",
        "just as the lamps flickered.",
        "to keep an old promise.",
    ),
)


def standard_texts() -> Iterator[str]:
    """Endless 25-word sentences, the same in every run. The rows' lengths are coprime, so 27,720 pass unrepeated."""
    return map(" ".join, zip(*map(itertools.cycle, _PHRASES), strict=True))


def long_texts(seconds: float) -> Iterator[str]:
    """Endless paragraphs of standard sentences, each of which takes at least this long to say."""
    sentences, count = standard_texts(), math.ceil(seconds / SHORTEST_SENTENCE_SECONDS)
    while True:
        yield " ".join(itertools.islice(sentences, count))


def ample_seconds(text: str) -> float:
    """Time enough to say `text`. A limit of one's own ends a stream cleanly, even on a model that never stops."""
    frames = FRAMES_PER_BYTE * len(text.encode(errors="replace")) + 3 * sum(map(str.isdigit, text))
    return min(round(frames * FRAME_SECONDS + 10, 2), MAX_SECONDS)
