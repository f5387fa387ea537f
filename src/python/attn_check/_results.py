"""What a Python kernel returned, in the terms of the plug-in header."""

import dataclasses
from collections.abc import Mapping

from . import _abi
from ._errors import Outcome
from ._framework import Array, Framework, Strided
from ._library import InputError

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


def checked_out(framework: Framework, out: object, shape: tuple[int, ...], axes: str) -> Strided:
    try:
        if not framework.is_array(out):
            raise Outcome(_abi.INVALID_OUTPUT, f"the function returned {type(out).__name__}, not a tensor")
        found = framework.describe(out)
        if found.dtype not in _abi.DTYPES:
            raise InputError(f"is no floating-point tensor, but of {found.dtype}")
        if found.shape != shape:
            raise InputError(f"has shape {found.shape}, but in layout {axes} it must be {shape}")
        if found.device != framework.device:
            raise InputError(f"is on {found.device}, but the inputs are on {framework.device}")
    except InputError as error:
        raise Outcome(_abi.INVALID_OUTPUT, f"out {error}") from None
    return found


def _overlap(first: Strided, second: Strided) -> bool:
    return max(first.address, second.address) < min(first.end, second.end)


class History:
    """Holds on to the latest result as a caller would, so that no allocator can hand its memory out again."""

    def __init__(self) -> None:
        self._latest: tuple[Strided, Array] | None = None

    def reuses_memory(self, out: Array, place: Strided, inputs: list[Strided]) -> bool:
        """Records a result, and says whether it lies where the one before did."""
        earlier, self._latest = self._latest, None
        if any(_overlap(place, other) for other in inputs):
            return False
        if place.end - place.address <= _LARGEST_KEPT:
            self._latest = (place, out)
        return earlier is not None and _overlap(place, earlier[0])
