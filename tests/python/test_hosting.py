"""PyTorch's back ends and Python functions in real workers."""

import sys
import textwrap
from pathlib import Path

import attn_check
import pytest
from attn_check._library import ask

SMALL = {"shape": (1, 2, 33, 16), "dtype": "fp16"}
PLAIN = """
import ctypes, os, torch
def plain(q, k, v):
    return ((q.double() @ k.double().mT / q.shape[3] ** 0.5).softmax(3) @ v.double()).to(q.dtype)
"""


def kernel(source):
    Path("mine.py").write_text(PLAIN + textwrap.dedent(source))
    return "mine.py:f"


def errors(report):
    return {finding.code for finding in report.findings if finding.severity == "error"}


@pytest.mark.parametrize(
    ("backend", "device"),
    [("flash", "cpu"), ("math", "cpu")]
    + [
        pytest.param(name, "cuda", marks=pytest.mark.gpu)
        for name in "flash efficient cudnn math varlen".split()
    ],
)
def test_back_ends_pass_ordinary_cases(backend, device):
    # cuDNN compiles for about a second for each case.
    few = dict(cases=2, head_dim=64, dtype="bf16", backward=True) if backend == "cudnn" else dict(cases=20)
    report = attn_check.audit(f"torch:{backend}", probe="reference", device=device, **few)
    assert report.passed, str(report)
    assert report.coverage["forward"]["judged"] > 0 and report.coverage["backward"]["judged"] > 0


@pytest.mark.parametrize(
    ("backend", "device"), [("math", "cpu"), pytest.param("cudnn", "cuda", marks=pytest.mark.gpu)]
)
def test_reports_and_case_files_name_the_versions(backend, device):
    import torch

    report = attn_check.check(
        kernel=f"torch:{backend}", probe="reference", device=device, dump=True, out="cases", **SMALL
    )
    assert report.environment["pytorch"] == torch.__version__
    assert report.environment.get("cudnn") == (
        str(torch.backends.cudnn.version()) if backend == "cudnn" else None
    )
    (case_file,) = Path("cases").glob("*.h5")
    assert torch.__version__.encode() in case_file.read_bytes()


def test_a_back_end_that_does_not_take_a_case_never_falls_back():
    report = attn_check.check(kernel="torch:flash", v_dim=32, device="cpu", **SMALL)
    assert report.verdict == "inconclusive"
    assert report.coverage["forward"]["judged"] == 0 < report.coverage["forward"]["refused"]


def test_a_failed_import_shows_its_own_traceback():
    with pytest.raises(attn_check.InputError, match=r'mine.py", line \d+(.|\n)*no_such_module'):
        attn_check.check(kernel=kernel("import no_such_module"), device="cpu", **SMALL)


def test_an_interpreter_without_torch_is_inconclusive():
    wrapper = Path("bare-python").resolve()
    wrapper.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    wrapper.chmod(0o755)
    report = attn_check.check(kernel="torch:math", python=wrapper, device="cpu", **SMALL)
    assert report.verdict == "inconclusive" and "cannot import torch" in str(report)


def test_a_missing_compiler_is_named(monkeypatch):
    import torch

    monkeypatch.setenv("ATTN_CHECK_CACHE", "empty")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(attn_check.Inconclusive, match="needs a C.. compiler.*no-such-compiler"):
        ask("attn_check_adapter", bytes(Path(torch.__file__).parent), b"backends")


def test_a_tensor_that_the_function_allocates_is_poisoned(device):
    source = """
        def f(q, k, v):
            right, out = plain(q, k, v), torch.empty_like(q)
            out[:, :, :32] = right[:, :, :32]
            return out
    """
    report = attn_check.check(kernel=kernel(source), device=device, **SMALL)
    assert "unwritten-output" in errors(report), str(report)


def test_scratch_that_the_function_allocates_is_guarded_and_workers_share_one_import():
    source = """
        print(os.getpid(), os.getppid(), file=open("workers", "a"), flush=True)
        def f(q, k, v):
            scratch = torch.zeros(16384, dtype=torch.uint8)
            ctypes.string_at(scratch.data_ptr(), 16384 + 1)
            return plain(q, k, v)
    """
    report = attn_check.check(kernel=kernel(source), device="cpu", **SMALL)
    assert errors(report) == {"out-of-bounds"}, str(report)
    workers, hosts = zip(*(line.split() for line in Path("workers").read_text().splitlines()), strict=True)
    assert len(set(workers)) > 1 and len(set(hosts)) == 1


