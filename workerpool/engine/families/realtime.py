"""VibeVoice-Realtime: a voice is a prefilled prompt, and five tokens of text go in before every six frames."""

import functools
import re
from collections.abc import Callable

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from workerpool.engine.families.family import Batch, Family, to_pcm
from workerpool.engine.kv_cache import KVCache, Lengths
from workerpool.engine.program import Array, Shape
from workerpool.engine.sequence import NEGATIVE, POSITIVE, Limits, Sequence
from workerpool.engine.slots import Slots
from workerpool.messages import Capabilities, Job, PromptShape, Segment, Voice
from workerpool.model import attention
from workerpool.model.attention import Paged, Span
from workerpool.model.realtime import Realtime
from workerpool.model.tokenizer import Tokenizer
from workerpool.units import FRAME_SAMPLES

LOWER = 2  # The third branch, which holds the lower stack's KV.
BRANCHES = "positive", "negative", "lower"  # By their names in a voice prompt.
WINDOW_TOKENS, WINDOW_FRAMES = 5, 6
# The decoder reads its weights once for all the frames that it is given. Past so many, arithmetic is all that counts.
DECODED_AT_ONCE, MOST_PENDING = 24, 6
ENDS, NOT_FINITE = 1, 2  # The bits of a frame's decision.

# No token spans the space before a word, so the text up to there keeps its tokens whatever follows.
_SETTLED = re.compile(r".*\S(?= +\S)", re.DOTALL)


