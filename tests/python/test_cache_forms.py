"""Caches of codes and scales, and kernels that append to a cache."""

import shlex

import attn_check
import cache_kernels
import flash_stand_ins
import pytest
from attn_check import AttentionError, InputError, assert_attention
from test_scripts import assert_scripts_follow_the_fault

import torch

QUICK = dict(dtype="bf16", head_dim=64, probe="reference,values,poison,empty", cases=16)


def audit(name, device="cpu", **flags):
    return attn_check.audit(f"{cache_kernels.__file__}:{name}", device=device, **QUICK | flags)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("blocks", dict(kv_dtype="nvfp4", dtype="fp16")),
        ("blocks", dict(kv_dtype="MXFP8")),
        ("tokens", dict(kv_dtype="e5m2:token", dtype="fp16")),
        ("heads", dict(kv_dtype="int8:head")),
        ("with_kvcache", {}),
        ("with_slots", {}),
    ],
)
def test_a_right_kernel_passes(name, flags, device):
    report = audit(name, device, **flags)
    assert report.passed and not report.findings, str(report)
    assert report.coverage["forward"]["judged"] > 20


@pytest.mark.parametrize(
    ("name", "kv_dtype", "fault", "words"),
    [
        ("blocks", "mxfp4", "nibbles", "the two codes in each byte of K and V swapped"),
        ("blocks", "e4m3:16", "next block", "each block of columns of K and V has the scales of the next"),
        ("tokens", "int8", "first token", "each token of K has the scales of the first"),
        ("tokens", "int8", "swapped", "the other tensor's scales for V"),
        ("heads", "int8:head", "twice", "the scales of K applied twice"),
        ("whole", "int8:tensor", "ignored", "without the scales of V"),
        ("with_kvcache", None, "unwritten", "the new rows of v are missing or wrong in the cache"),
        ("with_kvcache", None, "clears the tail", "appending to k changes other slots of the cache"),
        ("with_slots", None, "padding", "with rows past the last offset"),
    ],
)
def test_a_fault_is_named_and_replays(name, kv_dtype, fault, words, monkeypatch, cli):
    monkeypatch.setenv("FAULTS", fault)
    report = audit(name, kv_dtype=kv_dtype, fail_fast=True, cases=60)
    (finding,) = report.findings
    assert words in str(report)
    assert cli(*shlex.split(finding.replay)[1:]).returncode == 1
    assert_scripts_follow_the_fault(report, monkeypatch)


def test_a_kernel_may_declare_that_it_leaves_the_cache_alone(monkeypatch):
    monkeypatch.setenv("FAULTS", "unwritten")
    assert audit("with_kvcache", append=True, requires="read-only-cache", probe="reference", cases=3).passed


@pytest.mark.parametrize(
    ("kernel", "kv_dtype", "words"),
    [
        ("torch:math", "int8", "does not declare"),
        (f"{cache_kernels.__file__}:whole", "int8", "int8:tensor"),
        (f"{cache_kernels.__file__}:blocks", None, "name their format"),
    ],
)
def test_a_kernel_in_another_format_is_no_pass_and_no_error(kernel, kv_dtype, words):
    report = attn_check.audit(
        kernel, kv_dtype=kv_dtype, device="cpu", axes="bshd" * (kernel != "torch:math") or None, **QUICK
    )
    assert report.verdict == "inconclusive" and words in str(report)


@pytest.mark.parametrize("kv_dtype", ["int4", "int8:row", "e4m3:0", "bf16", "nvfp4:32"])
def test_an_unknown_format_is_bad_input(kv_dtype):
    with pytest.raises(InputError, match="is none of|a scale is for each"):
        audit("blocks", kv_dtype=kv_dtype)


def saved(form):
    """A call with scales of any value, as (batch, row, head, column)."""
    torch.manual_seed(0)
    size = (2, 40, 3, 64)

    def stored():
        codes = torch.randint(-127, 128, size, dtype=torch.int8)
        pairs = torch.randint(256, (*size[:3], 32), dtype=torch.uint8)
        return {
            "token": (codes, torch.rand(size[:3]) / 50),
            "head": (codes, torch.rand(3) / 50),
            "block": (torch.randn(size).to(torch.float8_e4m3fn), torch.rand(*size[:3], 4)),
            "mxfp4": (pairs, torch.randint(123, 127, (*size[:3], 2), dtype=torch.uint8)),
            "nvfp4": (pairs, torch.rand(*size[:3], 4).to(torch.float8_e4m3fn)),
        }[form]

    q, (k, k_scale), (v, v_scale) = torch.randn(2, 5, 6, 64).bfloat16(), stored(), stored()
    scales = [x[..., None] if form in ("token", "head") else x for x in (k_scale, v_scale)]
    return dict(q=q, k=k, v=v, k_scale=k_scale, v_scale=v_scale, out=cache_kernels.blocks(q, k, v, *scales))


