"""PEFT's adapter_config.json: each layer's rank and scale, and a refusal of every option that we do not implement."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Self

import msgspec

from workerpool.errors import SetupError
from workerpool.model.checkpoint import read_json

Rank = Annotated[int, msgspec.Meta(ge=1)]
Alpha = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]  # Python's JSON allows NaN and Infinity.

# They describe the training, or choose layers, which the saved tensors show anyway.
_WITHOUT_EFFECT = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout"),
    *("eva_config", "runtime_config"),
    *("megatron_core", "qalora_group_size"),  # Each has a value even when its feature is off.
}
# Other initialisations, such as PiSSA and LoftQ, also change the base model's weights.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
_OFF: tuple[object, ...] = (None, False, {}, [])  # So an option of a later PEFT is refused only when it is in use.


class PeftConfig(msgspec.Struct):
    """The defaults are PEFT's."""

    r: Rank = 8
    lora_alpha: Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, Alpha] | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_file():
            raise SetupError(f"{path} is missing, and holds the adapter's scale; copy it from the training's output")
        options = read_json(path)
        for name, value in options.items():
            if name not in (*cls.__struct_fields__, *_WITHOUT_EFFECT) and value not in _ALLOWED.get(name, _OFF):
                raise SetupError(
                    f"{path} sets {name} to {value!r:.80}, which is not implemented here. "
                    "Merge the adapter into its model with PEFT, and serve that with --model"
                )
        try:
            config = msgspec.convert(options, cls)
            for pattern in (*(config.rank_pattern or ()), *(config.alpha_pattern or ())):
                re.compile(pattern)
        except (msgspec.ValidationError, re.error) as error:
            raise SetupError(f"{path} has a bad value: {error}") from None
        return config

    def rank(self, module: str) -> int:
        return int(_for_module(module, self.rank_pattern, self.r))

    def scale(self, module: str) -> float:
        alpha, rank = _for_module(module, self.alpha_pattern, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _for_module(module: str, patterns: Mapping[str, float] | None, default: float) -> float:
    """The first pattern that matches the end of its name."""
    return next((value for end, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({end})", module)), default)
