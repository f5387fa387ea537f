"""A Python function as an ordinary kernel table."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import _abi
from ._abi import Feature
from ._binding import Binding
from ._compiling import CompileWatch
from ._library import Inconclusive, InputError
from ._passes import Passes
from ._tables import FORMATS
from ._target import constants_of, load_target

_VARLEN = "py:torch.nn.attention.varlen:varlen_attn"


def bind_kernel(request: dict[str, Any], device: torch.device) -> Binding:
    if request["kernel"] == "torch:varlen":
        return _bind_varlen(device)
    constants = constants_of(request["args"])
    target = load_target(request["kernel"], constants, device)
    return Binding(target, request["layout"], request["call"], constants)


def _bind_varlen(device: torch.device) -> Binding:
    if device.type != "cuda":
        raise Inconclusive("torch:varlen runs only on a GPU")
    try:
        target = load_target(_VARLEN, {}, device)
    except InputError:
        raise Inconclusive(f"PyTorch {torch.__version__} has no varlen_attn") from None
    target.setup = ["import torch.nn.attention.varlen as module", "function = module.varlen_attn"]
    binding = Binding(target, "thd", "", {"return_aux": "module.AuxRequest(lse=True)"})
    # Where it has no flag for causality, it takes a window that ends at the diagonal.
    binding.features |= Feature.CAUSAL | Feature.BOTTOM_RIGHT
    return binding


class PythonKernel:
    def __init__(
        self,
        binding: Binding,
        device: torch.device,
        allocator: ctypes.CDLL | None,
        remark: str,
        after_pass: Callable[[], None],
    ) -> None:
        self._binding = binding
        self._device = torch.device("cuda", device.index or 0) if device.type == "cuda" else device
        self._allocator = allocator
        self._after_pass = after_pass
        self._summary = (binding.summary() + remark).encode(errors="replace")
        self._watch = CompileWatch()
        self._passes = Passes(binding, self._device)
        self.table = _abi.Kernel(
            struct_size=ctypes.sizeof(_abi.Kernel),
            describe=_abi.Describe(lambda _, info: self._describe(info.contents)),
            forward=_abi.Pass(lambda _, call: self._run(self._forward, call.contents)),
            backward=_abi.Pass(lambda _, call: self._run(self._passes.backward, call.contents)),
            python_source=_abi.Pass(lambda _, call: self._passes.write_source(call.contents)),
            holds=_abi.Holds(lambda _, begin, size: self._passes.holds(begin, size)),
        )

    def _describe(self, info: _abi.Info) -> None:
        info.summary = self._summary
        info.devices = 1 << _abi.CPU | 1 << _abi.CUDA
        info.dtypes = sum(
            1 << i
            for i, row in enumerate(FORMATS)
            if row["is_operand"] and (self._binding.takes_fp8 or not row["is_scaled"])
        )
        info.features = self._binding.features
        info.needs = self._binding.needs

    @contextlib.contextmanager
    def _surroundings(self, call: _abi.Call, guarded: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._watch.during(call.host.contents))
            if self._device.type == "cuda":
                stack.enter_context(torch.cuda.stream(self._stream(call.stream)))
            if guarded and self._allocator is not None:
                self._allocator.attn_torch_allocate_from(call.host)
                stack.callback(self._allocator.attn_torch_allocate_from, None)
            yield

    def _stream(self, handle: int | None) -> torch.cuda.Stream:
        if not handle:
            return torch.cuda.default_stream(self._device)
        return torch.cuda.get_stream_from_external(handle, self._device)

    def _forward(self, call: _abi.Call) -> int:
        if self._allocator is not None:
            self._allocator.attn_torch_trim_cache(ctypes.byref(call))
        return self._passes.forward(call)

    def _run(self, work: Callable[[_abi.Call], int], call: _abi.Call, may_guard: bool = True) -> int:
        guarded = may_guard and bool(call.host.contents.wants_allocations)
        try:
            self._passes.functions.prepare(call)  # They outlive the call, so their memory is not guarded.
            with self._surroundings(call, guarded):
                return work(call)
        except BaseException as error:
            # A function that asks for the caching allocator's statistics cannot run without it.
            if guarded and "CUDAPluggableAllocator does not" in str(error):
                return self._run(work, call, may_guard=False)
            status, message = self._passes.classify(error, call, backward=work == self._passes.backward)
        finally:
            self._after_pass()
        if message:
            _abi.write_message(call.message, call.message_size, message)
        return status
