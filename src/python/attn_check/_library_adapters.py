"""Calls of known libraries that no signature can describe. Each gets the library's function or class."""

import importlib
from collections.abc import Callable
from typing import Any

from . import _abi
from ._adapter import Call
from ._parameters import parameters_of

FLASHINFER_TAKES = "paged window_left softcap"
SGLANG_EXTEND_TAKES = "out packed_queries kv_indptr kv_indices causal softcap sinks"
XFORMERS_TAKES = "causal bias dropout"
_FLASHINFER_WORKSPACE = 128 << 20


def flashinfer_paged(wrapper_class: Callable[..., Any], call: Call) -> Any:
    wrapper = wrapper_class(call.scratch(_FLASHINFER_WORKSPACE))
    is_prefill = hasattr(call, "cu_seqlens_q")
    wrapper.plan(
        *[call.cu_seqlens_q] if is_prefill else [],
        *(call.kv_indptr, call.kv_indices, call.last_page_len),
        *(call.q.shape[1], call.k.shape[2], call.q.shape[2], call.page_size),
        **{"causal": call.causal, "head_dim_vo": call.v.shape[3]} if is_prefill else {},
        sm_scale=call.scale,
        window_left=call.window_left,
        logits_soft_cap=call.softcap,
        q_data_type=call.q.dtype,
    )
    return wrapper.run(call.q, (call.k, call.v), return_lse=True)


def sglang_extend(function: Callable[..., Any], call: Call) -> None:
    """Each sequence's last keys, one for each query, come apart from the cache that holds its prefix."""
    import torch

    starts, offsets = call.kv_indptr.tolist(), call.cu_seqlens_q.tolist()
    is_new = torch.zeros_like(call.kv_indices, dtype=torch.bool)
    for end, first, last in zip(starts[1:], offsets, offsets[1:], strict=False):
        is_new[end - (last - first) : end] = True
    new = call.kv_indices[is_new]
    names = [parameter.name for parameter in parameters_of(function)]
    function(
        *(call.q, call.k[new], call.v[new], call.out, call.k, call.v),
        *(call.cu_seqlens_q, call.kv_indptr - call.cu_seqlens_q, call.kv_indices[~is_new]),
        **{name: 1.0 for name in ("k_scale", "v_scale") if name in names},
        custom_mask=None,
        is_causal=call.causal,
        mask_indptr=None,
        max_len_extend=call.max_seqlen_q,
        sm_scale=call.scale,
        logit_cap=call.softcap,
        sinks=call.sinks,
    )


def vllm_quant_mode(call: _abi.Call) -> str:
    """The number of its KVQuantMode. Without one, it reads a cache's codes as values."""
    return str({None: 0, b"int8:token": 2, b"e4m3:token": 3}.get(call.kv_dtype or None, 1))


def xformers(function: Callable[..., Any], call: Call) -> Any:
    bias = call.bias
    if call.causal:
        mask = importlib.import_module("xformers.ops").LowerTriangularMask()
        bias = mask if bias is None else mask.add_bias(bias)
    return function(call.q, call.k, call.v, attn_bias=bias, p=call.dropout, scale=call.scale)
