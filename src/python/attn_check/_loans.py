"""The tensors that a function gets, which are views of the host's memory, and how long it keeps them."""

import gc
from dataclasses import dataclass

from torch.multiprocessing.reductions import StorageWeakRef

import torch

from . import _abi
from ._tensors import borrow


@dataclass
class _Loan:
    address: int
    version: int
    storage: StorageWeakRef


@dataclass
class _Shared:
    tensor: torch.Tensor
    places: list[object]
    contents: list[int]


class Loans:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._loans: list[_Loan] = []
        self._collected = True
        self._series = 0
        self._shared: dict[str, _Shared] = {}

    def lend(self, view: _abi.Tensor) -> torch.Tensor:
        tensor = borrow(view, self._device)
        if tensor.numel() == 0:
            return tensor
        self._forget_dead()
        # In PyTorch, an address that is still in use gets new contents only with a new version.
        if versions := [loan.version for loan in self._loans if loan.address == view.data]:
            torch._C._autograd._unsafe_set_version_counter((tensor,), (max(versions) + 1,))
        storage = StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]
        self._loans.append(_Loan(view.data, tensor._version, storage))
        self._collected = False
        return tensor

    def begin_call(self, call: _abi.Call) -> None:
        if not call.nested and call.series != self._series:
            self._series, self._shared = call.series, {}

    def share(self, name: str, tensor: torch.Tensor, views: list[_abi.Tensor]) -> torch.Tensor:
        """The object that an earlier call of the series got for the same views, or else `tensor`."""
        places: list[object] = [(view.data, view.dtype, view.size[:], view.stride[:]) for view in views]
        contents = [view.contents for view in views]
        shared = self._shared.get(name)
        if shared is None or shared.places != places or shared.tensor.shape != tensor.shape:
            shared = self._shared[name] = _Shared(tensor, places, contents)
        elif shared.contents != contents:
            shared.contents = contents
            if tensor.data_ptr() != shared.tensor.data_ptr():  # It is a copy, not a view.
                shared.tensor.detach().copy_(tensor)
            else:
                torch.autograd.graph.increment_version(shared.tensor)
        return shared.tensor

    def holds(self, begin: int, size: int) -> bool:
        self._forget_dead()
        if self._loans and not self._collected:
            self._collected = True
            gc.collect(1)  # A cycle that the last call left behind is no reference of the kernel's.
            self._forget_dead()
        return any(begin <= loan.address < begin + size for loan in self._loans)

    def _forget_dead(self) -> None:
        self._loans = [loan for loan in self._loans if not loan.storage.expired()]  # type: ignore[no-untyped-call]
