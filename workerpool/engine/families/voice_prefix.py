"""Fills a long-form model's prefix a piece at a time: first its recordings are encoded, and then it is prefilled."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from workerpool.engine.kv_cache import KVCache, Prefix
from workerpool.engine.sequence import POSITIVE
from workerpool.messages import Voice
from workerpool.model import attention, prompt
from workerpool.model.longform import LongForm, VoiceEncoder
from workerpool.model.tokenizer import Control, Tokenizer

MOST_FRAMES = 16  # Of a recording at a time, since a frame's activations are large.
TOKENS_PER_FRAME = 2  # Encoding a frame takes about as long as prefilling so many tokens.


@dataclass
class _Progress:
    recordings: list[VoiceEncoder]
    tokens: int = 0  # Prefilled so far.


class VoicePrefixes:
    def __init__(self, model: LongForm, tokenizer: Tokenizer, cache: KVCache) -> None:
        self._model, self._tokenizer, self._cache = model, tokenizer, cache
        # A recording stays encoded while any prefix with it is cached, ready for other voices and adapters.
        self._progress: WeakKeyDictionary[Prefix, _Progress] = WeakKeyDictionary()
        self._recordings: WeakValueDictionary[str, VoiceEncoder] = WeakValueDictionary()

    def ids(self, voices: list[Voice]) -> list[int]:
        return prompt.prefix_ids(self._tokenizer, [voice.positions for voice in voices])

    def fill(self, prefix: Prefix, voices: list[Voice], adapter: int, tokens: int) -> int:
        """Work for as long as so many tokens take. Returns the work done, in tokens."""
        if prefix not in self._progress:
            self._progress[prefix] = _Progress([self._recording(voice) for voice in voices if voice.positions])
        progress, kv = self._progress[prefix], self._cache.kv
        for recording in progress.recordings:
            if not recording.done:
                return TOKENS_PER_FRAME * recording.encode(min(MOST_FRAMES, max(1, tokens // TOKENS_PER_FRAME)))
        ids = self.ids(voices)
        inputs = self._model.embed(ids)
        is_frame = torch.tensor(ids) == self._tokenizer.control_ids[Control.FRAME]
        if latents := [piece for recording in progress.recordings for piece in recording.latents]:
            inputs[is_frame] = torch.cat(list(map(self._model.acoustic_connectors.of(adapter), latents)))
        piece = inputs[progress.tokens : progress.tokens + tokens]
        span = attention.Span(prefix.tables[POSITIVE], progress.tokens, len(piece))
        adapters = torch.full([len(piece)], adapter, device=kv.device)
        self._model.layers(piece, attention.for_spans([span], kv), kv, adapters)
        progress.tokens += len(piece)
        prefix.filled = progress.tokens == len(ids)
        return len(piece)

    def _recording(self, voice: Voice) -> VoiceEncoder:
        if not (recording := self._recordings.get(voice.digest)):
            samples = torch.frombuffer(bytearray(voice.data), dtype=torch.float32)
            recording = self._recordings[voice.digest] = VoiceEncoder(self._model, samples)
        return recording
