"""torch.compile for the regions that pay: once a layer shape, for any batch size, and never while serving."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from workerpool.errors import one_line
from workerpool.model.codec import Block
from workerpool.model.vibevoice import VibeVoice
from workerpool.settings import cache_folder

log = logging.getLogger("workerpool")


class Mismatch(Exception):
    """A fast path does not give its plain form's result."""


def check_close(name: str, fast: Tensor | Sequence[Tensor], plain: Tensor | Sequence[Tensor], exact: bool) -> None:
    tolerance = 1e-3 if exact else 5e-2
    for got, wanted in zip(*([x] if isinstance(x, Tensor) else x for x in (fast, plain)), strict=True):
        error, size = (got.float() - wanted.float()).norm(), wanted.float().norm()
        if not error <= tolerance * size:
            raise Mismatch(f"{name} differs from its eager form by {error / size:.2g}")


class Region:
    """Stands in for a module's `forward`. The first dimension of every argument is the batch."""

    def __init__(self, module: nn.Module, exact: bool) -> None:
        self.name, self.exact, self.checking = type(module).__name__, exact, True
        self.eager = module.forward
        self.compiled = torch.compile(module.forward, fullgraph=True, dynamic=False)

    def __call__(self, *tensors: Tensor) -> Any:
        if not self.checking:
            return self.compiled(*tensors)
        for tensor in tensors:
            torch._dynamo.mark_dynamic(tensor, 0)
        result = self.compiled(*tensors)
        check_close(self.name, result, self.eager(*tensors), self.exact)
        return result


def compile_model(model: VibeVoice, warm_up: Callable[[], None]) -> bool:
    """Compile during `warm_up`, comparing each region with its eager form. False if the model stays eager."""
    _configure()
    blocks = [layer for codec in (model.decoder, model.semantic) for layer in codec.layers if isinstance(layer, Block)]
    modules = [*model.language.inputs, *model.language.outputs, model.head.step, *blocks]
    regions = [Region(module, model.is_exact) for module in modules]
    for module, region in zip(modules, regions, strict=True):
        vars(module)["forward"] = region
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    try:
        if not torch._dynamo.config.disable:
            warm_up()
        if torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs:
            raise Mismatch("the environment has switched torch.compile off")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.warning("Running eagerly, as compilation failed (--no_compile skips it): %.300s", one_line(error))
        for module in modules:
            del vars(module)["forward"]
        return False
    for region in regions:
        region.checking = False
    torch.compiler.set_stance("fail_on_recompile")
    return True


def _configure() -> None:
    import torch.fx.experimental._config

    torch._dynamo.config.recompile_limit = 32  # Block has a shape for each stage of two codecs.
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    torch.fx.experimental._config.use_duck_shape = False
    torch.fx.experimental._config.backed_size_oblivious = True  # One row is no special case.


def use_disk_cache() -> None:
    """Call it before anything imports Inductor, which would settle on a folder under /tmp."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "inductor"))
