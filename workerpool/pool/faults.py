"""The ways in which a passage is not spoken whole, and how its caller is told."""

import enum

from workerpool.errors import CutSpeech
from workerpool.messages import Turn
from workerpool.text.lexicon import as_written

QUOTED_CHARACTERS = 40


class Fault(enum.Enum):
    """What happened, and what the caller can do."""

    TOO_SOON = "the model ended too soon", "Try another seed or voice, or reword it."
    RAN_AWAY = "the model ran past its length limit", "Try another seed or voice, or reword it."
    TOO_LONG = "the request reached its limit of 12 hours", "Split the text."

    def error(self, number: int, turns: list[Turn], attempts: int = 1) -> CutSpeech:
        """Passages count from 1."""
        cause, fix = self.value
        text = " ".join(as_written(turns[0]).split())
        quoted = text[:QUOTED_CHARACTERS] + "..." * (len(text) > QUOTED_CHARACTERS)
        problem = f"was not spoken whole: {cause}" + f", in the last of {attempts} attempts" * (attempts > 1)
        error = CutSpeech(f"Passage {number} ({quoted!r}) {problem}. {fix}")
        error.summary = f"Passage {number} {problem}."
        return error
