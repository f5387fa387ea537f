"""Known libraries by their import paths, each against a stand-in with its signature and conventions."""

from pathlib import Path

import attn_check
import flash_stand_ins
import pytest
from test_binding import ONE

STAND_INS = {
    "xformers.ops:memory_efficient_attention": """
class LowerTriangularMask:
    bias = None
    def add_bias(self, bias):
        self.bias = bias
        return self

def memory_efficient_attention(query, key, value, attn_bias=None, p=0.0, scale=None):
    assert not p
    def masked(s):
        if isinstance(attn_bias, LowerTriangularMask):
            s = s + torch.full_like(s, -1e300).triu(1)
        bias = getattr(attn_bias, "bias", attn_bias)
        return s if bias is None else s + bias
    return t(one(t(query), t(key), t(value), scale, mask=masked))
""",
    "flashinfer:single_decode_with_kv_cache": """
def single_decode_with_kv_cache(q, k, v, k_scale=None, window_left=-1, sm_scale=None, return_lse=False):
    out = one(q[:, None], t(k), t(v), sm_scale, False, window_left)[:, 0].detach()
    return (out, one.lse[:, 0] * 1.4426950409) if return_lse else out
""",
    "flashinfer:BatchPrefillWithPagedKVCacheWrapper": """
class BatchPrefillWithPagedKVCacheWrapper:
    def __init__(self, float_workspace_buffer):
        assert float_workspace_buffer.dtype == torch.uint8

    def plan(self, *tables_and_sizes, head_dim_vo=None, causal=False, sm_scale=None, window_left=-1,
             logits_soft_cap=None, q_data_type="float16"):
        assert not logits_soft_cap
        self.tables, self.sizes = tables_and_sizes[:4], tables_and_sizes[4:]
        self.options = (sm_scale, causal, window_left)

    def run(self, q, paged_kv_cache, return_lse=False):
        assert self.sizes == (q.shape[1], paged_kv_cache[0].shape[2], q.shape[2], paged_kv_cache[0].shape[1])
        offsets, starts, pages, lasts = self.tables
        out, lse = q.new_zeros(*q.shape[:2], paged_kv_cache[1].shape[3]), torch.zeros(q.shape[:2])
        for i, last in enumerate(lasts):
            own, rows = pages[starts[i] : starts[i + 1]], slice(*offsets[i : i + 2])
            k, v = (t(x[own].flatten(0, 1)[: (len(own) - 1) * x.shape[1] + last]) for x in paged_kv_cache)
            out[rows] = t(one(t(q[rows]), k, v, *self.options))
            lse[rows] = one.lse.T * 1.4426950409
        return out, lse
""",
    "sglang:extend_attention_fwd": """
def extend_attention_fwd(q, k, v, o, k_buffer, v_buffer, qo_indptr, kv_indptr, kv_indices, custom_mask,
                         is_causal, mask_indptr, max_len_extend, k_scale, v_scale, sm_scale=None,
                         logit_cap=0.0, sinks=None):
    assert not logit_cap and sinks is None
    for i in range(len(qo_indptr) - 1):
        rows, prefix = slice(*qo_indptr[i : i + 2]), kv_indices[slice(*kv_indptr[i : i + 2])]
        keys, values = (t(torch.cat([old[prefix], new[rows]])) for old, new in ((k_buffer, k), (v_buffer, v)))
        o[rows] = t(one(t(q[rows]), keys, values, sm_scale, is_causal))
""",
}
FLASH = {
    "flash_attn:flash_attn_func": "two",
    "flash_attn:flash_attn_qkvpacked_func": "two_qkv",
    "flash_attn:flash_attn_kvpacked_func": "two_kv",
    "flash_attn:flash_attn_varlen_func": "two_varlen",
    "flash_attn:flash_attn_with_kvcache": "two_cache",
    "flash_attn_interface:flash_attn_func": "three",
    "flash_attn_interface:flash_attn_varlen_func": "three_varlen",
    "flash_attn_interface:flash_attn_with_kvcache": "three_cache",
    "flash_attn.cute:flash_attn_func": "four",
    "flash_attn.cute:flash_attn_varlen_func": "four_varlen",
    "vllm.vllm_flash_attn:flash_attn_varlen_func": "vllm_varlen",
}
STAND_INS |= {
    name: f"{Path(flash_stand_ins.__file__).read_text()}\n{name.partition(':')[2]} = {own}"
    for name, own in FLASH.items()
}


@pytest.mark.parametrize("name", STAND_INS)
def test_a_library_is_called_by_its_import_path(name, monkeypatch):
    path = Path(name.partition(":")[0].replace(".", "/"), "__init__.py")
    path.parent.mkdir(parents=True)
    path.write_text("import os, torch\n" + ONE + STAND_INS[name])
    flags = dict(device="cpu", probe="reference", cases=14, dtype="fp16")
    report = attn_check.audit("py:" + name, **flags)
    assert report.passed and not report.findings and not any("seen to" in line for line in report.assumed), (
        str(report)
    )
    monkeypatch.setenv("FAULTS", "")
    assert not attn_check.check(kernel="py:" + name, device="cpu", probe="reference").passed


def test_a_module_with_a_similar_name_is_held_to_no_librarys_conventions():
    source = "from torch.nn.functional import scaled_dot_product_attention as sdpa\n"
    source += "def flash_attn_func(q, k, v, causal=False): return sdpa(q, k, v, is_causal=causal)"
    Path("flash_attn_triton.py").write_text(source)
    flags = dict(device="cpu", probe="reference", shape=(2, 3, 40, 16), kv_len=70, causal=True)
    assert attn_check.check(kernel="py:flash_attn_triton:flash_attn_func", **flags).passed


VLLM = """
def unified_attention(q, k, v, out, cu_seqlens_q, seqused_k, softmax_scale, causal, block_table,
                      q_descale, k_descale, v_descale, kv_quant_mode=0,
                      k_scale_cache=None, v_scale_cache=None):
    assert kv_quant_mode != 2 or k.dtype == torch.int8
    k, v = k.float(), v.float()
    if kv_quant_mode == 1:
        k, v = k * k_descale.flatten()[0], v * v_descale.flatten()[0]
    if kv_quant_mode >= 2:
        k, v = (x * scale.view(*x.shape[:3], 1) for x, scale in ((k, k_scale_cache), (v, v_scale_cache)))
    for i, length in enumerate(seqused_k):
        rows, pages = slice(*cu_seqlens_q[i : i + 2]), block_table[i, : -(-length // k.shape[1])]
        keys, values = (t(x[pages].flatten(0, 1)[:length]) for x in (k, v))
        out[rows] = t(one(t(q[rows]), keys, values, softmax_scale, causal))
"""


@pytest.mark.parametrize("kv_dtype", ["none", "e4m3", "int8", "e4m3:token"])
def test_vllm_is_told_the_format_of_its_cache(kv_dtype):
    Path("vllm.py").write_text("import os, torch\n" + ONE + VLLM)
    flags = dict(device="cpu", probe="reference", shape=(2, 4, 20, 64), kv_heads=2, kv_dtype=kv_dtype)
    report = attn_check.check(kernel="py:vllm:unified_attention", **flags)
    assert report.passed and not report.findings, str(report)
