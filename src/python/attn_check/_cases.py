"""Case files, to and from tensors."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING, Any

from ._library import InputError, ask, library
from ._values import Layout, Options, checked_layout, request_for

if TYPE_CHECKING:
    from typing_extensions import Unpack

    import torch
    from torch import Tensor


def save_case(
    path: str | os.PathLike[str],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None = None,
    **options: Unpack[Options],
) -> None:
    """Writes a case file for `attn-check check`, with the tensors' strides. It replaces no file."""
    with request_for("save_case", {"q": q, "k": k, "v": v, "out": out, **options}) as request:
        ask("attn_check_save", request, os.fsencode(path))


def load_case(
    path: str | os.PathLike[str], *, layout: Layout | None = None, device: str | torch.device = "cpu"
) -> dict[str, Any]:
    """Reads whatever `attn-check check` reads, as keyword arguments for `assert_attention` or `save_case`.

    Tensors come in `layout` order, which also tells how to read a file that does not record its own. They
    have the strides, offsets and shared storages with which they were saved.
    """
    from ._axes import Axes, step_to

    request = json.dumps({"layout": checked_layout(layout), "precision": None}).encode()
    try:
        answer = json.loads(ask("attn_check_load", request, os.fsencode(path)))
        tensors = _copies(answer["tensors"], device)
    finally:
        library().attn_check_unload()
    problem = answer["problem"]
    if layout == "thd" and not problem["cu_seqlens_q"] and problem["batch"] != 1:
        raise InputError(f"{os.fspath(path)} holds a batch without offsets, which has no layout 'thd'")
    packed = bool(problem["cu_seqlens_q"])
    layout = layout or ("thd" if packed else "bhsd")
    axes = Axes.parse(layout).in_call(packed, bool(problem["cu_seqlens_k"]), problem["page_size"] > 0)
    case = {name: eval(name + step_to(axes.of(name)), {name: tensor}) for name, tensor in tensors.items()}
    case |= _index_tables(problem, device)
    return case | {"layout": layout} | _options(answer["options"], problem, tensors["q"])


def _copies(described: dict[str, Any], device: str | torch.device) -> dict[str, Tensor]:
    import torch

    from . import _abi
    from ._framework import elements_spanned
    from ._tensors import DTYPES, borrow

    def storage_of(name: str) -> object:
        return name if described[name]["storage"] < 0 else described[name]["storage"]

    extents: dict[object, int] = {}
    for name, entry in described.items():
        span = elements_spanned(entry["size"], entry["original_stride"])
        end = (entry["offset"] + span) * DTYPES[entry["dtype"]].itemsize
        extents[storage_of(name)] = max(end, extents.get(storage_of(name), 0))
    blocks = {key: torch.empty(size, dtype=torch.uint8, device=device) for key, size in extents.items()}

    tensors = {}
    for name, entry in described.items():
        size, stride = entry["size"], entry["original_stride"]
        view = _abi.Tensor(0, entry["data"], entry["dtype"], tuple(size), tuple(entry["stride"]))
        source = borrow(view, torch.device("cpu"))
        tensors[name] = torch.empty(0, dtype=source.dtype, device=device)
        tensors[name].set_(blocks[storage_of(name)].untyped_storage(), entry["offset"], size, stride)
        once = tuple(slice(1 if step == 0 else None) for step in stride)
        tensors[name][once].copy_(source[once])
    return tensors


def _index_tables(problem: dict[str, Any], device: str | torch.device) -> dict[str, Tensor]:
    import torch

    from ._tables import INDEX_TABLES

    present = [name for name in INDEX_TABLES if problem[name]]
    tables = {name: torch.tensor(problem[name], dtype=torch.int32, device=device) for name in present}
    if "block_table" in tables:
        tables["block_table"] = tables["block_table"].view(problem["batch"], -1)
    return tables


def _options(given: dict[str, Any], problem: dict[str, Any], q: Tensor) -> dict[str, Any]:
    from ._functions import function_from

    options: dict[str, Any] = {}
    for name, value in given.items():
        keyword = "dropout_p" if name == "dropout" else name
        options[keyword] = tuple(value) if isinstance(value, list) else value
        if isinstance(value, dict):
            options[keyword] = function_from(value, q.device)
    is_widened = q.itemsize > 2 and problem["dtype"] != "fp32"
    return options | ({"precision": problem["dtype"]} if is_widened else {})
