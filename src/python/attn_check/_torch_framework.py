"""PyTorch: guarded allocations, streams, grad modes and autograd."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator

import torch

from . import _abi
from ._axes import step_to
from ._dynamo import kept_compiling
from ._errors import evaluate
from ._framework import Array, Arrays, Framework, Pullback, Strided, View
from ._library import Inconclusive, InputError, adapter
from ._loans import Loans
from ._source import seed_of
from ._tables import FORMATS
from ._tensors import is_backed, strided

_GRAD_MODES = (contextlib.nullcontext, torch.no_grad, torch.inference_mode)


def hooked(part: str, device: str) -> ctypes.CDLL:
    """A part of the adapter, through which PyTorch allocates from now on."""
    loaded = adapter(part)
    loaded.attn_torch_prepare_allocator.restype = ctypes.c_char_p
    if failure := loaded.attn_torch_prepare_allocator(_abi.CPU if device == "cpu" else _abi.CUDA):
        raise Inconclusive(f"cannot hook PyTorch's allocator: {failure.decode()}")
    return loaded


def require(device: str) -> None:
    if device != "cpu" and not torch.cuda.is_available():
        raise Inconclusive(f"PyTorch {torch.__version__} in {sys.executable} sees no GPU")


def enter(device: str) -> None:
    if device == "cpu":
        return
    try:
        torch.cuda.set_device(device)
        torch.cuda.current_stream()  # Initialises PyTorch's CUDA state.
    except RuntimeError as error:
        raise Inconclusive(f"PyTorch cannot use {device}: {str(error).splitlines()[0]}") from error


class Hosting(Framework):
    xp = torch
    dtypes = tuple(row["name"] for row in FORMATS)
    lacks = 0

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._device = torch.device(device)
        self._loans = Loans(self._device)
        self._allocator: ctypes.CDLL | None = None

    def guard_allocations(self) -> None:
        require(self.device)
        try:
            self._allocator = hooked("allocator", self.device)
        except Inconclusive as error:
            self.remark = f"; the tensors that it allocates are not guarded: {str(error).splitlines()[0]}"
        enter(self.device)

    @classmethod
    def is_array(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    @classmethod
    def describe(cls, array: Array) -> Strided:
        if array.is_nested or array.layout != torch.strided or array.device.type not in ("cpu", "cuda"):
            raise InputError("is no dense tensor on the CPU or a GPU")
        if not is_backed(array):
            raise InputError("has no memory for its elements")
        return strided(array)

    @classmethod
    def on_host(cls, array: Array) -> Array:
        return array.cpu()

    @classmethod
    def current_stream(cls, device: str) -> int:
        return int(torch.cuda.current_stream(device).cuda_stream)

    def lend(self, view: _abi.Tensor, axes: str = "bhsd") -> Array:
        return evaluate("x" + step_to(axes), {"x": self._loans.lend(view)})

    def filled(self, shape: tuple[int, ...], value: float, dtype: str) -> Array:
        return torch.full(shape, value, dtype=getattr(torch, dtype), device=self._device)

    def arguments(self, call: _abi.Call, views: dict[str, View], learned: list[str]) -> Arrays:
        """They are leaves, so that they can serve many calls."""
        if self._allocator is not None:
            self._allocator.attn_torch_trim_cache(ctypes.byref(call))
        self._loans.begin_call(call)
        tensors = super().arguments(call, views, learned)
        for name, view in views.items():
            tensors[name] = tensors[name].detach()
            # A result that the function fills becomes a part of this call's graph.
            if call.series and view.fields and not (name in ("out", "lse") and call.backward_follows):
                tensors[name] = self._loans.share(
                    name, tensors[name], [getattr(call, x).contents for x in view.fields]
                )
            tensors[name].requires_grad_(name in learned)
        return tensors

    def run(
        self, call: _abi.Call, function: Callable[[Arrays], object], arguments: Arrays, learned: list[str]
    ) -> tuple[object, Pullback | None]:
        torch.default_generator.manual_seed(seed_of(call))
        if self.device != "cpu" and not torch.cuda.is_current_stream_capturing():
            torch.cuda.default_generators[self._device.index].manual_seed(seed_of(call))

        def pull_back(out: Array, dout: Array) -> Arrays:
            if not out.requires_grad:
                return {}
            leaves = [arguments[name] for name in learned]
            gradients = torch.autograd.grad(out, leaves, dout, allow_unused=True)
            return {name: x for name, x in zip(learned, gradients, strict=True) if x is not None}

        with _GRAD_MODES[call.grad_mode](), kept_compiling():
            return function(arguments), pull_back if learned else None

    @contextlib.contextmanager
    def during(self, call: _abi.Call, guarded: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.device != "cpu":
                stack.enter_context(torch.cuda.stream(self._stream(call.stream)))
            if guarded and self._allocator is not None:
                self._allocator.attn_torch_allocate_from(call.host)
                stack.callback(self._allocator.attn_torch_allocate_from, None)
            yield

    def _stream(self, handle: int | None) -> torch.cuda.Stream:
        if not handle:
            return torch.cuda.default_stream(self._device)
        return torch.cuda.get_stream_from_external(handle, self._device)

    def detached(self, array: Array) -> Array:
        return array.detach()

    def holds(self, begin: int, size: int) -> bool:
        return self._loans.holds(begin, size)
