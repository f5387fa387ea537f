"""What an attention function's parameters mean, told by their names."""

import inspect
import sys
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from ._tables import INPUTS, NAMES, OPTIONS

# The library knows these as one tensor or option. In a signature, the name says which form of it is taken.
_FORMS = {
    "bias": "bias",
    "attn_bias": "bias",
    "attn_mask": "attn_mask",
    "mask": "mask",
    "attention_mask": "mask",
}
_FORMS |= {"sliding_window": "window_width", "sliding_window_size": "window_left"}
# These follow from the call, and are given only to a function that has no default for them.
DERIVED = ("batch_size", "head_dim", "page_size", "kv_num_heads", "workspace", "unit_factor")
MEANINGS = {
    *(
        name
        for name, rule in OPTIONS.items()
        if rule.feature and rule.form not in ("none", "text") and not rule.need
    ),
    *INPUTS,
    *_FORMS.values(),
    *DERIVED,
    *"qkv kv window_right block_mask enable_gqa out lse return_lse num_heads module".split(),
    *"cu_seqlens max_seqlen max_seqlen_q max_seqlen_k kv_indptr kv_indices last_page_len".split(),
}
FACTORS = ("q_scale", "k_scale", "v_scale")  # Descale factors, as numbers.
# Latent attention's split form: the tensor that each is cut from, and whether it is the part that V shares.
PARTS = {"q_nope": ("q", True), "q_pe": ("q", False), "ckv": ("k", True), "kpe": ("k", False)}
NEW_ROWS = ("k_new", "v_new")
GLOBAL_SCALES = {"k_global_scale": 0.25, "v_global_scale": 0.5}  # Of NVFP4, with the values that they get.
BLOCK_LISTS = ("block_indices", "block_counts")
MEANINGS.update(
    FACTORS, PARTS, NEW_ROWS, GLOBAL_SCALES, BLOCK_LISTS, ("indices", "topk_length", "slot_mapping")
)
OPERANDS = ("q", "k", "v", "qkv", "kv")
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def meaning_of(name: str) -> str | None:
    meaning = _FORMS.get(name.lower()) or NAMES.get(name.lower(), name)
    return meaning if meaning in MEANINGS else None


def leading_tensors(names: list[str]) -> list[str]:
    """What the first tensors are, whatever they are called: Q, K and V, apart or packed."""
    meanings = [meaning_of(name) for name in names]
    if meanings[:1] == ["qkv"]:
        return ["qkv"]
    return ["q", "kv"] if meanings[1:2] == ["kv"] else ["q", "k", "v"]


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(parameter.kind == Parameter.VAR_KEYWORD for parameter in _signature(function))


def parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    """The named parameters; none for a function without a signature, such as pybind's."""
    return [parameter for parameter in _signature(function) if parameter.kind not in _VARIADIC]


def is_torch_module(function: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(function, torch.nn.Module)


def is_autograd_function(kind: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(kind, type) and issubclass(kind, torch.autograd.Function)


def _signature(function: Any) -> list[Parameter]:
    torch: Any = sys.modules.get("torch")
    owner: Any = getattr(function, "__self__", None)
    if is_autograd_function(owner):
        parameters = _signature(owner.forward)
        has_context = owner.setup_context is torch.autograd.Function.setup_context
        return [
            p.replace(kind=Parameter.POSITIONAL_ONLY) if p.kind not in _VARIADIC else p for p in parameters
        ][has_context:]
    if is_torch_module(function):
        return _signature(getattr(function, "_orig_mod", function).forward)  # Looks through torch.compile.
    if torch and function is torch.nn.functional.scaled_dot_product_attention:  # Built in, with no signature.
        function = torch.ops.aten.scaled_dot_product_attention
    operator = getattr(function, "_opoverload", getattr(function, "default", function))
    if torch and isinstance(operator, torch._ops.OpOverload):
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
