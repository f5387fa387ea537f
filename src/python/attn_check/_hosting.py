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
from ._framework import framework_named, inferred_framework
from ._kernel import PythonKernel, bind_kernel
from ._library import Inconclusive, InputError, library
from ._target import load_target

BACKENDS = ("flash", "efficient", "cudnn", "math")
# Slow to import. Those that one worker needed are imported before the next is forked.
_SLOW_MODULES = (
    "torch.fx.experimental.symbolic_shapes",
    "triton",
    "torch._dynamo",
    "torch._inductor.compile_fx",
)
_DRIVER_NOT_INITIALIZED = 3
_ASKS_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


def _fork() -> int:
    # Python warns of the threads that numerical libraries start on import; they handle a fork themselves.
    with warnings.catch_warnings(), contextlib.suppress(OSError):
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()
    return -1


def _has_started_the_driver() -> bool:
    with contextlib.suppress(OSError):  # There is no driver.
        status: int = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
        return status != _DRIVER_NOT_INITIALIZED
    return False


def _safe_before_fork(modules: list[str]) -> list[str]:
    """Those before the first that starts the driver, after which no fork can use a GPU. A child tries."""
    if (child := _fork()) != 0:
        return modules[: os.WEXITSTATUS(os.waitpid(child, 0)[1])] if child > 0 else []
    safe = 0
    try:
        for name in modules:
            importlib.import_module(name)
            if _has_started_the_driver():
                break
            safe += 1
    finally:
        os._exit(safe)


def _import_for_all_workers(modules: list[str]) -> None:
    # Or each later worker would start a process for each core, after importing torch once more.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # Inductor asks at its import whether there is a GPU. NVML can tell without starting the driver.
    usual = os.environ.get(_ASKS_NVML, "0")
    os.environ[_ASKS_NVML] = "1"
    for name in _safe_before_fork(modules):
        importlib.import_module(name)
    os.environ[_ASKS_NVML] = usual


class _Host:
    def __init__(self) -> None:
        self._needed = mmap.mmap(-1, len(_SLOW_MODULES))  # Shared with the workers.
        self._tried: list[str] = []
        self._kernel: object = None  # Keeps the table's callbacks alive.
        with contextlib.suppress(Exception):  # A kernel that needs it says so.
            importlib.import_module("torch")

    def fork(self) -> int:
        needed = [name for name, flag in zip(_SLOW_MODULES, self._needed[:], strict=True) if flag]
        if fresh := [name for name in needed if name not in self._tried and name not in sys.modules]:
            self._tried += fresh
            _import_for_all_workers(fresh)
        gc.freeze()  # A collection in the worker would copy every page that holds an object.
        return _fork()

    def load(self, request: bytes, kernel: Any, message: int, message_size: int) -> int:
        try:
            options = json.loads(request)
            kernel[0], answer = self._table_for(options)
            answer["versions"] = _versions(options["kernel"])
            answer["imports"] = [name for name in _SLOW_MODULES if name in sys.modules]
            _abi.write_message(message, message_size, json.dumps(answer))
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

    def _table_for(self, request: dict[str, Any]) -> tuple[int, dict[str, object]]:
        name, device = request["kernel"], request["device"]
        if name.startswith("torch:") and name != "torch:varlen":
            return _backend(name.removeprefix("torch:"), device), {}
        framework = framework_named(
            "torch" if request["task"] else request["framework"] or inferred_framework(name)
        )(device)
        framework.guard_allocations()
        binding = bind_kernel(request, framework.device)
        self._kernel = PythonKernel(binding, framework, self._note_imports, request["lists_launches"])
        self._note_imports()
        # A sanitizer would report what a wrong guess makes the kernel do.
        requirements = [
            *framework.requires,
            *binding.requires,
            *["same-dims"] * bool(request["sanitizer_log"]),
        ]
        answer = {
            "axes": list(map(str, binding.choices)),
            "requirements": requirements,
            "guessed": binding.guessed,
        }
        return ctypes.addressof(self._kernel.table), answer


def _backend(name: str, device: str) -> int:
    if name not in BACKENDS:
        raise InputError(f"there is no torch:{name}; PyTorch's kernels are {', '.join(BACKENDS)} and varlen")
    framework_named("torch")
    from ._torch_framework import enter, hooked, require

    require(device)
    backends = hooked("backends", device)
    enter(device)
    backends.attn_check_kernel.restype = ctypes.c_void_p
    return int(backends.attn_check_kernel(name.encode()))


def _versions(kernel: str) -> dict[str, str]:
    modules = {"pytorch": "torch"} | {name: name for name in ("triton", "jax", "cupy")}
    versions = {name: getattr(sys.modules.get(module), "__version__", "") for name, module in modules.items()}
    if kernel == "torch:cudnn" and sys.modules["torch"].cuda.is_initialized():
        versions["cudnn"] = sys.modules["torch"].backends.cudnn.version()
    return {name: str(version) for name, version in versions.items() if version}


def serve() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A worker ends without flushing.
    host = _Host()
    hooks = _abi.HostHooks(_abi.Fork(host.fork), _abi.Load(host.load))
    return int(library().attn_check_host(ctypes.byref(hooks)))


def serve_once(job: str, name: str, detail: str) -> int:
    """Traces a function, or describes a task. The answer, or why there is none, goes to descriptor 3."""
    with os.fdopen(3, "w", errors="replace") as answer:
        try:
            framework_named("torch")
            from ._tasks import describe
            from ._tracing import trace

            if job == "describe":
                answer.write(describe(name, detail))
            else:
                target = load_target(name, {}, "cpu")
                answer.write(trace(detail, target.function, target.name))
        except (InputError, Inconclusive) as error:
            answer.write(str(error))
            return 2 if isinstance(error, InputError) else 3
    return 0
