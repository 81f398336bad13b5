"""The parts of the 1.5B and the 7B, and the two ways in which audio enters their language model."""

import torch
from torch import Tensor, nn

from workerpool.model import codec
from workerpool.model.checkpoint import OUTPUT_HEAD
from workerpool.model.diffusion import DiffusionHead
from workerpool.model.language import Embedding, Stack
from workerpool.model.layers import Norm, connector
from workerpool.model.weights import Weights
from workerpool.units import FRAME_SAMPLES

VOICE_LEVEL = 10 ** (-25 / 20)  # RMS
Histories = list[Tensor]


class LongForm(nn.Module):
    def __init__(self, weights: Weights, control_ids: list[int]) -> None:
        super().__init__()
        self.config = config = weights.checkpoint.config
        language, hidden = config.language, config.language.hidden
        assert config.semantic
        self.embed = Embedding(weights, language)
        self.control_embeddings: Tensor = self.embed(control_ids)  # [4, hidden]
        # Only four tokens can be chosen, so only four rows of the output head are kept.
        self.control_head: Tensor = self.control_embeddings
        if not language.tied:
            rows = weights.take(OUTPUT_HEAD, language.vocabulary, hidden)[control_ids]
            self.control_head = rows.to(weights.placement.device, torch.float32)
        self.language = Stack(weights, "language_model", language, language.layers)
        self.norm = Norm(weights, "language_model.norm", hidden, language.eps)
        self.head = DiffusionHead(weights, config)
        self.acoustic = codec.encoder(weights, "acoustic_tokenizer.encoder", config.acoustic)
        self.decoder = codec.decoder(weights, "acoustic_tokenizer.decoder", config.decoder)
        self.semantic = codec.encoder(weights, "semantic_tokenizer.encoder", config.semantic)
        self.acoustic_connector = connector(weights, "acoustic_connector", config.acoustic.latent, hidden)
        self.semantic_connector = connector(weights, "semantic_connector", config.semantic.latent, hidden)
        self.scale, self.bias = weights.floats("speech_scaling_factor"), weights.floats("speech_bias_factor")
        self.history_shapes = self.decoder.history_shapes + self.semantic.history_shapes  # Those that `decode` takes.

    def control_logits(self, hidden: Tensor) -> Tensor:
        return (hidden[:, None] * self.control_head).sum(-1)  # Not a matmul, which a GPU may round to TF32.

    def decode(self, latent: Tensor, histories: Histories) -> tuple[Tensor, Tensor, Histories]:
        """[rows, latent] -> samples [rows, 3200], and the language model's next input [rows, hidden]."""
        split = len(self.decoder.layers)
        samples, decoded = self.decoder((latent / self.scale - self.bias)[:, None], histories[:split])
        semantic, encoded = self.semantic(samples, histories[split:])
        embedding = self.acoustic_connector(latent) + self.semantic_connector(semantic[:, 0])
        return samples[:, :, 0], embedding, decoded + encoded


class VoiceEncoder:
    """Turns one recording into inputs for the language model, a piece at a time."""

    def __init__(self, model: LongForm, samples: Tensor) -> None:
        samples = samples * VOICE_LEVEL / (samples.square().mean().sqrt() + 1e-6)
        peak = samples.abs().max()
        self._model, self._samples = model, samples / (peak + 1e-6) if peak > 1 else samples
        self._histories = [model.scale.new_zeros(1, *shape) for shape in model.acoustic.history_shapes]
        self.embeddings: list[Tensor] = []  # For each piece, [frames, hidden].

    @property
    def done(self) -> bool:
        return not len(self._samples)

    def encode(self, frames: int) -> int:
        """Up to so many more frames. Returns how many there were."""
        model, piece = self._model, self._samples[: frames * FRAME_SAMPLES]
        latents, histories = model.acoustic(piece.to(model.scale.device)[None, :, None], self._histories)
        self.embeddings.append(model.acoustic_connector((latents[0] + model.bias) * model.scale))
        self._samples = self._samples[len(piece) :].clone()  # A view would keep them all in memory.
        self._histories = [] if self.done else histories
        return len(latents[0])
