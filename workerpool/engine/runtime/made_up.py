"""Sequences that no caller asked for, to warm up on, to time and to compare fast paths on."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from workerpool.engine.families.family import Family
from workerpool.engine.scheduling import admission
from workerpool.engine.sequence import Sequence
from workerpool.messages import Job

LIVE_FRAMES, LIVE_TOKENS = 6, 5  # That a live sequence has made, and that it takes with its next frame if any.
SPARE_POSITIONS = 24  # That a live sequence has blocks for, past its length.


@contextlib.contextmanager
def made_up(family: Family[Any], count: int, tokens: int, steps: int) -> Iterator[list[Sequence]]:
    """Sequences with no voice and so many tokens of text, each with its slot and blocks.

    They take the adapters in turn, and every third the stochastic solver, so that a comparison covers those too.
    """
    sequences, loras = [], (*family.capabilities.adapters, None)
    for n in range(count):
        job = Job(id=n, turns=[], voices=[], seed=n, cfg_scale=1.3, steps=steps, max_frames=64, required_frames=1)
        job = msgspec.structs.replace(job, lora=loras[n % len(loras)], solver="sde" if n % 3 == 2 else "ode")
        sequences.append(sequence := family.sequence(job, [(n + at) % 100 for at in range(tokens)]))
        sequence.slot = family.slots.take(family.first_input(sequence))
    admission.admit(sequences, family.cache, now=0)
    try:
        yield sequences
    finally:
        for sequence in sequences:
            family.slots.release(sequence.slot)
            if sequence.blocks:
                family.cache.free(sequence.blocks)


@contextlib.contextmanager
def live(family: Family[Any], lengths: list[int], steps: int) -> Iterator[list[Sequence]]:
    """In the middle of speech: about so many positions of random KV, and random state in slots that are out of order.

    One that the cache has no room for is made shorter.
    """
    cache, slots = family.cache, family.slots
    generator = torch.Generator(cache.kv.device).manual_seed(0)
    with made_up(family, len(lengths), LIVE_TOKENS, steps) as sequences:
        taken = sorted((sequence.slot for sequence in sequences), reverse=True)
        for sequence, length, slot in zip(sequences, lengths, taken[::2] + taken[1::2], strict=True):
            sequence.slot, sequence.frames = slot, LIVE_FRAMES
            while not _lengthen(sequence, length, family) and length:
                length //= 2
            assert sequence.blocks
            for block in sequence.blocks.owned:
                cache.kv[:, :, block].normal_(generator=generator)
            slots.inputs[slot].normal_(generator=generator)
            slots.codec_state[slot].normal_(std=0.1, generator=generator)
        yield sequences


def _lengthen(sequence: Sequence, length: int, family: Family[Any]) -> bool:
    """Each further branch is a third as long as the one before."""
    assert sequence.blocks
    sequence.prefix_lengths = tuple(length // 3**branch for branch in range(len(sequence.lengths)))
    sequence.lengths = list(map(max, sequence.prefix_lengths, sequence.prompt_lengths))
    return family.cache.grow(sequence.blocks, tuple(each + SPARE_POSITIONS for each in sequence.lengths))


def make_audio(family: Family[Any], sequences: list[Sequence], frames: int) -> None:
    """So many frames, decoded at once and thrown away."""
    for _ in range(frames):
        family.frame(sequences)
    if speaking := [sequence for sequence in sequences if len(sequence.pending) == frames]:
        family.audio(speaking)
    for sequence in sequences:
        sequence.pending.clear()
