"""Describes the host's memory to a framework."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_int32, c_int64, c_void_p


class _ManagedTensor(ctypes.Structure):
    """DLPack's DLManagedTensor, with its nested structs written out."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("type_code", ctypes.c_uint8),
        ("type_bits", ctypes.c_uint8),
        ("type_lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
    )


_CPU, _CUDA = 1, 2
_CODES_AND_BITS = {
    "int32": (0, 32),
    "uint8": (1, 8),
    "float16": (2, 16),
    "float32": (2, 32),
    "float64": (2, 64),
}
_CODES_AND_BITS |= {"bfloat16": (4, 16), "bool": (6, 8)}
_CAPSULE_NAME = b"dltensor"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_libc = ctypes.CDLL(None)
_libc.calloc.restype = c_void_p


class Export:
    """For one `from_dlpack`."""

    def __init__(
        self, address: int, dtype: str, shape: Sequence[int], stride: Sequence[int], device: str
    ) -> None:
        # The deleter is called from any thread and at any time, so the description lives on the C heap.
        size = ctypes.sizeof(_ManagedTensor)
        self._block = _libc.calloc(1, size + 16 * len(shape))
        (c_int64 * (2 * len(shape))).from_address(self._block + size)[:] = [*shape, *stride]
        self._device = (_CPU, 0) if device == "cpu" else (_CUDA, int(device.partition(":")[2]))
        managed = _ManagedTensor.from_address(self._block)
        managed.data, managed.ndim, managed.type_lanes = address, len(shape), 1
        managed.device_type, managed.device_id = self._device
        managed.type_code, managed.type_bits = _CODES_AND_BITS[dtype]
        managed.shape = ctypes.cast(self._block + size, POINTER(c_int64))
        managed.strides = ctypes.cast(self._block + size + 8 * len(shape), POINTER(c_int64))
        managed.deleter = ctypes.cast(_libc.free, c_void_p)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(self, **_: object) -> object:
        return _new_capsule(self._block, _CAPSULE_NAME, None)
