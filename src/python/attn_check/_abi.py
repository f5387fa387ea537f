"""The structs and constants of the plug-in header, for ctypes."""

import ctypes
import enum
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_char_p,
    c_double,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

from ._tables import CALL_FIELDS, FORMATS

OK, REFUSED, ERROR, UNDECIDED, INVALID_OUTPUT, RAISED, OK_REUSED, NEEDS_RESTART, NO_BACKWARD = range(9)
GRAD_ENABLED, NO_GRAD, INFERENCE = range(3)
CPU, CUDA = range(2)
OUT, LSE, DQ, DK, DV = range(5)
DTYPES = tuple(row["name"] for row in FORMATS)  # By PyTorch's names.


class Feature(enum.IntFlag):
    """The tables have the other options' bits."""

    CAUSAL = 1 << 0
    TOP_LEFT = 1 << 1
    BOTTOM_RIGHT = 1 << 2
    WINDOW = 1 << 3
    BIAS = 1 << 6
    BOOL_MASK = 1 << 7
    GROUPED_HEADS = 1 << 8
    V_DIM = 1 << 9
    DROPOUT = 1 << 10
    WRITES_LSE = 1 << 11
    LSE_BASE_2 = 1 << 12
    VARLEN = 1 << 15
    PAGED = 1 << 16
    SEQUSED = 1 << 17
    OWN_OUTPUTS = 1 << 18
    INTERLEAVED = 1 << 19
    GRAD_MODES = 1 << 20
    SAME_OBJECTS = 1 << 21


class Needs(enum.IntFlag):
    SAME_LENGTH = 1 << 2
    VARLEN = 1 << 3
    PAGED = 1 << 4
    ROW_MAJOR_HEADS = 1 << 5
    LATENT = 1 << 6
    APPEND = 1 << 7
    SLOT_LISTS = 1 << 8


class Tensor(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("data", c_void_p),
        ("dtype", c_int32),
        ("size", c_int64 * 4),
        ("stride", c_int64 * 4),
        ("contents", c_uint64),
    )


class Host(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("self", c_void_p),
        ("wants_allocations", c_int32),
        ("allocate", c_void_p),
        ("release", c_void_p),
        ("deliver", CFUNCTYPE(c_int32, c_void_p, c_int32, POINTER(Tensor))),
        ("compiling", CFUNCTYPE(None, c_void_p, c_double)),
        ("remark", CFUNCTYPE(None, c_void_p, c_char_p)),
    )


class Function(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("self", c_void_p), ("id", c_uint64))


_TYPES: dict[str, Any] = {
    "int32": c_int32,
    "int64": c_int64,
    "uint64": c_uint64,
    "double": c_double,
    "void_p": c_void_p,
    "text": c_char_p,
    "optional": POINTER(c_int64),
    "function": POINTER(Function),
    "tensor": POINTER(Tensor),
    "host": POINTER(Host),
}


class Call(ctypes.Structure):
    _fields_ = tuple((name, _TYPES[kind]) for _, name, kind in CALL_FIELDS)

    @property
    def has_latent_cache(self) -> bool:
        """Whether V is the first columns of K's pages."""
        return bool(self.block_table and self.latent)


class Info(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("summary", c_char_p),
        ("devices", c_uint32),
        ("dtypes", c_uint32),
        ("features", c_uint64),
        ("needs", c_uint64),
    )


Describe = CFUNCTYPE(None, c_void_p, POINTER(Info))
Pass = CFUNCTYPE(c_int32, c_void_p, POINTER(Call))
Holds = CFUNCTYPE(c_int32, c_void_p, c_size_t, c_size_t)


class Kernel(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("self", c_void_p),
        ("describe", Describe),
        ("workspace_size", c_void_p),
        ("forward", Pass),
        ("backward", Pass),
        ("python_source", Pass),
        ("holds", Holds),
    )


Fork = CFUNCTYPE(ctypes.c_int)
Load = CFUNCTYPE(c_int32, c_char_p, POINTER(c_void_p), c_void_p, c_size_t)


class HostHooks(ctypes.Structure):
    _fields_ = (("fork", Fork), ("load", Load))


def write_message(buffer: int, size: int, text: str) -> None:
    """Too long a text loses its middle, since a traceback ends with what matters most."""
    data = text.encode(errors="replace")
    if len(data) >= size:
        kept = data[: size // 4] + b"\n...\n" + data[-(size // 2) :]
        data = kept.decode(errors="ignore").encode()[: size - 1]
    ctypes.memmove(buffer, data + b"\0", len(data) + 1)
