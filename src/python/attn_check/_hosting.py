"""The two hooks that the C++ host calls: one forks a worker, and one loads its kernel."""

import contextlib
import ctypes
import gc
import importlib
import io
import json
import mmap
import os
import sys
import traceback
import warnings
from typing import Any

from . import _abi
from ._library import Inconclusive, InputError, adapter, library

BACKENDS = ("flash", "efficient", "cudnn", "math")
# Slow to import. Those that one worker needed are imported before the next is forked.
_SLOW_MODULES = ("torch.fx.experimental.symbolic_shapes", "triton", "torch._dynamo")
_DRIVER_NOT_INITIALIZED = 3


def _fork() -> int:
    # Python warns of the threads that numerical libraries start on import; they handle a fork themselves.
    with warnings.catch_warnings(), contextlib.suppress(OSError):
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()
    return -1


def _safe_before_fork(modules: list[str]) -> bool:
    """Tries the imports in a child, since no fork of a process that has started the driver can use a GPU."""
    if (child := _fork()) != 0:
        return child > 0 and os.waitpid(child, 0)[1] == 0
    safe = False
    try:
        for name in modules:
            importlib.import_module(name)
        safe = True
        with contextlib.suppress(OSError):  # There is no driver.
            status = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
            safe = status == _DRIVER_NOT_INITIALIZED
    finally:
        os._exit(0 if safe else 1)


class _Host:
    def __init__(self) -> None:
        self._needed = mmap.mmap(-1, len(_SLOW_MODULES))  # Shared with the workers.
        self._tried: list[str] = []
        self._kernel: object = None  # Keeps the table's callbacks alive.
        self._without_torch = ""
        try:
            importlib.import_module("torch")
        except Exception as error:
            self._without_torch = (
                f"{sys.executable} cannot import torch ({error}); choose another with --python"
            )

    def fork(self) -> int:
        needed = [name for name, flag in zip(_SLOW_MODULES, self._needed[:], strict=True) if flag]
        if fresh := [name for name in needed if name not in self._tried and name not in sys.modules]:
            self._tried += fresh
            if _safe_before_fork(fresh):
                for name in fresh:
                    importlib.import_module(name)
        gc.freeze()  # A collection in the worker would copy every page that holds an object.
        return _fork()

    def load(self, request: bytes, kernel: Any, message: int, message_size: int) -> int:
        try:
            if self._without_torch:
                raise Inconclusive(self._without_torch)
            options = json.loads(request)
            kernel[0] = self._table_for(options)
            _abi.write_message(message, message_size, json.dumps(_versions(options["kernel"])))
            return _abi.OK
        except (InputError, Inconclusive) as error:
            _abi.write_message(message, message_size, str(error))
            return _abi.ERROR if isinstance(error, InputError) else _abi.UNDECIDED
        except BaseException:
            _abi.write_message(message, message_size, traceback.format_exc())
            return _abi.UNDECIDED

    def _note_imports(self) -> None:
        for i, name in enumerate(_SLOW_MODULES):
            if name in sys.modules:
                self._needed[i] = 1

    def _table_for(self, request: dict[str, Any]) -> int:
        import torch

        from ._kernel import PythonKernel, bind_kernel

        name, device = request["kernel"], torch.device(request["device"])
        backend = name.removeprefix("torch:")
        if name.startswith("torch:") and backend not in (*BACKENDS, "varlen"):
            raise InputError(f"there is no {name}; PyTorch's kernels are {', '.join(BACKENDS)} and varlen")
        if device.type == "cuda" and not torch.cuda.is_available():
            raise Inconclusive(f"PyTorch {torch.__version__} in {sys.executable} sees no GPU")
        if backend in BACKENDS:
            backends = _with_allocator("backends", device.type)
            _enter(device)
            backends.attn_check_kernel.restype = ctypes.c_void_p
            return int(backends.attn_check_kernel(backend.encode()))

        allocator, remark = None, ""
        try:
            allocator = _with_allocator("allocator", device.type)
        except Inconclusive as error:
            remark = f"; the tensors that it allocates are not guarded: {str(error).splitlines()[0]}"
        _enter(device)
        self._kernel = PythonKernel(
            bind_kernel(request, device), device, allocator, remark, self._note_imports
        )
        self._note_imports()
        return ctypes.addressof(self._kernel.table)


def _versions(kernel: str) -> dict[str, str]:
    import torch

    versions = {"pytorch": torch.__version__, "triton": getattr(sys.modules.get("triton"), "__version__", "")}
    if kernel == "torch:cudnn" and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        versions["cudnn"] = torch.backends.cudnn.version()  # type: ignore[no-untyped-call]
    return {name: str(version) for name, version in versions.items() if version}


def _with_allocator(part: str, device_type: str) -> ctypes.CDLL:
    loaded = adapter(part)
    loaded.attn_torch_prepare_allocator.restype = ctypes.c_char_p
    failure = loaded.attn_torch_prepare_allocator(_abi.CUDA if device_type == "cuda" else _abi.CPU)
    if failure:
        raise Inconclusive(f"cannot hook PyTorch's allocator: {failure.decode()}")
    return loaded


def _enter(device: Any) -> None:
    import torch

    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        torch.cuda.current_stream()  # Initialises PyTorch's CUDA state.


def serve() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A worker ends without flushing.
    host = _Host()
    hooks = _abi.HostHooks(_abi.Fork(host.fork), _abi.Load(host.load))
    return int(library().attn_check_host(ctypes.byref(hooks)))


def serve_trace(option: str, name: str) -> int:
    """Answers on descriptor 3, with the expression or the reason why there is none."""
    with os.fdopen(3, "w", errors="replace") as answer:
        try:
            import torch
        except ImportError as error:
            answer.write(f"{sys.executable} cannot import torch ({error}); choose another with --python")
            return 3
        from ._target import load_target
        from ._tracing import trace

        try:
            target = load_target(name, {}, torch.device("cpu"))
            answer.write(trace(option, target.function, target.name))
        except InputError as error:
            answer.write(str(error))
            return 2
    return 0
