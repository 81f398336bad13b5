"""Weights in the kernels' form, which several processes can map, and the product by them."""

import ctypes
import enum

import torch
from torch import Tensor
from torch.nn import functional

from workerpool.model.kernels.calls import Matrix, call


class Panels(enum.IntEnum):
    """How weights are stored and multiplied. As `Format` in product.h."""

    FLOAT32 = 0
    BFLOAT16 = 1
    INT16 = 2
    INT8 = 3
    ROTATED_INT8 = 4
    BFLOAT16_FOR_AMX = 5  # The same as BFLOAT16, except that AMX may take it, and round the inputs.


def packed_bytes(library: ctypes.CDLL, panels: Panels, outputs: int, inputs: int) -> int:
    return _measure(library.packed_bytes, panels, outputs, inputs)


def pack(library: ctypes.CDLL, panels: Panels, weight: Tensor) -> Tensor:
    """[outputs, inputs] -> bytes"""
    packed, is_bfloat16 = (
        torch.empty(packed_bytes(library, panels, *weight.shape), dtype=torch.uint8),
        weight.dtype == torch.bfloat16,
    )
    matrix = Matrix(packed=packed, bias=None, format=panels, outputs=len(weight), inputs=weight.shape[1])
    call(library.pack, matrix, (weight if is_bfloat16 else weight.float()).contiguous(), is_bfloat16)
    return packed


def describe(library: ctypes.CDLL, panels: Panels, packed: Tensor, bias: Tensor, inputs: int) -> Matrix:
    padding = _measure(library.padded_outputs, panels, len(bias), inputs) - len(bias)
    return Matrix(
        packed=packed, bias=functional.pad(bias, (0, padding)), format=panels, outputs=len(bias), inputs=inputs
    )


def multiply(library: ctypes.CDLL, x: Tensor, matrix: Matrix) -> Tensor:
    assert x.dtype == torch.float32 and x.shape[-1] == matrix.inputs
    y = x.new_empty((*x.shape[:-1], matrix.outputs))
    call(library.product, matrix, x.contiguous(), x.numel() // matrix.inputs, y)
    return y


def _measure(function: "ctypes._NamedFuncPointer", panels: Panels, outputs: int, inputs: int) -> int:
    function.restype = ctypes.c_long
    return int(function(ctypes.byref(Matrix(packed=None, bias=None, format=panels, outputs=outputs, inputs=inputs))))
