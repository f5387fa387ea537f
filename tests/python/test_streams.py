"""Kernels and copies go through different queues. In neither may the late producer hold up another stream."""

from pathlib import Path

import attn_check
import pytest

pytestmark = pytest.mark.gpu
KERNELS = Path(__file__).with_name("stream_kernels.py")


def audit(name):
    flags = dict(probe="stream", cases=2, head_dim=64, dtype="fp16", device="cuda", jobs=1, fail_fast=True)
    return attn_check.audit(f"{KERNELS}:{name}", **flags)


@pytest.mark.alone
@pytest.mark.parametrize("name", ["computes_too_soon", "copies_too_soon"])
def test_a_stream_that_does_not_wait_is_found(name):
    report = audit(name)
    assert "stream-order" in [finding.code for finding in report.findings], str(report)


def test_a_stream_that_waits_passes():
    report = audit("copies_in_time")
    assert report.passed and not report.findings, str(report)
