"""The parts of VibeVoice, and the two places where audio enters the language model."""

import logging

from torch import Tensor, nn

from workerpool.model import codec
from workerpool.model.diffusion import DiffusionHead
from workerpool.model.language import LanguageModel
from workerpool.model.layers import connector
from workerpool.model.weights import Weights

log = logging.getLogger("workerpool")

VOICE_LEVEL = 10 ** (-25 / 20)  # RMS
Histories = list[Tensor]


class VibeVoice(nn.Module):
    def __init__(self, weights: Weights, control_ids: list[int]) -> None:
        super().__init__()
        self.config = config = weights.checkpoint.config
        self.device, hidden = weights.placement.device, config.language.hidden
        self.is_exact = weights.placement.is_exact
        self.language = LanguageModel(weights, config.language, control_ids)
        self.head = DiffusionHead(weights, config)
        self.acoustic = codec.encoder(weights, "acoustic_tokenizer.encoder", config.acoustic)
        self.decoder = codec.decoder(weights, "acoustic_tokenizer.decoder", config.decoder)
        self.semantic = codec.encoder(weights, "semantic_tokenizer.encoder", config.semantic)
        self.acoustic_connector = connector(weights, "acoustic_connector", config.acoustic.latent, hidden)
        self.semantic_connector = connector(weights, "semantic_connector", config.semantic.latent, hidden)
        self.scale, self.bias = weights.floats("speech_scaling_factor"), weights.floats("speech_bias_factor")
        if unused := weights.checkpoint.unused():
            log.warning("%d of the checkpoint's tensors are not used, such as %s", len(unused), unused[0])

    def listen(self, samples: Tensor, histories: Histories | None) -> tuple[Tensor, Histories]:
        """The next piece of a voice [samples] -> embeddings [frames, hidden]. Only the last may end mid-frame."""
        histories = histories or [samples.new_zeros(1, *shape) for shape in self.acoustic.history_shapes]
        latents, histories = self.acoustic(samples[None, :, None], histories)
        return self.acoustic_connector((latents[0] + self.bias) * self.scale), histories

    def speak(self, latent: Tensor, histories: Histories) -> tuple[Tensor, Tensor, Histories]:
        """[rows, latent] -> samples [rows, 3200], and the language model's next input [rows, hidden]."""
        split = len(self.decoder.layers)
        samples, decoded = self.decoder((latent / self.scale - self.bias)[:, None], histories[:split])
        semantic, encoded = self.semantic(samples, histories[split:])
        embedding = self.acoustic_connector(latent) + self.semantic_connector(semantic[:, 0])
        return samples[:, :, 0], embedding, decoded + encoded

    @property
    def history_shapes(self) -> list[tuple[int, int]]:
        """Of the histories that `speak` carries from frame to frame."""
        return self.decoder.history_shapes + self.semantic.history_shapes


def level_voice(samples: Tensor) -> Tensor:
    samples = samples * VOICE_LEVEL / (samples.square().mean().sqrt() + 1e-6)
    peak = samples.abs().max()
    return samples / (peak + 1e-6) if peak > 1 else samples
