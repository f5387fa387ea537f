"""Descale factors and sinks, in the forms that some kernels insist on."""

from pathlib import Path

import attn_check
import pytest

FP8 = """
import torch
def f(q, k, v{}):
    s = q.float() @ k.float().mT * q.shape[3] ** -0.5 * {}
    return (s.softmax(3) @ v.float() * {}).to(q.dtype if q.itemsize > 1 else torch.bfloat16)
"""
NUMBERS = ", q_scale=1.0, k_scale=1.0, v_scale=1.0"
TENSORS = ", q_descale=None, k_descale=None, v_descale=None"
SINKS = """
import torch
def f(q, k, v, sinks=None):
    assert sinks is None or sinks.dtype == q.dtype, "sinks must be as Q"
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    s = q.float() @ k.mT * q.shape[3] ** -0.5
    if sinks is not None:
        s = torch.cat([s, {} * sinks.float()[:, None, None].expand(*s.shape[:3], 1)], 3)
    return (s.softmax(3)[..., : k.shape[2]] @ v).to(q.dtype)
"""


@pytest.mark.parametrize(
    ("parts", "requires", "cause"),
    [
        (("", 1, 1), None, None),
        ((NUMBERS, "q_scale * k_scale", "v_scale"), None, None),
        ((NUMBERS, 1, 1), None, "without the descale factors"),
        ((TENSORS, "(q_descale * k_descale).item()", "v_descale.item()"), "one-descale", None),
    ],
)
def test_fp8_comes_with_the_factors_that_a_function_takes(parts, requires, cause):
    Path("mine.py").write_text(FP8.format(*parts))
    flags = dict(device="cpu", probe="reference", shape=(2, 3, 40, 16), dtype="fp8", axes="bhsd")
    report = attn_check.check(kernel="mine.py:f", requires=requires, **flags)
    assert cause in report.findings[0].cause if cause else report.passed, str(report)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (0.7, "fail")])
def test_sinks_come_in_the_dtype_that_a_function_takes(factor, verdict):
    Path("mine.py").write_text(SINKS.format(factor))
    report = attn_check.audit(
        "mine.py:f", device="cpu", probe="reference", dtype="bf16", cases=12, fail_fast=True
    )
    assert report.verdict == verdict, str(report)
