"""Names what a PyTorch function launches, so that a call of a library shows."""

import collections
from collections.abc import Callable
from typing import Any

import torch

_MOST_NAMED = 12
_LONGEST_NAME = 100


def launches_of(work: Callable[[], Any], device: str) -> tuple[Any, str]:
    """The result, and the GPU's kernels in the order of their launch. On the CPU, PyTorch's operators."""
    activity = (
        torch.profiler.ProfilerActivity.CPU if device == "cpu" else torch.profiler.ProfilerActivity.CUDA
    )
    with torch.profiler.profile(activities=[activity], acc_events=True) as profile:
        result = work()
        if device != "cpu":
            torch.cuda.synchronize()
    events = sorted(profile.events() or (), key=lambda event: event.time_range.start)
    if device == "cpu":
        names = [event.name for event in events if event.cpu_parent is None]
    else:
        names = [event.name for event in events if event.device_type.name == "CUDA"]
    counts = collections.Counter(name.removeprefix("void ")[:_LONGEST_NAME] for name in names)
    words = [name + f" x{count}" * (count > 1) for name, count in counts.items()]
    more = [f"and {len(words) - _MOST_NAMED} more"] * (len(words) > _MOST_NAMED)
    return result, "; ".join(words[:_MOST_NAMED] + more) or "nothing that PyTorch's profiler sees"
