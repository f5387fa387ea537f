"""Lets a capture see FlexAttention: where its operators are called, and where Inductor compiles them."""

import functools
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch.utils._pytree import tree_flatten, tree_unflatten

import torch

from ._flex_functions import Functions, Shelf
from ._imports import around, when_imported
from ._notes import current_capture, harmless, note
from ._seen import OpenPass, Subject, stands_in

_KERNEL = "py:torch.nn.attention.flex_attention:flex_attention"
_OPERATORS = "torch._higher_order_ops.flex_attention"
_DOING = "watching FlexAttention"
_inside = threading.local()
_shelf = functools.cache(Shelf)


def _observe(arguments: Sequence[Any], results: Sequence[Any], backward: bool, is_compiled: bool) -> None:
    """After the call, with the operator's own arguments."""
    if backward:
        q, k, v, out, _, dout, dlse, score, _, block_mask, scale, _, *captured = arguments
        values = {"dout": dout, "out": out} | ({} if dlse is None else {"dlse": dlse})
        made = dict(zip(("dq", "dk", "dv"), results, strict=False))
    else:
        q, k, v, score, block_mask, scale, _, *captured = arguments
        out, values, made = results[0], {}, {"out": results[0]}
    if not current_capture() or stands_in(q) or (backward and dout is None):
        return
    score_values, mask_values = (*captured, (), ())[:2]
    blocks = (*block_mask[-3:-1], *block_mask[2:6]) if is_compiled else ()
    functions = _shelf().keep(Functions(score, score_values, block_mask[-1], mask_values, blocks))
    # Inductor may compute Q, K and V anew for the backward pass, in the memory that they had before.
    subject = Subject("flex_attention", _KERNEL, "bhsd", out.data_ptr(), functions, names_storages=False)
    OpenPass(subject, backward, {"q": q, "k": k, "v": v, "scale": scale} | values).end(made)


def _called(backward: bool, call: Callable[..., Any], flex: Any, *arguments: Any, **keywords: Any) -> Any:
    """The operator calls itself again for each layer of the dispatcher."""
    if getattr(_inside, "is_set", False):
        return call(flex, *arguments, **keywords)
    _inside.is_set = True
    try:
        results = call(flex, *arguments, **keywords)
    finally:
        _inside.is_set = False
    with harmless(_DOING):
        _observe((*arguments, *keywords.values()), results, backward, is_compiled=False)
    return results


@dataclass
class _Site:
    """A call in a compiled graph. Its leaves are fixed, or known only when it runs."""

    backward: bool
    structure: Any
    leaves: list[Any]
    tensor_places: list[int]
    size_places: list[int]


_sites: list[_Site] = []


def _run_site(_order: torch.Tensor, number: int, tensors: list[torch.Tensor], sizes: list[int]) -> None:
    with harmless(_DOING):
        site = _sites[number]
        leaves = list(site.leaves)
        for place, value in zip(site.tensor_places + site.size_places, [*tensors, *sizes], strict=True):
            leaves[place] = value
        arguments, results = tree_unflatten(leaves, site.structure)
        _observe(arguments, results, site.backward, is_compiled=True)


@functools.cache
def _operator() -> tuple[Any, Any]:
    """It claims to write to `order`, which keeps its calls in the graph, and in their order."""
    library = torch.library.Library("attn_check", "FRAGMENT")  # type: ignore[no-untyped-call]
    library.define("observe(Tensor(a!) order, int site, Tensor[] tensors, SymInt[] sizes) -> ()")  # type: ignore[no-untyped-call]
    library.impl("observe", _run_site, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    library.impl("observe", lambda *_: None, "Meta")  # type: ignore[no-untyped-call]
    return library, torch.ops.attn_check.observe.default


def _add_node(module: torch.fx.GraphModule, target: Any, *arguments: Any, **keywords: Any) -> torch.fx.Node:
    node = module.graph.call_function(target, arguments, keywords)
    values = torch.fx.map_arg(arguments, lambda x: x.meta["val"])
    with torch._inductor.virtualized.V.fake_mode:
        node.meta["val"] = target(*values, **keywords)
    return node


def _add_site(module: torch.fx.GraphModule, flex: torch.fx.Node, order: torch.fx.Node) -> None:
    backward = flex.target is torch.ops.higher_order.flex_attention_backward
    results = [_add_node(module, operator.getitem, flex, i) for i in range(3 if backward else 1)]
    arguments = list(flex.args)
    # What is not read need not be kept in memory: the options, the LSE and the lists by key.
    arguments[11 if backward else 6] = None
    if backward:
        arguments[4] = arguments[8] = None
    block_mask: Any = arguments[9 if backward else 4]
    arguments[9 if backward else 4] = (*block_mask[:6], *block_mask[-3:])
    leaves, structure = tree_flatten((arguments, results))
    site = _Site(backward, structure, [None if isinstance(x, torch.fx.Node) else x for x in leaves], [], [])
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, torch.fx.Node) and leaf.op == "get_attr":
            site.leaves[place] = getattr(module, str(leaf.target))
        elif isinstance(leaf, torch.fx.Node):
            is_tensor = isinstance(leaf.meta["val"], torch.Tensor)
            (site.tensor_places if is_tensor else site.size_places).append(place)
    _sites.append(site)
    tensors, sizes = (
        [leaves[place] for place in places] for places in (site.tensor_places, site.size_places)
    )
    _add_node(module, _operator()[1], order, len(_sites) - 1, tensors, sizes)


def _compiled(
    passes: Callable[..., Any], module: torch.fx.GraphModule, *others: Any, **keywords: Any
) -> None:
    """Inductor's last passes leave a graph in which an operator may write to its arguments."""
    passes(module, *others, **keywords)
    calls = [x for x in module.graph.nodes if str(x.target) in ("flex_attention", "flex_attention_backward")]
    if not calls:
        return
    with harmless(_DOING):
        with module.graph.inserting_before(calls[0]):
            device = calls[0].args[0].meta["val"].device
            order = _add_node(
                module, torch.ops.aten.empty.memory_format, [1], dtype=torch.uint8, device=device
            )
        for flex in calls:
            with module.graph.inserting_before(flex.next):
                _add_site(module, flex, order)
        module.recompile()


def _shun_caches(module: ModuleType) -> None:
    """What Inductor has kept lacks our calls, and they serve no other process."""
    module.flex_attention._cacheable = module.flex_attention_backward._cacheable = False


@functools.cache
def _came_first() -> bool:
    """Whether it may have been compiled before it was followed. Such code stays for every later capture."""
    return {"torch.nn.attention.flex_attention", "torch._inductor.compile_fx"} <= sys.modules.keys()


def note_earlier_compilations() -> None:
    if _came_first():
        note("blind", "FlexAttention runs unseen where it was compiled before the capture")


def follow() -> None:
    when_imported(_OPERATORS, _shun_caches)
    around(_OPERATORS, "FlexAttentionHOP.__call__", functools.partial(_called, False))
    around(_OPERATORS, "FlexAttentionBackwardHOP.__call__", functools.partial(_called, True))
    around("torch._inductor.compile_fx", "post_grad_passes", _compiled)
