"""The diffusion head's and the connectors' adapters. Trainers replace those parts whole, so each gets a copy."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from workerpool.model.checkpoint import Checkpoint
from workerpool.model.lora.adapter import ACOUSTIC_CONNECTOR, HEAD, SEMANTIC_CONNECTOR, Adapter, Merged
from workerpool.model.placement import Placement
from workerpool.model.solver import TRAINING_STEPS
from workerpool.model.weights import Weights

Part = TypeVar("Part", bound=nn.Module)


class RowAdapters(NamedTuple):
    numbers: Tensor  # [rows]. 0 is the base model.
    in_graph: bool  # Whether the step may be captured, so that the host must not read them.


class Variants(nn.Module, Generic[Part]):
    """One part of the model: the base's, and that of each adapter that changes it."""

    def __init__(
        self, name: str, build: Callable[[Weights], Part], weights: Weights, adapters: Sequence[Adapter]
    ) -> None:
        super().__init__()
        self.parts, self._indices = [build(weights)], [0]
        for adapter in adapters:
            self._indices.append(len(self.parts) if adapter.changes(name) else 0)
            if adapter.changes(name):
                self.parts.append(build(weights.of(Merged(weights.checkpoint, adapter))))
        self.registered = nn.ModuleList(self.parts)  # So that `modules` finds them.
        self._on_device = torch.tensor(self._indices, device=weights.placement.device)

    def of(self, adapter: int) -> Part:
        return self.parts[self._indices[adapter]]

    def forward(self, adapters: RowAdapters | None, *arguments: Tensor) -> Tensor:
        """Each row by its own adapter's part. The tensors' first dimension is the rows, and so is the result's."""
        if adapters is None or len(self.parts) == 1:
            return cast(Tensor, self.parts[0](*arguments))
        indices = self._on_device[adapters.numbers]
        if adapters.in_graph:  # Sizes are fixed there, so every part takes every row.
            y: Tensor = self.parts[0](*arguments)
            for index, part in enumerate(self.parts[1:], 1):
                y = torch.where(indices[:, None] == index, part(*arguments), y)
            return y
        results = [
            self.parts[index](*(each[indices == index] for each in arguments))
            for index in sorted(set(indices.tolist()))
        ]
        return torch.cat(results)[indices.argsort(stable=True).argsort()]  # Back in the rows' order.


def copies_bytes(checkpoint: Checkpoint, adapters: Sequence[Adapter], placement: Placement) -> int:
    """The memory of the adapters' own heads and connectors, counted as unquantised."""
    config, total = checkpoint.config, 0
    hidden, head, latent = config.language.hidden, config.head, config.acoustic.latent
    widths = {
        HEAD: (3 * head.layers + 3) * hidden + 3 * head.layers * head.ffn + 2 * latent,
        ACOUSTIC_CONNECTOR: hidden + latent,
        SEMANTIC_CONNECTOR: hidden + (config.semantic.latent if config.semantic else 0),
    }
    for adapter in adapters:
        format = placement.format.suited_to(Merged(checkpoint, adapter).dtype, 1024, 1024)
        total += sum(format.packed_bytes(width, hidden) for part, width in widths.items() if adapter.changes(part))
        total += adapter.changes(HEAD) * TRAINING_STEPS * hidden * 4  # Its embeddings of the timesteps.
    return total
