"""A pass on the CPU must not be taken for one on the GPU."""

import attn_check
import pytest
from attn_check._torch_framework import enter
from own_kernel import SMALL, kernel

ON_THE_CPU = "no usable GPU was found, so the kernel ran on the CPU"


def check(name, **flags):
    if name == "function":
        name = kernel("def f(q, k, v): return plain(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)")
    return attn_check.check(kernel=name, **SMALL | flags)


@pytest.fixture(autouse=True)
def stand_in_driver(build_folder, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(build_folder / "tests" / "fake-driver"), prepend=":")


@pytest.mark.parametrize("name", ["function", "torch:math"])
def test_without_a_gpu_the_report_says_where_the_kernel_ran(name, monkeypatch):
    monkeypatch.setenv("FAKE_NO_GPU", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    report = check(name)
    assert report.passed and ON_THE_CPU in report.assumed, str(report)


@pytest.mark.parametrize("name", ["function", "torch:math"])
def test_a_driver_that_fails_to_start_gives_no_pass(name, monkeypatch):
    monkeypatch.setenv("FAKE_BROKEN_DRIVER", "1")
    report = check(name)
    assert report.verdict == "inconclusive" and "CUDA error 999" in str(report)


@pytest.mark.parametrize(("name", "flags"), [("function", dict(device="cpu")), ("cpu", {})])
def test_a_kernel_that_is_meant_for_the_cpu_needs_no_driver(name, flags, monkeypatch):
    monkeypatch.setenv("FAKE_BROKEN_DRIVER", "1")
    report = check(name, **flags)
    assert report.passed and ON_THE_CPU not in report.assumed, str(report)


def test_a_card_that_pytorch_cannot_use_is_named_in_one_line():
    with pytest.raises(attn_check.Inconclusive, match=r"\APyTorch cannot use cuda:99: .+\Z"):
        enter("cuda:99")
