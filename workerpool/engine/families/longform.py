"""The 1.5B and the 7B: the whole script is a prompt, and at each step the model picks a frame or a control token."""

import itertools

import numpy as np
import torch
from torch import Tensor

from workerpool.engine.families.family import Batch, Family, Piece, to_pcm
from workerpool.engine.families.voice_prefix import VoicePrefixes
from workerpool.engine.kv_cache import KVCache, Lengths
from workerpool.engine.program import Array, Program, Shape
from workerpool.engine.sequence import NEGATIVE, POSITIVE, Limits, Sequence
from workerpool.engine.slots import Slots
from workerpool.messages import Capabilities, Job, Segment
from workerpool.model import attention, prompt
from workerpool.model.attention import Paged
from workerpool.model.longform import LongForm
from workerpool.model.lora.variants import RowAdapters
from workerpool.model.tokenizer import Control, Tokenizer
from workerpool.units import FRAME_SAMPLES

# A turn normally takes one speech_start and one speech_end, but the model may pause within it.
CONTROLS_PER_TURN, SPARE_CONTROLS = 16, 64
SPEAKERS = 4
FEWEST_TOKENS = 32  # In a pass of prefill, which reads the whole branch however few tokens it takes.
NOT_FINITE = -1  # In place of a control token.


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
        regions = [*language.inputs, *language.outputs, *(head.step for head in model.heads.parts), *codecs]
        super().__init__(regions, cache, slots, Limits(model.config.language.context, cache.capacity(branches=2)))
        self.model, self._tokenizer = model, tokenizer
        self.prefill_program: Program[Piece] = Program(self._prefill_inputs, self._prefill, cache.kv.device)
        self._prefixes = VoicePrefixes(model, tokenizer, cache)
        around_voices = len(prompt.prefix_ids(tokenizer, [1] * SPEAKERS)) - SPEAKERS
        fixed = around_voices + len(prompt.closing_ids(tokenizer)) + SPARE_CONTROLS
        self.capabilities = Capabilities(
            context=min(self.limits.context, self.limits.capacity // 2) - fixed,
            speakers=SPEAKERS,
            voices="recordings",
            steps=10,
            cfg_scale=1.3,
            turn_positions=len(prompt.turn_ids(tokenizer, 0, "")) + CONTROLS_PER_TURN,
            adapters=model.adapters,
        )

    def sequence(self, job: Job, tokens: list[int] | None = None) -> LongFormSequence:
        if tokens is None:
            turns = (prompt.turn_ids(self._tokenizer, turn.speaker, turn.text) for turn in job.turns)
            tokens = [*itertools.chain.from_iterable(turns), *prompt.closing_ids(self._tokenizer)]
        prefix_length = len(self._prefixes.ids(job.voices)) if job.voices else 0
        sequence = LongFormSequence(job, self.limits, tokens, prefix_length, self.model.config.acoustic.latent)
        sequence.adapter = 1 + self.model.adapters.index(job.lora) if job.lora else 0
        return sequence

    def first_input(self, sequence: LongFormSequence) -> Tensor:
        return self.model.control_embeddings[Control.SPEECH_START]

    def prefill(self, sequences: list[LongFormSequence], tokens: int) -> tuple[list[LongFormSequence], float]:
        first = sequences[0]
        if first.blocks and first.blocks.prefix and not first.blocks.prefix.filled:
            return [first], self._prefixes.fill(first.blocks.prefix, first.job.voices, first.adapter, tokens)
        pieces: dict[LongFormSequence, Piece] = {}
        work = 0.0
        for sequence in sequences:
            done = sequence.lengths[POSITIVE] - sequence.prefix_lengths[POSITIVE]  # Below 0 until it has its prefix.
            cost = self.model.config.language.token_cost(sequence.lengths[POSITIVE])
            least = 0 if pieces else min(tokens, FEWEST_TOKENS)
            if done >= 0 and (count := max(int((tokens - work) / cost), least)) > 0:
                ids = sequence.tokens[done : done + count]
                pieces[sequence] = Piece(ids, sequence.span(POSITIVE, len(ids)), sequence.adapter)
                work += cost * len(ids)
        if spans := [piece.span for piece in pieces.values()]:
            width = max(span.blocks(self.cache.block_size) for span in spans)
            self.prefill_program.run(list(pieces.values()), Shape(0, sum(span.rows for span in spans), width, 0), None)
        for sequence, piece in pieces.items():
            sequence.lengths[POSITIVE] += len(piece.ids)
        return list(pieces), work

    def follow(self, sequence: LongFormSequence, row: Array) -> None:
        sequence.follow(int(row[0]), row[1:].tobytes())

    def audio(self, sequences: list[LongFormSequence]) -> list[bytes | None]:
        """The next step needs a frame's samples, so they are made already."""
        return [sequence.pending[0] for sequence in sequences]

    def _prefill_inputs(self, pieces: list[Piece], shape: Shape) -> list[Array]:
        ids = [token for piece in pieces for token in piece.ids]
        adapters = [piece.adapter for piece in pieces for _ in piece.ids]
        where = attention.arrays([piece.span for piece in pieces], self.cache.kv, shape.tokens, shape.width)
        return [_padded(ids, shape.tokens), _padded(adapters, shape.tokens), *where]

    def _prefill(self, shape: Shape, paged: Paged | None, *inputs: Tensor) -> Tensor:
        (ids, adapters, positions, tables), model, kv = inputs, self.model, self.cache.kv
        y = model.layers(model.embed(ids), attention.for_rows(positions, tables, kv, paged), kv, adapters)
        return y[:1].clone()  # Nothing needs it, and a graph keeps its result.

    def _frame_inputs(self, sequences: list[LongFormSequence], shape: Shape) -> list[Array]:
        spans = [sequence.span(branch) for sequence in sequences for branch in (POSITIVE, NEGATIVE)]
        where = attention.arrays(spans, self.cache.kv, 2 * shape.rows, shape.width)
        adapters = [sequence.adapter for sequence in sequences for _ in (POSITIVE, NEGATIVE)]
        return [*self._batch_inputs(sequences, shape), _padded(adapters, 2 * shape.rows), *where]

    def _frame(self, shape: Shape, paged: Paged | None, *inputs: Tensor) -> Tensor:
        """-> each row's control token and PCM: [rows, 1 + samples]"""
        (*fields, by_branch, positions, tables), model, slots, kv = inputs, self.model, self.slots, self.cache.kv
        batch, adapters = Batch(*fields), RowAdapters(by_branch[::2], in_graph=paged is not None)
        x = slots.inputs.index_select(0, batch.slots).repeat_interleave(2, 0)  # Both branches take the same input.
        layout = attention.for_rows(positions, tables, kv, paged)
        hidden = model.norm(model.layers(x, layout, kv, by_branch)).unflatten(0, (-1, 2))
        logits = model.control_logits(hidden[:, POSITIVE])
        control = torch.where(logits.isfinite().all(1), logits.argmax(1), NOT_FINITE)

        latent = model.heads(adapters, *batch.head_inputs(hidden))
        samples, embedding, state = model.decode(latent, slots.codec_state.index_select(0, batch.slots), adapters)
        framed, ended = control == Control.FRAME, control == Control.SPEECH_END
        following = torch.where(framed[:, None], embedding, model.control_embeddings[control])
        control = torch.where(framed & ~samples.isfinite().all(1), NOT_FINITE, control)
        result = torch.cat([control[:, None].to(torch.int16), to_pcm(samples)], 1)

        # The codec goes on after a frame, starts afresh after a speech_end, and otherwise stays as it was.
        changed = torch.where(framed | ended, batch.slots, slots.scratch)
        slots.codec_state.index_copy_(0, changed, state.masked_fill_(ended[:, None], 0))
        slots.inputs.index_copy_(0, batch.slots, following)
        return result


def _padded(values: list[int], size: int) -> Array:
    return np.array(values + [0] * (size - len(values)), np.int64)
