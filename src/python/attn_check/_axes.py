"""From the library's four axes (batch, head, row, column) to those that a Python kernel takes, and back.

Each step is Python source, to be put after an array's name, since standalone scripts take the same steps. It
means the same in every framework.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ._library import InputError
from ._tables import TENSORS

_OURS = "bhsd"
_BY_KIND = {
    "pairs": "bhsd",
    "per_entry_and_head": "bh",
    "per_head": "h",
    "per_entry_and_kv_head": "bh",
    "list": "d",
    "per_entry_and_page": "bd",
}


def _unmerged(axes: str) -> str:
    return axes.replace("e", "hd")


def shape_in(axes: str, size: Sequence[int]) -> tuple[int, ...]:
    sizes = dict(zip(_OURS, size, strict=True)) | {"e": size[1] * size[3]}
    return tuple(sizes[letter] for letter in axes)


def _swaps(present: str, wanted: str) -> str:
    order, source = list(present), ""
    for i, letter in enumerate(wanted):
        if (j := order.index(letter)) != i:
            order[i], order[j] = order[j], order[i]
            source += f".swapaxes({i}, {j})"
    return source


def _index(axes: str, absent: str) -> str:
    items = [":" if letter in axes else absent for letter in _OURS]
    while items and items[-1] == ":":
        items.pop()
    return f"[{', '.join(items)}]" if items else ""


def step_to(axes: str, size: Sequence[int] = ()) -> str:
    """Merging the heads needs the size."""
    apart = _unmerged(axes)
    source = _index(apart, "0") + _swaps("".join(x for x in _OURS if x in apart), apart)
    return source + (f".reshape({shape_in(axes, size)})" if "e" in axes else "")


def step_from(axes: str, size: Sequence[int]) -> str:
    apart = _unmerged(axes)
    source = f".reshape({shape_in(apart, size)})" if "e" in axes else ""
    return source + _swaps(apart, "".join(x for x in _OURS if x in apart)) + _index(apart, "None")


def packed_axis(axes: str) -> int:
    """Where Q, K and V are told apart in a packed tensor: (3, B, H, S, D), (B, S, 3, H, D), (T, 3, H, D)."""
    return 0 if axes.startswith("bh") else _unmerged(axes).index("h")


@dataclass(frozen=True)
class Axes:
    """As letters of "bhsd". An "e" is the heads and the columns, merged. Pages count as the batch."""

    q: str
    kv: str
    out: str

    @staticmethod
    def parse(text: str) -> "Axes":
        parts = text.lower().replace("t", "s").split(",")
        for i, apart in enumerate(map(_unmerged, parts)):
            needed = set("d" if i == 1 else "hd")  # A cache may have one head, and no axis for it.
            if len(parts) > 3 or len(set(apart)) < len(apart) or not needed <= set(apart) <= set(_OURS):
                raise InputError(
                    f"'{text}' does not give the axes of Q, K and V, and out, as 'bhd,bshd,bhd' does"
                )
        return Axes(*(parts + parts[:1] * 2)[:3])

    def __str__(self) -> str:
        if self.out != self.q:
            return f"{self.q},{self.kv},{self.out}"
        return self.q if self.kv == self.q else f"{self.q},{self.kv}"

    def in_call(self, packed_queries: bool, packed_keys: bool, paged: bool) -> "Axes":
        q, out = (("se" if "e" in x else "shd") if packed_queries else x for x in (self.q, self.out))
        if packed_keys:
            return Axes(q, "se" if "e" in self.kv else "shd" if "h" in self.kv else "sd", out)
        return Axes(q, "b" + self.kv if "b" not in self.kv and (paged or packed_queries) else self.kv, out)

    def of(self, name: str) -> str:
        """Of a tensor of the library's table, or a packed one."""
        if name == "lse":
            return "".join(letter for letter in "bhs" if letter in _unmerged(self.q))
        if name in ("out", "dout"):
            return self.out
        kind = {"qkv": "queries", "kv": "keys"}.get(name) or TENSORS[name].axes
        return (_BY_KIND | {"queries": self.q, "keys": self.kv})[kind]
