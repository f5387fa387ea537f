"""The lists by which sparse kernels are told their keys. Scripts get this source too.

On a cache, top-k attention is paged decoding with keys named slot by slot. On dense K and V it is a mask.
"""

from typing import Any


def _ranks(xp: Any, lane: Any, row: Any, width: int) -> Any:
    """The entry that each lane holds. Rows take turns: the padding comes last, first, or scattered."""
    stride = next(prime for prime in (37, 41, 43, 47, 53, 59, 61) if width % prime)
    return xp.where(row % 3 == 0, lane, xp.where(row % 3 == 1, width - 1 - lane, lane * stride % width))


def index_lists(
    xp: Any, ones: Any, table: Any, lengths: Any, cache: tuple[int, int], has_counts: bool
) -> Any:
    """Padding is -1, but lanes past a count name the slots after the last key's.

    `ones` has the lists' shape, and `cache` is its pages and their size. Diagnosis knows this layout too.
    """
    (pages, size), width = cache, ones.shape[1]
    if table.shape[1] * pages == 0:
        return -ones
    lane, row, lengths = ones.cumsum(1) - 1, ones.cumsum(0) - 1, lengths[:, None]
    rank = _ranks(xp, lane, row, width)
    key = xp.minimum(rank, lengths - 1)
    slots = xp.where(key < 0, -1, table[row, key // size] * size + key % size)
    is_named = (rank < lengths) | ((row % 3 == 0) & has_counts)
    return xp.asarray(xp.where(is_named, (slots + rank - key) % (pages * size), -1), dtype=xp.int32)


def listed_blocks(xp: Any, mask_mod: Any, pairs: tuple[int, ...], block: tuple[int, ...], device: str) -> Any:
    """Which blocks of (batch, head, row, key) are seen, if the mask has no edge within one."""
    places = [
        xp.arange(n, device=device).view([-1 if i == axis else 1 for i in range(4)])
        for axis, n in enumerate(pairs)
    ]
    firsts = [
        place[(slice(None),) * axis + (slice(None, None, block[axis]),)] for axis, place in enumerate(places)
    ]
    shape = xp.broadcast_shapes(*(first.shape for first in firsts))
    if mask_mod is None:
        return xp.ones(shape, dtype=xp.bool, device=device)
    if device == "cpu" or not xp.cuda.is_current_stream_capturing():
        by_block = mask_mod(*(place // size * size for place, size in zip(places, block, strict=True)))
        if (mask_mod(*places) != by_block).any():
            raise NotImplementedError("the mask function has edges within the blocks of the index lists")
    return mask_mod(*firsts).expand(shape)


def block_lists(xp: Any, seen: Any, width: int, has_counts: bool) -> Any:
    """With counts, the blocks come first and in order, and the lanes past them name hidden ones."""
    blocks = seen.shape[3]
    order = xp.nn.functional.pad(xp.argsort(~seen, dim=3, stable=True), (0, max(width - blocks, 0)))[
        ..., :width
    ]
    if has_counts:
        return order.to(xp.int32)
    lane, row = (xp.arange(n, device=seen.device) for n in (width, seen.shape[2]))
    rank = _ranks(xp, lane, row[:, None], width).expand(order.shape)
    return order.gather(3, rank).masked_fill(rank >= seen.sum(3, keepdim=True), -1).to(xp.int32)
