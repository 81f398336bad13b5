"""The 1.5B and the 7B: the whole script is a prompt, and at each step the model picks a frame or a control token."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from workerpool.engine.families.family import Batch, Family, Piece, to_pcm
from workerpool.engine.families.voice_prefix import VoicePrefixes
from workerpool.engine.kv_cache import KVCache, Lengths
from workerpool.engine.sequence import NEGATIVE, POSITIVE, Limits, Sequence
from workerpool.engine.slots import Slots
from workerpool.messages import Capabilities, Job, Segment
from workerpool.model import attention, prompt
from workerpool.model.attention import Layout, Span
from workerpool.model.longform import LongForm
from workerpool.model.tokenizer import Control, Tokenizer
from workerpool.units import FRAME_SAMPLES

# A turn normally takes one speech_start and one speech_end, but the model may pause within it.
CONTROLS_PER_TURN, SPARE_CONTROLS = 16, 64
SPEAKERS = 4
FEWEST_TOKENS = 32  # In a pass of prefill, which reads the whole branch however few tokens it takes.
NOT_FINITE = -1  # In place of a control token.


class Pieces(NamedTuple):
    """The three parts of a frame, which CUDA graphs can replace. Running one twice changes nothing."""

    language: Piece
    solver: Piece
    codec: Piece
    buckets: tuple[int, ...] = ()  # The only batch sizes that they take, if there are such.
    table_width: int = 0  # Of their block tables, if it is fixed.


class LongFormSequence(Sequence):
    def __init__(self, job: Job, limits: Limits, tokens: list[int], prefix_length: int, latent: int) -> None:
        super().__init__(job, limits, tokens, (prefix_length, 0), latent)
        self._controls, self._most_controls = 0, CONTROLS_PER_TURN * len(job.turns) + SPARE_CONTROLS
        self._marks = [0]  # Frames made at each speech_end.

    @property
    def prompt_lengths(self) -> Lengths:
        return self.prefix_lengths[POSITIVE] + len(self.tokens), 0

    @property
    def next_lengths(self) -> Lengths:
        return max(self.prompt_lengths[POSITIVE], self.lengths[POSITIVE]) + 1, self.lengths[NEGATIVE] + 1

    def lengths_after(self, frames: int) -> Lengths:
        return self.prompt_lengths[POSITIVE] + frames + 2 * len(self.job.turns) + 1, frames + 1

    def follow(self, control: int, pcm: bytes) -> None:
        """The negative branch keeps a step's KV only after a frame, and starts afresh with each speech_start."""
        self.lengths[POSITIVE] += 1
        if control in (Control.FRAME, NOT_FINITE):
            self.lengths[NEGATIVE] += 1
            self.add_frame(pcm if control == Control.FRAME else None)
            return
        self._controls, self.stopped = self._controls + 1, control == Control.END
        if control == Control.SPEECH_START:
            self.lengths[NEGATIVE] = 0
        elif control == Control.SPEECH_END:
            self._marks.append(self.frames)
        self.marks_missing = len(set(self._marks)) <= len(self.job.turns)
        if self._controls >= self._most_controls:  # It has run away without speaking.
            self.max_frames = self.frames

    def segments(self) -> list[Segment]:
        edges = [frames * FRAME_SAMPLES for frames in sorted({*self._marks, self.frames})]
        matched = self.stopped and len(edges) - 1 == len(self.job.turns)
        return [Segment(*span, turn if matched else None) for turn, span in enumerate(itertools.pairwise(edges))]


