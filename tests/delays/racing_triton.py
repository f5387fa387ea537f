"""Attention in Triton whose keys are split between two programs. The later one merges both parts.

`counts_early` counts a part as done before it is stored. The part with fewer keys ends microseconds ahead of
the other, so that does no harm unless it is held up, or a full card starts it late.
"""

import triton
import triton.language as tl

import torch

TILE = tl.constexpr(64)


@triton.jit(do_not_specialize=["q_len", "kv_len"])
def split_forward(Q, K, V, Out, Parts, Tickets, q_len, kv_len, scale, EARLY: tl.constexpr, DIM: tl.constexpr):
    pair, part = (tl.program_id(0) // 2).to(tl.int64), tl.program_id(0) % 2
    head, local, columns = pair // tl.cdiv(q_len, TILE), tl.arange(0, TILE), tl.arange(0, DIM)[None, :]
    rows = (pair % tl.cdiv(q_len, TILE) * TILE + local)[:, None]
    q = tl.load(Q + (head * q_len + rows) * DIM + columns, rows < q_len, 0.0)
    largest = tl.full([TILE], -1e30, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    out = tl.zeros([TILE, DIM], tl.float32)
    for first in range(part * TILE, tl.where(part == 0, TILE, kv_len), TILE):
        keys = first + local
        offsets, exists = (head * kv_len + keys[:, None]) * DIM + columns, keys[:, None] < kv_len
        scores = tl.dot(q, tl.trans(tl.load(K + offsets, exists, 0.0))) * scale
        scores = tl.where(keys[None, :] < kv_len, scores, float("-inf"))
        before, largest = largest, tl.maximum(largest, tl.max(scores, 1))
        weights, fade = tl.exp(scores - largest[:, None]), tl.exp(before - largest)
        total = total * fade + tl.sum(weights, 1)
        out = out * fade[:, None] + tl.dot(weights.to(q.dtype), tl.load(V + offsets, exists, 0.0))

    parts = Parts + (pair * 2 * TILE + local[:, None]) * (DIM + 2)
    own = parts + part * TILE * (DIM + 2)
    if EARLY:
        ticket = tl.atomic_add(Tickets + pair, 1)
    tl.store(own + columns, out)  # late store
    tl.store(own + DIM, largest[:, None])
    tl.store(own + DIM + 1, total[:, None])
    tl.debug_barrier()
    if not EARLY:
        ticket = tl.atomic_add(Tickets + pair, 1)
    if ticket == 1:
        second = parts + TILE * (DIM + 2)
        a, b = tl.load(parts + DIM, volatile=True), tl.load(second + DIM, volatile=True)
        a, b = tl.exp(a - tl.maximum(a, b)), tl.exp(b - tl.maximum(a, b))
        sums = a * tl.load(parts + DIM + 1, volatile=True) + b * tl.load(second + DIM + 1, volatile=True)
        merged = a * tl.load(parts + columns, volatile=True) + b * tl.load(second + columns, volatile=True)
        tl.store(Out + (head * q_len + rows) * DIM + columns, merged / sums, rows < q_len)


def run(q, k, v, early):
    assert q.shape[-1] == v.shape[-1] == 64 and q.shape[:2] == k.shape[:2] and q.numel() and k.numel()
    assert q.dtype in (torch.float16, torch.bfloat16)
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    pairs = q.shape[0] * q.shape[1] * triton.cdiv(q.shape[2], TILE.value)
    parts = torch.zeros(pairs, 2, TILE.value, 66, device=q.device)
    tickets = torch.zeros(pairs, dtype=torch.int32, device=q.device)
    out = torch.empty_like(q)
    split_forward[(2 * pairs,)](q, k, v, out, parts, tickets, q.shape[2], k.shape[2], 0.125, early, 64)
    return out


def counts_early(q, k, v):
    return run(q, k, v, True)


def counts_late(q, k, v):
    return run(q, k, v, False)
