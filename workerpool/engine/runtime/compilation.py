"""Puts faster forms in place of the model's plain ones: our kernels on a CPU, and torch.compile elsewhere."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from workerpool.errors import one_line
from workerpool.model import inductor
from workerpool.model.codec import Block

log = logging.getLogger("workerpool")

Forward = Callable[..., Any]

mismatches: list[str] = []  # Every failed comparison in this process, for `workerpool check`.


class Mismatch(Exception):
    """A fast path does not give its plain form's result."""


def check_close(name: str, fast: Tensor | Sequence[Tensor], plain: Tensor | Sequence[Tensor], tolerance: float) -> None:
    for got, wanted in zip(*([x] if isinstance(x, Tensor) else x for x in (fast, plain)), strict=True):
        error, size = (got.float() - wanted.float()).norm(), wanted.float().norm()
        if not error <= tolerance * size:
            mismatches.append(f"{name} differs from its eager form by {error / size:.2g}")
            raise Mismatch(mismatches[-1])


def substitute(forwards: Mapping[nn.Module, Forward], tolerance: float, warm_up: Callable[[], None]) -> bool:
    """Each becomes its module's `forward`, if all match the plain ones during `warm_up`. Else the model stays eager."""

    def checked(name: str, fast: Forward, plain: Forward) -> Forward:
        def forward(*arguments: object) -> object:
            check_close(name, result := fast(*arguments), plain(*arguments), tolerance)
            return result

        return forward

    for module, forward in forwards.items():
        vars(module)["forward"] = checked(type(module).__name__, forward, module.forward)
    try:
        warm_up()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = ("" if isinstance(error, Mismatch) else inductor.advice()) + one_line(error)
        log.warning("Running eagerly, as compilation failed (--no_compile skips it): %.400s", cause)
        for module in forwards:
            del vars(module)["forward"]
        return False
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    return True


def compile_regions(modules: list[nn.Module], tolerance: float, warm_up: Callable[[], None]) -> bool:
    """With torch.compile: once for each shape of layer, for any batch size, and never while serving."""
    _configure()
    if not substitute({module: _compiled(module) for module in modules}, tolerance, warm_up):
        return False
    torch.compiler.set_stance("fail_on_recompile")
    return True


def _compiled(module: nn.Module) -> Forward:
    """The first dimension of every argument is the batch."""
    plain, is_traced = module.forward, False

    def forward(*tensors: Tensor) -> tuple[object, bool]:
        return plain(*tensors), torch.compiler.is_compiling()

    compiled = torch.compile(forward, fullgraph=True, dynamic=False)

    def call(*tensors: Tensor) -> object:
        nonlocal is_traced
        for tensor in () if is_traced else tensors:
            torch._dynamo.mark_dynamic(tensor, 0)
        if not is_traced and isinstance(module, Block):  # A codec's block takes any number of frames.
            torch._dynamo.mark_dynamic(tensors[0], 1)
        result, is_traced = compiled(*tensors)
        if not is_traced:
            raise Mismatch("the environment has switched torch.compile off")
        return result

    return call


def _configure() -> None:
    import torch._inductor.config
    import torch.fx.experimental._config

    inductor.prepare()
    torch._dynamo.config.recompile_limit = 32  # Block has a shape for each stage of two codecs.
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    torch._inductor.config.size_asserts = False  # Dynamo's guards have checked each layout.
    torch.fx.experimental._config.use_duck_shape = False
    torch.fx.experimental._config.backed_size_oblivious = True  # One row is no special case.
