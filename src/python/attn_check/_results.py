"""What a Python kernel returned, in the terms of the plug-in header."""

import dataclasses
from collections.abc import Mapping

import torch

from . import _abi
from ._errors import Outcome
from ._tensors import DTYPES, is_backed, span_of, to_bhsd

_LARGEST_KEPT = 256 << 20
_OUT_NAMES = ("out", "o", "output", "attn_output", "attn_out", "attention_output", "context", "y")


@dataclasses.dataclass
class Item:
    """One thing among those that a function returned."""

    path: str  # The source that leads from the result to it, as "[1].lse".
    name: str  # Of its field or key in lower case, if it has one.
    value: object


def items_of(result: object, path: str = "", name: str = "") -> list[Item]:
    """Looks into tuples, lists, mappings and dataclasses, in their order."""
    parts: list[tuple[str, str, object]]
    if isinstance(result, Mapping):
        parts = [(f"[{key!r}]", str(key), value) for key, value in result.items()]
    elif isinstance(result, tuple) and hasattr(result, "_fields"):
        parts = [(f".{field}", field, getattr(result, field)) for field in result._fields]
    elif isinstance(result, tuple | list):
        parts = [(f"[{i}]", "", value) for i, value in enumerate(result)]
    elif dataclasses.is_dataclass(result):
        parts = [(f".{f.name}", f.name, getattr(result, f.name)) for f in dataclasses.fields(result)]
    else:
        return [Item(path, name, result)]
    return [item for step, field, value in parts for item in items_of(value, path + step, field.lower())]


def out_among(items: list[Item]) -> Item:
    """The one of that name, or else the first."""
    return next(
        (item for item in items if item.name in _OUT_NAMES), items[0] if items else Item("", "", None)
    )


def _invalid(reason: str) -> Outcome:
    return Outcome(_abi.INVALID_OUTPUT, reason)


def checked_out(out: object, shape: tuple[int, ...], layout: str, device: torch.device) -> torch.Tensor:
    """The output in (batch, head, row, column) order, which `shape` is in too."""
    if not isinstance(out, torch.Tensor):
        raise _invalid(f"the function returned {type(out).__name__}, not a tensor")
    batch, heads, rows, columns = shape
    wanted = {"bhsd": shape, "bshd": (batch, rows, heads, columns), "thd": (rows, heads, columns)}[layout]
    if out.is_nested or out.layout != torch.strided or out.dtype not in DTYPES:
        raise _invalid(f"out is no plain floating-point tensor, but {out.dtype} and {out.layout}")
    if out.shape != wanted:
        raise _invalid(f"out has shape {tuple(out.shape)}, but in layout {layout} it must be {wanted}")
    if out.device != device:
        raise _invalid(f"out is on {out.device}, but the inputs are on {device}")
    if not is_backed(out):
        raise _invalid("out has no memory for its elements")
    return to_bhsd(out, layout)


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether the ranges of addresses meet."""
    spans = [(tensor.data_ptr(), tensor.data_ptr() + span_of(tensor)) for tensor in (first, second)]
    return max(begin for begin, _ in spans) < min(end for _, end in spans)


class History:
    """Holds on to the latest result as a caller would, so that no allocator can hand its memory out again."""

    def __init__(self) -> None:
        self._latest: torch.Tensor | None = None

    def reuses_memory(self, out: torch.Tensor, inputs: list[torch.Tensor]) -> bool:
        """Records a result, and says whether it lies where the one before did."""
        earlier, self._latest = self._latest, None
        if any(_overlap(out, tensor) for tensor in inputs):
            return False
        if span_of(out) <= _LARGEST_KEPT:
            self._latest = out.detach()
        return earlier is not None and _overlap(out, earlier)
