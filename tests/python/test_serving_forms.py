"""Latent attention, index lists, fp8 caches and rounding by design."""

import json
import math
import shlex
from pathlib import Path

import attn_check
import latent_kernels
import pytest
from attn_check import AttentionError, InputError, assert_attention
from test_scripts import assert_scripts_follow_the_fault

import torch

QUICK = dict(device="cpu", dtype="bf16", skip="sizes,limits,history,calls,far,layout", cases=60)


def audit(name, **flags):
    return attn_check.audit(f"{latent_kernels.__file__}:{name}", **QUICK | flags)


@pytest.mark.parametrize("name", ["joint", "split", "listed", "cached"])
def test_a_right_kernel_passes(name):
    report = audit(name)
    assert report.passed and not report.findings, str(report)
    assert report.coverage["forward"]["judged"] > 20


@pytest.mark.parametrize(
    ("name", "fault", "words"),
    [
        ("joint", "columns", "out"),
        ("split", "rotary", "out"),
        ("listed", "count", "lanes past each list's count"),
        ("listed", "first gap", "the first -1 ends a list"),
        ("cached", "twice", "k_descale applied twice"),
    ],
)
def test_a_fault_is_found_and_replays(name, fault, words, monkeypatch, cli):
    monkeypatch.setenv("FAULTS", fault)
    report = audit(name, fail_fast=True)
    (finding,) = report.findings
    assert words in str(report)
    assert cli(*shlex.split(finding.replay)[1:]).returncode == 1
    assert_scripts_follow_the_fault(report, monkeypatch)
    assert cli(*shlex.split(finding.replay)[1:]).returncode == 0


def test_a_count_that_only_large_batches_ignore_is_one_fault(monkeypatch):
    monkeypatch.setenv("FAULTS", "count of many")
    (finding,) = audit("listed", probe="sizes", skip=None, cases=14).findings
    assert "a batch of 65" in finding.message and "lanes past each list's count" in finding.cause


@pytest.mark.parametrize(
    ("name", "fault", "computes"),
    [
        ("rounded", "", "qk=int8"),
        ("cached", "weights", "p=fp8"),
        ("cached", "queries and weights", "qk=fp8,p=fp8"),
    ],
)
def test_rounding_by_design_is_an_error_that_names_its_flag(name, fault, computes, monkeypatch):
    monkeypatch.setenv("FAULTS", fault)
    pins = dict(kv_dtype="e4m3") if fault else {}
    assert audit(name, fail_fast=True, **pins).findings[0].cause.endswith(f"--computes {computes}")
    report = audit(name, computes=computes, **pins)
    assert report.passed, str(report)


@pytest.mark.parametrize("kv_dtype", ["e4m3", "e5m2"])
def test_a_rounded_q_is_one_fault_whatever_the_logits(kv_dtype, monkeypatch):
    monkeypatch.setenv("FAULTS", "queries and weights")
    (finding,) = audit("cached", kv_dtype=kv_dtype, cases=12).findings
    assert "Q is rounded to the cache's" in finding.cause


def test_a_lost_tile_shows_through_that_rounding(monkeypatch):
    monkeypatch.setenv("FAULTS", "tile")
    report = audit("rounded", computes="qk=int8", fail_fast=True, probe="reference,mask")
    assert [finding.code for finding in report.findings] == ["wrong-mask"]


@pytest.mark.parametrize("computes", ["qk=int4", "k=int8", "qk="])
def test_an_unknown_rounding_is_bad_input(computes):
    q = torch.randn(1, 1, 8, 8)
    with pytest.raises(InputError, match="is neither|is none of"):
        assert_attention(q, q, q, q, computes=computes)


@pytest.mark.parametrize("kv_dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_fp8_cache_is_judged_sharply(device, kv_dtype):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, 300, 64, device=device).bfloat16()
    k, v = k.to(kv_dtype), v.to(kv_dtype)
    factors = {
        f"{name}_descale": q.new_full((2, 2), x, dtype=torch.float32) for name, x in (("k", 0.7), ("v", 3))
    }
    assert assert_attention(q, k, v, latent_kernels.cached(q, k, v, 0.125, 0.7, 3), **factors, strict=True)
    with pytest.raises(AttentionError):
        assert_attention(q, k, v, latent_kernels.cached(q, k, v, 0.125, 0.7, 3.1), **factors)


def saved_lists():
    torch.manual_seed(0)
    q, cache = torch.randn(3, 4, 24).bfloat16(), torch.randn(5, 8, 24).bfloat16()
    lists, counts = torch.randint(40, (3, 12)).int(), torch.tensor([12, 7, 0]).int()
    lists[0, :5], lists[1, 7:] = -1, 4000
    out = latent_kernels.listed(q, cache, lists[:, None].clamp(max=39), 0.2, 16, counts)
    parts = dict(q_nope=q[..., :16], q_pe=q[..., 16:], ckv_cache=cache[..., :16], kpe_cache=cache[..., 16:])
    rest = dict(sparse_indices=lists, topk_length=counts, sm_scale=0.2, out=out)
    return parts | rest, dict(q=q, kv_cache=cache) | rest


def test_saved_index_lists_are_judged_in_either_form(cli):
    for saved, flags in zip(saved_lists(), ([], ["--latent", 16]), strict=True):
        for status, lane in enumerate((saved["sparse_indices"][1, 0].item(), -1)):
            saved["sparse_indices"] = saved["sparse_indices"].clone()
            saved["sparse_indices"][1, 0] = lane
            torch.save(saved, "call.pt")
            done = cli("check", "call.pt", *flags)
            assert done.returncode == status, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            dict(topk_length=torch.tensor([12, 8, 0])),
            "sparse_indices[1, 7] is 4000, outside the cache's 40 slots",
        ),
        (dict(topk_length=torch.tensor([13, 7, 0])), "topk_length[0] is 13"),
        (dict(q_pe=torch.zeros(3, 5, 8).bfloat16()), "q_pe of shape (3, 5, 8) does not go with"),
    ],
)
def test_a_bad_file_names_the_tensor_and_the_position(cli, change, words):
    torch.save(saved_lists()[0] | change, "call.pt")
    done = cli("check", "call.pt")
    assert done.returncode == 2 and words in done.stderr, done.stderr


