"""Gets prompts into the KV: a piece at a time, or whole from a prefill worker."""

import safetensors.torch
import torch

from workerpool.engine.run import Speech
from workerpool.engine.step import Step
from workerpool.model.attention import Span


def read(step: Step, speeches: list[Speech], units: int) -> dict[Speech, int]:
    """One pass: a piece of a prefix, if the first still needs one, or else the text of all that have theirs."""
    unread = [(speech, speech.prefix) for speech in speeches if speech.prefix and speech.prefix.unread]
    if unread and unread[0][0] is speeches[0]:
        # One that is under way is finished first, so that few hold memory outside the cache.
        speech, prefix = max(unread, key=lambda pair: pair[1].begun)
        done = prefix.read(units)
        if not prefix.unread:
            _copy_in(step, speech, prefix.kv)
        return {speech: done}
    ids: list[int] = []
    spans: dict[Speech, Span] = {}
    for speech in speeches:
        if len(ids) == units or (speech.prefix and speech.prefix.unread):
            continue
        if speech.prefix:
            _copy_in(step, speech, speech.prefix.kv)
        piece = speech.generation.text[speech.positive - len(speech.generation.prefix) :][: units - len(ids)]
        spans[speech] = Span(speech.start, speech.positive, len(piece))
        ids += piece
    language = step.model.language
    language.prefill(language.embed(ids), list(spans.values()), step.kv)
    for speech, span in spans.items():
        speech.positive += span.rows
    return {speech: span.rows for speech, span in spans.items()}


def hand_over(step: Step, speech: Speech) -> bytes:
    kv = step.kv.narrow(2, speech.start, speech.positive).contiguous().cpu()
    return safetensors.torch.save({"kv": kv, "ids": torch.tensor(speech.generation.prefix + speech.generation.text)})


def is_handed_over(speech: Speech) -> bool:
    """A prefill worker with other memory may have cut the script elsewhere; then its work is of no use."""
    run, generation = speech.run, speech.generation
    if run.job.kv is None or run.prefilled:
        return False
    return safetensors.torch.load(run.job.kv)["ids"].tolist() == generation.prefix + generation.text


def take_over(step: Step, speech: Speech, handed: bytes) -> None:
    _copy_in(step, speech, safetensors.torch.load(handed)["kv"])


def _copy_in(step: Step, speech: Speech, kv: torch.Tensor) -> None:
    step.kv.narrow(2, speech.start, kv.shape[2]).copy_(kv)
    speech.prefix, speech.positive = None, kv.shape[2]
