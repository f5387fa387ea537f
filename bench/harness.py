"""Timing and printing shared by the benchmarks, each of which runs our code beside its PyTorch peer."""

import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

BUILD = Path(os.environ.get("ATTN_CHECK_BUILD", Path(__file__).resolve().parent.parent / "build"))


def has_gpu(what: str) -> bool:
    """Whether a GPU is there. Says which rows are left out if it is not."""
    if not torch.cuda.is_available():
        print(f"{what} | skipped: no GPU", flush=True)
    return torch.cuda.is_available()


def print_header(title: str) -> None:
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(f"# {title} ({card}, {len(os.sched_getaffinity(0))} cores, PyTorch {torch.__version__})")
    print("what | ours | peer | ratio | target | result", flush=True)


def report_of(*words: str) -> tuple[Any, float]:
    """With the seconds that the command took."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        done = subprocess.run(
            [BUILD.resolve() / "bin/attn-check", *words, "--json", "-"],
            cwd=folder,
            capture_output=True,
            check=False,
        )
        return json.loads(done.stdout), time.perf_counter() - start


def planned_cases(*flags: str) -> int:
    """The size of an audit's plan, or 0 if the kernel cannot run here."""
    return int(report_of("audit", *flags, "--cases", "1")[0]["coverage"]["planned_cases"])


def median_seconds(work: Callable[[], object], repeats: int = 5, warm_ups: int = 1) -> float:
    """Wall-clock time of one call, with the GPU idle before it and after it."""

    def once() -> float:
        start = time.perf_counter()
        work()
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
        return time.perf_counter() - start

    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
    return statistics.median([once() for _ in range(warm_ups + repeats)][warm_ups:])


def print_row(what: str, ours: str, peer: str, ratio: str, target: str, met: bool) -> None:
    print(" | ".join([what, ours, peer, ratio, target, "met" if met else "missed"]), flush=True)


def print_speed(what: str, ours: float, peer: float, target: float) -> None:
    """Takes seconds. The target is the least speed of ours, as a multiple of the peer's."""
    mine, theirs = (f"{seconds * 1e3:.4g} ms" for seconds in (ours, peer))
    print_row(what, mine, theirs, f"{peer / ours:.2f}x", f"{target:g}x", peer / ours >= target)
