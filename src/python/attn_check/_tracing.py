"""Turns a mask or score function into an expression, by calling it on tensors that record their use."""

import json
import os
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils._pytree import tree_leaves, tree_map

import torch

from ._expressions import Arithmetic, Graph, Operand, Value, dtype_name, stored_number
from ._library import FOLDER, InputError

MOST_VALUES = 1 << 22
_INDICES = ("batch", "head", "row", "key")
# Their results do not depend on their tensors' values.
_FILLS = ("new_ones", "new_zeros", "new_full", "ones_like", "zeros_like", "full_like")


class _Traced(torch.Tensor):
    """One number; or a captured tensor that has been given only its first indices."""

    graph: Graph
    value: Value
    table: torch.Tensor
    given: tuple[Operand, ...]

    @staticmethod
    def make(graph: Graph, dtype: torch.dtype, shape: Sequence[int] = ()) -> "_Traced":
        traced: _Traced = torch.Tensor._make_wrapper_subclass(_Traced, tuple(shape), dtype=dtype)
        traced.graph = graph
        return traced

    @staticmethod
    def of(graph: Graph, value: Operand, dtype: torch.dtype) -> "_Traced":
        traced = _Traced.make(graph, dtype)
        traced.value = graph.value_of(value)
        return traced

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.Tensor.__getitem__:
                return _index(args[0], args[1] if isinstance(args[1], tuple) else (args[1],))
            if func in (torch.ops.aten.index, torch.ops.aten.index.Tensor):
                return _index(args[0], [slice(None) if x is None else x for x in args[1]])
            if func is torch.nn.functional.embedding:
                return _index(args[1], args[:1])
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = func.overloadpacket.__name__
        if name in ("_local_scalar_dense", "is_nonzero"):
            raise NotImplementedError("a value that steers Python (if, and, or, min, max, int, item, math)")
        kwargs = {key: x for key, x in (kwargs or {}).items() if key != "device"}
        graph = next(x.graph for x in tree_leaves((args, kwargs)) if isinstance(x, _Traced))
        operands, keywords = tree_map(_operand, (args, kwargs))
        in_place = name.endswith("_") and not name.endswith("__")
        stand_ins, their_keywords = tree_map(_stand_in, (args, kwargs))
        result = func(*stand_ins, **their_keywords)
        if name in _FILLS:
            return result
        dtype = dtype_name(result.dtype) if isinstance(result, torch.Tensor) else ""
        operation = Arithmetic(graph, dtype).find(name.removesuffix("_") if in_place else name)
        traced = _Traced.of(graph, operation(*operands, **keywords), result.dtype)
        if not in_place:
            return traced
        if not isinstance(args[0], _Traced):
            raise NotImplementedError(f"the operation {name} on a tensor of the function's own")
        args[0].value = traced.value
        return args[0]


def _stand_in(x: object) -> object:
    """With it PyTorch tells a result's dtype, and objects to what it would object to in a real call."""
    if isinstance(x, _Traced):
        return torch.ones((), dtype=x.dtype)
    return x.detach().cpu().reshape(()) if isinstance(x, torch.Tensor) else x


def _operand(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    if isinstance(x, _Traced) and x.dim() == 0:
        return x.value
    if isinstance(x, _Traced) or x.numel() != 1:
        raise NotImplementedError(
            f"arithmetic on a tensor of shape {tuple(x.shape)}, not on one of its elements"
        )
    return x.item()


def _index(tensor: torch.Tensor, indices: Sequence[Any]) -> torch.Tensor:
    graph = next(x.graph for x in (tensor, *indices) if isinstance(x, _Traced))
    if isinstance(tensor, _Traced) and tensor.dim() == 0:
        raise NotImplementedError("indexing a single number")
    table, given = (tensor.table, tensor.given) if isinstance(tensor, _Traced) else (tensor, ())
    if any(not isinstance(x, int | torch.Tensor) and x != slice(None) for x in indices):
        raise NotImplementedError("an index that is no number")
    # An axis that is passed over moves behind those that get their indices.
    axes = [len(given) + i for i, x in enumerate(indices) if not isinstance(x, slice)]
    table = table.movedim(axes, list(range(len(given), len(given) + len(axes))))
    given += tuple(_operand(x) for x in indices if not isinstance(x, slice))
    if len(given) < table.dim():
        partial = _Traced.make(graph, table.dtype, table.shape[len(given) :])
        partial.table, partial.given = table, given
        return partial
    stored = _stored(table)
    if stored not in graph.tables:
        graph.tables.append(stored)
    value = graph.node("lookup", stored["dtype"], *given, table=graph.tables.index(stored))
    return _Traced.of(graph, value, table.dtype)


def _stored(table: torch.Tensor) -> dict[str, Any]:
    if table.numel() > MOST_VALUES:
        raise NotImplementedError(
            f"a captured tensor of {table.numel():,} values, above the limit of {MOST_VALUES:,}"
        )
    if table.isnan().any():
        raise NotImplementedError("a captured tensor that holds NaN")
    values = [stored_number(x) for x in table.detach().flatten().tolist()]
    return {"dtype": dtype_name(table.dtype), "shape": list(table.shape), "values": values}


def _place_of(error: BaseException) -> str:
    """The innermost line that is the user's."""
    ours = (str(FOLDER) + os.sep, os.path.dirname(torch.__file__) + os.sep)
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(ours)]
    return f", at {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""


def trace(option: str, function: Callable[..., object], name: str = "") -> str:
    """The expression as JSON. Raises InputError."""
    name = name or getattr(function, "__name__", type(function).__name__)
    is_mask, graph = option == "mask_mod", Graph()
    arguments = [_Traced.of(graph, graph.node(leaf, "int32"), torch.int64) for leaf in _INDICES]
    if not is_mask:
        arguments.insert(0, _Traced.of(graph, graph.node("score", "float32"), torch.float32))
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            result = function(*arguments)
        if not isinstance(result, torch.Tensor | bool | int | float):
            raise TypeError(f"it returns {type(result).__name__}, not a tensor")
        root = graph.value_of(_operand(result))
    except Exception as error:
        cause = error if isinstance(error, NotImplementedError) else f"{type(error).__name__}: {error}"
        raise InputError(f"{option} {name} cannot be traced: {cause}{_place_of(error)}") from None
    if is_mask and root.dtype != "bool":
        raise InputError(f"{option} {name} must return a boolean, but returns {root.dtype}")
    if not is_mask and "float" not in root.dtype:
        root = graph.node("cast", "float32", root)
    return json.dumps({"name": name, "nodes": graph.nodes[: root.index + 1], "tables": graph.tables})
