"""Between the plug-in header's tensor views and PyTorch's tensors, without a copy."""

import torch

from . import _abi
from ._dlpack import Export
from ._framework import Strided, elements_spanned

DTYPES: tuple[torch.dtype, ...] = tuple(getattr(torch, name) for name in _abi.DTYPES)


def is_backed(tensor: torch.Tensor) -> bool:
    """False for a wrapper without memory of its own, and for a view of a storage that was cut short."""
    try:
        needed = (
            int(tensor.storage_offset()) + elements_spanned(tensor.shape, tensor.stride())
        ) * tensor.itemsize
        return tensor.numel() == 0 or (tensor.data_ptr() != 0 and needed <= tensor.untyped_storage().nbytes())
    except RuntimeError:
        return False


def borrow(view: _abi.Tensor, device: torch.device) -> torch.Tensor:
    """The same memory with the same strides. Nothing is read."""
    dtype, size, stride = DTYPES[view.dtype], view.size[:], view.stride[:]
    if 0 in size:
        return torch.empty_strided(size, stride, dtype=dtype, device=device)
    # PyTorch takes every storage to be aligned, so an unaligned address becomes a storage offset.
    past = view.data % 64
    span = elements_spanned(size, stride)
    memory = Export(view.data - past, "uint8", [past + span * dtype.itemsize], [1], str(device))
    storage = torch.utils.dlpack.from_dlpack(memory.__dlpack__()).untyped_storage()
    return torch.empty(0, dtype=dtype, device=device).set_(storage, past // dtype.itemsize, size, stride)


def strided(tensor: torch.Tensor) -> Strided:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Strided(
        tensor.data_ptr(), dtype, tensor.itemsize, tuple(tensor.shape), tensor.stride(), str(tensor.device)
    )
