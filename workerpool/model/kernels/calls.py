"""The structures that the kernels take, field for field as the C++ declares them, and the way to call one."""

import ctypes
from ctypes import c_float, c_long, c_void_p
from typing import Any

import torch
from torch import Tensor


class Structure(ctypes.Structure):
    """Takes tensors for its pointers, and keeps them alive."""

    def __init__(self, **fields: Any) -> None:
        assert set(fields) == {field[0] for field in self._fields_}
        self._kept = fields
        super().__init__(**{name: _address(value) for name, value in fields.items()})


def _fields(*groups: tuple[str, type]) -> list[tuple[str, Any]]:
    return [(name, kind) for names, kind in groups for name in names.split()]


class Matrix(Structure):
    _fields_ = _fields(("packed bias", c_void_p), ("format outputs inputs", c_long))


class LowRank(Structure):
    _fields_ = _fields(("down up updates", c_void_p), ("ranks parts", c_long))


class LanguageLayer(Structure):
    _fields_ = _fields(
        ("attention_gain mlp_gain", c_void_p),
        ("qkv out up down", Matrix),
        ("qkv_low_rank out_low_rank up_low_rank down_low_rank", LowRank),
    )


class Stack(Structure):
    _fields_ = _fields(("layers", c_void_p), ("count hidden heads kv_heads head_size", c_long), ("eps", c_float))


class Layout(Structure):
    _fields_ = _fields(
        ("kv positions indices adapters tables cos sin", c_void_p), ("rows width blocks block_size", c_long)
    )


class HeadLayer(Structure):
    _fields_ = _fields(("gain", c_void_p), ("up down", Matrix))


class Head(Structure):
    _fields_ = _fields(
        ("layers time_embeddings", c_void_p),
        ("condition modulate first last", Matrix),
        ("count", c_long),
        ("eps", c_float),
    )


class Batch(Structure):
    _fields_ = _fields(("hidden cfg_scale step_noise timesteps coefficients", c_void_p), ("sequences steps", c_long))


class CodecLayer(Structure):
    _fields_ = _fields(
        ("vectors", c_void_p), ("up down", Matrix), ("inputs outputs kernel stride", c_long), ("eps", c_float)
    )


class Codec(Structure):
    _fields_ = _fields(("layers", c_void_p), ("count", c_long))


class Stream(Structure):
    _fields_ = _fields(("input state output next_state", c_void_p), ("sequences steps state_size", c_long))


def call(function: Any, *arguments: Structure | Tensor | int) -> None:
    """Every kernel takes the number of threads last, and returns false if memory ran out."""
    function.restype = ctypes.c_bool
    if not function(*map(_argument, (*arguments, torch.get_num_threads()))):
        raise MemoryError


def _argument(value: Structure | Tensor | int) -> object:
    if isinstance(value, Structure):
        return ctypes.byref(value)
    return c_void_p(_address(value)) if isinstance(value, Tensor) else c_long(value)


def _address(value: Any) -> Any:
    """Of a tensor, or of a list of structures."""
    if isinstance(value, Tensor):
        assert value.is_cpu and value.is_contiguous()
        return value.data_ptr()
    if isinstance(value, list):
        return ctypes.cast((type(value[0]) * len(value))(*value), c_void_p) if value else None
    return value
