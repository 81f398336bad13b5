"""The streaming codec, channels last: [rows, time, channels]. Each layer takes its history and returns the next."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from workerpool.model.config import CodecConfig
from workerpool.model.formats import Linear
from workerpool.model.layers import FeedForward, Norm, rms_norm
from workerpool.model.weights import Weights

KERNEL = 7
EXPANSION = 4


class Convolution(nn.Module):
    """A causal convolution as one product over unfolded windows; each window may give several output steps."""

    def __init__(self, product: Linear, inputs: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.product, self.outputs, self.kernel, self.stride = product, outputs, kernel, stride
        self.history_shape = (kernel - stride, inputs)

    def forward(self, x: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
        if missing := -x.shape[1] % self.stride:  # Only at the end of a voice.
            x = functional.pad(x, (0, 0, 0, missing))
        x = torch.cat([history, x], 1)
        windows = x.unfold(1, self.kernel, self.stride).transpose(2, 3).flatten(2)  # [rows, time, kernel * inputs]
        return self.product(windows).reshape(len(x), -1, self.outputs).contiguous(), x[:, -history.shape[1] :]


def _downward(weights: Weights, name: str, inputs: int, outputs: int, stride: int = 1) -> Convolution:
    kernel = KERNEL if stride == 1 else 2 * stride
    weight = weights.take(f"{name}.weight", outputs, inputs, kernel)
    bias = weights.floats(f"{name}.bias", outputs)
    product = weights.product(name, [weight], lambda: weight.transpose(1, 2).flatten(1), bias)
    return Convolution(product, inputs, outputs, kernel, stride)


def _upward(weights: Weights, name: str, inputs: int, outputs: int, stride: int) -> Convolution:
    """A transposed convolution: `stride` output steps from this input step and the one before."""
    taps = weights.take(f"{name}.weight", inputs, outputs, 2 * stride).unflatten(2, (2, stride))
    bias = weights.floats(f"{name}.bias", outputs).repeat(stride)
    product = weights.product(name, [taps], lambda: taps.flip(2).permute(3, 1, 2, 0).reshape(len(bias), -1), bias)
    return Convolution(product, inputs, outputs, kernel=2, stride=1)


def mix(x: Tensor, history: Tensor, gain: Tensor, taps: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """x plus the depthwise convolution of its norm, and the next history."""
    time = x.shape[1]
    window = torch.cat([history, rms_norm(x, eps) * gain], 1)
    x = x + bias
    for tap in range(KERNEL):
        x = torch.addcmul(x, window[:, tap : tap + time], taps[tap])
    return x, window[:, time:].clone()


class Block(nn.Module):
    """A depthwise convolution and a feed-forward layer, each with its residual."""

    def __init__(self, weights: Weights, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.history_shape = (KERNEL - 1, width)
        self.norm = Norm(weights, f"{name}.norm", width, eps)
        gamma, mixer = weights.floats(f"{name}.gamma", width), f"{name}.mixer.conv.conv.conv"
        self.taps = (weights.floats(f"{mixer}.weight", width, 1, KERNEL)[:, 0].T * gamma).contiguous()
        self.bias = weights.floats(f"{mixer}.bias", width) * gamma
        self.ffn_norm = Norm(weights, f"{name}.ffn_norm", width, eps)
        up = weights.linear(f"{name}.ffn.linear1", EXPANSION * width, width, bias=True)
        down = weights.linear(f"{name}.ffn.linear2", width, EXPANSION * width, bias=True)
        self.ffn = FeedForward(up, down, gated=False)
        self.ffn_gamma = weights.floats(f"{name}.ffn_gamma", width)
        self.mix: Callable[..., tuple[Tensor, Tensor]] = mix  # A Triton kernel may take its place.

    def forward(self, x: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
        x, history = self.mix(x, history, self.norm.gain, self.taps, self.bias, self.norm.eps)
        return torch.addcmul(x, self.ffn(self.ffn_norm(x)), self.ffn_gamma), history


class Codec(nn.Module):
    def __init__(self, layers: Sequence[Convolution | Block]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.blocks = [layer for layer in layers if isinstance(layer, Block)]
        self._shapes = [layer.history_shape for layer in layers]
        self.state_size = sum(map(math.prod, self._shapes))

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """`state` is [rows, state_size]: each layer's history in turn, all zeros at the start."""
        histories, following = state.split(list(map(math.prod, self._shapes)), 1), []
        for layer, history, shape in zip(self.layers, histories, self._shapes, strict=True):
            x, history = layer(x, history.unflatten(1, shape).clone(memory_format=torch.contiguous_format))
            following.append(history.flatten(1))
        return x, torch.cat(following, 1)


def encoder(weights: Weights, name: str, config: CodecConfig) -> Codec:
    """[rows, samples, 1] -> [rows, frames, latent]"""
    layers: list[Convolution | Block] = []
    inputs = 1
    for stage, (stride, depth) in enumerate(zip((1, *config.strides), config.depths, strict=True)):
        width = config.filters << stage
        layers.append(_downward(weights, f"{name}.downsample_layers.{stage}.0.conv.conv", inputs, width, stride))
        layers += [Block(weights, f"{name}.stages.{stage}.{index}", width, config.eps) for index in range(depth)]
        inputs = width
    return Codec([*layers, _downward(weights, f"{name}.head.conv.conv", inputs, config.latent)])


def decoder(weights: Weights, name: str, config: CodecConfig) -> Codec:
    """[rows, frames, latent] -> [rows, samples, 1]"""
    width = config.filters << len(config.strides)
    layers: list[Convolution | Block]
    layers = [_downward(weights, f"{name}.upsample_layers.0.0.conv.conv", config.latent, width)]
    for stage, depth in enumerate(reversed(config.depths)):
        if stage:
            layer = f"{name}.upsample_layers.{stage}.0.convtr.convtr"
            layers.append(_upward(weights, layer, width, width // 2, config.strides[-stage]))
            width //= 2
        layers += [Block(weights, f"{name}.stages.{stage}.{index}", width, config.eps) for index in range(depth)]
    return Codec([*layers, _downward(weights, f"{name}.head.conv.conv", width, 1)])
