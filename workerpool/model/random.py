"""`--model random` and `random-realtime`: the full-size architectures on seeded random weights, for capacity tests.

Neither ever ends. The first always chooses another frame: channel 0 of the residual stream is positive on entry, no
layer writes to it, and the frame token's (tied) embedding is by far the largest in that channel. The second's end
classifier gives a constant below zero.
"""

import hashlib
import math
import re
import zlib

import safetensors.torch
import torch
from torch import Tensor

from workerpool.messages import Voice
from workerpool.model.checkpoint import END_CLASSIFIER
from workerpool.model.config import CodecConfig, Config, HeadConfig, LanguageConfig
from workerpool.model.tokenizer import Control, Tokenizer

_STRIDES, _DEPTHS = (2, 2, 4, 5, 5, 8), (3, 3, 3, 3, 3, 3, 8)
FULL_SIZE = Config(
    language=LanguageConfig(151_936, 1536, 8960, 28, 12, 2, 128, 65_536, 1e6, 1e-6, tied=True),
    head=HeadConfig(layers=4, ffn=4608, eps=1e-5),
    acoustic=CodecConfig(32, _STRIDES, _DEPTHS, 64, 1e-5),
    decoder=CodecConfig(32, _STRIDES, _DEPTHS, 64, 1e-5),
    semantic=CodecConfig(32, _STRIDES, _DEPTHS, 128, 1e-5),
    dtype=torch.bfloat16,
)
FULL_SIZE_REALTIME = Config(
    language=LanguageConfig(151_936, 896, 4864, 24, 14, 2, 64, 8192, 1e6, 1e-6, tied=False),
    head=HeadConfig(layers=4, ffn=2688, eps=1e-5),
    acoustic=FULL_SIZE.acoustic,
    decoder=FULL_SIZE.decoder,
    semantic=None,
    dtype=torch.bfloat16,
    lower_layers=4,
)
RANDOM_MODELS = {"random": FULL_SIZE, "random-realtime": FULL_SIZE_REALTIME}
# Qwen2.5's own ids.
CONTROL_IDS = {Control.END: 151_643, Control.SPEECH_START: 151_652, Control.SPEECH_END: 151_653, Control.FRAME: 151_654}
CARRIER = 2.0  # What every input embedding holds in channel 0.
DRAWS = 2**22  # Tensors are cut from this many numbers, since drawing billions would take a minute.
_GAINS = {"o_proj": 0.2, "mlp.down_proj": 0.2, "connector.fc2": 0.5, "prediction_head": 0.7, "decoder.head": 0.02}


def random_tokenizer() -> Tokenizer:
    """A token for each word or mark, about what the real one gives for English."""

    def encode(text: str) -> list[int]:
        return [zlib.crc32(piece.encode()) % 50_000 for piece in re.findall(r" ?[A-Za-z]{1,8}| ?.\n?|\n", text)]

    return Tokenizer(encode, [CONTROL_IDS[control] for control in Control])


def random_voice(config: Config) -> Voice:
    """A voice prompt for the Realtime model, about as long as the official ones."""
    language, upper_layers = config.language, config.language.layers - config.lower_layers
    sizes = {"lower": (config.lower_layers, 100), "positive": (upper_layers, 250), "negative": (upper_layers, 1)}
    shapes: dict[str, tuple[int, ...]] = {"negative_hidden": (language.hidden,)}
    for name, (layers, positions) in sizes.items():
        shapes[name] = layers, 2, positions, language.kv_heads, language.head_size
    generator = torch.Generator().manual_seed(0)
    data = safetensors.torch.save({name: torch.randn(shape, generator=generator) for name, shape in shapes.items()})
    return Voice("noise", hashlib.sha256(data).hexdigest(), data, sizes["positive"][1], bundled=True)


class RandomCheckpoint:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.parameters = 1_017_626_724 if config.is_realtime else 2_704_021_987
        self.identity = f"random {config}"
        self._draws = torch.randn(DRAWS, generator=torch.Generator().manual_seed(0))

    def digest(self) -> str:
        return "random-realtime" if self.config.is_realtime else "random"

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        mean, spread = self._distribution(name, shape)
        size = math.prod(shape)
        # An odd period keeps the rows of a large tensor different.
        draws = self._draws.roll(zlib.crc32(name.encode()) % DRAWS)[: min(size, DRAWS - 3)]
        tensor = (mean + spread * draws).to(self.config.dtype).repeat(-(-size // len(draws)))[:size].view(shape)
        if name.endswith("embed_tokens.weight"):
            tensor[:, 0] = CARRIER
            tensor[CONTROL_IDS[Control.FRAME], 0] = 8 * CARRIER
        elif re.search(r"o_proj|mlp\.down_proj|connector\.fc2", name):
            tensor[0] = CARRIER if name.endswith("bias") else 0
        return tensor

    def unused(self) -> list[str]:
        return []

    @staticmethod
    def _distribution(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
        gain = next((gain for part, gain in _GAINS.items() if part in name), 1.0)
        if name.startswith(f"{END_CLASSIFIER}.fc2"):
            return (-10 if name.endswith("bias") else 0), 0
        if not shape:
            return (0.2 if "scaling" in name else -0.05), 0
        if name.endswith(("bias", "embed_tokens.weight")):
            return 0, 0.02 * gain
        if len(shape) == 1:
            return (0.2 if name.endswith("gamma") else 1), 0.05
        return 0, gain / math.sqrt(2 * shape[0] if "convtr" in name else math.prod(shape[1:]))
