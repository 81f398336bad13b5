"""The prompt, in token ids: a prefix that depends on the voices alone, then the turns."""

from collections.abc import Sequence

from workerpool.model.tokenizer import Control, Tokenizer

INSTRUCTION = (
    " Transform the text provided by various speakers into speech output,"
    " utilizing the distinct voice of each respective speaker.\n"
)


def prefix_ids(tokenizer: Tokenizer, voice_frames: Sequence[int]) -> list[int]:
    """Each frame token stands for one embedding of a voice. A speaker with no frames has no voice prompt."""
    _, start, end, frame = (tokenizer.control_ids[control] for control in Control)
    ids = tokenizer.encode(INSTRUCTION) + (tokenizer.encode(" Voice input:\n") if any(voice_frames) else [])
    for speaker, frames in enumerate(voice_frames):
        if frames:
            ids += [*tokenizer.encode(f" Speaker {speaker}:"), start, *[frame] * frames, end, *tokenizer.encode("\n")]
    return ids + tokenizer.encode(" Text input:\n")


def turn_ids(tokenizer: Tokenizer, speaker: int, text: str) -> list[int]:
    """A turn is one line of the prompt."""
    line = " ".join(filter(None, map(str.strip, text.splitlines())))
    return tokenizer.encode(f" Speaker {speaker}: {line}\n")


def closing_ids(tokenizer: Tokenizer) -> list[int]:
    """All but the prompt's last token, speech_start, which is the first input of both branches."""
    return tokenizer.encode(" Speech output:\n")
