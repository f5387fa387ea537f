"""Finds the log-sum-exp among a function's further results, in whatever shape it has."""

from dataclasses import dataclass

from . import _abi
from ._framework import Strided
from ._results import Item

_DTYPES = ("float32", "float64", "float16", "bfloat16")
_NAMES = ("lse", "logsumexp", "log_sum_exp", "log_sumexp")
_OTHER_NAMES = ("max", "sum", "weight", "prob", "mask", "score", "entropy")
_MOST_PADDING = 256


@dataclass
class Lse:
    item: Item
    by_token: bool  # Its heads are the inner axis.

    @property
    def step(self) -> str:
        """Source that follows its name, and gives it the axes (batch, head, row, 1) of a Q with four."""
        if self.by_token:
            return ".reshape(q.shape[0], q.shape[2], q.shape[1], 1).swapaxes(1, 2)"
        return ".reshape(*q.shape[:2], -1, 1)[:, :, : q.shape[2]]"


def _orders(shape: tuple[int, ...], call: _abi.Call, layout: str) -> set[bool]:
    """The values of `by_token` with which an LSE of this call could have this shape."""
    batch, heads, rows, _ = call.q.contents.size
    orders = set()
    for size in (shape, shape[:-1]) if shape[-1:] == (1,) else (shape,):
        # Some kernels pad the rows to a whole tile.
        last = size[-1] if size else 0
        length = last if rows < last < rows + _MOST_PADDING and last % 16 == 0 else rows
        if size in ((batch, heads, length), (batch * heads, length)):
            orders.add(False)
        if size in ((batch, rows, heads), (batch * rows, heads)):
            orders.add(True)
        if size == (batch * heads * rows,) and (layout == "bhsd" or rows == 1):
            orders.add(False)
    # With one head or one row, both are the same.
    return {False} if len(orders) == 2 and 1 in (heads, rows) else orders


def _fits_another_result(shape: tuple[int, ...], call: _abi.Call) -> bool:
    """Attention weights, also averaged over the heads, or tokens that are handed back."""
    batch, heads, rows, columns = call.q.contents.size
    keys = max(call.kv_len, 1)
    others = [(batch, heads, rows, keys), (batch, rows, heads, keys), (batch * heads, rows, keys)]
    others += [(batch, rows, keys), (batch, rows, heads * call.v_dim), (batch, heads, rows, columns)]
    if batch == 1:
        others += [(rows, keys), (rows, heads, keys), (rows, heads, columns)]
    return shape in others


def lse_among(arrays: list[tuple[Item, Strided]], call: _abi.Call, layout: str) -> Lse | None:
    """The item that is an LSE beyond doubt. It depends on this call alone, so that a failure repeats."""
    named = [x for x in arrays if any(name in x[0].name for name in _NAMES)]
    found = []
    for item, array in named or [x for x in arrays if not any(name in x[0].name for name in _OTHER_NAMES)]:
        if array.dtype in _DTYPES and (named or not _fits_another_result(array.shape, call)):
            found += [Lse(item, by_token) for by_token in _orders(array.shape, call, layout)]
    return found[0] if len(found) == 1 else None
