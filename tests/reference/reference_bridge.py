"""The reference on torch tensors, for its tests and its benchmark."""

import ctypes
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

BUILD = Path(os.environ.get("ATTN_CHECK_BUILD", Path(__file__).resolve().parents[2] / "build"))
# In the order of DType.
DTYPES = [
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.bool,
    torch.int32,
    torch.float64,
    torch.float8_e5m2,
]
NAMES = dict(zip(DTYPES, ["fp32", "fp16", "bf16", "e4m3", "bool", "int32", "fp64", "e5m2"], strict=True))


class View(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("size", ctypes.c_int64 * 4),
        ("stride", ctypes.c_int64 * 4),
        ("present", ctypes.c_bool),
    ]


def views_of(tensors: list[torch.Tensor]) -> ctypes.Array[View]:
    views = [View(x.data_ptr(), DTYPES.index(x.dtype), tuple(x.shape), x.stride(), True) for x in tensors]
    return (View * len(views))(*views)


class Expected(NamedTuple):
    value: torch.Tensor
    typical: torch.Tensor
    worst: torch.Tensor

    def ratios(self, actual: torch.Tensor) -> tuple[float, float]:
        """The largest error over each allowance."""
        error = (actual.double() - self.value).abs()
        return float((error / self.typical).max()), float((error / self.worst).max())


class Reference:
    """Takes tensors by role as (batch, head, row, column), and the other members of Problem."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.library = ctypes.CDLL(str(BUILD / "tests" / "libreference_bridge.so"))
        self.release()

    def call(self, name: str, *arguments: object) -> None:
        function = getattr(self.library, name)
        function.restype = ctypes.c_char_p
        if error := function(*arguments):
            raise RuntimeError(error.decode())

    def release(self) -> None:
        self.call("bridge_open", self.device.encode())

    def prepare(self, inputs: dict[str, torch.Tensor], replay: bool = False, **options: Any) -> None:
        """Says what start() computes. It borrows the inputs."""
        q, v = inputs["q"], inputs["v"]
        problem = dict(zip(["batch", "heads", "q_len", "head_dim"], q.shape, strict=True))
        problem |= dict(zip(["kv_heads", "kv_len", "v_dim"], v.shape[1:], strict=True))
        flags = {"backward": "dout" in inputs, "alibi": "alibi_slopes" in inputs, "sinks": "sinks" in inputs}
        dtypes = {
            key: NAMES[inputs[role].dtype]
            for key, role in [("dtype", "q"), ("bias", "bias")]
            if role in inputs
        }
        names = (ctypes.c_char_p * len(inputs))(*[name.encode() for name in inputs])
        text = json.dumps({**problem, **flags, **dtypes, **options}).encode()
        self.call("bridge_prepare", text, names, views_of(list(inputs.values())), len(inputs), replay)

    def start(self) -> None:
        self.call("bridge_compute")

    def fetch(self, role: str, shape: tuple[int, ...]) -> Expected:
        dtypes = [torch.float64, torch.float32, torch.float32]
        parts = [torch.empty(shape, dtype=dtype, device=self.device) for dtype in dtypes]
        self.call("bridge_fetch", role.encode(), views_of(parts))
        return Expected(*parts)

    def __call__(self, inputs: dict[str, torch.Tensor], **options: Any) -> dict[str, Expected]:
        self.prepare(inputs, **options)
        self.start()
        rows = inputs["q"].shape[:3]
        shapes = {"out": (*rows, inputs["v"].shape[3]), "lse": (*rows, 1)}
        if "dout" in inputs:
            shapes |= {"d" + role: inputs[role].shape for role in "qkv"}
        if "bias_gradient" in options:
            sizes = enumerate(inputs["bias"].shape)
            shapes["dbias"] = tuple(1 if options["bias_gradient"] >> axis & 1 else n for axis, n in sizes)
        if "sink_gradient" in options:
            shapes["dsinks"] = inputs["sinks"].shape
        return {role: self.fetch(role, shape) for role, shape in shapes.items()}
