"""What an attention function's parameters mean, told by their names."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import torch

from ._tables import INPUTS, NAMES, OPTIONS

# The library knows these as one tensor. In a signature, the name says which kinds of it are taken.
_KINDS_OF_BIAS = {"bias": "bias", "attn_bias": "bias", "attn_mask": "attn_mask", "mask": "mask"}
_MEANINGS = {
    *(name for name, rule in OPTIONS.items() if rule.feature),
    *INPUTS,
    *"window_left window_right block_mask enable_gqa out lse return_lse".split(),
    *"cu_seqlens max_seqlen max_seqlen_q max_seqlen_k".split(),
} - {"q", "k", "v", "bias"}
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def meaning_of(name: str) -> str | None:
    meaning = NAMES.get(name.lower())
    return meaning if meaning in _MEANINGS else _KINDS_OF_BIAS.get(name.lower())


def leading_tensors(names: list[str]) -> list[str]:
    """What the first parameters take, whatever they are called: Q, K and V, apart or packed."""
    lowered = [name.lower() for name in names]
    if lowered[:1] == ["qkv"]:
        return ["qkv"]
    return ["q", "kv"] if lowered[1:2] == ["kv"] else ["q", "k", "v"]


def packed_axis(layout: str) -> int:
    """Where Q, K and V are told apart in a packed tensor: (3, B, H, S, D), (B, S, 3, H, D), (T, 3, H, D)."""
    return {"bhsd": 0, "bshd": 2, "thd": 1}[layout]


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(parameter.kind == Parameter.VAR_KEYWORD for parameter in _signature(function))


def parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    """The named parameters; none for a function without a signature, such as pybind's."""
    return [parameter for parameter in _signature(function) if parameter.kind not in _VARIADIC]


def _signature(function: Any) -> list[Parameter]:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        parameters = _signature(owner.forward)
        has_context = owner.setup_context is torch.autograd.Function.setup_context
        return [
            p.replace(kind=Parameter.POSITIONAL_ONLY) if p.kind not in _VARIADIC else p for p in parameters
        ][has_context:]
    if isinstance(function, torch.nn.Module):
        return _signature(getattr(function, "_orig_mod", function).forward)  # Looks through torch.compile.
    if function is torch.nn.functional.scaled_dot_product_attention:  # Built in, and so without a signature.
        function = torch.ops.aten.scaled_dot_product_attention
    operator = getattr(function, "_opoverload", getattr(function, "default", function))
    if isinstance(operator, torch._ops.OpOverload):
        return [
            Parameter(
                argument.name,
                Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value if argument.has_default_value() else Parameter.empty,
            )
            for argument in operator._schema.arguments
        ]
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []
