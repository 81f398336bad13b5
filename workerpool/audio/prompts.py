"""A voice prompt: from the `.pt` file in which upstream ships it to the tensors that `PromptShape` describes."""

import hashlib
import itertools
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from workerpool.audio.samples import MAX_SAMPLE_BYTES
from workerpool.audio.torch_file import Tensor, Unreadable, read_torch_file
from workerpool.errors import InvalidRequest, TooLarge
from workerpool.messages import SPARE_FRAMES, Capabilities, PromptShape, Voice

_PARTS = {"lower": "lm", "positive": "tts_lm", "negative": "neg_tts_lm"}
_MAX_LAYERS = 256
_MAX_VALUES = MAX_SAMPLE_BYTES // 2  # As many as the largest file holds, unless its tensors overlap.
_PARAM = "audio_sample"


def load_prompt(name: str, data: bytes) -> Voice:
    if len(data) > MAX_SAMPLE_BYTES:
        raise TooLarge("The voice prompt is over 25 MiB; use a shorter one.", param=_PARAM)
    try:
        tensors = _tensors(read_torch_file(data))
    except Unreadable as error:
        message = f"The file is not a voice prompt: {error}. Use a .pt voice made for VibeVoice-Realtime."
        raise InvalidRequest(message, param=_PARAM) from None
    converted = safetensors.numpy.save(tensors)
    return Voice(name, hashlib.sha256(converted).hexdigest(), converted, tensors["positive"].shape[2])


def check_fit(voice: Voice, model: Capabilities, param: str) -> None:
    shape = shape_of(voice)
    if model.prompt_shape and shape != model.prompt_shape:
        raise InvalidRequest(
            f"The voice {voice.name!r} was made for another model: it has {_describe(shape)}, "
            f"and this model has {_describe(model.prompt_shape)}.",
            param=param,
        )
    if voice.positions + SPARE_FRAMES >= model.context:
        raise InvalidRequest(
            f"The voice {voice.name!r} is too long: it takes {voice.positions:,} positions "
            f"of the model's context of {model.context:,}. Use a shorter one.",
            param=param,
        )


def shape_of(voice: Voice) -> PromptShape:
    """From the safetensors header alone, since every request asks."""
    header = msgspec.json.decode(voice.data[8 : 8 + int.from_bytes(voice.data[:8], "little")])
    upper_layers, _, _, kv_heads, head_size = header["positive"]["shape"]
    return PromptShape(
        header["lower"]["shape"][0], upper_layers, kv_heads, head_size, header["negative_hidden"]["shape"][0]
    )


def _describe(shape: PromptShape) -> str:
    return (
        f"{shape.lower_layers}+{shape.upper_layers} layers of width {shape.hidden} "
        f"with {shape.kv_heads} KV heads of {shape.head_size}"
    )


def _tensors(saved: Any) -> dict[str, np.ndarray]:
    caches = {branch: _layers(_field(saved, part, "past_key_values")) for branch, part in _PARTS.items()}
    hidden = _field(saved, _PARTS["negative"], "last_hidden_state")
    if not isinstance(hidden, Tensor) or len(hidden.shape) != 3 or hidden.shape[0] != 1:
        raise Unreadable("its hidden state is not of shape (1, positions, width)")
    lower, positive, negative = (layers[0][0].shape for layers in caches.values())
    same_heads = lower[1::2] == positive[1::2] == negative[1::2]
    # Only the positive branch is counted against the context, so no other may be longer.
    if not same_heads or len(caches["positive"]) != len(caches["negative"]) or max(lower[2], negative[2]) > positive[2]:
        raise Unreadable("its parts do not belong together")
    if hidden.size + sum(2 * len(layers) * layers[0][0].size for layers in caches.values()) > _MAX_VALUES:
        raise Unreadable("its tensors are too large")
    tensors = {
        branch: np.array([[tensor.floats()[0].swapaxes(0, 1) for tensor in layer] for layer in layers], order="C")
        for branch, layers in caches.items()
    }
    tensors["negative_hidden"] = hidden.floats()[0, -1].copy()
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise Unreadable("it holds values that are not finite")
    return tensors


def _field(record: Any, *path: str) -> Any:
    for key in path:
        if not isinstance(record, dict) or key not in record:
            raise Unreadable(f"it has no {'.'.join(path)}")
        record = record[key]
    return record


def _layers(cache: Any) -> list[tuple[Tensor, Tensor]]:
    """Each layer's keys and values, all of one shape. A cache is two lists of tensors, or one list of pairs."""
    try:
        pairs = zip(cache["key_cache"], cache["value_cache"], strict=True) if isinstance(cache, dict) else cache
        layers = [(keys, values) for keys, values in itertools.islice(pairs, _MAX_LAYERS + 1)]
        [(batch, _, _, _)] = {
            tensor.shape if isinstance(tensor, Tensor) else () for layer in layers for tensor in layer
        }
    except (KeyError, TypeError, ValueError):
        batch = 0
    if batch != 1 or len(layers) > _MAX_LAYERS:
        raise Unreadable("its keys and values are not all of one shape, (1, heads, positions, size)")
    return layers
