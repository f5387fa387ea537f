"""NumPy: on the CPU, and without gradients."""

import ctypes
import importlib.util
import weakref
from typing import Any

import numpy

from . import _abi
from ._axes import shape_in
from ._bridges import through_numpy
from ._framework import Array, Framework, Strided, elements_spanned
from ._library import InputError

_EXTRA_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


def dtype_named(name: str) -> Any:
    return numpy.dtype(getattr(importlib.import_module("ml_dtypes"), name) if name in _EXTRA_DTYPES else name)


def layout_of(view: _abi.Tensor, axes: str) -> tuple[Any, tuple[int, ...], tuple[int, ...], int]:
    """The dtype, the shape, and in bytes the strides and the span."""
    dtype, shape, stride = (
        dtype_named(_abi.DTYPES[view.dtype]),
        shape_in(axes, view.size),
        shape_in(axes, view.stride),
    )
    return (
        dtype,
        shape,
        tuple(step * dtype.itemsize for step in stride),
        elements_spanned(shape, stride) * dtype.itemsize,
    )


def strided(array: Array, address: int, device: str) -> Strided:
    size = array.itemsize
    if any(step < 0 or step % size for step in array.strides) or not array.dtype.isnative:
        raise InputError("has negative or uneven strides, or swapped bytes; copy it")
    return Strided(
        address, array.dtype.name, size, array.shape, tuple(step // size for step in array.strides), device
    )


class Hosting(Framework):
    xp = numpy
    dtypes = ("float32", "float16", *(_EXTRA_DTYPES if importlib.util.find_spec("ml_dtypes") else ()))
    runs_on = ("cpu",)
    bridge = staticmethod(through_numpy)

    def __init__(self, device: str) -> None:
        super().__init__("cpu")
        self._loans: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()

    @classmethod
    def is_array(cls, value: object) -> bool:
        return isinstance(value, numpy.ndarray)

    @classmethod
    def describe(cls, array: Array) -> Strided:
        return strided(array, array.ctypes.data, "cpu")

    @classmethod
    def on_host(cls, array: Array) -> Array:
        return array

    def lend(self, view: _abi.Tensor, axes: str = "bhsd") -> Array:
        dtype, shape, strides, span = layout_of(view, axes)
        if span == 0:
            return numpy.empty(shape, dtype)
        memory = (ctypes.c_uint8 * span).from_address(view.data)
        self._loans[view.data, id(memory)] = memory
        return numpy.ndarray(shape, dtype, memory, strides=strides)  # type: ignore[arg-type]

    def holds(self, begin: int, size: int) -> bool:
        return any(begin <= address < begin + size for address, _ in self._loans)
