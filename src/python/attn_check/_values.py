"""Describes tensors and options to the C++ library, which does all the understanding."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from ._library import InputError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Layout = Literal["bhsd", "bshd", "thd"]


class Options(TypedDict, total=False):
    """What may follow q, k, v and out. None leaves an option off."""

    layout: Layout | None
    precision: str | torch.dtype | None
    causal: bool | None
    align: Literal["top-left", "bottom-right"] | None
    diagonal: int | None
    chunk: int | None
    scale: float | None
    window: tuple[int, int] | None
    softcap: float | None
    mask_mod: Callable[..., Tensor] | None
    score_mod: Callable[..., Tensor] | None
    dropout_p: float | None
    dropout_keep: Tensor | None
    kv_head_order: Literal["grouped", "modulo"] | None
    bias: Tensor | None
    mask_inverted: bool | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seqused_k: Tensor | None
    block_table: Tensor | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    lse: Tensor | None
    lse_base: Literal["e", 2] | None
    dout: Tensor | None
    dq: Tensor | None
    dk: Tensor | None
    dv: Tensor | None
    dbias: Tensor | None
    dsinks: Tensor | None


def checked_layout(layout: object) -> object:
    if layout not in (None, "bhsd", "bshd", "thd"):
        raise InputError(f"layout must be 'bhsd', 'bshd' or 'thd', but is {layout!r}")
    return layout


def _tensor_of(name: str, value: Any) -> Tensor:
    import torch

    from ._tensors import is_backed

    if not isinstance(value, torch.Tensor):
        if not hasattr(value, "__dlpack__"):
            raise InputError(f"{name} must be a tensor, but is a {type(value).__name__}")
        value = torch.utils.dlpack.from_dlpack(value)
    tensor: Tensor = value
    if tensor.is_nested or tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
        raise InputError(f"{name} must be a dense tensor on the CPU or a GPU")
    if not is_backed(tensor):
        raise InputError(f"{name} is a {type(value).__name__} without memory for its elements")
    return tensor.detach().resolve_neg()


def _plain(name: str, value: Any) -> object:
    value = value.tolist() if hasattr(value, "tolist") else value
    items = value if isinstance(value, tuple | list) else [value]
    if isinstance(value, str) or all(isinstance(x, int | float) and math.isfinite(x) for x in items):
        return value
    raise InputError(f"{name} cannot be {value!r}")


@contextlib.contextmanager
def request_for(source: str, given: Mapping[str, Any], strict: bool = False) -> Iterator[bytes]:
    """Inside the block the tensors stay alive, and their GPU is the current one."""
    import torch

    from ._tables import FUNCTIONS, INDEX_TABLES, TENSORS
    from ._tracing import trace

    for name in given.keys() - {*TENSORS, *Options.__annotations__}:
        raise TypeError(f"{source}() got an unexpected keyword argument {name!r}")
    values = {name: value for name, value in given.items() if value is not None}
    tensors = {name: _tensor_of(name, values.pop(name)) for name in TENSORS if name in values}
    if not tensors.keys() >= set("qkv"):
        raise InputError(f"{source} needs q, k and v, but got None")
    device = tensors["q"].device
    layout = checked_layout(values.pop("layout", "thd" if "cu_seqlens_q" in tensors else "bhsd"))
    precision = values.pop("precision", None)
    values = {
        name: trace(name, value) if name in FUNCTIONS else _plain(name, value)
        for name, value in values.items()
    }

    storages: dict[int, int] = {}
    for name, tensor in tensors.items():
        tensor = tensors[name] = tensor.to("cpu" if name in INDEX_TABLES else device)
        values[name] = {
            "data": tensor.data_ptr(),
            "dtype": str(tensor.dtype),
            "shape": tensor.shape,
            "stride": tensor.stride(),
            "on_device": tensor.is_cuda,
            "offset": tensor.storage_offset(),
            "storage": storages.setdefault(tensor.untyped_storage().data_ptr(), len(storages)),
        }
    request = {
        "source": source,
        "values": values,
        "layout": layout,
        "precision": precision and str(precision).removeprefix("torch."),
        "strict": bool(strict),
        "device": str(device),
        "stream": torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0,
    }
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        yield json.dumps(request).encode()
