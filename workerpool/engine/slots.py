"""The state of fixed size that each sequence keeps on the device: its next input, and its codec's histories."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


class Slots:
    def __init__(self, count: int, hidden: int, history_shapes: list[tuple[int, int]], device: torch.device) -> None:
        self.free = list(range(count))
        self.scratch = count  # One more, for the writes of padding rows and of rows that make no frame.
        self.inputs = torch.zeros(count + 1, hidden, device=device)
        sizes = [math.prod(shape) for shape in history_shapes]
        self.codec_state = torch.zeros(count + 1, sum(sizes), device=device)
        parts = zip(self.codec_state.split(sizes, 1), history_shapes, strict=True)
        self._histories = [part.unflatten(1, shape) for part, shape in parts]

    def take(self, first_input: Tensor) -> int:
        """The front sends no more jobs than there are slots."""
        self.inputs[self.free[-1]] = first_input
        return self.free.pop()

    def release(self, slot: int) -> None:
        """Zeroed, so that not even a NaN reaches its next owner."""
        self.inputs[slot] = self.codec_state[slot] = 0
        self.free.append(slot)

    def histories(self, slots: Tensor) -> list[Tensor]:
        """For each layer of the codec: [rows, time, channels]."""
        return [history[slots] for history in self._histories]

    @staticmethod
    def as_state(histories: Sequence[Tensor]) -> Tensor:
        """Rows of `codec_state`."""
        return torch.cat([history.flatten(1) for history in histories], 1)
