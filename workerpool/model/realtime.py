"""The parts of VibeVoice-Realtime. Text passes through both stacks, and speech through the upper one alone."""

from collections.abc import Sequence

from torch import Tensor, nn

from workerpool.model import codec
from workerpool.model.attention import Layout
from workerpool.model.checkpoint import END_CLASSIFIER
from workerpool.model.diffusion import DiffusionHead
from workerpool.model.language import Embedding, Stack
from workerpool.model.layers import Norm, connector
from workerpool.model.weights import Weights


class Realtime(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.config = config = weights.checkpoint.config
        language, hidden = config.language, config.language.hidden
        self.embed = Embedding(weights, language)
        self.lower = Stack(weights, "language_model", language, config.lower_layers)
        self.upper = Stack(weights, "tts_language_model", language, language.layers - config.lower_layers)
        self.norm = Norm(weights, "tts_language_model.norm", hidden, language.eps)
        self.speech_type, self.text_type = weights.floats("tts_input_types.weight", 2, hidden)
        self.end_classifier = nn.Sequential(
            weights.linear(f"{END_CLASSIFIER}.fc1", hidden, hidden, bias=True),
            nn.ReLU(),
            weights.linear(f"{END_CLASSIFIER}.fc2", 1, hidden, bias=True),
        )
        self.head = DiffusionHead(weights, config)
        self.decoder = codec.decoder(weights, "acoustic_tokenizer.decoder", config.decoder)
        self.acoustic_connector = connector(weights, "acoustic_connector", config.acoustic.latent, hidden)
        self.scale, self.bias = weights.floats("speech_scaling_factor"), weights.floats("speech_bias_factor")
        self.history_shapes = self.decoder.history_shapes

    def text_inputs(self, ids: Sequence[int], layout: Layout, kv: Tensor) -> Tensor:
        """The upper stack's inputs for text: [tokens, hidden]."""
        inputs: Tensor = self.lower(self.embed(ids), layout, kv) + self.text_type
        return inputs

    def speech_inputs(self, latent: Tensor) -> Tensor:
        """The upper stack's inputs for frames: [rows, latent] -> [rows, hidden]."""
        inputs: Tensor = self.acoustic_connector(latent) + self.speech_type
        return inputs

    def decode(self, latents: Tensor, histories: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """[rows, frames, latent] -> samples [rows, frames * 3200]"""
        samples, following = self.decoder(latents / self.scale - self.bias, histories)
        return samples[:, :, 0], following
