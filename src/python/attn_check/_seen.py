"""Describes a watched function's call to the library. The structures are those of src/capture/observed.h."""

import ctypes
from collections.abc import Mapping
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import torch

from ._library import library
from ._tensors import DTYPES, is_backed

_NUMBER, _TENSOR, _STAND_IN, _UNREADABLE = 1, 2, 3, 4


class _Value(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("kind", c_int32),
        ("number", c_double),
        ("data", c_void_p),
        ("dtype", c_int32),
        ("element_size", c_int32),
        ("device", c_int32),
        ("rank", c_int32),
        ("size", c_int64 * 4),
        ("stride", c_int64 * 4),
        ("offset", c_int64),
        ("storage", c_uint64),
    )


class _Call(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("arguments", POINTER(_Value)),
        ("count", c_size_t),
        ("stream", c_void_p),
        ("kernel", c_char_p),
        ("layout", c_char_p),
        ("backward", c_int32),
        ("pair", c_uint64),
        ("functions", c_uint64),
    )


def stands_in(tensor: torch.Tensor) -> bool:
    """Whether it is fake, or a wrapper around the tensor that a kernel would read."""
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)
    return (
        wrapped
        or tensor.is_meta
        or tensor.is_nested
        or torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    )


def _describe(name: str, value: Any, names_storage: bool) -> _Value:
    if not isinstance(value, torch.Tensor):
        return _Value(name.encode(), _NUMBER, float(value))
    if stands_in(value):
        return _Value(name.encode(), _STAND_IN)
    if value.dim() > 4 or value.device.type not in ("cpu", "cuda") or not is_backed(value):
        return _Value(name.encode(), _UNREADABLE)
    return _Value(
        name.encode(),
        _TENSOR,
        data=value.data_ptr(),
        dtype=DTYPES.index(value.dtype) if value.dtype in DTYPES else -1,
        element_size=value.itemsize,
        device=value.get_device(),
        rank=value.dim(),
        size=tuple(value.shape),
        stride=value.stride(),
        offset=value.storage_offset(),
        storage=value.untyped_storage()._cdata if names_storage else 0,
    )


def _array_of(values: Mapping[str, Any], names_storages: bool) -> "ctypes.Array[_Value]":
    return (_Value * len(values))(*(_describe(name, value, names_storages) for name, value in values.items()))


@dataclass(frozen=True)
class Subject:
    name: str
    kernel: str
    layout: str
    pair: int
    functions: int = 0  # By which the tracer knows them.
    names_storages: bool = True  # Only while their addresses are kept from being reused.


class OpenPass:
    """A pass that has begun. If nobody ends it, it ends as one that threw."""

    def __init__(self, subject: Subject, backward: bool, values: Mapping[str, Any]) -> None:
        self._open = None
        self._values = values  # The library reads the tensors again at the end.
        q = values["q"]
        stream = torch.cuda.current_stream(q.device).cuda_stream if q.is_cuda else None
        name, kernel, layout = (
            text.encode(errors="replace") for text in (subject.name, subject.kernel, subject.layout)
        )
        self._names_storages = subject.names_storages
        described = _array_of(values, self._names_storages)
        call = _Call(
            name, described, len(values), stream, kernel, layout, backward, subject.pair, subject.functions
        )
        begin = library().attn_check_capture_begin
        begin.restype = c_void_p
        self._open = begin(ctypes.byref(call))

    def end(self, results: Mapping[str, Any]) -> None:
        if self._open:
            described = _array_of(results, self._names_storages)
            handle, self._open = self._open, None
            library().attn_check_capture_end(c_void_p(handle), described, c_size_t(len(results)))
        self._values = {}

    def __del__(self) -> None:
        self.end({})
