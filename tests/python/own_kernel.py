"""A user's Python kernel, written into the test's folder."""

import textwrap
from pathlib import Path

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
