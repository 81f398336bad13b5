"""Reads what `torch.save` wrote, without torch and without running anything.

The pickle is interpreted here, one opcode at a time, into dicts, lists and `Tensor`s. `pickle.Unpickler` would not do
even with an allow-list: a few bytes can make it allocate gigabytes for its memo, or hash a nested key for hours.
"""

import io
import math
import pickletools
import zipfile
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAX_ENTRIES = 4096
_MAX_PICKLE_BYTES = 256 * 2**10  # An official voice's has 10 KiB.
_MAX_FIELDS = 64

_TENSOR = "torch._utils _rebuild_tensor_v2"
_STORAGES = {"torch BFloat16Storage": "<u2", "torch HalfStorage": "<f2", "torch FloatStorage": "<f4"}
# Each of these becomes a plain dict of its fields.
_RECORDS = (
    "collections OrderedDict",
    "transformers.cache_utils DynamicCache",
    "transformers.modeling_outputs BaseModelOutputWithPast",
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class Unreadable(Exception):
    """Its message is a clause about the file, fit to show."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """A view of the file's bytes. Views may overlap, so check `size` before asking for `floats`."""

    _view: NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def size(self) -> int:
        return self._view.size

    def floats(self) -> NDArray[np.float32]:
        if self._view.dtype.kind == "u":  # A bfloat16 is the upper half of a float32.
            return (self._view.astype(np.uint32) << np.uint32(16)).view(np.float32)
        return self._view.astype(np.float32)


def is_torch_file(data: bytes) -> bool:
    return data.startswith(b"PK\x03\x04")


def read_torch_file(data: bytes) -> Any:
    if not is_torch_file(data):
        raise Unreadable("it was not written by torch.save")
    try:
        entries = _entries(data)
        if entries.get("byteorder", b"little") != b"little":
            raise Unreadable("it is big-endian")
        return _interpret(entries)
    except Unreadable:
        raise
    except Exception:  # Damage surfaces as almost any error, from zipfile, pickletools or numpy.
        raise Unreadable("it is damaged, or was not written by torch.save") from None


def _entries(data: bytes) -> dict[str, bytes]:
    """By their paths under the archive's one folder. Together they are no larger than the file."""
    if data.count(b"PK\x01\x02") > _MAX_ENTRIES:  # Counted first, since opening reads the whole directory.
        raise Unreadable("it has too many parts")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entries = archive.infolist()
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
            raise Unreadable("it is a compressed archive, which torch.save never writes")
        if sum(entry.compress_size for entry in entries) > len(data):
            raise Unreadable("its parts claim more bytes than it has")
        return {entry.filename.partition("/")[2]: archive.read(entry) for entry in entries}


def _interpret(entries: dict[str, bytes]) -> Any:
    if len(entries["data.pkl"]) > _MAX_PICKLE_BYTES:
        raise Unreadable("it has too many parts")
    storages = {path.removeprefix("data/"): data for path, data in entries.items()}
    stack: list[Any] = []
    marked: list[list[Any]] = []  # The stacks under each open mark.
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(entries["data.pkl"]):
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "BININT" | "BININT1" | "BININT2" | "LONG1" | "BINFLOAT" | "BINUNICODE" | "SHORT_BINUNICODE":
                stack.append(argument)
            case "NONE" | "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                stack.append(_CONSTANTS[name])
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if name == "EMPTY_DICT" else [])
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                marked.append(stack)
                stack = []
            case "TUPLE" | "APPENDS" | "SETITEMS":
                items, stack = stack, marked.pop()
                _collect(stack, name, items)
            case "TUPLE1" | "TUPLE2" | "TUPLE3" | "APPEND" | "SETITEM":
                count = {"TUPLE2": 2, "TUPLE3": 3, "SETITEM": 2}.get(name, 1)
                _collect(stack, name, [stack.pop() for _ in range(count)][::-1])
            case "GLOBAL":
                stack.append(_allowed(argument))
            case "STACK_GLOBAL":
                stack.append(_allowed(" ".join([stack.pop(-2), stack.pop()])))
            case "BINPERSID":
                _, storage, key, _, _ = stack.pop()
                stack.append(np.frombuffer(storages[_text(key)], _STORAGES[_text(storage)]))
            case "REDUCE" | "NEWOBJ":
                arguments, maker = stack.pop(), _allowed(stack.pop())
                stack.append(_tensor(*arguments) if maker == _TENSOR else {})
            case "BUILD":
                if len(fields := stack.pop()) > _MAX_FIELDS:
                    raise Unreadable("it has too many parts")
                stack[-1].update(fields.items())
            case _:
                raise Unreadable(f"its pickle uses {name}, which no voice needs")
    return stack.pop()


def _collect(stack: list[Any], opcode: str, items: list[Any]) -> None:
    if opcode.startswith("TUPLE"):
        stack.append(tuple(items))
    elif opcode.startswith("APPEND"):
        stack[-1].extend(items)
    else:
        stack[-1].update(zip(map(_text, items[::2]), items[1::2], strict=True))


def _text(value: object) -> str:
    """Only strings are ever hashed or shown, since a tuple may be nested without limit."""
    if not isinstance(value, str):
        raise TypeError
    return value


def _allowed(value: object) -> str:
    if (name := _text(value)) not in (_TENSOR, *_STORAGES, *_RECORDS):
        raise Unreadable(f"it holds {name[:70].replace(' ', '.')!r}, and only dicts of 16- or 32-bit floats are read")
    return name


def _tensor(
    storage: NDArray[Any], offset: int, shape: tuple[int, ...], strides: tuple[int, ...], _grad: bool, _hooks: Any
) -> Tensor:
    if len(shape) > 8 or len(strides) != len(shape) or not isinstance(storage, np.ndarray):
        raise ValueError
    if not all(type(number) is int and number >= 0 for number in (offset, *shape, *strides)):
        raise ValueError
    last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if not 0 < math.prod(shape) <= len(storage) or last >= len(storage):
        raise Unreadable("one of its tensors is empty, or reaches past its data")
    width = storage.itemsize
    return Tensor(np.ndarray(shape, storage.dtype, storage, offset * width, [stride * width for stride in strides]))
