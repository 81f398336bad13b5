"""The model's shapes, read from a config.json in either layout."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch

from workerpool.errors import SetupError
from workerpool.units import FRAME_SAMPLES

Json = dict[str, Any]


@dataclass(frozen=True)
class CodecConfig:
    """In an encoder's order, from samples to latents; a decoder runs it backwards."""

    filters: int
    strides: tuple[int, ...]
    depths: tuple[int, ...]
    latent: int
    eps: float

    @classmethod
    def microsoft(cls, config: Json, side: str = "encoder") -> Self:
        depths = _depths(config["encoder_depths"])
        if side == "decoder" and config.get("decoder_depths"):
            depths = _depths(config["decoder_depths"])[::-1]
        ratios = config.get(f"{side}_ratios") or config["encoder_ratios"]
        filters = config[f"{side}_n_filters"]
        return cls(filters, tuple(ratios[::-1]), depths, config["vae_dim"], config["layernorm_eps"])

    @classmethod
    def transformers(cls, config: Json) -> Self:
        strides, depths = tuple(config["downsampling_ratios"]), tuple(config["depths"])
        return cls(config["num_filters"], strides, depths, config["hidden_size"], config["rms_norm_eps"])


@dataclass(frozen=True)
class LanguageConfig:
    vocabulary: int
    hidden: int
    ffn: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    rope_theta: float
    eps: float
    tied: bool

    @property
    def layer_weights(self) -> int:
        """In one layer's products."""
        return self.hidden * (2 * (self.heads + self.kv_heads) * self.head_size + 3 * self.ffn)

    def token_cost(self, position: int) -> float:
        """Of prefilling a token there, where the first costs 1. Attention runs at about half the products' rate."""
        return 1 + 2 * (2 * self.heads * self.head_size * position) / self.layer_weights

    @classmethod
    def qwen2(cls, config: Json, *, tied: bool) -> Self:
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if rope.get("rope_type", rope.get("type", "default")) != "default" or config.get("use_sliding_window"):
            raise SetupError("config.json asks for scaled RoPE or a sliding window, which VibeVoice does not use")
        return cls(
            vocabulary=config["vocab_size"],
            hidden=config["hidden_size"],
            ffn=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            kv_heads=config["num_key_value_heads"],
            head_size=config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
            context=config["max_position_embeddings"],
            rope_theta=rope.get("rope_theta") or config["rope_theta"],
            eps=config["rms_norm_eps"],
            tied=tied,
        )


@dataclass(frozen=True)
class HeadConfig:
    layers: int
    ffn: int
    eps: float


@dataclass(frozen=True)
class Config:
    language: LanguageConfig
    head: HeadConfig
    acoustic: CodecConfig
    decoder: CodecConfig
    semantic: CodecConfig | None  # The Realtime model has none.
    dtype: torch.dtype  # What the weights were trained in.
    transformers_layout: bool = False
    lower_layers: int = 0  # Of the Realtime model's language layers, the first ones, which read only text.

    @property
    def is_realtime(self) -> bool:
        return self.semantic is None

    @property
    def kv_layers(self) -> int:
        """Of its deepest stack, and so of a block of KV."""
        return max(self.lower_layers, self.language.layers - self.lower_layers)

    @classmethod
    def parse(cls, config: Json) -> Self:
        try:
            parsed = cls._transformers(config) if "text_config" in config else cls._microsoft(config)
        except KeyError as error:
            raise SetupError(f"config.json has no {error}, so this is not a VibeVoice speech model") from None
        if any(math.prod(codec.strides) != FRAME_SAMPLES for codec in (parsed.acoustic, parsed.decoder)):
            raise SetupError(f"config.json describes a codec whose frame is not {FRAME_SAMPLES} samples")
        return parsed

    @classmethod
    def _microsoft(cls, config: Json) -> Self:
        language, head = config["decoder_config"], config["diffusion_head_config"]
        tied = language.get("tie_word_embeddings", config.get("tie_word_embeddings", False))
        realtime = config.get("model_type") == "vibevoice_streaming"
        return cls(
            LanguageConfig.qwen2(language, tied=tied),
            HeadConfig(head["head_layers"], int(head["head_ffn_ratio"] * head["hidden_size"]), head["rms_norm_eps"]),
            CodecConfig.microsoft(config["acoustic_tokenizer_config"]),
            CodecConfig.microsoft(config["acoustic_tokenizer_config"], "decoder"),
            None if realtime else CodecConfig.microsoft(config["semantic_tokenizer_config"]),
            _dtype(config) or _dtype(language) or torch.float32,
            lower_layers=language["num_hidden_layers"] - config["tts_backbone_num_hidden_layers"] if realtime else 0,
        )

    @classmethod
    def _transformers(cls, config: Json) -> Self:
        language, head = config["text_config"], config["diffusion_head_config"]
        tied = config.get("tie_word_embeddings", language.get("tie_word_embeddings", False))
        acoustic = CodecConfig.transformers(config["audio_config"])
        return cls(
            LanguageConfig.qwen2(language, tied=tied),
            HeadConfig(head["num_hidden_layers"], head["intermediate_size"], head["rms_norm_eps"]),
            acoustic,
            acoustic,
            CodecConfig.transformers(config["semantic_model_config"]),
            _dtype(config) or _dtype(language) or torch.float32,
            transformers_layout=True,
        )


def _depths(depths: str | list[int]) -> tuple[int, ...]:
    return tuple(map(int, depths.split("-") if isinstance(depths, str) else depths))


def _dtype(config: Json) -> torch.dtype | None:
    types = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
    return types.get(config.get("dtype") or config.get("torch_dtype") or "")