class LongFormFamily(Family[LongFormSequence]):
    model: LongForm

    def __init__(self, model: LongForm, tokenizer: Tokenizer, cache: KVCache, slots: Slots) -> None:
        language, codecs = model.language, model.decoder.blocks + model.semantic.blocks
        regions = [*language.inputs, *language.outputs, model.head.step, *codecs]
        super().__init__(regions, cache, slots, Limits(model.config.language.context, cache.capacity(branches=2)))
        self.model, self._tokenizer = model, tokenizer
        self.pieces = Pieces(self.language, model.head.step, self.codec)
        self._prefixes = VoicePrefixes(model, tokenizer, cache)
        fixed = len(prompt.prefix_ids(tokenizer, [0] * SPEAKERS) + prompt.closing_ids(tokenizer)) + SPARE_CONTROLS
        self.capabilities = Capabilities(
            context=min(self.limits.context, self.limits.capacity // 2) - fixed,
            speakers=SPEAKERS,
            voices="recordings",
            steps=10,
            cfg_scale=1.3,
            turn_positions=len(prompt.turn_ids(tokenizer, 0, "")) + CONTROLS_PER_TURN,
        )

    def sequence(self, job: Job, tokens: list[int] | None = None) -> LongFormSequence:
        if tokens is None:
            turns = (prompt.turn_ids(self._tokenizer, turn.speaker, turn.text) for turn in job.turns)
            tokens = [*itertools.chain.from_iterable(turns), *prompt.closing_ids(self._tokenizer)]
        prefix_length = len(self._prefixes.ids(job.voices)) if job.voices else 0
        return LongFormSequence(job, self.limits, tokens, prefix_length, self.model.config.acoustic.latent)

    def first_input(self, sequence: LongFormSequence) -> Tensor:
        return self.model.control_embeddings[Control.SPEECH_START]

    def prefill(self, sequences: list[LongFormSequence], tokens: int) -> tuple[list[LongFormSequence], float]:
        first = sequences[0]
        if first.blocks and first.blocks.prefix and not first.blocks.prefix.filled:
            return [first], self._prefixes.fill(first.blocks.prefix, first.job.voices, tokens)
        spans: dict[LongFormSequence, Span] = {}
        ids: list[int] = []
        work = 0.0
        for sequence in sequences:
            done = sequence.lengths[POSITIVE] - sequence.prefix_lengths[POSITIVE]  # Below 0 until it has its prefix.
            cost = self.model.config.language.token_cost(sequence.lengths[POSITIVE])
            if done >= 0 and (count := max(int((tokens - work) / cost), 0 if ids else min(tokens, FEWEST_TOKENS))) > 0:
                piece = sequence.tokens[done : done + count]
                ids, work, spans[sequence] = ids + piece, work + cost * len(piece), sequence.span(POSITIVE, len(piece))
        if spans:
            kv = self.cache.kv
            self.model.language(self.model.embed(ids), attention.for_spans(list(spans.values()), kv), kv)
        for sequence, span in spans.items():
            sequence.lengths[POSITIVE] += span.rows
        return list(spans), work

    def frame(self, sequences: list[LongFormSequence]) -> None:
        pieces, slots = self.pieces, self.slots
        padding = next((size - len(sequences) for size in pieces.buckets if size >= len(sequences)), 0)
        batch = Batch.of(sequences, slots, padding)
        spans = [sequence.span(branch) for sequence in sequences for branch in (POSITIVE, NEGATIVE)]
        spans += [Span([self.cache.scratch_block], 0)] * 2 * padding

        hidden, control = pieces.language(batch.slots, *attention.upload(spans, self.cache.kv, pieces.table_width))
        latent = batch.denoise(self.model.head, hidden, pieces.solver)
        output, inputs, state = pieces.codec(batch.slots, latent, control)
        slots.codec_state.index_copy_(0, torch.where(control == Control.FRAME, batch.slots, slots.scratch), state)
        slots.inputs.index_copy_(0, batch.slots, inputs)

        for sequence, row in zip(sequences, output.cpu().numpy(), strict=False):  # The one copy to the host.
            sequence.follow(int(row[0]), row[1:].tobytes())
            if row[0] == Control.SPEECH_END:
                slots.codec_state[sequence.slot] = 0

    def audio(self, sequences: list[LongFormSequence]) -> list[bytes | None]:
        """The next step needs a frame's samples, so `frame` has made them already."""
        return [sequence.pending[0] for sequence in sequences]

    def language(
        self, slots: Tensor, positions: Tensor, tables: Tensor, lay_out: Callable[..., Layout] = attention.for_rows
    ) -> tuple[Tensor, Tensor]:
        """Both branches take the same input, in one pass. -> hidden [rows, 2, hidden], control [rows]"""
        x, kv = self.slots.inputs[slots].repeat_interleave(2, 0), self.cache.kv
        hidden = self.model.norm(self.model.language(x, lay_out(positions, tables, kv), kv)).unflatten(0, (-1, 2))
        logits = self.model.control_logits(hidden[:, POSITIVE])
        return hidden, torch.where(logits.isfinite().all(1), logits.argmax(1), NOT_FINITE)

    def codec(self, slots: Tensor, latent: Tensor, control: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """-> each row's control token and PCM [rows, 1 + samples], its next input, and its codec's state"""
        samples, embedding, state = self.model.decode(latent, self.slots.codec_state.index_select(0, slots))
        framed = control == Control.FRAME
        inputs = torch.where(framed[:, None], embedding, self.model.control_embeddings[control])
        control = torch.where(framed & ~samples.isfinite().all(1), NOT_FINITE, control)
        return torch.cat([control[:, None].to(torch.int16), to_pcm(samples)], 1), inputs, state