class RealtimeSequence(Sequence):
    def __init__(
        self, job: Job, limits: Limits, encode: Callable[[str], list[int]], prefix_lengths: Lengths, latent: int
    ) -> None:
        super().__init__(job, limits, [], prefix_lengths, latent)
        self.final, self.fed = False, 0  # Whether all its text has arrived, and how many tokens have gone in.
        self._encode, self.text, self._unsettled = encode, "", ""

    def append(self, text: str, final: bool) -> None:
        """However the text is divided, its tokens are those of `text.strip() + "\\n"`."""
        self.text += text
        text = self._unsettled + text if self.tokens else (self._unsettled + text).lstrip()
        if final:
            settled, self._unsettled = text.rstrip() + "\n", ""
        else:
            end = found.end() if (found := _SETTLED.match(text)) else 0
            settled, self._unsettled = text[:end], text[end:]
        self.tokens += self._encode(settled)
        self.final = final

    @property
    def window(self) -> list[int]:
        """The text that goes in before its next frame."""
        return [] if self.frames % WINDOW_FRAMES else self.tokens[self.fed : self.fed + WINDOW_TOKENS]

    @property
    def needs_text(self) -> bool:
        """Only the last window may be short, or the audio would depend on when the text came."""
        return not self.final and self.frames % WINDOW_FRAMES == 0 and len(self.window) < WINDOW_TOKENS

    @property
    def prompt_lengths(self) -> Lengths:
        return self.prefix_lengths

    @property
    def next_lengths(self) -> Lengths:
        return self._lengths_with(self.fed + WINDOW_TOKENS, self.frames)

    def lengths_after(self, frames: int) -> Lengths:
        fed = min(len(self.tokens), WINDOW_TOKENS * (frames // WINDOW_FRAMES + 1))
        return self._lengths_with(fed + WINDOW_TOKENS, frames)

    def follow(self, frame: object, ends: bool) -> None:
        """The classifier judged the frame before this one. It counts only if all the text had gone in by then."""
        if ends and self.final and self.fed == len(self.tokens):
            self.stopped = True
            return
        self.fed += len(self.window)
        self.lengths = list(self._lengths_with(self.fed, self.frames))
        self.add_frame(frame)

    def segments(self) -> list[Segment]:
        return [Segment(0, self.frames * FRAME_SAMPLES, 0 if self.stopped else None)]

    def _lengths_with(self, tokens: int, frames: int) -> Lengths:
        positive, negative, lower = self.prefix_lengths
        return positive + tokens + frames, negative + frames, lower + tokens


class RealtimeFamily(Family[RealtimeSequence]):
    """Where frames run beside the host, each is decoded at once. Elsewhere its latent waits for `audio`."""

    model: Realtime
    tokens_with_frame = WINDOW_TOKENS

    def __init__(
        self, model: Realtime, tokenizer: Tokenizer, cache: KVCache, slots: Slots, own_voice: Voice | None
    ) -> None:
        config, language = model.config, model.config.language
        halves = [half for stack in (model.lower, model.upper) for half in (*stack.inputs, *stack.outputs)]
        regions = [*halves, model.head.step, *model.decoder.blocks]
        super().__init__(regions, cache, slots, Limits(language.context, cache.capacity(len(BRANCHES))))
        self.model, self._tokenizer = model, tokenizer
        upper_layers = language.layers - config.lower_layers
        self.capabilities = Capabilities(
            # A token or a frame takes a position in the positive branch, and one in another.
            context=min(language.context, self.limits.capacity // 2) - 2 * WINDOW_TOKENS,
            speakers=1,
            voices="prompts",
            steps=5,
            cfg_scale=1.5,
            frames_per_byte=WINDOW_FRAMES / WINDOW_TOKENS,  # It cannot end before its text is in.
            takes_pieces=True,
            prompt_shape=PromptShape(
                config.lower_layers, upper_layers, language.kv_heads, language.head_size, language.hidden
            ),
            own_voice=own_voice,
        )

    def sequence(self, job: Job, tokens: list[int] | None = None) -> RealtimeSequence:
        lengths = tuple(_prompt(job.voices[0])[name].shape[2] if job.voices else 0 for name in BRANCHES)
        latent = self.model.config.acoustic.latent
        sequence = RealtimeSequence(job, self.limits, self._tokenizer.encode, lengths, latent)
        if tokens is None:
            [turn] = job.turns
            sequence.append(turn.text, job.final)
        else:
            sequence.tokens, sequence.final = tokens, True
        return sequence

    def first_input(self, sequence: RealtimeSequence) -> Tensor:
        """The negative branch has no input before the first frame, so the slot holds its hidden state instead."""
        voices = sequence.job.voices
        return _prompt(voices[0])["negative_hidden"] if voices else torch.ones_like(self.model.text_type)

    def prefill(self, sequences: list[RealtimeSequence], tokens: int) -> tuple[list[RealtimeSequence], float]:
        """Copy one voice in. Text goes in with the frames."""
        first = sequences[0]
        assert first.blocks and first.blocks.prefix
        for table, name in zip(first.blocks.prefix.tables, BRANCHES, strict=True):
            self.cache.write(table, _prompt(first.job.voices[0])[name])
        first.blocks.prefix.filled = True
        return [first], first.prefill_left

    def follow(self, sequence: RealtimeSequence, row: Array) -> None:
        decision = int(row[0])
        frame = (None if decision & NOT_FINITE else row[1:].tobytes()) if self.is_async else row[1:]
        sequence.follow(frame, ends=bool(decision & ENDS))

    def audio(self, sequences: list[RealtimeSequence]) -> list[bytes | None]:
        if self.is_async:
            return [sequence.pending[0] for sequence in sequences]
        device = self.cache.kv.device
        latents = torch.from_numpy(np.array([sequence.pending for sequence in sequences])).to(device)
        slots = torch.tensor([sequence.slot for sequence in sequences], device=device)
        samples, state = self.model.decode(latents, self.slots.codec_state.index_select(0, slots))
        pcm, finite = to_pcm(samples).cpu().numpy(), samples.isfinite().all(1).tolist()
        self.slots.codec_state.index_copy_(0, slots, state)
        return [row.tobytes() if is_finite else None for row, is_finite in zip(pcm, finite, strict=True)]

    def most_pending(self, rows: int) -> int:
        return 1 if self.is_async else max(1, min(MOST_PENDING, DECODED_AT_ONCE // rows))

    def _frame_tokens(self, sequences: list[RealtimeSequence]) -> int:
        return sum(len(sequence.window) for sequence in sequences)

    def _frame_inputs(self, sequences: list[RealtimeSequence], shape: Shape) -> list[Array]:
        kv, rows = self.cache.kv, 2 * shape.rows + shape.tokens
        ids = [token for sequence in sequences for token in sequence.window]
        lower = [sequence.span(LOWER, len(sequence.window)) for sequence in sequences]
        upper, sources, picks = _plan_rows(sequences, shape.rows)
        return [
            *self._batch_inputs(sequences, shape),
            np.array(ids + [0] * (shape.tokens - len(ids)), np.int64),
            np.array(sources + [0] * (rows - len(sources)), np.int64),
            np.array(picks + [(0, 0, 0)] * (shape.rows - len(picks)), np.int64),
            *attention.arrays(lower, kv, shape.tokens, shape.width),
            *attention.arrays(upper, kv, rows, shape.width),
        ]

    def _frame(self, shape: Shape, paged: Paged | None, *inputs: Tensor) -> Tensor:
        """One pass of the upper stack takes each sequence's last frame in both branches, and then its window."""
        *fields, ids, sources, picks, lower_positions, lower_tables, positions, tables = inputs
        batch, model, slots, kv = Batch(*fields), self.model, self.slots, self.cache.kv
        x = held = slots.inputs.index_select(0, batch.slots)
        if shape.tokens:
            lower = attention.for_rows(lower_positions, lower_tables, kv, paged)
            x = torch.cat([held, model.text_inputs(ids, lower, kv)])
        hidden = model.norm(model.upper(x[sources], attention.for_rows(positions, tables, kv, paged), kv))
        picked = torch.cat([held, hidden])[picks]  # [rows, 3, hidden]

        latents = model.head(*batch.head_inputs(picked[:, :2]))
        decision, following = ENDS * (model.end_classifier(picked[:, 2]) > 0), model.speech_inputs(latents)
        if self.is_async:
            samples, state = model.decode(latents[:, None], slots.codec_state.index_select(0, batch.slots))
            decision = decision + NOT_FINITE * ~samples.isfinite().all(1, keepdim=True)
            result = torch.cat([decision.to(torch.int16), to_pcm(samples)], 1)
            slots.codec_state.index_copy_(0, batch.slots, state)
        else:
            result = torch.cat([decision.float(), latents], 1)
        slots.inputs.index_copy_(0, batch.slots, following)
        return result


def _plan_rows(
    sequences: list[RealtimeSequence], slots: int
) -> tuple[list[Span], list[int], list[tuple[int, int, int]]]:
    """The upper stack's spans; each row's input; and for each sequence, the three hidden states that it needs.

    Inputs are numbered slots first, then text. Hidden states are numbered slots first, then the pass's rows. The three
    are the positive branch's last, the negative branch's last, and the one that the end classifier judges.
    """
    spans: list[Span] = []
    sources: list[int] = []
    picks, text = [], slots
    for index, sequence in enumerate(sequences):
        frame_rows, text_rows, first = int(sequence.frames > 0), len(sequence.window), slots + len(sources)
        spans += [sequence.span(NEGATIVE, frame_rows), sequence.span(POSITIVE, frame_rows + text_rows)]
        sources += [*[index] * 2 * frame_rows, *range(text, text + text_rows)]
        text += text_rows
        positive, negative = slots + len(sources) - 1, first if frame_rows else index
        picks.append((positive, negative, first + frame_rows))  # The classifier judges the positive span's first row.
    return spans, sources, picks


@functools.lru_cache(maxsize=2)
def _prompt(voice: Voice) -> dict[str, Tensor]:
    return safetensors.torch.load(voice.data)