@pytest.mark.parametrize("form", ["token", "head", "block", "mxfp4", "nvfp4"])
def test_a_saved_cache_is_judged_with_its_scales(form):
    call = saved(form)
    torch.save(call, "right.pt")
    assert attn_check.check("right.pt", layout="bshd", device="cpu").passed
    assert assert_attention(**call, layout="bshd")
    with pytest.raises(AttentionError):
        assert_attention(**call | dict(v_scale=call["v_scale"].flip(0)), layout="bshd")


def test_scales_of_the_wrong_shape_are_bad_input(cli):
    call = saved("token")
    torch.save(call | dict(k_scale=call["k_scale"][:, :39]), "call.pt")
    done = cli("check", "call.pt", "--layout", "bshd")
    assert (
        done.returncode == 2
        and "k_scale has shape (2, 39, 3), but a cache of shape (2, 40, 3, 64)" in done.stderr
    )


def test_bytes_for_scales_are_read_only_in_a_published_format():
    call = saved("nvfp4")
    as_bytes = {name: call[name].view(torch.uint8) for name in ("k_scale", "v_scale")}
    assert assert_attention(**call | as_bytes, layout="bshd")
    with pytest.raises(InputError, match="for blocks of 64 columns that may be powers of two or fp8"):
        assert_attention(**call | {name: x[..., :1] for name, x in as_bytes.items()}, layout="bshd")


def test_a_function_is_not_taken_to_have_a_plugins_form_built_in():
    report = audit("with_kvcache", merge_parts=2)
    assert report.verdict == "inconclusive" and "does not declare merging" in str(report)


def appending(table, device="cpu"):
    """The keywords of a right call that adds 2 rows to each of two sequences."""
    torch.manual_seed(0)
    q, k_new, v_new = (torch.randn(2, 2, heads, 16).bfloat16() for heads in (4, 2, 2))
    k, v = torch.randn(2, *((2, 24) if table is None else (6, 8)), 2, 16).bfloat16()
    call = dict(q=q, k=k.clone(), v=v.clone(), k_new=k_new, v_new=v_new, k_cache_after=k, v_cache_after=v)
    places = dict(cache_seqlens=torch.tensor([3, 15]), block_table=table)
    call["out"] = flash_stand_ins.two_cache(q, k, v, k_new, v_new, causal=True, **places)
    tensors = {name: x.to(device) for name, x in (call | places).items() if x is not None}
    return tensors | dict(layout="bshd", causal=True)


PAGES = torch.tensor([[2, 0, 4], [5, 1, 3]], dtype=torch.int32)


@pytest.mark.parametrize("table", [None, PAGES])
def test_assert_attention_judges_a_call_that_appends(table, device):
    call = appending(table, device)
    assert "not checked" not in str(assert_attention(**call))
    assert assert_attention(**call | dict(cache_seqlens=None, seqused_k=call["cache_seqlens"] + 2))
    with pytest.raises(AttentionError, match="v after the call has missing or wrong new rows"):
        assert_attention(**call | dict(v_cache_after=call["v"]))
    with pytest.raises(AttentionError, match="mismatch"):
        assert_attention(**call | dict(v_new=-call["v_new"], v_cache_after=None))
    call["k_cache_after"][0, 7, 1, 5] += 1
    with pytest.raises(AttentionError, match="k after the call has changed in other slots"):
        assert_attention(**call)


def test_one_length_may_stand_for_all_sequences():
    call = appending(None) | dict(cache_seqlens=5)
    after = dict(k_cache_after=call["k"].clone(), v_cache_after=call["v"].clone())
    out = flash_stand_ins.two_cache(
        call["q"],
        *after.values(),
        call["k_new"],
        call["v_new"],
        cache_seqlens=torch.tensor([5, 5]),
        causal=True,
    )
    assert assert_attention(**call | after | dict(out=out))


def test_a_cache_that_was_not_copied_before_the_call_is_said_to_prove_less():
    call = appending(PAGES)
    report = str(assert_attention(**call | dict(k=call["k_cache_after"])))
    assert "k already holds the new rows" in report and "v already" not in report


def test_bad_input_beside_new_rows():
    call = appending(PAGES)
    assert assert_attention(**call, slot_mapping=torch.tensor([19, 20, 15, 24]))
    with pytest.raises(InputError, match=r"slot_mapping\[3\] is 16"):
        assert_attention(**call, slot_mapping=torch.tensor([19, 20, 15, 16]))
    with pytest.raises(InputError, match="before and after the call"):
        attn_check.save_case("call.h5", **call)
    for missing in ("k_new", "cache_seqlens"):
        with pytest.raises(InputError, match="needs k_new, and cache_seqlens"):
            assert_attention(**call | {missing: None})
