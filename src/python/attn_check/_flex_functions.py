"""Keeps the mask and score functions of FlexAttention's calls, until a capture asks for one."""

import atexit
import copy
import ctypes
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ._library import library
from ._tracing import MOST_VALUES, trace

_Tracer = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_uint64, ctypes.c_char_p)
_MOST_CALLS = 1024  # The host is never further ahead of the GPU.
_MOST_BYTES = 256 << 20


@dataclass
class Functions:
    """As the operator gets them: each takes its captured values behind its usual arguments."""

    score: Callable[..., Any]
    score_values: Sequence[Any]
    mask: Callable[..., Any]
    mask_values: Sequence[Any]
    # The block mask, where the kernel goes by it: the blocks' sizes, and then the counts and indices of the
    # partial and of the full ones.
    blocks: Sequence[Any] = ()
    texts: dict[str, "ctypes.Array[ctypes.c_char]"] = field(default_factory=dict)

    def tensors(self) -> list[torch.Tensor]:
        return [
            x for x in (*self.score_values, *self.mask_values, *self.blocks) if isinstance(x, torch.Tensor)
        ]

    def trace(self, option: str) -> str:
        if option == "score_mod":
            score = _on_cpu(self.score)
            return trace(option, lambda *x: score(*x, *self.score_values), "traced")
        mask = _on_cpu(self.mask)
        if not self.blocks:
            return trace(option, lambda *x: mask(*x, *self.mask_values), "traced")
        rows, keys = self.blocks[:2]
        partial, full = _listed(*self.blocks[2:4]), _listed(*self.blocks[4:])

        def seen(batch: Any, head: Any, row: Any, key: Any) -> Any:
            def holds(table: torch.Tensor) -> Any:
                return table[batch % table.shape[0], head % table.shape[1], row // rows, key // keys]

            by_function = holds(partial) & mask(batch, head, row, key, *self.mask_values)
            return by_function | holds(full) if self.blocks[4] is not None else by_function

        return trace(option, seen, "traced")


def _listed(counts: torch.Tensor | None, indices: torch.Tensor | None) -> torch.Tensor:
    """Whether each block is in its row's list."""
    if counts is None or indices is None:
        return torch.empty(0)
    is_listed = torch.arange(indices.shape[-1]) < counts[..., None]
    columns = torch.where(is_listed, indices, 0).long()
    width = max(indices.shape[-1], int(columns.max()) + 1)
    return torch.zeros(*counts.shape, width).scatter_add_(-1, columns, is_listed.float()) > 0


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """A traced function makes its constants on the call's device, which must not be waited for."""
    if not isinstance(function, torch.fx.GraphModule):
        return function
    function = copy.deepcopy(function)
    for node in function.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cpu"))
    function.recompile()
    return function


def _snapshot(values: Sequence[Any]) -> list[Any]:
    """The copies are queued before the call's scans, so they are whole when those are done."""
    return [
        x.detach().to("cpu", non_blocking=True, copy=True) if isinstance(x, torch.Tensor) else x
        for x in values
    ]


class Shelf:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._kept: dict[int, tuple[Functions, int, torch.cuda.Event | None]] = {}
        self._bytes = 0
        self._nothing = ctypes.create_string_buffer(b"")
        self._tracer = _Tracer(self._answer)
        library().attn_check_capture_trace_by(self._tracer)
        atexit.register(self._withdraw)

    def _withdraw(self) -> None:
        """An interpreter that is shutting down cannot be called."""
        library().attn_check_capture_finish(0)
        library().attn_check_capture_trace_by(None)

    def keep(self, functions: Functions) -> int:
        """Returns their number, also if they cannot be kept."""
        number, tensors = next(self._numbers), functions.tensors()
        on_gpu = any(x.is_cuda for x in tensors)
        if any(x.numel() > MOST_VALUES for x in tensors) or (
            on_gpu and torch.cuda.is_current_stream_capturing()
        ):
            return number
        functions.score_values = _snapshot(functions.score_values)
        functions.mask_values = _snapshot(functions.mask_values)
        functions.blocks = _snapshot(functions.blocks)
        copied = torch.cuda.current_stream().record_event() if on_gpu else None
        size = sum(x.nbytes for x in tensors)
        with self._lock:
            self._kept[number] = functions, size, copied
            self._bytes += size
            while len(self._kept) > _MOST_CALLS or self._bytes > _MOST_BYTES:
                self._bytes -= self._kept.pop(next(iter(self._kept)))[1]
        return number

    def _answer(self, number: int, option: bytes) -> int:
        try:
            functions, _, copied = self._kept[number]
            if option.decode() not in functions.texts:
                if copied:
                    copied.synchronize()
                text = functions.trace(option.decode())
                functions.texts[option.decode()] = ctypes.create_string_buffer(text.encode())
        except Exception:  # The call is then reported as one whose function is not modelled.
            return ctypes.addressof(self._nothing)
        return ctypes.addressof(functions.texts[option.decode()])
