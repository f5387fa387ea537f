"""Top-k attention is paged decoding whose keys are named slot by slot. Scripts get this source too."""

from typing import Any


def index_lists(xp: Any, ones: Any, table: Any, lengths: Any, page_size: int, has_counts: bool) -> Any:
    """Rows take turns: the padding comes last, comes first, or is scattered. It holds -1, but where a count
    ends the list, the lanes past it name other slots. `ones` has the lists' shape."""
    width, room = ones.shape[1], table.shape[1] * page_size
    if room == 0:
        return -ones
    lane, row = ones.cumsum(1) - 1, ones.cumsum(0) - 1
    stride = next(prime for prime in (37, 41, 43, 47, 53, 59, 61) if width % prime)
    rank = xp.where(row % 3 == 0, lane, xp.where(row % 3 == 1, width - 1 - lane, lane * stride % width))
    slots = table[row, rank % room // page_size] * page_size + rank % page_size
    is_named = (rank < lengths[:, None]) | ((row % 3 == 0) & has_counts)
    return xp.asarray(xp.where(is_named, slots, -1), dtype=xp.int32)
