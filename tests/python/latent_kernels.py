"""Decoding kernels with serving engines' signatures. Each has the fault that $FAULTS names."""

import math
import os

import torch


def has(fault):
    return os.environ.get("FAULTS") == fault


def attend(q, keys, values, scale, seen=None):
    """Q is (heads, columns), and the others have a row for each key."""
    scores = q.double() @ keys.double().T * scale
    if seen is not None:
        scores, values = scores.masked_fill(~seen, -math.inf), values.masked_fill(~seen[:, None], 0)
    weights = scores.softmax(1).masked_fill(scores == -math.inf, 0)
    return (weights @ values.double()).to(q.dtype)


def joint(q, kv_cache, block_table, cache_seqlens, head_dim_v, softmax_scale):
    assert q.shape[1] == 1 and kv_cache.shape[2] == 1
    out = q.new_empty(*q.shape[:3], head_dim_v)
    for i, length in enumerate(cache_seqlens.tolist()):
        keys = kv_cache[block_table[i, : -(-length // kv_cache.shape[1])].long()].flatten(0, 2)[:length]
        values = keys[:, -head_dim_v:] if has("columns") else keys[:, :head_dim_v]
        out[i, 0] = attend(q[i, 0], keys, values, softmax_scale)
    return out


def split(q_nope, q_pe, ckv_cache, kpe_cache, kv_indptr, kv_indices, sm_scale):
    out = torch.empty_like(q_nope)
    q = torch.cat([q_nope, q_pe * (not has("rotary"))], 2)
    for i in range(len(q)):
        slots = kv_indices[kv_indptr[i] : kv_indptr[i + 1]].long()
        values = ckv_cache[slots, 0]
        out[i] = attend(q[i], torch.cat([values, kpe_cache[slots, 0]], 1), values, sm_scale)
    return out


def listed(q, kv, indices, sm_scale, d_v=512, topk_length=None):
    assert indices.shape[1] == 1 and indices.dim() == 3
    out = q.new_empty(*q.shape[:2], d_v)
    ignores_count = has("count") or (has("count of many") and len(q) > 64)
    for i, lanes in enumerate(indices[:, 0].long()):
        seen = (lanes >= 0) & (ignores_count or torch.arange(len(lanes)) < topk_length[i])
        seen = seen.cumprod(0).bool() if has("first gap") else seen
        keys = kv.flatten(0, -2)[lanes] if kv.numel() else q.new_zeros(len(lanes), q.shape[2])
        out[i] = attend(q[i], keys.masked_fill(~seen[:, None], 0), keys[:, :d_v], sm_scale, seen)
    return out


def cached(q, k, v, scale, k_scale=1.0, v_scale=1.0):
    assert q.shape[1] == k.shape[1]
    k_scale = k_scale**2 if has("twice") else k_scale
    queries = q.to(k.dtype) if has("queries and weights") else q
    weights = (queries.float() @ (k.float() * k_scale).to(q.dtype).float().mT * scale).softmax(3)
    if (has("weights") or has("queries and weights")) and k.itemsize == 1:
        top = weights.amax(3, keepdim=True)
        weights = (weights / top).to(k.dtype).float() * top
    return (weights @ (v.float() * v_scale).to(q.dtype).float()).to(q.dtype)


def in_int8(x):
    step = x.abs().amax((2, 3), keepdim=True).clamp(min=1e-30) / 127
    return (x / step).round() * step


def rounded(q, k, v, scale):
    assert q.shape[1] == k.shape[1] and q.numel() and k.numel()
    scores = in_int8(q.float()) @ in_int8(k.float()).mT * scale
    if has("tile") and k.shape[2] > 128:
        scores[..., 64:128] = -math.inf
    return (scores.softmax(3) @ v.float()).to(q.dtype).detach()


def trained(q, kv, head_dim_v, scale, causal=False):
    """As (batch, head, row, column). Autograd adds the gradient of V to that of K."""
    assert kv.shape[1] == 1
    values = kv.detach() if has("detached") else kv
    scores = q.double() @ kv.double().mT * scale
    hidden = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu(1) & causal
    return (scores.masked_fill(hidden, -math.inf).softmax(3) @ values[..., :head_dim_v].double()).to(q.dtype)


def trained_split(q_nope, q_pe, ckv, kpe, sm_scale):
    """With no axis for the cache's one head."""
    assert ckv.dim() == 3
    kv = torch.cat([ckv, kpe.detach() if has("rotary") else kpe], 2)[:, None]
    return trained(torch.cat([q_nope, q_pe], 3), kv, ckv.shape[2], sm_scale)


def viewed(q, k_cache, v_cache, block_table, cache_seqlens, softmax_scale):
    assert (
        v_cache._base is not None and v_cache.untyped_storage().nbytes() == k_cache.untyped_storage().nbytes()
    )
    return joint(q, k_cache, block_table, cache_seqlens, v_cache.shape[3], softmax_scale)


def any_cache(q, k_cache, v_cache, block_table, cache_seqlens, softmax_scale):
    assert q.shape[1] == 1 and k_cache.shape[2] == 1
    out = q.new_empty(*q.shape[:3], v_cache.shape[3])
    for i, length in enumerate(cache_seqlens.tolist()):
        pages = block_table[i, : -(-length // k_cache.shape[1])].long()
        keys, values = (x[pages].flatten(0, 2)[:length] for x in (k_cache, v_cache))
        out[i, 0] = attend(q[i, 0], keys, values, softmax_scale / (1 + has("halved")))
    return out
