"""Triton kernels, each a torch operator. The modules import Triton, so import them only where that may fail.

Triton compiles a kernel anew when an integer becomes 1 or a multiple of 16, or an address stops being such a multiple.
So that nothing compiles while serving, whatever follows the batch is in `do_not_specialize` or goes through `aligned`.
"""

import torch
from torch import Tensor


def aligned(x: Tensor) -> Tensor:
    """Contiguous, at a multiple of 16 bytes."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
