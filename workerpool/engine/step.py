"""One frame for a batch: gather the rows' slots, run three pieces that never wait for the host, scatter back."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workerpool.model import attention
from workerpool.model.attention import Attention, Span
from workerpool.model.tokenizer import Control
from workerpool.model.vibevoice import VibeVoice

NOT_FINITE = -1  # In place of a control token.
Piece = Callable[..., tuple[Tensor, ...]]


class Row(NamedTuple):
    slot: int
    positive: Span
    negative: Span
    cfg_scale: float
    steps: int
    noise: Tensor  # [latent], on the host


class Pieces(NamedTuple):
    language: Piece | None  # None where the fused attention does not take the card or the type.
    solver: Piece
    codec: Piece
    buckets: Sequence[int]  # The only batch sizes that they take.


class Step:
    def __init__(self, model: VibeVoice, slots: int, places: int) -> None:
        self.model = model
        # One more of each, for the writes of padding and of rows that make no frame.
        self.scratch_slot, self.scratch_place = slots, places
        self.kv = model.language.new_kv(places + 1)
        self.inputs = torch.zeros(slots + 1, model.config.language.hidden, device=model.device)
        sizes = [math.prod(shape) for shape in model.history_shapes]
        self.codec_state = torch.zeros(slots + 1, sum(sizes), device=model.device)
        parts = zip(self.codec_state.split(sizes, 1), model.history_shapes, strict=True)
        self.histories = [part.unflatten(1, shape) for part, shape in parts]
        self.captured: Pieces | None = None

    def begin(self, slot: int) -> None:
        """Leave nothing of the slot's last owner, not even a NaN. KV needs no clearing: none is read unwritten."""
        self.inputs[slot] = self.model.language.control_embeddings[Control.SPEECH_START]
        self.silence(slot)

    def silence(self, slot: int) -> None:
        self.codec_state[slot] = 0

    def wait(self) -> None:
        """Until the device has done all that it was given."""
        if self.model.device.type != "cpu":
            torch.accelerator.synchronize()

    def run(self, rows: Sequence[Row]) -> tuple[list[int], NDArray[np.int16]]:
        """Each row's control token, and its samples, which mean something only after Control.FRAME."""
        padded = self.pad(rows)
        slots, starts, pasts, steps, cfg_scale, noise = self.upload(padded)
        if self.captured and self.captured.language:
            hidden, control = self.captured.language(slots, starts, pasts)
        else:
            spans = [span for row in padded for span in (row.positive, row.negative)]
            hidden, control = self.language(slots, starts, pasts, attention.stepwise(spans, self.kv))
        solver = self.captured.solver if self.captured else self.model.head.step
        latent = self.model.head(noise, hidden, cfg_scale, steps, max(row.steps for row in rows), solver)
        (output,) = (self.captured.codec if self.captured else self.codec)(slots, latent, control)
        result = output[: len(rows)].cpu().numpy()  # The one copy to the host.
        return result[:, 0].tolist(), result[:, 1:]

    def pad(self, rows: Sequence[Row]) -> list[Row]:
        size = next(size for size in self.captured.buckets if size >= len(rows)) if self.captured else len(rows)
        nowhere = Span(self.scratch_place, 0)
        return [*rows, *[Row(self.scratch_slot, nowhere, nowhere, 0.0, 1, rows[0].noise)] * (size - len(rows))]

    def upload(self, rows: Sequence[Row]) -> tuple[Tensor, ...]:
        """slots [rows]; starts and pasts [2 * rows], the branches side by side; steps, cfg_scale, noise."""
        integers = [
            (r.slot, r.steps, r.positive.start, r.negative.start, r.positive.past, r.negative.past) for r in rows
        ]
        table = torch.tensor(integers).to(self.model.device)
        cfg_scale = torch.tensor([row.cfg_scale for row in rows], dtype=torch.float32).to(self.model.device)
        noise = torch.stack([row.noise for row in rows]).to(self.model.device)
        return table[:, 0], table[:, 2:4].flatten(), table[:, 4:].flatten(), table[:, 1], cfg_scale, noise

    def language(
        self, slots: Tensor, starts: Tensor, pasts: Tensor, attend: Attention | None = None
    ) -> tuple[Tensor, Tensor]:
        """Both branches read the same input in one pass. The host keeps the negative one's KV only after a frame."""
        language = self.model.language
        attend = attend or attention.fused(starts, pasts + 1, language.config.context)
        hidden = language(self.inputs[slots].repeat_interleave(2, 0), pasts, starts + pasts, self.kv, attend)
        hidden = hidden.unflatten(0, (-1, 2))  # [rows, 2, hidden]
        logits = language.control_logits(hidden[:, 0])
        return hidden, torch.where(logits.isfinite().all(1), logits.argmax(1), NOT_FINITE)

    def codec(self, slots: Tensor, latent: Tensor, control: Tensor) -> tuple[Tensor]:
        """-> [rows, 1 + samples] in 16 bits, each row's control token first."""
        samples, embedding, histories = self.model.speak(latent, [history[slots] for history in self.histories])
        framed = control == Control.FRAME
        inputs = torch.where(framed[:, None], embedding, self.model.language.control_embeddings[control])
        control = torch.where(framed & ~samples.isfinite().all(1), NOT_FINITE, control)
        pcm = (samples * 32768).round().clamp(-32768, 32767)
        output = torch.cat([control[:, None].to(torch.int16), pcm.to(torch.int16)], 1)
        targets = torch.where(framed, slots, self.scratch_slot)
        state = torch.cat([history.flatten(1) for history in histories], 1)
        # State changes last, so a step that ran out of memory can be run again in halves.
        self.inputs.index_copy_(0, slots, inputs)
        self.codec_state.index_copy_(0, targets, state)
        return (output,)
