"""PyTorch's back ends and Python functions in real workers."""

import sys
from pathlib import Path

import attn_check
import pytest
from attn_check._library import ask
from own_kernel import SMALL, errors, kernel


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
    # Efficient leaves the hidden tiles of dbias unwritten. Without poison, that shows only by chance.
    shows_unwritten_dbias = backend == "efficient" and [
        (finding.code, finding.tensor) for finding in report.findings if finding.severity == "error"
    ] == [("stale-read", "dbias")]
    assert report.passed or shows_unwritten_dbias, str(report)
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
    assert len(set(workers[:-1])) > 1 and len(set(hosts[:-1])) == 1  # The last is the script's trial run.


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
