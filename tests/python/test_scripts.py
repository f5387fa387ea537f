"""A finding's standalone script fails while the fault is there, and passes once it is gone."""

import runpy
from pathlib import Path

import attn_check
import pytest

import torch

SERVING = f"{Path(__file__).with_name('serving_kernel.py')}:attention"


def shows_fault(finding):
    assert "import attn_check" not in Path(finding.script).read_text()
    try:
        runpy.run_path(finding.script)
    except (SystemExit, AssertionError):
        return True
    return False


def assert_scripts_follow_the_fault(report, monkeypatch):
    assert report.findings and all(map(shows_fault, report.findings)), str(report)
    monkeypatch.delenv("FAULTS")
    assert not any(map(shows_fault, report.findings))


def test_a_generated_case_of_packed_sequences(monkeypatch):
    monkeypatch.setenv("FAULTS", "cu_seqlens_q")
    flags = dict(layout="bshd", cases=40, fail_fast=True, probe="reference", head_dim=16, backward=True)
    report = attn_check.audit(SERVING, device="cpu", **flags)
    assert_scripts_follow_the_fault(report, monkeypatch)


def test_a_saved_case_of_fp8_pages_with_sinks(monkeypatch):
    torch.manual_seed(0)
    q, k, v = (torch.randn(*size, 16).to(torch.float8_e4m3fn) for size in ((2, 3, 4), (5, 8, 2), (5, 8, 2)))
    tables = {"block_table": torch.tensor([[4, 1], [2, 0]]).int(), "seqused_k": torch.tensor([13, 6]).int()}
    descales = {f"{name}_descale": torch.rand(2, 2) + 0.5 for name in "qkv"}
    options = dict(layout="bshd", causal=True, sinks=torch.randn(4))
    attn_check.save_case("paged.h5", q, k, v, **tables, **descales, **options)
    monkeypatch.setenv("FAULTS", "page_table")
    report = attn_check.check("paged.h5", kernel=SERVING, layout="bshd", probe="reference", device="cpu")
    assert_scripts_follow_the_fault(report, monkeypatch)


def test_dropout(monkeypatch):
    monkeypatch.setenv("FAULTS", "dropout_p")
    flags = dict(layout="bshd", shape=(2, 2, 65, 8), dropout=0.2, backward=True, probe="reference")
    assert_scripts_follow_the_fault(attn_check.check(kernel=SERVING, device="cpu", **flags), monkeypatch)


KEEPS_ITS_RESULT = """
import os, torch
kept = {}
def f(q, k, v):
    out = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double()).to(q.dtype)
    return kept.setdefault(out.shape, out).copy_(out) if "FAULTS" in os.environ else out
"""


def test_a_result_that_overwrites_the_previous_one(monkeypatch):
    Path("mine.py").write_text(KEEPS_ITS_RESULT)
    monkeypatch.setenv("FAULTS", "")
    report = attn_check.check(kernel="mine.py:f", shape=(1, 2, 33, 16), device="cpu", strict=True)
    assert [finding.code for finding in report.findings] == ["history-dependent"]
    assert_scripts_follow_the_fault(report, monkeypatch)


TRIPS_ON_STRIDE_0 = """
import os, torch
def f(q, k, v):
    out = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double()).to(q.dtype)
    return -out if "FAULTS" in os.environ and k.stride(1) == 0 else out
"""


def test_the_stride_of_an_axis_of_size_one(monkeypatch):
    Path("mine.py").write_text(TRIPS_ON_STRIDE_0)
    monkeypatch.setenv("FAULTS", "")
    report = attn_check.audit("mine.py:f", probe="layout", cases=20, fail_fast=True, device="cpu")
    assert attn_check.load_case(report.findings[0].case_file)["k"].shape[1] == 1
    assert_scripts_follow_the_fault(report, monkeypatch)


SOUND = """
import os, torch
state = {}
faulty = lambda: "FAULTS" in os.environ
def sound(q, k, v):
    s = q.double() @ k.double().mT / q.shape[3] ** 0.5
    return (s.softmax(3) @ v.double()).to(q.dtype), s.logsumexp(3).float().detach()
"""


@pytest.mark.parametrize(
    ("probe", "body"),
    [
        ("reference", "out, lse = sound(q, k, v); return out, lse + 0.1 * faulty()"),
        ("calls", "return sound(q, k, v)[0] * (1 + (faulty() and not torch.is_grad_enabled()))"),
        (
            "history",
            "return sound(q, state.setdefault(k.shape, k.detach().clone()) if faulty() else k, v)[0]",
        ),
    ],
)
def test_every_result_and_way_of_calling(monkeypatch, probe, body):
    Path("mine.py").write_text(f"{SOUND}def f(q, k, v): {body}")
    monkeypatch.setenv("FAULTS", "")
    flags = dict(shape=(1, 2, 33, 16), dtype="fp16", backward=False, fail_fast=True)
    report = attn_check.audit("mine.py:f", probe=probe, cases=2, device="cpu", **flags)
    assert_scripts_follow_the_fault(report, monkeypatch)


@pytest.mark.parametrize(
    ("probe", "condition"),
    [
        ("options", "bias is not None and bias.isinf().any()"),
        ("values", "v.abs().max() > 8 and v.min() < 0"),
        ("values", "k[..., 0].max() < -100"),
    ],
)
def test_a_script_makes_the_failing_values(device, probe, condition):
    source = f"""def f(q, k, v, bias=None):
    s = q.double() @ k.double().mT / 4 + (0 if bias is None else bias)
    return (s.softmax(3).nan_to_num() @ v.double()).to(q.dtype) + (1 if {condition} else 0)"""
    Path("mine.py").write_text(SOUND + source)
    flags = dict(shape=(2, 4, 65, 16), dtype="bf16", backward=False, probe=probe, fail_fast=True)
    finding = attn_check.audit("mine.py:f", cases=4, device=device, **flags).findings[0]
    names = {}
    exec(Path(finding.script).read_text().removesuffix("main(case())\n"), names)
    case = names["case"]()
    made, saved = names["place"](case, case.call, {}), attn_check.load_case(finding.case_file, device=device)
    assert made.keys() >= {"q", "k", "v"}
    assert all(torch.equal(made[name], saved[name]) for name in made)


def test_a_script_that_shows_nothing_is_not_offered():
    source = "def f(q, k, v): return sound(q, k, v)[0] + ('attn_check' in __import__('sys').modules)"
    Path("mine.py").write_text(SOUND + source)
    (finding,) = attn_check.check(kernel="mine.py:f", shape=(1, 2, 33, 16), device="cpu").data["findings"]
    assert "script" not in finding and "no script" in str(finding["notes"])
    assert not list(Path("attn-check-out").glob("*.py"))
