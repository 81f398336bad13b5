"""Voices are encoded once, and their prompt prefix is read once, both a piece at a time and keyed by content."""

from collections import OrderedDict
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from workerpool.engine.generations import Generation, voice_frames
from workerpool.messages import Voice
from workerpool.model.attention import Span
from workerpool.model.vibevoice import Histories, VibeVoice, level_voice
from workerpool.units import FRAME_SAMPLES

MOST_VOICE_FRAMES = 16  # At a time; a frame's activations are large.


class Encoding:
    """One voice on its way to embeddings."""

    def __init__(self, model: VibeVoice, voice: Voice) -> None:
        self.unread = voice_frames(voice)
        self.embeddings: list[Tensor] = []
        self._model = model
        self._samples = level_voice(torch.frombuffer(bytearray(voice.samples), dtype=torch.float32))
        self._histories: Histories | None = None

    def read(self, frames: int) -> int:
        frames = min(frames, self.unread, MOST_VOICE_FRAMES)
        piece = self._samples[: frames * FRAME_SAMPLES].to(self._model.device)
        embeddings, self._histories = self._model.listen(piece, self._histories)
        self.embeddings.append(embeddings)
        self._samples, self.unread = self._samples[len(piece) :], self.unread - frames
        if not self.unread:
            self._samples, self._histories = torch.empty(0), None
        return frames


class Prefix:
    """The KV of everything above the text. Requests that arrive while it is being read share the work."""

    def __init__(self, model: VibeVoice, ids: list[int], frame_id: int, encodings: list[Encoding]) -> None:
        self.ids = ids
        self.kv = model.language.new_kv(0)  # Its memory is taken when reading begins, not while a request waits.
        self._model, self._frame_id, self._encodings = model, frame_id, encodings
        self._done = 0

    @property
    def unread(self) -> int:
        return len(self.ids) - self._done + sum(encoding.unread for encoding in set(self._encodings))

    @property
    def begun(self) -> bool:
        return self._done > 0

    @property
    def unencoded(self) -> Encoding | None:
        return next((encoding for encoding in self._encodings if encoding.unread), None)

    def read(self, tokens: int) -> int:
        """Once no voice is unencoded."""
        language = self._model.language
        if not self.begun:
            self.kv = language.new_kv(len(self.ids))
        inputs = language.embed(self.ids)
        voices = [piece for encoding in self._encodings for piece in encoding.embeddings]
        inputs[torch.tensor(self.ids) == self._frame_id] = torch.cat(voices)
        piece = inputs[self._done : self._done + tokens]
        language.prefill(piece, [Span(0, self._done, len(piece))], self.kv)
        self._done += len(piece)
        return len(piece)


class PrefixCache:
    """Keeps the most recently used prefixes, up to `places` positions. A voice lasts while a prefix holds it."""

    def __init__(self, model: VibeVoice, frame_id: int, places: int) -> None:
        self.hits = self.misses = 0
        self._model, self._frame_id, self._places = model, frame_id, places
        self._recent: OrderedDict[tuple[str, ...], Prefix] = OrderedDict()
        self._encodings: WeakValueDictionary[str, Encoding] = WeakValueDictionary()

    def get(self, generation: Generation) -> Prefix:
        key = tuple(voice.digest for voice in generation.voices)
        if prefix := self._recent.pop(key, None):
            self.hits += 1
        else:
            self.misses += 1
            prefix = Prefix(self._model, generation.prefix, self._frame_id, list(map(self._encode, generation.voices)))
        self._recent[key] = prefix
        while sum(len(kept.ids) for kept in self._recent.values()) > self._places:
            self._recent.popitem(last=False)
        return prefix

    def _encode(self, voice: Voice) -> Encoding:
        encoding = self._encodings.get(voice.digest) or Encoding(self._model, voice)
        self._encodings[voice.digest] = encoding
        return encoding
