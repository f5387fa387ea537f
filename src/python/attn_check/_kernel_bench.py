"""KernelBench: a task is a file with `Model` and `get_inputs`, and a solution one with `ModelNew`."""

from collections.abc import Callable
from typing import Any

import torch

from ._library import Inconclusive, InputError
from ._target import imported, user_traceback

_SEED = 42
# By the rank. A batch without heads is as good as heads without a batch.
_AXES = {4: ("bhsd", "bshd"), 3: ("hsd", "shd")}
_SAMPLE = 1 << 16


def _member(module: object, place: str, name: str) -> Any:
    if not hasattr(module, name):
        raise InputError(f"{place} has no {name}, which KernelBench's format asks for")
    return getattr(module, name)


def _called(place: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Seeded, so that a task and its solution get the same weights."""
    torch.manual_seed(_SEED)
    try:
        return function(*arguments)
    except Exception as error:
        raise InputError(f"{place}: {function.__name__} fails:\n{user_traceback(error)}") from None


def _model(task: str, module: object, kind: Callable[..., Any]) -> Any:
    return _called(task, kind, *_called(task, _member(module, task, "get_init_inputs")))


def _recipe(inputs: list[torch.Tensor]) -> dict[str, object]:
    """Our family of values that is nearest to the task's."""
    q, k, v = (x.flatten()[:_SAMPLE].float() for x in inputs)
    if min(x.min() for x in (q, k, v)) >= 0:
        return {"family": "uniform"}
    spread = float(q.std() * k.std())
    return {} if not abs(spread - 1) > 0.1 else {"family": "large-logits", "level": float(f"{spread:.2g}")}


def _sizes(axes: str, inputs: list[torch.Tensor]) -> dict[str, object] | None:
    q, k, v = ({"b": 1} | dict(zip(axes, x.shape, strict=True)) for x in inputs)
    if q["b"] != k["b"] or q["d"] != k["d"] or q["h"] % k["h"] or k | {"d": v["d"]} != v:
        return None
    sizes = {"batch": q["b"], "heads": q["h"], "kv_heads": k["h"], "q_len": q["s"], "kv_len": k["s"]}
    return {"dtype": str(inputs[0].dtype).removeprefix("torch."), "head_dim": q["d"], "v_dim": v["d"]} | sizes


def describe(task: str, workloads: str) -> dict[str, Any]:
    if workloads:
        raise InputError(f"--workloads: {task} has its own shape, in get_inputs")
    module = imported(task)
    model = _model(task, module, _member(module, task, "Model"))
    for name, _ in getattr(model, "named_parameters", list)():
        raise Inconclusive(f"{task} is not bare attention: its Model has weights, such as {name}")
    inputs = list(_called(task, _member(module, task, "get_inputs")))
    is_usable = len(inputs) == 3 and all(
        isinstance(x, torch.Tensor)
        and x.is_floating_point()
        and x.numel() > 0
        and (x.dim(), x.dtype) == (inputs[0].dim(), inputs[0].dtype)
        for x in inputs
    )
    readings = [
        {
            "axes": axes,
            "sizes": sizes,
            "workloads": [{"subject": {"problem": sizes, "recipe": _recipe(inputs)}}],
        }
        for axes in (_AXES.get(inputs[0].dim(), ()) if is_usable else ())
        if (sizes := _sizes(axes, inputs))
    ]
    if not readings:
        given = ", ".join(str(tuple(x.shape)) if hasattr(x, "shape") else type(x).__name__ for x in inputs)
        raise Inconclusive(
            f"{task} is not attention: get_inputs gives {given or 'nothing'}, and not Q, K and V"
        )
    return {"reference": f"{task}:Model", "has_one_shape": True, "readings": readings}


def solution(task: str, kernel: str, device: str) -> tuple[Callable[..., Any], list[str]]:
    if kernel.endswith(".json"):
        raise InputError(f"{kernel}: a solution of a KernelBench task is a Python file")
    place, name = (kernel, "ModelNew") if kernel.endswith(".py") else kernel.rsplit(":", 1)
    found = _member(imported(place), place, name)
    if isinstance(found, type):
        found = _model(task, imported(task), found)
        found = found.to(device) if hasattr(found, "to") else found
    return found, ["q", "k", "v"]
