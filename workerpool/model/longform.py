"""The parts of the 1.5B and the 7B, and the two ways in which audio enters their language model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from workerpool.model import codec, probes
from workerpool.model.attention import Layout
from workerpool.model.checkpoint import OUTPUT_HEAD
from workerpool.model.diffusion import DiffusionHead
from workerpool.model.language import Embedding, Stack
from workerpool.model.layers import Norm, connector
from workerpool.model.lora import low_rank
from workerpool.model.lora.adapter import ACOUSTIC_CONNECTOR, HEAD, SEMANTIC_CONNECTOR, Adapter
from workerpool.model.lora.variants import RowAdapters, Variants
from workerpool.model.weights import Weights
from workerpool.units import FRAME_SAMPLES

VOICE_LEVEL = 10 ** (-25 / 20)  # RMS


class LongForm(nn.Module):
    def __init__(self, weights: Weights, control_ids: list[int], adapters: Sequence[Adapter] = ()) -> None:
        super().__init__()
        self.config = config = weights.checkpoint.config
        language, hidden, semantic = config.language, config.language.hidden, config.semantic
        assert semantic
        self.embed = Embedding(weights, language)
        self.control_embeddings: Tensor = self.embed(control_ids)  # [4, hidden]
        # Only four tokens can be chosen, so only four rows of the output head are kept.
        self.control_head: Tensor = self.control_embeddings
        if not language.tied:
            rows = weights.take(OUTPUT_HEAD, language.vocabulary, hidden)[control_ids]
            self.control_head = rows.to(weights.placement.device, torch.float32)
        self.scale, self.bias = weights.floats("speech_scaling_factor"), weights.floats("speech_bias_factor")
        self.norm = Norm(weights, "language_model.norm", hidden, language.eps)
        text, latents = probes.text(self.embed), probes.latents(config.acoustic.latent, self.scale, self.bias)
        self.language = weights.part(
            "language model",
            lambda weights: Stack(weights, "language_model", language, language.layers),
            lambda stack: self.norm(probes.run_stack(stack, text)),
            takes_int8=True,
        )
        self.adapters = tuple(adapter.name for adapter in adapters)  # Rows number them from 1; 0 is the base model.
        low_rank.attach(self.language, adapters, weights.placement)

        def head(weights: Weights) -> DiffusionHead:
            return weights.part(
                "diffusion head",
                lambda weights: DiffusionHead(weights, config),
                lambda head: probes.run_head(head, self.norm(probes.run_stack(self.language, text))),
            )

        def connectors(name: str, latent: int) -> Variants[nn.Module]:
            return Variants(name, lambda weights: connector(weights, name, latent, hidden), weights, adapters)

        self.heads = Variants(HEAD, head, weights, adapters)
        self.decoder = weights.part(
            "decoder",
            lambda weights: codec.decoder(weights, "acoustic_tokenizer.decoder", config.decoder),
            lambda decoder: probes.run_codec(decoder, latents),
        )
        self.semantic = weights.part(
            "semantic encoder",
            lambda weights: codec.encoder(weights, "semantic_tokenizer.encoder", semantic),
            lambda encoder: probes.run_codec(encoder, probes.run_codec(self.decoder, latents)),
        )
        # Never quantised, since it runs only once for a voice.
        self.acoustic = codec.encoder(weights, "acoustic_tokenizer.encoder", config.acoustic)
        self.acoustic_connectors = connectors(ACOUSTIC_CONNECTOR, config.acoustic.latent)
        self.semantic_connectors = connectors(SEMANTIC_CONNECTOR, semantic.latent)
        self.state_size = self.decoder.state_size + self.semantic.state_size

    @property
    def head(self) -> DiffusionHead:
        """The base model's."""
        return self.heads.of(0)

    def layers(self, x: Tensor, layout: Layout, kv: Tensor, adapters: Tensor) -> Tensor:
        """The language model, with each row's adapter [rows]. A model that has none never looks at them."""
        y: Tensor = self.language(x, layout, kv, adapters if self.adapters else None)
        return y

    def control_logits(self, hidden: Tensor) -> Tensor:
        return (hidden[:, None] * self.control_head).sum(-1)  # Not a matmul, which a GPU may round to TF32.

    def decode(
        self, latent: Tensor, state: Tensor, adapters: RowAdapters | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """[rows, latent] -> samples [rows, 3200], the language model's next input [rows, hidden], the next state"""
        split = self.decoder.state_size
        samples, decoded = self.decoder((latent / self.scale - self.bias)[:, None], state[:, :split])
        semantic, encoded = self.semantic(samples, state[:, split:])
        embedding = self.acoustic_connectors(adapters, latent) + self.semantic_connectors(adapters, semantic[:, 0])
        return samples[:, :, 0], embedding, torch.cat([decoded, encoded], 1)


class VoiceEncoder:
    """Turns one recording into inputs for the acoustic connector, a piece at a time."""

    def __init__(self, model: LongForm, samples: Tensor) -> None:
        samples = samples * VOICE_LEVEL / (samples.square().mean().sqrt() + 1e-6)
        peak = samples.abs().max()
        self._model, self._samples = model, samples / (peak + 1e-6) if peak > 1 else samples
        self._state = model.scale.new_zeros(1, model.acoustic.state_size)
        self.latents: list[Tensor] = []  # For each piece, [frames, latent].

    @property
    def done(self) -> bool:
        return not len(self._samples)

    def encode(self, frames: int) -> int:
        """Up to so many more frames. Returns how many there were."""
        model, piece = self._model, self._samples[: frames * FRAME_SAMPLES]
        latents, state = model.acoustic(piece.to(model.scale.device)[None, :, None], self._state)
        self.latents.append((latents[0] + model.bias) * model.scale)
        self._samples = self._samples[len(piece) :].clone()  # A view would keep them all in memory.
        self._state = state
        return len(latents[0])
