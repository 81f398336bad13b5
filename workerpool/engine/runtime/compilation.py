"""torch.compile for the regions that pay: once a layer shape, for any batch size, and never while serving."""

import logging
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from workerpool.errors import one_line
from workerpool.model import inductor
from workerpool.model.codec import Block

log = logging.getLogger("workerpool")


class Mismatch(Exception):
    """A fast path does not give its plain form's result."""


def check_close(name: str, fast: Tensor | Sequence[Tensor], plain: Tensor | Sequence[Tensor], exact: bool) -> None:
    tolerance = 1e-3 if exact else 5e-2
    for got, wanted in zip(*([x] if isinstance(x, Tensor) else x for x in (fast, plain)), strict=True):
        error, size = (got.float() - wanted.float()).norm(), wanted.float().norm()
        if not error <= tolerance * size:
            raise Mismatch(f"{name} differs from its eager form by {error / size:.2g}")


Graph = Callable[..., Sequence[Tensor]]
FEW_ROWS = 64  # With more, Dynamo's overhead hardly counts, and each length of prompt would be remembered.


class Region:
    """Stands in for a module's `forward`. The first dimension of every argument is the batch.

    Dynamo's guards and wrappers take a tenth of a lone request's frame. The weights never change, so the shapes and
    strides of the arguments decide what it calls, and a small batch's layout goes through it only once.
    """

    def __init__(self, module: nn.Module, exact: bool) -> None:
        self.name, self.exact, self.checking = type(module).__name__, exact, True
        self.eager, self._is_block = module.forward, isinstance(module, Block)
        self._compiled = torch.compile(module.forward, fullgraph=True, dynamic=False, backend=_inductor)
        self._calls: dict[object, _Call] = {}

    def __call__(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        layout = tuple((tensor.shape, tensor.stride()) for tensor in tensors)
        call = self._calls.get(layout)
        result = call(tensors) if call else self._through_dynamo(layout, tensors)
        if self.checking:
            check_close(self.name, result, self.eager(*tensors), self.exact)
        return result

    def _through_dynamo(self, layout: object, tensors: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
        for tensor in tensors if self.checking else ():
            torch._dynamo.mark_dynamic(tensor, 0)
        if self.checking and self._is_block:  # A codec's block takes any number of frames.
            torch._dynamo.mark_dynamic(tensors[0], 1)
        result: Tensor | tuple[Tensor, ...] = self._compiled(*tensors)
        if not _latest:
            raise Mismatch("the environment has switched torch.compile off")
        call = _Call(tensors, result)
        if len(tensors[0]) <= FEW_ROWS:
            self._calls[layout] = call
        return result


class _Call:
    """The latest call of a compiled graph, to be made again on other tensors."""

    def __init__(self, tensors: Sequence[Tensor], result: Tensor | tuple[Tensor, ...]) -> None:
        graph, arguments, outputs = _latest.pop()
        self._graph, self._indices = graph, [_index(tensor, arguments) for tensor in tensors]
        assert len(set(self._indices)) == len(tensors), "one tensor was given twice"
        self._fixed = [None if index in self._indices else each for index, each in enumerate(arguments)]
        results = [result] if isinstance(result, Tensor) else result
        self._pick = operator.itemgetter(*(_index(each, outputs) for each in results))

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
        arguments = self._fixed.copy()
        for index, tensor in zip(self._indices, tensors, strict=True):
            arguments[index] = tensor
        result: Tensor | tuple[Tensor, ...] = self._pick(self._graph(*arguments))
        return result


def _index(tensor: Tensor, among: Sequence[object]) -> int:
    return [id(each) for each in among].index(id(tensor))


_latest: list[tuple[Graph, Sequence[object], Sequence[Tensor]]] = []  # The last call, for its region to keep.


def _inductor(traced: torch.fx.GraphModule, examples: list[Tensor]) -> Graph:
    graph: Graph = torch._dynamo.lookup_backend("inductor")(traced, examples)

    def call(*arguments: object) -> Sequence[Tensor]:
        outputs = graph(*arguments)
        _latest[:] = [(graph, arguments, outputs)]
        return outputs

    return call


def compile_regions(modules: list[nn.Module], exact: bool, warm_up: Callable[[], None]) -> bool:
    """Compile during `warm_up`, comparing each region with its eager form. False if the model stays eager."""
    _configure()
    regions = [Region(module, exact) for module in modules]
    for module, region in zip(modules, regions, strict=True):
        vars(module)["forward"] = region
    try:
        warm_up()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = inductor.advice() + one_line(error)
        log.warning("Running eagerly, as compilation failed (--no_compile skips it): %.400s", cause)
        for module in modules:
            del vars(module)["forward"]
        return False
    for region in regions:
        region.checking = False
    torch.compiler.set_stance("fail_on_recompile")
    return True


def _configure() -> None:
    import torch._inductor.config
    import torch.fx.experimental._config

    inductor.prepare()
    torch._dynamo.config.recompile_limit = 32  # Block has a shape for each stage of two codecs.
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    torch._inductor.config.size_asserts = False  # Dynamo's guards have checked each layout.
    torch.fx.experimental._config.use_duck_shape = False
    torch.fx.experimental._config.backed_size_oblivious = True  # One row is no special case.
