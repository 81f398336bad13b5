"""Gets prompts into the KV: a piece at a time, or whole from a prefill worker."""

from typing import NamedTuple

import safetensors.torch
import torch

from workerpool.engine.run import Speech
from workerpool.engine.step import Step
from workerpool.model.attention import Span


class Piece(NamedTuple):
    """What one pass took in: frames of a voice, or tokens, of which late ones count for more."""

    speeches: list[Speech]
    frames: int = 0
    tokens: float = 0


def read(step: Step, speeches: list[Speech], tokens: int, frames: int) -> Piece:
    """One pass: a piece of a prefix, if the first still needs one, or else the text of all that have theirs."""
    unread = [(speech, speech.prefix) for speech in speeches if speech.prefix and speech.prefix.unread]
    if not unread or unread[0][0] is not speeches[0]:
        return _read_text(step, [each for each in speeches if not (each.prefix and each.prefix.unread)], tokens)
    # One that is under way is finished first, so that few hold memory outside the cache.
    speech, prefix = max(unread, key=lambda pair: pair[1].begun)
    if voice := prefix.unencoded:
        return Piece([speech], frames=voice.read(frames))
    done = prefix.read(tokens)
    if not prefix.unread:
        copy_in(step, speech, prefix.kv)
    return Piece([speech], tokens=done)


def _read_text(step: Step, speeches: list[Speech], tokens: int) -> Piece:
    language, spent = step.model.language, 0.0
    ids: list[int] = []
    spans: dict[Speech, Span] = {}
    for speech in speeches:
        weight = language.config.token_cost(speech.positive)
        if (room := int((tokens - spent) / weight)) < 1 and ids:
            break
        if speech.prefix:
            copy_in(step, speech, speech.prefix.kv)
        piece = speech.generation.text[speech.positive - len(speech.generation.prefix) :][: max(1, room)]
        spans[speech] = Span(speech.start, speech.positive, len(piece))
        ids, spent = ids + piece, spent + weight * len(piece)
    language.prefill(language.embed(ids), list(spans.values()), step.kv)
    for speech, span in spans.items():
        speech.positive += span.rows
    return Piece(list(spans), tokens=spent)


def hand_over(step: Step, speech: Speech) -> bytes:
    kv = step.kv.narrow(2, speech.start, speech.positive).contiguous().cpu()
    return safetensors.torch.save({"kv": kv, "ids": torch.tensor(speech.generation.prefix + speech.generation.text)})


def handed_over(speech: Speech, handed: bytes) -> torch.Tensor | None:
    """A prefill worker with other memory may have cut the script elsewhere; then its work is of no use."""
    tensors = safetensors.torch.load(handed)
    return tensors["kv"] if tensors["ids"].tolist() == speech.generation.prefix + speech.generation.text else None


def copy_in(step: Step, speech: Speech, kv: torch.Tensor) -> None:
    step.kv.narrow(2, speech.start, kv.shape[2]).copy_(kv)
    speech.prefix, speech.handed, speech.positive = None, None, kv.shape[2]
