"""Tells the host of time that goes into just-in-time compilation, so that it is not taken for a hang."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType

from . import _abi

_INTERVAL = 0.1
_MOST_FOR_ONE_CALL = 1800.0
_LONGEST_TIMING_RUN = 2.0
# Files that are on a thread's stack only while it compiles or tunes; with a set, only in those functions.
_COMPILERS: dict[str, set[str] | None] = {
    "<frozen importlib._bootstrap>": None,
    "/triton/compiler/": None,
    "/triton/runtime/build.py": None,
    "/triton/runtime/cache.py": None,
    "/triton/runtime/autotuner.py": {"_bench"},
    "/torch/_dynamo/convert_frame.py": None,
    "/torch/_inductor/compile_fx.py": None,
    "/torch/_inductor/async_compile.py": None,
    "/torch/_inductor/runtime/triton_heuristics.py": {"precompile", "bench"},
    "/torch/utils/cpp_extension.py": None,
    "/cutlass/base_dsl/compiler.py": None,
    "/jax/_src/compiler.py": None,
    "/jax/_src/interpreters/mlir.py": None,
    "/cupy/cuda/compiler.py": None,
    "/flashinfer/jit/": None,
    "/tilelang/engine/": None,
}


def _compiles(frame: FrameType | None) -> bool:
    while frame is not None:
        code = frame.f_code
        if any(
            part in code.co_filename and (not names or code.co_name in names)
            for part, names in _COMPILERS.items()
        ):
            return True
        frame = frame.f_back
    return False


class CompileWatch:
    """Samples the stacks of all threads, since a backward pass compiles on one of autograd's."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._host: _abi.Host | None = None
        self._allowed = 0.0
        self._since = 0.0
        self._waiting: tuple[FrameType | None, float] = (None, 0.0)
        threading.Thread(target=self._sample, name="attn-check compile watch", daemon=True).start()

    @contextlib.contextmanager
    def during(self, host: _abi.Host) -> Iterator[None]:
        with self._lock:
            self._host, self._allowed, self._since = host, _MOST_FOR_ONE_CALL, time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                self._host, self._waiting = None, (None, 0.0)

    def _hangs(self, frame: FrameType, now: float) -> bool:
        """A tuner waits for its timing runs, and one of those may be the hang that we look for."""
        if frame.f_code.co_name != "synchronize":
            return False
        if self._waiting[0] is not frame:
            self._waiting = (frame, now)
        return now - self._waiting[1] > _LONGEST_TIMING_RUN

    def _sample(self) -> None:
        while True:
            time.sleep(_INTERVAL)
            with self._lock:
                if self._host is None or self._allowed <= 0:
                    continue
                now = time.monotonic()
                seconds, self._since = now - self._since, now
                if any(
                    _compiles(top) and not self._hangs(top, now) for top in sys._current_frames().values()
                ):
                    self._allowed -= seconds
                    self._host.compiling(self._host.self, seconds)
