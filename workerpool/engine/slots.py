"""The state of fixed size that each sequence keeps on the device: its next input, and its codec's histories."""

import torch
from torch import Tensor

SavedSlot = tuple[Tensor, Tensor]


class Slots:
    def __init__(self, count: int, hidden: int, state_size: int, device: torch.device) -> None:
        self.free = list(range(count))
        self.scratch = count  # An extra slot, for the writes of padding rows and of rows that make no frame.
        self.inputs = torch.zeros(count + 1, hidden, device=device)
        self.codec_state = torch.zeros(count + 1, state_size, device=device)

    def take(self, first_input: Tensor) -> int:
        self.inputs[self.free[-1]] = first_input
        return self.free.pop()

    def release(self, slot: int) -> None:
        """Zeroed, so that not even a NaN reaches its next owner."""
        self.inputs[slot] = self.codec_state[slot] = 0
        self.free.append(slot)

    def save(self, slot: int) -> SavedSlot:
        """Release a slot, and return what it held, in the host's memory."""
        saved = self.inputs[slot].to("cpu", copy=True), self.codec_state[slot].to("cpu", copy=True)
        self.release(slot)
        return saved

    def restore(self, saved: SavedSlot) -> int:
        slot = self.take(saved[0])
        self.codec_state[slot] = saved[1]
        return slot
