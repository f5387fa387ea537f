"""The operators and functions that decode from a cache, as stand-ins with their names and signatures."""

from pathlib import Path

import attn_check
import pytest

import torch

LENGTHS, OFFSETS = [21, 9], [0, 3, 4]
TABLE = [[5, 2, 7], [1, 4, 0]]
TABLES = "Tensor? seqused_k, Tensor? block_table"


def decode(q, k, v, window=-1):
    """Bottom-right, with two query heads to a KV head."""
    out = torch.empty_like(q)
    for pages, length, begin, end in zip(TABLE, LENGTHS, OFFSETS, OFFSETS[1:], strict=False):
        first = 0 if window < 0 else max(length - (end - begin) - window, 0)
        keys, values = (x[pages].flatten(0, 1)[first:length].repeat_interleave(2, 1) for x in (k, v))
        behind = torch.arange(length - (end - begin), length)[:, None] - torch.arange(first, length)
        hidden = (behind < 0) | (behind > (length if window < 0 else window))
        scores = torch.einsum("qhd,khd->hqk", q[begin:end], keys) / 4
        weights = scores.masked_fill(hidden.to(q.device), -torch.inf).softmax(-1)
        out[begin:end] = torch.einsum("hqk,khd->qhd", weights, values)
    return out


def paged_call(device):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(4, 4, 16, device=device), torch.randn(2, 8, 8, 2, 16, device=device)
    k[3] = v[6] = v[4, 1:] = torch.nan  # No sequence has these.
    return q, k, v, *(torch.tensor(x, dtype=torch.int32, device=device) for x in (OFFSETS, LENGTHS, TABLE))


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("none", []),
        ("behind the window", []),
        ("live slot", [("non-finite-input", "v")]),
        ("kernel", [("non-finite-output", "out")]),
    ],
)
def test_only_the_live_slots_of_a_paged_cache_count(device, fault, expected):
    def forward(q, k, v, out, *_):
        out.copy_(decode(q, k, v, window=6))
        out[3, 1] *= torch.nan if fault == "kernel" else 1
        return [out, torch.empty(0)]

    q, k, v, offsets, lengths, table = paged_call(device)
    v[5, 2, 1, 3] = torch.nan if fault == "behind the window" else 0
    v[7, 4, 1, 3] = torch.nan if fault == "live slot" else 0
    with torch.library._scoped_library("_vllm_fa2_C", "FRAGMENT") as library:
        library.define(
            "varlen_fwd(Tensor q, Tensor k, Tensor v, Tensor!? out, Tensor cu_seqlens_q, "
            f"Tensor cu_seqlens_k, {TABLES}, bool is_causal, int window_size_left) -> Tensor[]"
        )
        library.impl("varlen_fwd", forward, "CompositeExplicitAutograd")
        with attn_check.capture(verify=1) as run:
            unused = torch.zeros_like(offsets)
            torch.ops._vllm_fa2_C.varlen_fwd(q, k, v, q.clone(), offsets, unused, lengths, table, True, 6)
    assert [(found.code, found.tensor) for found in run.report.findings] == expected
    assert fault != "none" or run.report.passed, run.report
    if fault == "live slot":
        assert list(run.report.findings[0].index.values()) == [7, 1, 4, 3]


@pytest.mark.parametrize(("gain", "codes"), [(1, []), (1.1, ["mismatch"])])
def test_cudnn_s_operator_on_a_cache_is_bottom_right(gain, codes):
    def forward(out, q, k, v, *_, **__):
        out.copy_(decode(q, k, v) * gain)
        return torch.empty(0)

    name = "_cudnn_attention_forward_no_dropout_inplace"
    q, k, v, offsets, lengths, table = paged_call("cpu")
    with torch.library._scoped_library("aten", "FRAGMENT") as library:
        if not hasattr(torch.ops.aten, name):
            library.define(
                f"{name}(Tensor(a!) out, Tensor query, Tensor key, Tensor value, Tensor cum_seq_q, "
                f"Tensor? cum_seq_k, SymInt max_q, SymInt max_k, bool is_causal, *, {TABLES}) -> Tensor"
            )
        library.impl(name, forward, "CPU")
        with attn_check.capture(verify=1) as run:
            operator = getattr(torch.ops.aten, name)
            operator(q.clone(), q, k, v, offsets, None, 3, 21, True, seqused_k=lengths, block_table=table)
    assert [found.code for found in run.report.findings] == codes
    assert run.report.coverage["counts"]["verified"] == 1


LIBRARIES = {
    "sageattention/__init__.py": "from .core import sageattn",
    "sageattention/core.py": "def sageattn(q, k, v, tensor_layout='HND', is_causal=False): return v",
    "flashinfer/__init__.py": "",
    "flashinfer/decode.py": """
class BatchDecodeWithPagedKVCacheWrapper:
    def run(self, q, paged_kv_cache, out=None): return q * paged_kv_cache, None
""",
}


def test_known_libraries_are_watched_without_being_named(command):
    for name, source in LIBRARIES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(source)
    source = """
import torch, sageattention
from flashinfer.decode import BatchDecodeWithPagedKVCacheWrapper
sageattention.sageattn(*torch.randn(3, 1, 2, 8, 16))
for cache in (1, torch.nan):
    BatchDecodeWithPagedKVCacheWrapper().run(q=torch.randn(3, 2, 16), paged_kv_cache=cache)
"""
    run = command.script(source, "--verify", 1)
    (finding,) = run.findings
    assert (finding["code"], finding["call"]) == ("non-finite-output", 2) and "not scanned" in finding[
        "cause"
    ]
    assert any("8-bit" in sentence for sentence in run.report["assumed"])
