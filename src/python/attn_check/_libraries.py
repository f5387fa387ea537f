"""How to call known libraries, and the limits that they document. Nothing here bears on a verdict."""

import fnmatch
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from . import _library_adapters as adapters
from ._adapter import Declaration, adapted

_HALVES = ("float16", "bfloat16")
_FLASH = Declaration(requires="unit-stride align=16", conventions="BOTTOM_RIGHT")
_FLASH_PACKAGES = "flash_attn flash_attn_3 flash_attn_interface"
_SERVING = Declaration(
    requires="unit-stride align=16 no-more-queries positive-scale", conventions="BOTTOM_RIGHT"
)
_FLASHINFER = replace(_SERVING, dtypes=_HALVES, conventions="BOTTOM_RIGHT LSE_BASE_2")
_SGLANG = replace(
    _SERVING,
    requires=_SERVING.requires + " non-empty",
    dtypes=_HALVES,
    names={"score_mod": "", "lse_out": ""},
)
_SPLITS = 8
_PARTS = f"{{call.batch}}, {{call.heads}}, {_SPLITS}"

# By the top packages, and a pattern for the function's name. The first that fits counts.
_DECLARATIONS = {
    (_FLASH_PACKAGES, "*varlen*"): replace(_FLASH, axes="thd", names={"score_mod": "", "mask_mod": ""}),
    (_FLASH_PACKAGES, "flash_attn_*"): replace(_FLASH, axes="bshd", names={"score_mod": "", "mask_mod": ""}),
    ("vllm vllm_flash_attn", "flash_attn_varlen_func"): replace(
        _FLASH, axes="thd", requires=_FLASH.requires + " same-dtype", open_side="-1"
    ),
    ("vllm", "unified_attention"): replace(
        _SERVING,
        axes="thd",
        requires=_SERVING.requires + " one-descale",
        dtypes=_HALVES,
        names={"alibi_slopes": ""},
        modes={"kv_quant_mode": adapters.vllm_quant_mode},
        causal_windows=True,
    ),
    ("sglang", "decode_attention_fwd"): replace(
        _SGLANG,
        requires=_SGLANG.requires + " contiguous",
        constants={"max_kv_splits": str(_SPLITS)},
        modes={"has_mla": lambda call: repr(call.has_latent_cache)},
        arrays={
            "attn_logits": f"filled(({_PARTS}, {{call.v_dim}}), 0, 'float32')",
            "attn_lse": f"filled(({_PARTS}), 0, 'float32')",
            "num_kv_splits": f"filled(({{call.batch}},), {_SPLITS}, 'int32')",
        },
    ),
    ("flashinfer", "single_prefill_with_kv_cache"): replace(
        _FLASHINFER, axes="shd", requires=_FLASHINFER.requires + " non-empty"
    ),
    ("flashinfer", "single_decode_with_kv_cache"): replace(_FLASHINFER, axes="hd,shd"),
    ("sageattention", "sageattn"): Declaration("bhsd", "unit-stride same-length non-empty", _HALVES),
    ("jax", "dot_product_attention"): Declaration("bshd", conventions="TOP_LEFT", open_side=str(1 << 30)),
    ("jax", "mha"): Declaration(
        "bshd", "multiple=128 same-heads", constants={"segment_ids": "None"}, names={"return_residuals": ""}
    ),
}
_ADAPTERS: dict[tuple[str, str], tuple[Callable[..., Any], str, Declaration]] = {
    ("sglang", "extend_attention_fwd"): (
        adapters.sglang_extend,
        adapters.SGLANG_EXTEND_TAKES,
        replace(_SGLANG, names={}),
    ),
    ("flashinfer", "BatchDecodeWithPagedKVCacheWrapper"): (
        adapters.flashinfer_paged,
        adapters.FLASHINFER_TAKES,
        replace(_FLASHINFER, axes="bhd,bshd"),
    ),
    ("flashinfer", "BatchPrefillWithPagedKVCacheWrapper"): (
        adapters.flashinfer_paged,
        adapters.FLASHINFER_TAKES + " packed_queries causal",
        replace(_FLASHINFER, axes="thd"),
    ),
    ("xformers", "memory_efficient_attention"): (
        adapters.xformers,
        adapters.XFORMERS_TAKES,
        Declaration("bshd", "unit-stride same-heads", conventions="TOP_LEFT"),
    ),
}


def _entry(table: dict[tuple[str, str], Any], place: str, name: str) -> Any:
    package = place.partition(".")[0]
    keys = (key for key in table if package in key[0].split() and fnmatch.fnmatchcase(name, key[1]))
    return table.get(next(keys, ("", "")))


def declaration_for(place: str, name: str, function: object) -> Declaration:
    known = getattr(function, "attn_check_declaration", None) or _entry(_DECLARATIONS, place, name)
    return known or Declaration()


def has_adapter(place: str, name: str) -> bool:
    return _entry(_ADAPTERS, place, name) is not None


def with_adapter(place: str, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    adapter, takes, declaration = _entry(_ADAPTERS, place, name)
    return adapted(lambda call: adapter(function, call), takes, declaration)
