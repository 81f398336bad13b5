"""The parts of the 1.5B and the 7B, and the two ways in which audio enters their language model."""

import torch
from torch import Tensor, nn

from workerpool.model import codec
from workerpool.model.checkpoint import OUTPUT_HEAD
from workerpool.model.diffusion import DiffusionHead
from workerpool.model.language import Embedding, Stack
from workerpool.model.layers import Norm, connector
from workerpool.model.weights import Weights

VOICE_LEVEL = 10 ** (-25 / 20)  # RMS
Histories = list[Tensor]


class LongForm(nn.Module):
    def __init__(self, weights: Weights, control_ids: list[int]) -> None:
        super().__init__()
        self.config = config = weights.checkpoint.config
        language, hidden = config.language, config.language.hidden
        assert config.semantic
        self.embed = Embedding(weights, language)
        self.control_embeddings = self.embed(control_ids)  # [4, hidden]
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

    def encode_voice(self, samples: Tensor, histories: Histories | None) -> tuple[Tensor, Histories]:
        """The next piece of a voice [samples] -> embeddings [frames, hidden]. Only the last may end mid-frame."""
        histories = histories or [samples.new_zeros(1, *shape) for shape in self.acoustic.history_shapes]
        latents, histories = self.acoustic(samples[None, :, None], histories)
        return self.acoustic_connector((latents[0] + self.bias) * self.scale), histories

    def decode(self, latent: Tensor, histories: Histories) -> tuple[Tensor, Tensor, Histories]:
        """[rows, latent] -> samples [rows, 3200], and the language model's next input [rows, hidden]."""
        split = len(self.decoder.layers)
        samples, decoded = self.decoder((latent / self.scale - self.bias)[:, None], histories[:split])
        semantic, encoded = self.semantic(samples, histories[split:])
        embedding = self.acoustic_connector(latent) + self.semantic_connector(semantic[:, 0])
        return samples[:, :, 0], embedding, decoded + encoded


def level_voice(samples: Tensor) -> Tensor:
    samples = samples * VOICE_LEVEL / (samples.square().mean().sqrt() + 1e-6)
    peak = samples.abs().max()
    return samples / (peak + 1e-6) if peak > 1 else samples
