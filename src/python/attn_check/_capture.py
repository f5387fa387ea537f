"""`attn-check capture` for a part of a program."""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ._library import FOLDER, InputError, ask, library
from ._notes import current_capture
from ._report import Report
from ._startup import attach
from ._values import Layout, checked_layout

Function = TypeVar("Function", bound=Callable[..., Any])

_LARGEST = (1 << 63) - 1
# It waits for its input to close, which the end of the block or of the process does.
_HEIR = "import sys; sys.path.insert(0, sys.argv[1]); from attn_check._capture import inherit; inherit()"


class Capture:
    """What `capture()` gives to its block."""

    def __init__(self) -> None:
        self._report: Report | None = None

    @property
    def report(self) -> Report:
        if self._report is None:
            raise RuntimeError("the report is there once the block has ended")
        return self._report


def _range_of(calls: range | tuple[int, int] | None) -> tuple[int, int]:
    if calls is None:
        return 0, 0
    span = range(*calls) if isinstance(calls, tuple) and len(calls) == 2 else calls
    if not isinstance(span, range) or span.step != 1 or not 0 <= span.start < span.stop:
        raise InputError(f"calls must be a range of call numbers, such as range(10, 12), but is {calls!r}")
    return min(span.start, _LARGEST), min(span.stop, _LARGEST)


@contextlib.contextmanager
def _environment(entries: str) -> Iterator[None]:
    changes = dict(entry.split("=", 1) for entry in entries.split("\x1e")[:-1])
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            os.environ.pop(name, None)
        os.environ.update(before)


def inherit() -> None:
    """Reports for a process that died inside its block."""
    sys.stdin.read()
    if os.path.isdir(os.environ["ATTN_CHECK_CAPTURE"]):
        print(Report(ask("attn_check_capture_gather", 1)), file=sys.stderr)


def _start_heir() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-E", "-c", _HEIR, str(FOLDER.parent)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def _conclude(failed: bool, heir: subprocess.Popen[bytes] | None) -> Report:
    from ._library_watch import note_extensions

    note_extensions()
    library().attn_check_capture_finish(1)
    if heir:
        with heir:
            heir.kill()  # A forked child may still hold its input open.
    report = Report(ask("attn_check_capture_gather", int(failed)))
    if report.findings or not report.passed:
        print(report, file=sys.stderr)
    return report


def _nested_report() -> Report:
    reason = "this process was being captured already, so the outer capture has these calls"
    empty: dict[str, Any] = {"findings": [], "assumed": [], "coverage": {}, "environment": {}}
    return Report(
        json.dumps(
            {"schema": 1, "tool": "attn-check", "verdict": "inconclusive", "inconclusive": [reason]} | empty
        )
    )


@contextlib.contextmanager
def capture(
    *,
    out: str | os.PathLike[str] = "attn-check-out",
    sync: bool = False,
    calls: range | tuple[int, int] | None = None,
    verify: int = 0,
    max_dump: int = 1 << 30,
) -> Iterator[Capture]:
    """Watches the attention calls of a block, and of the processes that it starts.

    The keywords are the flags of `attn-check capture`. Nothing is raised for a finding: it is printed when it
    happens, and `report` has it afterwards.
    """
    import torch

    for name, number in (("verify", verify), ("max_dump", max_dump)):
        if not isinstance(number, int) or not 0 <= number <= 1 << 60:
            raise InputError(f"{name} must be a whole number of at least 0, but is {number!r}")
    mode = (ctypes.c_int64 * 5)(bool(sync), *_range_of(calls), verify, max_dump)
    result = Capture()
    if current_capture():
        result._report = _nested_report()
        yield result
        return
    with _environment(ask("attn_check_capture_prepare", os.fsencode(out) or b".", mode)):
        heir = _start_heir() if sync or calls else None
        owner, failed = os.getpid(), True
        try:
            attach(torch)
            yield result
            failed = False
        finally:
            if os.getpid() == owner:  # A forked child may leave through the block too.
                result._report = _conclude(failed, heir)


def watch(
    function: Function,
    *,
    layout: Layout | None = None,
    causal: bool | None = None,
    scale: float | None = None,
) -> Function:
    """Returns `function` wrapped so that a capture sees its calls. Outside a capture it only passes them on.

    Its first tensors are Q, K and V, in `layout` order, and its other parameters are known by their names.
    `causal` and `scale` describe a function that has no such parameter.
    """
    from ._watch import wrap

    checked_layout(layout)
    if not callable(function):
        raise InputError(f"watch() takes a function, but got a {type(function).__name__}")
    owner = getattr(function, "__self__", None)
    named: Any = owner if isinstance(owner, type) else function
    module, name = getattr(named, "__module__", None), getattr(named, "__qualname__", type(function).__name__)
    importable = module not in (None, "__main__") and "<" not in name and hasattr(named, "__qualname__")
    kernel = f"py:{module}:{name}" if importable else ""
    return wrap(function, f"{module}:{name}", kernel, layout, {"causal": causal, "scale": scale})
