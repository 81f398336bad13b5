"""Gets prompts into the KV: a piece at a time, or whole from a prefill worker."""

import time

import safetensors.torch
import torch

from workerpool.engine.costs import Cost, Costs
from workerpool.engine.run import HalfRead, Speech
from workerpool.engine.step import Step
from workerpool.model.attention import Span

MOST_TOKENS = 1024  # Bounds a pass's activations.
WORTH_A_PASS = 10  # Times its fixed cost, which is that of reading the weights.


def read(step: Step, speeches: list[Speech], seconds: float, costs: Costs) -> list[Speech]:
    """Work for about so long, on the first one's prefix if it needs one, and else on text. Returns who was served."""
    first, tokens = speeches[0], min(MOST_TOKENS, costs.reading.size(seconds))
    if first.prefix and first.prefix.unread:
        return [_read_prefix(step, speeches, tokens, costs.encoding.size(seconds), costs)]
    config = step.model.language.config
    # Where time is short, many tokens go through a few layers, and not a few through all, which would waste most of it.
    slowly = min(seconds * config.layers / 2, WORTH_A_PASS * costs.reading.fixed)
    many = min(MOST_TOKENS, costs.reading.size(slowly))
    if many > tokens and first.unread * config.token_cost(first.positive) > tokens:
        _read_some_layers(step, first, many, seconds, costs.reading)
        return [first]
    return _read_text(step, [each for each in speeches if not (each.prefix and each.prefix.unread)], tokens, costs)


def _read_prefix(step: Step, speeches: list[Speech], tokens: int, frames: int, costs: Costs) -> Speech:
    unread = [(speech, speech.prefix) for speech in speeches if speech.prefix and speech.prefix.unread]
    # One that is under way is finished first, so that few hold memory outside the cache.
    speech, prefix = max(unread, key=lambda pair: pair[1].begun)
    began = time.monotonic()
    if voice := prefix.unencoded:
        costs.encoding.observe(voice.read(frames), _since(began, step))
    else:
        costs.reading.observe(prefix.read(tokens), _since(began, step))
    if not prefix.unread:
        copy_in(step, speech, prefix.kv)
    return speech


def _read_text(step: Step, speeches: list[Speech], tokens: int, costs: Costs) -> list[Speech]:
    """One pass, for as many of them as fit."""
    language, spent = step.model.language, 0.0
    ids: list[int] = []
    spans: dict[Speech, Span] = {}
    for speech in speeches:
        if ids and spent + language.config.token_cost(speech.positive) > tokens:
            break
        piece, spans[speech] = _next_text(step, speech, tokens - spent)
        ids, spent = ids + piece, spent + language.config.token_cost(speech.positive) * len(piece)
    began = time.monotonic()
    language.prefill(language.embed(ids), list(spans.values()), step.kv)
    costs.reading.observe(spent, _since(began, step))
    for speech, span in spans.items():
        speech.positive, speech.half_read = speech.positive + span.rows, None
    return list(spans)


def _read_some_layers(step: Step, speech: Speech, tokens: int, seconds: float, cost: Cost) -> None:
    language, depth = step.model.language, step.model.config.language.layers
    if speech.half_read is None:
        ids, span = _next_text(step, speech, tokens)
        speech.half_read = HalfRead(span, language.embed(ids), layer=0)
    span, x, first = speech.half_read
    size = span.rows * language.config.token_cost(span.past)
    layers = range(first, min(depth, first + max(1, int(depth * seconds / cost.seconds(size)))))
    began = time.monotonic()
    speech.half_read = HalfRead(span, language.prefill(x, [span], step.kv, layers), layers.stop)
    cost.observe(size, _since(began, step) * depth / len(layers))
    if layers.stop == depth:
        speech.positive, speech.half_read = speech.positive + span.rows, None


def _next_text(step: Step, speech: Speech, tokens: float) -> tuple[list[int], Span]:
    """At least one token, and else what costs as much as so many at the start of a prompt."""
    if speech.prefix:
        copy_in(step, speech, speech.prefix.kv)
    room = max(1, int(tokens / step.model.config.language.token_cost(speech.positive)))
    ids = speech.generation.text[speech.positive - len(speech.generation.prefix) :][:room]
    return ids, Span(speech.start, speech.positive, len(ids))


def _since(began: float, step: Step) -> float:
    """Seconds, until the device has finished."""
    step.wait()
    return time.monotonic() - began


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
