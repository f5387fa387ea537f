"""Other people's kernels, by their import paths. scripts/test-libraries installs them, and runs this."""

import os

import pytest

# It compiles for over a minute for each other dtype and head size.
FLASHINFER = ["--dtype", "fp16", "--head-dim", 128, "--v-dim", 128]
VLLM = "py:vllm.v1.attention.ops.triton_unified_attention:unified_attention"
SGLANG_DECODE = "py:sglang.kernels.ops.attention.decode_attention:decode_attention_fwd"
KERNELS = {
    "vllm": [VLLM],
    "vllm-fp8-cache": [VLLM, "--kv-dtype", "e4m3"],
    "sglang-decode": [SGLANG_DECODE],
    "sglang-latent": [SGLANG_DECODE, "--latent", 512, "--head-dim", 576, "--kv-heads", 1],
    "sage": ["py:sageattention:sageattn", "--computes", "qk=int8", "--arg", "smooth_k=False"],
    "sglang-extend": ["py:sglang.kernels.ops.attention.extend_attention:extend_attention_fwd"],
    "flashinfer-prefill": ["py:flashinfer:single_prefill_with_kv_cache", *FLASHINFER],
    "flashinfer-decode": ["py:flashinfer:BatchDecodeWithPagedKVCacheWrapper", *FLASHINFER],
    "jax-cudnn": ["py:jax.nn:dot_product_attention", "--arg", "implementation=cudnn"],
    "pallas": ["py:jax.experimental.pallas.ops.gpu.attention:mha"],
}


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.skipif("ATTN_CHECK_LIBRARIES" not in os.environ, reason="scripts/test-libraries runs it")
@pytest.mark.parametrize("name", KERNELS)
def test_an_audit_finishes_its_plan_with_no_wrapper(report_of, name):
    report = report_of(
        "audit",
        "--kernel",
        *KERNELS[name],
        env=os.environ | {"PYTHONPATH": os.environ["ATTN_CHECK_LIBRARIES"]},
    )
    for finding in report["findings"]:
        print(f"{name}: {finding['severity']}: {finding['message']} ({finding.get('script', 'no script')})")
    assert report["verdict"] in ("pass", "fail") and report["coverage"]["unanswered"] == []
    assert report["coverage"]["forward"]["judged"] > 30