def test_other_indices_in_a_file_stay_out_of_the_call(cli):
    q = torch.randn(1, 2, 9, 8)
    out = (q @ q.mT / math.sqrt(8)).softmax(3) @ q
    torch.save(dict(q=q, k=q, v=q, out=out, indices=torch.arange(9)), "call.pt")
    assert cli("check", "call.pt", "--layout", "bhsd").returncode == 0


LISTED_REFERENCE = """
import math, torch
def run(q_nope, q_pe, ckv_cache, kpe_cache, sparse_indices, sm_scale):
    assert sparse_indices.shape[1] == 96 and ckv_cache.shape[1:] == (4, 32)
    out, lse = torch.zeros_like(q_nope), q_nope.new_empty(q_nope.shape[:2], dtype=torch.float32)
    for i, lanes in enumerate(sparse_indices.long()):
        content, rotary = (x.flatten(0, 1)[lanes[lanes != -1]].float() for x in (ckv_cache, kpe_cache))
        s = (q_nope[i].float() @ content.T + q_pe[i].float() @ rotary.T) * sm_scale
        out[i], lse[i] = s.softmax(1) @ content, s.logsumexp(1) / math.log(2)
    return out, lse
"""


def test_a_task_with_index_lists_on_a_latent_cache(report_of):
    def tensors(**shapes):
        dtypes = {"sparse_indices": "int32", "sm_scale": "float32", "lse": "float32"}
        return {
            x: {"shape": axes.split() or None, "dtype": dtypes.get(x, "bfloat16")}
            for x, axes in shapes.items()
        }

    axes = {name: {"type": "const", "value": x} for name, x in dict(h=4, c=32, r=8, page=4, k=96).items()}
    definition = {
        "name": "listed",
        "axes": axes | {name: {"type": "var"} for name in ("t", "pages")},
        "inputs": tensors(
            q_nope="t h c",
            q_pe="t h r",
            ckv_cache="pages page c",
            kpe_cache="pages page r",
            sparse_indices="t k",
            sm_scale="",
        ),
        "outputs": tensors(output="t h c", lse="t h"),
        "reference": LISTED_REFERENCE,
    }
    Path("task.json").write_text(json.dumps(definition))
    Path("w.jsonl").write_text(
        json.dumps({"definition": "listed", "workload": {"axes": dict(t=5, pages=200), "inputs": {}}})
    )
    report = report_of(
        "audit",
        "--task",
        "task.json",
        "--workloads",
        "w.jsonl",
        "--kernel",
        "task.json",
        "--device",
        "cpu",
        "--cases",
        100,
    )
    assert (report["exit"], report["codes"], report["coverage"]["unanswered"]) == (0, [], [])
    assert report["coverage"]["counts"]["workloads"] == 1 and report["coverage"]["largest"]["kv_len"] == 96


@pytest.mark.parametrize("latent", [{}, {"latent": 64}], ids=["apart", "latent"])
def test_a_script_takes_v_from_the_cache_only_if_it_is_latent(latent, monkeypatch):
    monkeypatch.setenv("FAULTS", "halved")
    sizes = dict(shape=(2, 4, 1, 96), kv_len=50, kv_heads=1, layout="bshd")
    report = attn_check.check(
        kernel=f"{latent_kernels.__file__}:any_cache", device="cpu", probe="reference", **sizes, **latent
    )
    assert_scripts_follow_the_fault(report, monkeypatch)


def test_a_latent_v_is_a_view_of_the_cache():
    sizes = dict(shape=(2, 4, 1, 96), kv_len=50, kv_heads=1, latent=64, layout="bshd")
    report = attn_check.check(
        kernel=f"{latent_kernels.__file__}:viewed", device="cpu", probe="reference", **sizes
    )
    assert report.passed, str(report)
