"""CuPy: on the GPU, and without gradients."""

import contextlib
import weakref
from collections.abc import Iterator

import cupy

from . import _abi
from ._bridges import through_cupy
from ._framework import Array, Framework, Strided
from ._numpy_framework import layout_of, strided


class _Loan:
    """Lives as long as any view of the memory."""

    def __init__(self, address: int) -> None:
        self.address = address


class Hosting(Framework):
    xp = cupy
    dtypes = ("float32", "float16")
    runs_on = ("cuda",)
    bridge = staticmethod(through_cupy)

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._index = int(device.partition(":")[2] or 0)
        self._loans: weakref.WeakSet[_Loan] = weakref.WeakSet()

    @classmethod
    def is_array(cls, value: object) -> bool:
        return isinstance(value, cupy.ndarray)

    @classmethod
    def describe(cls, array: Array) -> Strided:
        return strided(array, array.data.ptr, f"cuda:{array.device.id}")

    @classmethod
    def on_host(cls, array: Array) -> Array:
        return array.get()

    @classmethod
    def current_stream(cls, device: str) -> int:
        return int(cupy.cuda.get_current_stream(int(device.partition(":")[2])).ptr)

    def lend(self, view: _abi.Tensor, axes: str = "bhsd") -> Array:
        dtype, shape, strides, span = layout_of(view, axes)
        if span == 0:
            return cupy.empty(shape, dtype)
        self._loans.add(loan := _Loan(view.data))
        memory = cupy.cuda.UnownedMemory(view.data, span, loan, self._index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)

    @contextlib.contextmanager
    def during(self, call: _abi.Call, guarded: bool) -> Iterator[None]:
        with cupy.cuda.Device(self._index), cupy.cuda.ExternalStream(call.stream or 0):
            yield

    def holds(self, begin: int, size: int) -> bool:
        return any(begin <= loan.address < begin + size for loan in self._loans)
