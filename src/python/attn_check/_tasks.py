"""A benchmark's task: what the audit needs to know of it, and its solutions as kernels."""

import json
from collections.abc import Callable
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import torch

from . import _kernel_bench, _trace_tasks
from ._adapter import Declaration
from ._library import InputError
from ._target import Target, own_import, run_statements


def _format_of(task: str) -> Any:
    if not Path(task).is_file():
        raise InputError(f"{task}: no such file")
    if not task.endswith((".py", ".json")):
        raise InputError(f"{task}: a task is a KernelBench .py file, or a FlashInfer Trace .json definition")
    return _kernel_bench if task.endswith(".py") else _trace_tasks


def describe(task: str, workloads: str) -> str:
    """As the library's `examine_task` takes it."""
    description = _format_of(task).describe(task, workloads)
    # A benchmark's tensors are fresh allocations.
    sizes = description["readings"][0]["sizes"]
    rows_align = (sizes["head_dim"] | sizes["v_dim"]) % 8 == 0 and not sizes["dtype"].startswith("float8")
    description.setdefault("requirements", []).extend(
        ["contiguous", "no-spare-rows", *["align=16"] * rows_align]
    )
    return json.dumps(description)


def solution_of(task: str, kernel: str, device: str) -> Callable[..., Any]:
    """A function whose parameters have our names for the task's inputs, in the task's order."""
    run, meanings = _format_of(task).solution(task, kernel, device)

    def function(*arguments: Any, **keywords: Any) -> Any:
        with torch.no_grad():
            return run(*signature.bind(*arguments, **keywords).args)

    signature = Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in meanings])
    vars(function).update(__signature__=signature, attn_check_declaration=Declaration())
    return function


def target_of(task: str, kernel: str, device: str) -> Target:
    place = kernel if kernel.startswith("py:") else str(Path(kernel).absolute())
    setup = [
        *own_import("_tasks", "solution_of"),
        f"function = solution_of({str(Path(task).absolute())!r}, {place!r}, {device!r})",
    ]
    scope: dict[str, Any] = {}
    run_statements(f"cannot load {kernel}", setup, scope)
    return Target(Path(kernel).name, scope["function"], None, "", setup)
