"""The parts of VibeVoice-Realtime. Text passes through both stacks, and speech through the upper one alone."""

from torch import Tensor, nn

from workerpool.model import codec, probes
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
        self.scale, self.bias = weights.floats("speech_scaling_factor"), weights.floats("speech_bias_factor")
        self.norm = Norm(weights, "tts_language_model.norm", hidden, language.eps)
        self.speech_type, self.text_type = weights.floats("tts_input_types.weight", 2, hidden)
        text, latents = probes.text(self.embed), probes.latents(config.acoustic.latent, self.scale, self.bias)

        def hidden_states(upper: Stack) -> Tensor:
            states: Tensor = self.norm(probes.run_stack(upper, probes.run_stack(self.lower, text) + self.text_type))
            return states

        self.lower = weights.part(
            "lower language model",
            lambda weights: Stack(weights, "language_model", language, config.lower_layers),
            lambda stack: probes.run_stack(stack, text),
            takes_int8=True,
        )
        self.upper = weights.part(
            "upper language model",
            lambda weights: Stack(weights, "tts_language_model", language, language.layers - config.lower_layers),
            hidden_states,
            takes_int8=True,
        )
        self.head = weights.part(
            "diffusion head",
            lambda weights: DiffusionHead(weights, config),
            lambda head: probes.run_head(head, hidden_states(self.upper)),
        )
        self.decoder = weights.part(
            "decoder",
            lambda weights: codec.decoder(weights, "acoustic_tokenizer.decoder", config.decoder),
            lambda decoder: probes.run_codec(decoder, latents),
        )
        self.end_classifier = nn.Sequential(
            weights.linear(f"{END_CLASSIFIER}.fc1", hidden, hidden, bias=True),
            nn.ReLU(),
            weights.linear(f"{END_CLASSIFIER}.fc2", 1, hidden, bias=True),
        )
        self.acoustic_connector = connector(weights, "acoustic_connector", config.acoustic.latent, hidden)
        self.state_size = self.decoder.state_size

    def text_inputs(self, ids: Tensor, layout: Layout, kv: Tensor) -> Tensor:
        """The upper stack's inputs for text: [tokens, hidden]."""
        inputs: Tensor = self.lower(self.embed(ids), layout, kv) + self.text_type
        return inputs

    def speech_inputs(self, latent: Tensor) -> Tensor:
        """The upper stack's inputs for frames: [rows, latent] -> [rows, hidden]."""
        inputs: Tensor = self.acoustic_connector(latent) + self.speech_type
        return inputs

    def decode(self, latents: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, frames, latent] -> samples [rows, frames * 3200], and the next state"""
        samples, following = self.decoder(latents / self.scale - self.bias, state)
        return samples[:, :, 0], following
