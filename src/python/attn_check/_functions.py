"""Mask and score functions as PyTorch code, which the library writes from their expressions."""

import ctypes
import functools
import json
import sys
from collections.abc import Callable
from typing import Any

from . import _abi
from ._library import ask
from ._tables import FUNCTIONS

Function = Callable[..., Any]


@functools.lru_cache(maxsize=64)
def _maker(source: str) -> Callable[..., Function]:
    """Functions that differ only in their tables share their code, which spares torch.compile its work."""
    scope: dict[str, Any] = {"torch": sys.modules["torch"]}
    exec(source, scope)
    maker: Callable[..., Function] = scope["make"]
    return maker


def function_from(source: dict[str, str], device: object) -> Function:
    function = _maker(source["maker"])(
        *eval(f"[{source['tables']}]", {"torch": sys.modules["torch"], "device": device})
    )
    function.__name__ = source["name"]
    return function


class PassedFunctions:
    """Those of the latest call, by their names."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._ids: dict[str, int] = {}
        self.by_name: dict[str, Function] = {}

    def prepare(self, call: _abi.Call) -> None:
        for name in FUNCTIONS:
            passed = getattr(call, name)
            if passed and passed.contents.id != self._ids.get(name):
                source = json.loads(ask("attn_check_function", ctypes.cast(passed, ctypes.c_void_p)))
                self.by_name[name], self._ids[name] = function_from(source, self._device), passed.contents.id
