"""The replacement for `allclose`."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from ._library import Inconclusive, InputError, ask
from ._report import Report
from ._values import Options, request_for

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from torch import Tensor


class AttentionError(AssertionError):
    """A result is wrong. `report` holds the findings."""

    report: Report


class AttentionWarning(UserWarning):
    """A result passes, with a finding such as `low-precision`."""


def assert_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    *,
    strict: bool = False,
    exact: bool = False,
    **options: Unpack[Options],
) -> Report:
    """Asserts that `out`, and any of lse, dq, dk and dv, are attention's result to within rounding.

    The work is done where `q` lies, on the current stream. Raises AttentionError for a wrong result (with
    `strict`, for a warning too), Inconclusive if it cannot be judged, and InputError for unfit arguments.
    With `exact`, every element is judged in fp64.
    """
    __tracebackhide__ = True
    if out is None:
        raise InputError("out is None, so there is nothing to check")
    with request_for(
        "assert_attention", {"q": q, "k": k, "v": v, "out": out, **options}, strict, exact
    ) as request:
        report = Report(ask("attn_check_judge", request))
    if report.verdict == "fail":
        error = AttentionError(f"\n{report}")
        error.report = report
        raise error
    if report.verdict == "inconclusive":
        raise Inconclusive(f"\n{report}")
    if report.findings:
        warnings.warn(f"\n{report}", AttentionWarning, stacklevel=2)
    return report
