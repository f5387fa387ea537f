"""Plain attention behind the signatures and conventions of flash-attn 2, 3 and 4, and of vLLM's fork."""

import math
import os

import torch

OPEN = (-1, -1)


def refuse(*given):
    assert all(x is None or (not torch.is_tensor(x) and not x) for x in given), "not supported"


def sequence(q, k, v, scale, causal, window, softcap):
    """On (row, head, column) tensors. With $FAULTS it is wrong from 100 keys on."""
    group, rows, keys = q.shape[1] // k.shape[1], len(q), len(k)
    k, v = (x.double().repeat_interleave(group, 1) for x in (k, v))
    s = torch.einsum("ihd,jhd->hij", q.double(), k) * (q.shape[2] ** -0.5 if scale is None else scale)
    s = softcap * (s / softcap).tanh() if softcap else s
    left, right = (math.inf if x is None or x < 0 else x for x in window or OPEN)
    ahead = torch.arange(keys) - torch.arange(rows)[:, None] - (keys - rows)
    hidden = (ahead < -left) | (ahead > (0 if causal else right))
    weights = s.masked_fill(hidden, -1e300).softmax(2) * ~hidden
    gain = 1.1 if "FAULTS" in os.environ and keys > 100 else 1
    out = torch.einsum("hij,jhd->ihd", weights, v) * gain
    return out.to(q.dtype), s.detach().masked_fill(hidden, -math.inf).logsumexp(2).float()