@pytest.mark.parametrize(("filled", "codes"), [(2**29, set()), (0, {"hang"})])
def test_filling_a_far_span_is_no_hang(filled, codes):
    source = f"""
        import time
        def f(q, k, v):
            if k.stride(0) > 2**31:
                span = b"1" * {filled}
                time.sleep(30)
            return plain(q, k, v)
    """
    flags = dict(shape=(2, 1, 1, 8), probe="far", no_backward=True, timeout=3)
    report = attn_check.audit(kernel(source), cases=1, device="cpu", **flags)
    assert errors(report) == codes
    assert ("far strides span" in str(report)) == (filled > 0)


def test_the_other_layout_is_named_with_the_flag_to_pass():
    source = "def f(q, k, v): return plain(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)"
    (finding,) = attn_check.audit(kernel(source), cases=1, device="cpu").findings
    assert "--layout bshd" in finding.cause


def test_an_option_that_only_the_larger_case_needed_is_dropped():
    source = """
    def f(q, k, v, causal=False):
        return plain(q, k, v) * (torch.nan if causal or k.shape[2] < 3 else 1)
    """
    report = attn_check.audit(kernel(source), cases=8, probe="reference", device="cpu", **SMALL)
    (finding,) = report.data["findings"]
    notes = {note["label"]: note["text"] for note in finding["notes"]}
    assert "causal" not in notes["case"]


def test_a_small_steady_error_is_not_blamed_on_a_layout():
    source = """
    def f(q, k, v):
        weights = (q @ k.mT / q.shape[3] ** 0.5).softmax(3)
        return weights @ v / (1 + 0.01 * weights.amax(3, keepdim=True))
    """
    flags = dict(shape=(2, 3, 65, 64), dtype="fp32", probe="layout", no_backward=True)
    report = attn_check.audit(kernel(source), cases=4, device="cpu", **flags)
    assert report.findings and errors(report) <= {"mismatch"}


def test_many_keys_never_meet_as_many_queries():
    source = """
    def f(q, k, v, causal=False):
        if q.shape[2] > 4096:
            os.abort()
        wide = (x.double() for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=causal).to(q.dtype)
    """
    flags = dict(cases=6, probe="options", head_dim=16, no_backward=True, align="top-left", kv_len=(64, 4096))
    assert attn_check.audit(kernel(source), device="cpu", **flags).findings == []


def test_a_wrong_head_is_one_finding_even_where_its_mask_cannot_be_read():
    source = """
    def f(q, k, v):
        out = plain(q, k, v)
        return out[:, [0, 1, 1]] if q.shape[1] == 3 else out
    """
    flags = dict(shape=(1, 3, 2, 8), kv_len=2048, probe="reference", no_backward=True)
    report = attn_check.audit(kernel(source), cases=2, device="cpu", **flags)
    assert [finding.code for finding in report.findings] == ["wrong-mask"]


@pytest.mark.parametrize(
    ("scores", "cause"),
    [
        ("s.clamp(-50, 50).masked_fill(hidden, -torch.inf)", "clamp"),
        ("s.masked_fill(hidden, -1e4)", "finite number, not -inf"),
    ],
)
def test_a_finite_stand_in_for_infinity_is_one_finding_with_its_cause(scores, cause):
    source = f"""
    def f(q, k, v):
        s = q.double() @ k.double().mT / q.shape[3] ** 0.5
        hidden = torch.ones(s.shape[2:], dtype=torch.bool).triu(1)
        return ({scores}.softmax(3) @ v.double()).to(q.dtype)
    """
    flags = dict(shape=(1, 2, 64, 32), dtype="fp32", causal=True, probe="values", no_backward=True)
    (finding,) = attn_check.audit(kernel(source), cases=4, device="cpu", **flags).findings
    assert cause in finding.cause


@pytest.mark.parametrize(
    ("scores", "codes"),
    [("s.clamp(min=-1e4)", ["mismatch"]), ("s.to(q.dtype).double()", ["low-precision"])],
)
def test_a_clamp_of_low_logits_is_not_taken_for_rounding(scores, codes):
    source = f"""
    def f(q, k, v):
        s = q.double() @ k.double().mT / q.shape[3] ** 0.5
        return ({scores}.softmax(3) @ v.double()).to(q.dtype)
    """
    flags = dict(shape=(1, 2, 64, 32), dtype="bf16", probe="values", no_backward=True)
    report = attn_check.audit(kernel(source), cases=4, device="cpu", **flags)
    assert [finding.code for finding in report.findings] == codes
