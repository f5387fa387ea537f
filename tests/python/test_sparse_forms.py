"""Index lists on dense K and V, and merges of partial results."""

import shlex

import attn_check
import pytest
import sparse_kernels
from test_scripts import assert_scripts_follow_the_fault

import torch

QUICK = dict(head_dim=16, probe="reference,values,options,mask,empty,queries", cases=20)


def audit(name, device="cpu", **flags):
    return attn_check.audit(f"{sparse_kernels.__file__}:{name}", device=device, **QUICK | flags)


@pytest.mark.parametrize("name", ["top_k", "tiles", "selected", "merge_state", "merge_states", "merge_into"])
def test_a_right_kernel_passes(name, device):
    report = audit(name, device, dtype="bf16")
    assert report.passed and not report.findings, str(report)
    assert ("lse" if name.startswith("merge") else "dk") in str(report.coverage["tensors"])


def test_a_merge_may_take_fp32_parts_alone():
    report = audit("combine")
    assert report.passed and "lse" in str(report.coverage["tensors"]) and "base e" in str(report)
    assert "keep their defaults" not in str(report)


@pytest.mark.parametrize(
    ("name", "fault", "code", "tensor"),
    [
        ("top_k", "first gap", "wrong-mask", "out"),
        ("top_k", "last row", "mismatch", "dk"),
        ("tiles", "no blocks", "wrong-mask", "out"),
        ("selected", "block 0", "wrong-mask", "out"),
        ("merge_state", "no maximum", "non-finite-output", "lse"),
        ("merge_into", "all empty", "non-finite-output", "out"),
        ("merge_into", "lse", "mismatch", "lse"),
        ("merge_states", "eight parts", "wrong-mask mismatch", "out"),
    ],
)
def test_a_fault_is_found_and_replays(name, fault, code, tensor, monkeypatch, cli):
    monkeypatch.setenv("FAULTS", fault)
    report = audit(name, dtype="bf16", fail_fast=True, cases=100)
    (finding,) = report.findings
    assert finding.code in code.split() and finding.tensor == tensor, str(report)
    assert cli(*shlex.split(finding.replay)[1:]).returncode == 1
    assert_scripts_follow_the_fault(report, monkeypatch)


def test_assert_attention_takes_index_lists(device):
    q, k, v = (torch.randn(rows, 2, 16, device=device).half() for rows in (3, 40, 40))
    lists = torch.tensor([[5, -1, 39, 0], [-1, -1, -1, 7], [2, 9, 30, 11]], dtype=torch.int32, device=device)
    lanes = lists.expand(1, 2, 3, 4)
    out = sparse_kernels.among(*(x.transpose(0, 1)[None] for x in (q, k, v)), lanes, lanes >= 0)[0].transpose(
        0, 1
    )
    assert attn_check.assert_attention(q, k, v, out, indices=lists)
    with pytest.raises(attn_check.AttentionError):
        attn_check.assert_attention(q, k, v, out, indices=lists, topk_length=torch.tensor([4, 4, 3]))


def test_a_merge_is_held_to_a_stated_base():
    assert audit("merge_state", arg="parts_base=2", probe="reference", cases=2).passed
    assert (
        audit("merge_state", arg="parts_base=e", probe="reference", cases=2, fail_fast=True).verdict == "fail"
    )


def test_a_mask_that_lists_cannot_state_is_no_pass():
    with open("mask.py", "w") as file:
        file.write("f = lambda b, h, q, k: (q + k) % 3 > 0")
    report = audit("tiles", mask_mod="mask.py:f")
    assert report.verdict == "inconclusive" and "edges within the blocks" in str(report)
