"""Each part of the engine's model beside its reference, one step from the same inputs, in a batch and alone."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from workerpool.engine.check.reference import PlainLinear
from workerpool.engine.check.scores import LEAST, arithmetic, decibels, least_for, name_of, worst_db
from workerpool.engine.families.family import Family
from workerpool.findings import Part
from workerpool.model import attention, probes
from workerpool.model.attention import Span
from workerpool.model.codec import Codec
from workerpool.model.diffusion import DiffusionHead
from workerpool.model.formats import Linear
from workerpool.model.language import Stack
from workerpool.model.longform import LongForm
from workerpool.model.realtime import Realtime
from workerpool.model.solver import SOLVERS, schedule_number

TOKENS = 40  # Of a prompt.
LONGEST = 2100  # Positions of a branch, which is enough for attention to be split along its keys.
PRODUCT_ROWS = (1, 2, 7, 16, 70)  # A kernel is chosen by its number of rows.
STEPS = (10, 5, 1, 2, 10, 3)  # Of the diffusion head, for each row.
BATCH_AND_ALONE = slice(None), slice(1)


class Comparison:
    def __init__(self, family: Family[Any], reference: LongForm | Realtime) -> None:
        self._family, self._reference, self._kv = family, reference, family.cache.kv
        self._device, self._random = self._kv.device, torch.Generator().manual_seed(0)
        size = family.cache.block_size
        longest = min(LONGEST, family.limits.context - 1, (family.cache.blocks - 10) * size)  # The rest take 9.
        self._lengths = [min(length, longest) for length in (longest, 0, 1, 5, size - 1, size, 2 * size + 3)]

    def parts(self) -> Iterator[Part]:
        """It overwrites the engine's KV, so the engine must be idle."""
        model, plain = self._family.model, self._reference
        yield from self._products()
        yield from self._attention()
        text = probes.text(plain.embed, TOKENS)
        if isinstance(model, LongForm) and isinstance(plain, LongForm):
            part, hidden = self._stack("language model", model.language, plain.language, text)
        else:
            assert isinstance(model, Realtime) and isinstance(plain, Realtime)
            part, lower = self._stack("lower language model", model.lower, plain.lower, text)
            yield part
            part, hidden = self._stack("upper language model", model.upper, plain.upper, lower + plain.text_type)
        yield part
        yield self._head("diffusion head", model.head, plain.head, hidden := plain.norm(hidden))
        if isinstance(model, LongForm) and isinstance(plain, LongForm):
            for number, name in enumerate(model.adapters, 1):
                if (own := model.heads.of(number)) is not model.head:
                    yield self._head(f"diffusion head of {name}", own, plain.heads.of(number), hidden)

        # The long-form decoder is given one frame at a time, and the Realtime one several.
        latents = self._noise(3, 2 if isinstance(plain, LongForm) else 3, plain.config.acoustic.latent)
        part, samples = self._codec("decoder", model.decoder, plain.decoder, latents / plain.scale - plain.bias, 1)
        yield part
        if isinstance(model, LongForm) and isinstance(plain, LongForm):
            frame = samples.shape[1] // 2
            yield self._codec("semantic encoder", model.semantic, plain.semantic, samples, frame)[0]
            # A recording ends within a frame.
            yield self._codec("voice encoder", model.acoustic, plain.acoustic, samples[:1, :-123], frame)[0]

    def _products(self) -> Iterator[Part]:
        """One matrix of each shape and format. Nothing amplifies the rounding here, so the bound is close."""
        linears = {name: each for name, each in self._family.model.named_modules() if isinstance(each, Linear)}
        scores = defaultdict(list)
        for name in {(each.format, each.outputs, each.inputs): name for name, each in linears.items()}.values():
            fast, plain = linears[name], self._reference.get_submodule(name)
            assert isinstance(plain, PlainLinear)
            wanted = plain(x := self._noise(sum(PRODUCT_ROWS), fast.inputs))
            signal = _rms(wanted - plain.bias)  # A large bias would hide an error.
            for rows, right in zip(x.split(PRODUCT_ROWS), wanted.split(PRODUCT_ROWS), strict=True):
                error = _rms(fast(rows.to(self._device, copy=True)).cpu() - right)
                scores[arithmetic(fast.format)].append(decibels(signal, error))
        for name, each in scores.items():
            yield Part(f"products in {name}", min(each), LEAST[name].operation)

    def _attention(self) -> Iterator[Part]:
        """A GPU's kernel alone. That of a CPU is inside the language model's."""
        if (paged := self._family.attention) is None:
            return
        config, dtype = self._reference.config.language, self._kv.dtype
        history = self._noise(1, 2, max(self._lengths) + 1, config.kv_heads, config.head_size).to(dtype).float()
        spans, kv = self._plain_kv([history[:, :, : length + 1] for length in self._lengths], self._lengths)
        queries = (2 * self._noise(len(spans), config.heads, config.head_size)).to(dtype)
        wanted, scattered = attention.for_spans(spans, kv).attend(queries.float(), kv[0]), self._scatter(spans, kv)
        pairs = []
        for rows in BATCH_AND_ALONE:
            layout = attention.for_spans(scattered[rows], self._kv)
            got = paged(queries[rows].to(self._device), self._kv[0], layout.positions, layout.tables)
            pairs.append((got, wanted[rows]))
        yield Part("attention", worst_db(pairs), LEAST[name_of(dtype)].operation)

    def _stack(self, name: str, fast: Stack, plain: Stack, x: Tensor) -> tuple[Part, Tensor]:
        """A prompt, and then one position more on branches of several lengths. Also gives the prompt's result."""
        config = plain.config
        nothing = torch.empty(len(plain.inputs), 2, 0, config.kv_heads, config.head_size)
        [span], kv = self._plain_kv([nothing], [0], rows=len(x))
        y, pairs = self._pass(fast, plain, x, [span], kv)

        # The branches repeat the prompt's keys and values, whose sizes a trained model depends on. Such a model also
        # needs its first position, and needs it only once.
        written = kv.flatten(2, 3)[:, :, : len(x)].to(self._kv.dtype).float()
        picks = [torch.randint(1, len(x), [n], generator=self._random) * (torch.arange(n) > 0) for n in self._lengths]
        spans, kv = self._plain_kv([written[:, :, each] for each in picks], self._lengths)
        pairs += self._pass(fast, plain, x[-len(spans) :], spans, kv)[1]
        return Part(name, worst_db(pairs), least_for(fast, name_of(self._kv.dtype))), y

    def _pass(
        self, fast: Stack, plain: Stack, x: Tensor, spans: list[Span], kv: Tensor
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """Compares what the layers add to each row, and the keys and values that they write for it."""
        before, plain_layout, pairs = kv.clone(), attention.for_spans(spans, kv), []
        loaded = len(self._family.capabilities.adapters)
        adapters = [torch.arange(1, len(x) + 1) % (1 + loaded)] if loaded else []  # The rows take them in turn.
        y = plain(x, plain_layout, kv, *adapters)
        for count in {len(spans), 1}:
            layout = attention.for_spans(self._scatter(spans, before)[:count], self._kv)
            rows = len(layout.positions)
            layout = attention.for_rows(layout.positions, layout.tables, self._kv, self._family.attention)
            own = (each[:rows].to(self._device) for each in adapters)
            got = fast(x[:rows].to(self._device, copy=True), layout, self._kv, *own).cpu()
            pairs.append((got - x[:rows], (y - x)[:rows]))
            written, right = _at(self._kv[: len(kv)], layout.indices), _at(kv, plain_layout.indices[:rows])
            pairs += [(written[:, half], right[:, half]) for half in range(2)]
        return y, pairs

    def _plain_kv(self, branches: list[Tensor], pasts: list[int], rows: int = 1) -> tuple[list[Span], Tensor]:
        """A KV of these branches, [layers, 2, positions, kv_heads, size], where reading past an end gives NaN."""
        size = self._family.cache.block_size
        edges = [0, *itertools.accumulate(-(-(past + rows) // size) for past in pasts)]
        kv = torch.full((len(branches[0]), 2, edges[-1], *self._kv.shape[3:]), torch.nan)
        for branch, first in zip(branches, edges, strict=False):
            kv.flatten(2, 3)[:, :, first * size : first * size + branch.shape[2]] = branch
        tables = itertools.starmap(range, itertools.pairwise(edges))
        return [Span(list(table), past, rows) for table, past in zip(tables, pasts, strict=True)], kv

    def _scatter(self, spans: list[Span], kv: Tensor) -> list[Span]:
        """Copies `kv` to random blocks of the engine's own, and gives the spans as they lie there."""
        among = min(self._family.cache.blocks, kv.shape[2] + 8)  # On a CPU, a block takes memory once it is touched.
        blocks = torch.randperm(among, generator=self._random)[: kv.shape[2]].tolist()
        for index, block in enumerate(blocks):
            self._kv[: len(kv), :, block] = kv[:, :, index]
        return [span._replace(table=[blocks[index] for index in span.table]) for span in spans]

    def _head(self, name: str, fast: DiffusionHead, plain: DiffusionHead, hidden: Tensor) -> Part:
        count, schedules = len(STEPS), torch.tensor(list(map(schedule_number, STEPS, itertools.cycle(SOLVERS))))
        noise, pairs = self._noise(count, 1 + max(STEPS), plain.step.first.inputs), hidden[-2 * count :]
        inputs = noise, pairs.unflatten(0, (count, 2)), torch.linspace(probes.CFG_SCALE, 1.5, count), schedules
        wanted = plain(*inputs)
        results = [(fast(*self._rows(inputs, rows)), wanted[rows]) for rows in BATCH_AND_ALONE]
        return Part(name, worst_db(results), least_for(fast))

    def _codec(self, name: str, fast: Codec, plain: Codec, x: Tensor, first: int) -> tuple[Part, Tensor]:
        """The first steps make a live state, and the rest are compared. Also gives the result of all."""
        opening, state = plain(x[:, :first], torch.zeros(len(x), plain.state_size))
        wanted = plain(x[:, first:], state)
        pairs: list[tuple[Tensor, Tensor]] = []
        for rows in BATCH_AND_ALONE:
            got = fast(*self._rows((x[:, first:], state), rows))
            pairs += zip(got, (each[rows] for each in wanted), strict=True)
        return Part(name, worst_db(pairs), least_for(fast)), torch.cat([opening, wanted[0]], 1)

    def _rows(self, tensors: tuple[Tensor, ...], rows: slice) -> list[Tensor]:
        return [each[rows].clone(memory_format=torch.contiguous_format).to(self._device) for each in tensors]

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random)


def _at(kv: Tensor, indices: Tensor) -> Tensor:
    """[rows, 2, layers, kv_heads, size]"""
    return kv.flatten(2, 3)[:, :, indices].transpose(0, 2)


def _rms(x: Tensor) -> Tensor:
    return x.double().square().mean().sqrt()