def split(x, offsets, lengths=None, table=None):
    """The rows of each sequence of a batch, of packed tokens or of a paged cache."""
    if table is not None:
        assert offsets is None and lengths is not None, "pages need lengths, and no offsets"
        x = [x[pages[: -(-n // x.shape[1])]].flatten(0, 1) for pages, n in zip(table, lengths, strict=True)]
    elif offsets is not None:
        x = x.tensor_split(offsets[1:].tolist())[:-1]
    return list(x) if lengths is None else [rows[:n] for rows, n in zip(x, lengths, strict=True)]


def flash(q, k, v, options, offsets=(None, None), lengths=None, table=None):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16), "fp16 or bf16"
    assert q.dim() == (4 if offsets[0] is None else 3) and q.stride(-1) == 1
    keys = (split(x, offsets[1], lengths, table) for x in (k, v))
    results = [sequence(*x, *options) for x in zip(split(q, offsets[0]), *keys, strict=True)]
    outs, lses = zip(*results, strict=True)
    if offsets[0] is None:
        return torch.stack(outs), torch.stack(lses)
    return torch.cat(outs), torch.cat(lses, 1)


def cached(q, k_cache, v_cache, k, v, lengths, table, options):
    for i in range(len(q) if k is not None else 0):
        at = torch.arange(k.shape[1]) + lengths[i]
        place = (i, at) if table is None else (table[i, at // k_cache.shape[1]], at % k_cache.shape[1])
        k_cache[place], v_cache[place] = k[i], v[i]
    with torch.no_grad():
        return flash(
            q, k_cache, v_cache, options, lengths=lengths if k is None else lengths + k.shape[1], table=table
        )


def as_two(result, wanted):
    """A row that sees no key has an LSE of +inf."""
    out, lse = result
    return (out, lse.where(lse > -math.inf, math.inf), None) if wanted else out


def two(
    q,
    k,
    v,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=OPEN,
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
):
    refuse(dropout_p, alibi_slopes)
    return as_two(flash(q, k, v, (softmax_scale, causal, window_size, softcap)), return_attn_probs)


def two_qkv(qkv, dropout_p=0.0, softmax_scale=None, causal=False, window_size=OPEN, return_attn_probs=False):
    return two(
        *qkv.unbind(2), dropout_p, softmax_scale, causal, window_size, return_attn_probs=return_attn_probs
    )


def two_kv(q, kv, dropout_p=0.0, softmax_scale=None, causal=False, window_size=OPEN):
    return two(q, *kv.unbind(2), dropout_p, softmax_scale, causal, window_size)


def two_varlen(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=OPEN,
    softcap=0.0,
    return_attn_probs=False,
    block_table=None,
):
    refuse(dropout_p)
    assert max_seqlen_q >= cu_seqlens_q.diff().max() and max_seqlen_k >= cu_seqlens_k.diff().max()
    options, is_paged = (softmax_scale, causal, window_size, softcap), block_table is not None
    offsets, lengths = (cu_seqlens_q, None if is_paged else cu_seqlens_k), cu_seqlens_k.diff()
    return as_two(flash(q, k, v, options, offsets, lengths, block_table), return_attn_probs)


def two_cache(
    q,
    k_cache,
    v_cache,
    k=None,
    v=None,
    rotary_cos=None,
    rotary_sin=None,
    cache_seqlens=None,
    cache_batch_idx=None,
    cache_leftpad=None,
    block_table=None,
    softmax_scale=None,
    causal=False,
    window_size=OPEN,
    softcap=0.0,
    rotary_interleaved=True,
    num_splits=0,
    return_softmax_lse=False,
):
    refuse(rotary_cos, rotary_sin, cache_batch_idx, cache_leftpad)
    options = (softmax_scale, causal, window_size, softcap)
    result = cached(q, k_cache, v_cache, k, v, cache_seqlens, block_table, options)
    return result if return_softmax_lse else result[0]


def three(
    q,
    k,
    v,
    softmax_scale=None,
    causal=False,
    qv=None,
    q_descale=None,
    k_descale=None,
    v_descale=None,
    window_size=OPEN,
    attention_chunk=0,
    softcap=0.0,
    pack_gqa=None,
    return_attn_probs=False,
):
    refuse(qv, q_descale, k_descale, v_descale, attention_chunk)
    result = flash(q, k, v, (softmax_scale, causal, window_size, softcap))
    return result if return_attn_probs else result[0]


def three_varlen(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    seqused_q=None,
    seqused_k=None,
    softmax_scale=None,
    causal=False,
    window_size=OPEN,
    softcap=0.0,
):
    refuse(seqused_q)
    options = (softmax_scale, causal, window_size, softcap)
    return flash(q, k, v, options, (cu_seqlens_q, cu_seqlens_k), seqused_k)[0]


def three_cache(
    q,
    k_cache,
    v_cache,
    k=None,
    v=None,
    qv=None,
    cache_seqlens=None,
    page_table=None,
    cu_seqlens_q=None,
    cu_seqlens_k_new=None,
    max_seqlen_q=None,
    softmax_scale=None,
    causal=False,
    window_size=OPEN,
    softcap=0.0,
    return_softmax_lse=False,
):
    refuse(qv, cu_seqlens_k_new)
    options = (softmax_scale, causal, window_size, softcap)
    if cu_seqlens_q is None:
        result = cached(q, k_cache, v_cache, k, v, cache_seqlens, page_table, options)
    else:
        refuse(k, v)
        with torch.no_grad():
            result = flash(q, k_cache, v_cache, options, (cu_seqlens_q, None), cache_seqlens, page_table)
    return result if return_softmax_lse else result[0]


def four(
    q,
    k,
    v,
    qv=None,
    gather_kv_indices=None,
    softmax_scale=None,
    causal=False,
    window_size=(None, None),
    learnable_sink=None,
    softcap=0.0,
    score_mod=None,
    mask_mod=None,
    return_lse=False,
):
    refuse(qv, gather_kv_indices, learnable_sink, score_mod, mask_mod)
    out, lse = flash(q, k, v, (softmax_scale, causal, window_size, softcap))
    return out, lse if return_lse or q.requires_grad else None


def four_varlen(
    q,
    k,
    v,
    qv=None,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    max_seqlen_q=None,
    max_seqlen_k=None,
    seqused_q=None,
    seqused_k=None,
    page_table=None,
    softmax_scale=None,
    causal=False,
    window_size=(None, None),
    softcap=0.0,
    return_lse=False,
):
    refuse(qv, seqused_q)
    options = (softmax_scale, causal, window_size, softcap)
    out, lse = flash(q, k, v, options, (cu_seqlens_q, cu_seqlens_k), seqused_k, page_table)
    return out, lse if return_lse or q.requires_grad else None


def vllm_varlen(
    q,
    k,
    v,
    max_seqlen_q,
    cu_seqlens_q,
    max_seqlen_k,
    cu_seqlens_k=None,
    seqused_k=None,
    q_v=None,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=None,
    softcap=0.0,
    block_table=None,
    return_softmax_lse=False,
    out=None,
    fa_version=2,
    s_aux=None,
):
    refuse(q_v, dropout_p, s_aux)
    assert (cu_seqlens_k is None) != (seqused_k is None), "offsets or lengths, and not both"
    options = (softmax_scale, causal, window_size, softcap)
    with torch.no_grad():
        result, lse = flash(q, k, v, options, (cu_seqlens_q, cu_seqlens_k), seqused_k, block_table)
    out = result if out is None else out.copy_(result)
    return (out, lse) if return_softmax_lse else out
