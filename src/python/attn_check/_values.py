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

    from ._framework import Framework, Strided

Layout = Literal["bhsd", "bshd", "thd"]
_LISTS = ("indices", "topk_length", "slot_mapping")
_MAY_BE_NUMBERS = ("k_scale", "v_scale", "cache_seqlens")
_APPENDED = ("k_new", "v_new", "k_cache_after", "v_cache_after")


class Options(TypedDict, total=False):
    """What may follow q, k, v and out. None leaves an option off."""

    layout: Layout | None
    precision: str | torch.dtype | None
    causal: bool | None
    align: Literal["top-left", "bottom-right"] | None
    diagonal: int | None
    chunk: int | None
    latent: int | None
    kv_dtype: str | None
    append: bool | None
    slot_lists: bool | None
    block_lists: bool | None
    merge_parts: int | None
    computes: str | None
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
    k_scale: Tensor | float | None
    v_scale: Tensor | float | None
    k_global_scale: Tensor | float | None
    v_global_scale: Tensor | float | None
    indices: Tensor | None
    topk_length: Tensor | None
    k_new: Tensor | None
    v_new: Tensor | None
    cache_seqlens: Tensor | int | None
    slot_mapping: Tensor | None
    k_cache_after: Tensor | None
    v_cache_after: Tensor | None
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


def _array_of(name: str, value: Any, like: type[Framework] | None) -> tuple[type[Framework], Any]:
    """Beside PyTorch's tensors, and where its library is unknown, an array is taken through DLPack."""
    from ._framework import framework_named, framework_of

    framework = framework_of(value)
    if framework is None and not hasattr(value, "__dlpack__"):
        raise InputError(f"{name} must be a tensor, but is a {type(value).__name__}")
    if framework is None or (like and like.xp.__name__ == "torch" and framework is not like):
        framework = framework_named("torch")
        value = framework.xp.from_dlpack(value)
    return framework, value.detach().resolve_neg() if framework.xp.__name__ == "torch" else value


def _described(name: str, framework: type[Framework], array: Any) -> Strided:
    try:
        return framework.describe(array)
    except InputError as error:
        raise InputError(f"{name} {error}") from None


def _entry_for(array: Any, found: Strided, storages: dict[int, int]) -> dict[str, object]:
    offset = array.storage_offset() if hasattr(array, "storage_offset") else 0
    return {
        "data": found.address,
        "dtype": f"torch.{found.dtype}",
        "shape": found.shape,
        "stride": found.stride,
        "on_device": found.device != "cpu",
        "offset": offset,
        "storage": storages.setdefault(found.address - offset * found.itemsize, len(storages)),
    }


def _traced(name: str, function: Any) -> object:
    from ._tracing import trace

    return trace(name, function)


def _plain(name: str, value: Any) -> object:
    value = value.tolist() if hasattr(value, "tolist") else value
    items = value if isinstance(value, tuple | list) else [value]
    if isinstance(value, str) or all(isinstance(x, int | float) and math.isfinite(x) for x in items):
        return value
    raise InputError(f"{name} cannot be {value!r}")


@contextlib.contextmanager
def request_for(
    source: str, given: Mapping[str, Any], strict: bool = False, exact: bool = False
) -> Iterator[bytes]:
    """Inside the block the tensors stay alive, and their GPU is the current one."""
    from ._tables import FUNCTIONS, INDEX_TABLES, TENSORS

    for name in given.keys() - {*TENSORS, *Options.__annotations__}:
        raise TypeError(f"{source}() got an unexpected keyword argument {name!r}")
    values = {name: value for name, value in given.items() if value is not None}
    stated = set(values)
    shaped = [name for name in _MAY_BE_NUMBERS if hasattr(values.get(name), "shape")]
    arrays = {name: values.pop(name) for name in (*TENSORS, *shaped, *_LISTS, *_APPENDED) if name in values}
    if not arrays.keys() >= set("qkv"):
        raise InputError(f"{source} needs q, k and v, but got None")
    if stated & {*_APPENDED} and not ("k_new" in stated and stated & {"cache_seqlens", "seqused_k"}):
        raise InputError(f"{source}: a call that appends needs k_new, and cache_seqlens or seqused_k")
    framework, q = _array_of("q", arrays["q"], None)
    device, is_torch = _described("q", framework, q).device, framework.xp.__name__ == "torch"
    if stated & {"k_scale", "k_new"} or "v_scale" in shaped:
        device = "cpu"  # Codes are read, and new rows are put in, on the host.
    layout = checked_layout(
        values.pop("layout", "thd" if "cu_seqlens_q" in arrays else None if "indices" in arrays else "bhsd")
    )
    precision = values.pop("precision", None)
    values = {name: (_traced if name in FUNCTIONS else _plain)(name, value) for name, value in values.items()}

    storages: dict[int, int] = {}
    on_host = {*INDEX_TABLES, *_LISTS, *shaped}
    for name, value in arrays.items():
        own, array = _array_of(name, value, framework)
        found, home = _described(name, own, array), "cpu" if name in on_host else device
        if found.device != home:
            if home != "cpu" and not is_torch:
                raise InputError(f"{name} is on {found.device}, but q is on {device}")
            own, array = _array_of(name, own.on_host(array) if home == "cpu" else array.to(home), framework)
            found = _described(name, own, array)
        arrays[name], values[name] = array, _entry_for(array, found, storages)
    request = {
        "source": source,
        "values": values,
        "layout": layout,
        "precision": precision and str(precision).removeprefix("torch."),
        "strict": bool(strict),
        "exact": bool(exact),
        "device": device,
        "stream": 0 if device == "cpu" else framework.current_stream(device),
    }
    with framework.xp.cuda.device(device) if is_torch and device != "cpu" else contextlib.nullcontext():
        yield json.dumps(request).encode()
