"""Whole parts of the model, each as one call of our CPU kernels. Each stands in for a plain module's `forward`."""

import ctypes
from collections.abc import Callable

import torch
from torch import Tensor, nn

from workerpool.model.attention import Layout
from workerpool.model.codec import KERNEL, Block, Codec, Convolution
from workerpool.model.diffusion import DiffusionHead, split_noise
from workerpool.model.formats import KernelLinear, Linear
from workerpool.model.kernels import calls
from workerpool.model.language import AttentionInput, AttentionOutput, Stack
from workerpool.model.lora.low_rank import LowRank


def forwards(model: nn.Module, library: ctypes.CDLL) -> dict[nn.Module, Callable[..., object]]:
    """For each of the model's parts that has a kernel."""
    kinds = {Stack: NativeStack, DiffusionHead: NativeHead, Codec: NativeCodec}
    return {part: kinds[type(part)](part, library) for part in model.modules() if type(part) in kinds}


class NativeStack:
    def __init__(self, stack: Stack, library: ctypes.CDLL) -> None:
        config, layers = stack.config, list(map(_language_layer, stack.inputs, stack.outputs))
        sizes = {name: getattr(config, name) for name in ("hidden", "heads", "kv_heads", "head_size", "eps")}
        self._stack = calls.Stack(layers=layers, count=len(layers), **sizes)
        self._kernel, self._turns = library.language, stack.turns
        self._adapters = max((len(each.updates) for each in stack.modules() if isinstance(each, LowRank)), default=0)

    def __call__(self, x: Tensor, layout: Layout, kv: Tensor, adapters: Tensor | None = None) -> Tensor:
        assert x.dtype == kv.dtype == torch.float32 and len(kv) >= self._stack.count and len(x) == len(layout.tables)
        if adapters is not None and self._adapters:
            assert adapters.dtype == torch.long and adapters.shape == (len(x),) and adapters.max() < self._adapters
        (cos, sin), (rows, width) = self._turns(layout.positions), layout.tables.shape
        where = calls.Layout(
            kv=kv,
            positions=layout.positions,
            indices=layout.indices,
            adapters=adapters,
            tables=layout.tables,
            cos=cos,
            sin=sin,
            rows=rows,
            width=width,
            blocks=kv.shape[2],
            block_size=kv.shape[3],
        )
        calls.call(self._kernel, self._stack, where, y := x.clone(memory_format=torch.contiguous_format))
        return y


def _language_layer(first: nn.Module, second: nn.Module) -> calls.LanguageLayer:
    assert isinstance(first, AttentionInput) and isinstance(second, AttentionOutput)
    linears = {"qkv": first.qkv, "out": second.out, "up": second.mlp.up, "down": second.mlp.down}
    products = _matrices(**linears) | {f"{name}_low_rank": _low_rank(linear) for name, linear in linears.items()}
    return calls.LanguageLayer(attention_gain=first.norm.gain, mlp_gain=second.norm.gain, **products)


def _low_rank(linear: Linear) -> calls.LowRank:
    if not isinstance(added := linear.low_rank, LowRank):
        return calls.LowRank(down=None, up=None, updates=None, ranks=0, parts=0)
    assert added.down.dtype == added.up.dtype == torch.float32
    ranks, parts = len(added.down), added.updates.shape[1]
    return calls.LowRank(down=added.down, up=added.up, updates=added.updates, ranks=ranks, parts=parts)


class NativeHead:
    def __init__(self, head: DiffusionHead, library: ctypes.CDLL) -> None:
        step = head.step
        pairs = zip(step.norms, step.ffns, strict=True)
        layers = [calls.HeadLayer(gain=norm.gain, **_matrices(up=ffn.up, down=ffn.down)) for norm, ffn in pairs]
        matrices = _matrices(condition=head.condition, modulate=head.modulate, first=step.first, last=step.last)
        self._head = calls.Head(
            layers=layers, time_embeddings=head.time_embeddings, count=len(layers), eps=step.eps, **matrices
        )
        self._kernel, self._schedule = library.denoise, head.schedule

    def __call__(self, noise: Tensor, hidden: Tensor, cfg_scale: Tensor, schedules: Tensor) -> Tensor:
        assert noise.dtype == hidden.dtype == cfg_scale.dtype == torch.float32 and hidden.shape[:2] == (len(noise), 2)
        timesteps, coefficients = self._schedule(schedules, noise.shape[1] - 1)
        latent, step_noise = split_noise(noise)
        batch = calls.Batch(
            hidden=hidden.contiguous(),
            cfg_scale=cfg_scale,
            step_noise=step_noise,
            timesteps=timesteps,
            coefficients=coefficients,
            sequences=len(noise),
            steps=len(timesteps),
        )
        calls.call(self._kernel, self._head, batch, latent)
        return latent


class NativeCodec:
    def __init__(self, codec: Codec, library: ctypes.CDLL) -> None:
        self._layers = list(map(_codec_layer, codec.layers))
        self._codec = calls.Codec(layers=self._layers, count=len(self._layers))
        self._kernel, self._state_size = library.codec, codec.state_size
        # For each convolution: the steps from one window to the next, and the steps that a window gives.
        self._rates = [(layer.stride, layer.up.outputs // layer.outputs) for layer in self._layers if not layer.vectors]

    def __call__(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        rows, steps, inputs = x.shape
        assert x.dtype == state.dtype == torch.float32
        assert state.shape == (rows, self._state_size) and inputs == self._layers[0].inputs
        length = steps
        for stride, given in self._rates:
            length = -(-length // stride) * given
        y, following = x.new_empty(rows, length, self._layers[-1].outputs), x.new_empty(state.shape)
        stream = calls.Stream(
            input=x.contiguous(),
            state=state.contiguous(),
            output=y,
            next_state=following,
            sequences=rows,
            steps=steps,
            state_size=self._state_size,
        )
        calls.call(self._kernel, self._codec, stream)
        return y, following


def _codec_layer(layer: nn.Module) -> calls.CodecLayer:
    if isinstance(layer, Convolution):
        sizes = {
            "inputs": layer.history_shape[1],
            "outputs": layer.outputs,
            "kernel": layer.kernel,
            "stride": layer.stride,
        }
        return calls.CodecLayer(vectors=None, eps=0, **sizes, **_matrices(up=layer.product, down=layer.product))
    assert isinstance(layer, Block)
    vectors = torch.stack([layer.norm.gain, layer.bias, layer.ffn_norm.gain, layer.ffn_gamma, *layer.taps])
    sizes = {"inputs": len(layer.bias), "outputs": len(layer.bias), "kernel": KERNEL, "stride": 1}
    return calls.CodecLayer(
        vectors=vectors, eps=layer.norm.eps, **sizes, **_matrices(up=layer.ffn.up, down=layer.ffn.down)
    )


def _matrices(**linears: object) -> dict[str, calls.Matrix]:
    """One in another format is left out, which its structure then refuses."""
    return {name: linear.matrix for name, linear in linears.items() if isinstance(linear, KernelLinear)}
