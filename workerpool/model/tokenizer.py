"""Text to token ids. Text is only text: it never becomes a control token."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import tokenizers

from workerpool.errors import SetupError


class Control(enum.IntEnum):
    """The only tokens that the model may choose."""

    END = 0
    SPEECH_START = 1
    SPEECH_END = 2
    FRAME = 3


_SPELLINGS = ("<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|vision_pad|>")


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[str], list[int]]
    control_ids: list[int]  # In the order of Control.

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing narrower.
            raise SetupError(f"{path} is not a tokenizer ({error}); download it again") from None
        ids = [token for token in map(tokenizer.token_to_id, _SPELLINGS) if token is not None]
        if len(ids) < len(Control):
            raise SetupError(f"{path} lacks VibeVoice's control tokens; use the tokenizer of Qwen2.5")
        tokenizer.add_special_tokens(list(_SPELLINGS))
        tokenizer.encode_special_tokens = True  # That is, spell them out like any other text.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return cls(lambda text: tokenizer.encode(text, add_special_tokens=False).ids, ids)
