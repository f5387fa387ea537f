"""Tells a capture where a call comes from: the module, the optimizer's step and the user's frames."""

import atexit
import ctypes
import os
import sys
import weakref
from types import FrameType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

import torch

from ._library import FOLDER, library
from ._notes import harmless

_Locator = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
_NOT_THE_USER_S = (os.path.dirname(torch.__file__) + os.sep, str(FOLDER) + os.sep, "<frozen ")
_MOST_FRAMES = 8
_MOST_BYTES = 1000  # Of the frames together.


class Places:
    def __init__(self) -> None:
        self._paths: dict[int, tuple[weakref.ref[Any], str]] = {}  # A module need not be hashable.
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.step = -1
        self._locator = _Locator(self._answer)
        register_optimizer_step_post_hook(self._count_step)
        library().attn_check_capture_locate_by(self._locator)
        # An interpreter that is shutting down cannot be called.
        atexit.register(self._withdraw)

    def count_anew(self) -> None:
        self._steps.clear()
        self.step = -1

    def expect_steps(self) -> None:
        self.step = max(self.step, 0)

    def _withdraw(self) -> None:
        library().attn_check_capture_locate_by(None)

    def _count_step(self, optimizer: Any, *_: Any) -> None:
        """Several optimizers may share each step."""
        if not torch.compiler.is_dynamo_compiling():
            self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
            self.step = max(self.step, self._steps[optimizer])

    def _known_path(self, module: object) -> str | None:
        reference, path = self._paths.get(id(module), (lambda: None, ""))
        return path if reference() is module else None

    def _path_of(self, callers: list[FrameType]) -> str:
        """From the outermost module that holds it. It is kept, since a checkpoint recomputes alone."""
        innermost = callers[0].f_locals["self"]
        for frame in reversed(callers):
            if (path := self._known_path(innermost)) is not None:
                return path
            root = frame.f_locals["self"]
            for name, module in root.named_modules():
                if self._known_path(module) is None:
                    parts = (part for part in name.split(".") if part != "_orig_mod")
                    self._paths[id(module)] = weakref.ref(module), ".".join(parts) or type(root).__name__
        return self._known_path(innermost) or ""

    def _answer(self, address: int, size: int) -> None:
        with harmless("finding a call's place"):
            lines: list[str] = []
            callers, frame = [], sys._getframe().f_back
            while frame is not None:
                code = frame.f_code
                # The locals of other frames are not read: that would keep their tensors alive.
                if code is torch.nn.Module._call_impl.__code__:
                    callers.append(frame)
                elif len(lines) < _MOST_FRAMES and not code.co_filename.startswith(_NOT_THE_USER_S):
                    lines.append(f"{code.co_filename}:{frame.f_lineno} in {code.co_name}")
                frame = frame.f_back
            while len(lines) > 1 and sum(map(len, lines)) + len(lines) > _MOST_BYTES:
                lines.pop()
            parts = [self._path_of(callers) if callers else "", str(self.step), *lines]
            text = "\n".join(part.replace("\n", " ") for part in parts).encode(errors="replace")[: size - 1]
            ctypes.memmove(address, text, len(text))
