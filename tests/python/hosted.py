"""A host for Python functions that only passes tensors in and collects results."""

import ctypes
import linecache
import textwrap
from pathlib import Path

from attn_check import _abi
from attn_check._kernel import PythonKernel, bind_kernel
from attn_check._tensors import borrow, strided
from attn_check._torch_framework import Hosting

import torch

CPU = torch.device("cpu")
OUTPUTS = ("out", "lse", "dq", "dk", "dv")


class Hosted:
    """The function `f` of some source, which may put what it receives into the list `seen`."""

    def __init__(self, source, layout="", call="", args=(), names=None, axes=""):
        Path("mine.py").write_text("import torch\nseen = []\n" + textwrap.dedent(source))
        linecache.clearcache()
        request = {"kernel": "mine.py:f", "layout": layout, "call": call, "args": list(args)}
        request |= {"axes": axes, "names": names or {}, "shares_names": False}
        binding = bind_kernel(
            request | {"task": "", "scaled": False, "latent": False, "requirements": []}, "cpu"
        )
        self.seen = binding.target.module.seen
        self.kernel = PythonKernel(binding, Hosting("cpu"), lambda: None, False)
        self.info = _abi.Info()
        self.kernel.table.describe(None, ctypes.byref(self.info))
        self.results, self.compile_seconds, self.remarks = {}, [], set()
        types = dict(_abi.Host._fields_)
        self.host = _abi.Host(
            deliver=types["deliver"](self.deliver),
            compiling=types["compiling"](lambda _, seconds: self.compile_seconds.append(seconds)),
            remark=types["remark"](lambda _, text: self.remarks.add(text.decode())),
        )
        self.buffer = ctypes.create_string_buffer(4096)

    def deliver(self, _, output, view):
        self.results[OUTPUTS[output]] = borrow(view.contents, CPU).clone() if view else None
        return _abi.OK if view else _abi.ERROR

    def forward(self, batch=2, **given):
        """On 3 heads of 5 rows and 4 columns."""
        self.tensors = {
            name: torch.randn(batch, 3, 5, 4) for name in ("q", "k", "v", "out", "dout", "dq", "dk", "dv")
        }
        self.tensors |= {name: value for name, value in given.items() if torch.is_tensor(value)}
        fields = dict(batch=batch, heads=3, kv_heads=3, q_len=5, kv_len=5, head_dim=4, v_dim=4, scale=0.5)
        fields |= dict(window_left=-1, window_right=-1, message_size=len(self.buffer))
        fields |= given | {
            name: ctypes.pointer(strided(tensor).view()) for name, tensor in self.tensors.items()
        }
        self.call = _abi.Call(host=ctypes.pointer(self.host), message=ctypes.addressof(self.buffer), **fields)
        return self.run("forward")

    def run(self, name):
        return getattr(self.kernel.table, name)(None, ctypes.byref(self.call))

    @property
    def message(self):
        return self.buffer.value.decode()
