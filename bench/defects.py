"""Which planted defects `audit` finds, and which two usual test rules do over a grid of ordinary shapes.

Arguments, if any, are the beginnings of the kernels' names, such as `cpu` or `cuda+index`.
"""

import ctypes
import itertools
import json
import multiprocessing
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from harness import BUILD, planned_cases

import torch

sys.path.insert(0, str(BUILD / "lib"))
from attn_check import _abi  # noqa: E402

PROGRAM = BUILD / "bin/attn-check"
# Length, head size, causal and KV heads, for one batch entry of 4 heads.
GRID = list(itertools.product((128, 500, 1024), (64, 128), (False, True), (4, 2)))
RESULTS = ("out", "dq", "dk", "dv")
Tensors = dict[str, torch.Tensor]


def attention(inputs: Tensors, causal: bool, dtype: torch.dtype) -> Tensors:
    """Plain attention, rounded to `dtype` after each step."""

    def rounded(x: torch.Tensor) -> torch.Tensor:
        return x.to(dtype).double()

    q, k, v = (inputs[name].double().requires_grad_() for name in "qkv")
    group = q.shape[1] // k.shape[1]
    scores = rounded(rounded(q * q.shape[-1] ** -0.5) @ rounded(k.repeat_interleave(group, 1)).mT)
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    out = rounded(rounded(scores.softmax(-1)) @ rounded(v.repeat_interleave(group, 1)))
    gradients = torch.autograd.grad(out, (q, k, v), inputs["dout"].double())
    return dict(zip(RESULTS, (rounded(x.detach()) for x in (out, *gradients)), strict=True))


class Example:
    def __init__(self, length: int, size: int, causal: bool, kv_heads: int) -> None:
        heads = {"q": 4, "k": kv_heads, "v": kv_heads, "dout": 4}
        self.inputs = {name: torch.randn(1, count, length, size).bfloat16() for name, count in heads.items()}
        self.causal = causal
        self.exact = attention(self.inputs, causal, torch.float64)
        naive = attention(self.inputs, causal, torch.bfloat16)
        self.naive_error = {name: (naive[name] - self.exact[name]).abs().max() for name in RESULTS}

    def run(self, kernel: _abi.Kernel, device: str) -> Tensors:
        """Calls the kernel as a test would: on fresh contiguous tensors. A refused call has no results."""
        tensors = {name: tensor.to(device, copy=True) for name, tensor in self.inputs.items()}
        tensors |= {name: torch.empty_like(tensors[like]) for name, like in zip(RESULTS, "qqkv", strict=True)}
        tensors["lse"] = torch.empty((*tensors["q"].shape[:3], 1), device=device)
        (_, heads, length, size), kv_heads = tensors["q"].shape, tensors["k"].shape[1]
        call = _abi.Call(struct_size=ctypes.sizeof(_abi.Call), device=device == "cuda", causal=self.causal)
        call.batch, call.heads, call.kv_heads, call.q_len, call.kv_len = 1, heads, kv_heads, length, length
        call.head_dim, call.v_dim, call.scale, call.window_left, call.window_right = (
            size,
            size,
            size**-0.5,
            -1,
            -1,
        )
        for name, tensor in tensors.items():
            dtype = _abi.DTYPES.index(str(tensor.dtype).removeprefix("torch."))
            view = _abi.Tensor(
                ctypes.sizeof(_abi.Tensor), tensor.data_ptr(), dtype, tuple(tensor.shape), tensor.stride()
            )
            setattr(call, name, ctypes.pointer(view))

        def deliver(_: int, output: int, result: "ctypes._Pointer[_abi.Tensor]") -> int:
            target = tensors[("out", "lse")[output]]
            copy = ctypes.CDLL("libcuda.so.1").cuMemcpy if device == "cuda" else ctypes.CDLL(None).memcpy
            copy(
                ctypes.c_void_p(target.data_ptr()),
                ctypes.c_void_p(result.contents.data),
                ctypes.c_size_t(target.nbytes),
            )
            return _abi.OK

        host = _abi.Host(struct_size=ctypes.sizeof(_abi.Host))
        host.deliver = type(host.deliver)(deliver)
        message = ctypes.create_string_buffer(256)
        call.host, call.message, call.message_size = ctypes.pointer(host), ctypes.addressof(message), 255
        size_of = ctypes.CFUNCTYPE(
            ctypes.c_size_t, ctypes.c_void_p, ctypes.POINTER(_abi.Call), ctypes.c_int32
        )
        for direction, function in enumerate(
            [kernel.forward, kernel.backward] if kernel.backward else [kernel.forward]
        ):
            call.workspace_size = (
                size_of(kernel.workspace_size)(kernel.self, call, direction) if kernel.workspace_size else 0
            )
            workspace = torch.empty(call.workspace_size, dtype=torch.uint8, device=device)
            call.workspace = workspace.data_ptr()
            status = function(kernel.self, call)
            if status == _abi.REFUSED:
                return {}
            if status != _abi.OK:
                raise RuntimeError(message.value.decode())
        return {name: tensors[name].cpu().double() for name in (RESULTS if kernel.backward else RESULTS[:1])}


def pickled_example(point: tuple[int, int, bool, int]) -> bytes:
    torch.manual_seed(GRID.index(point))
    return pickle.dumps(Example(*point))


def objections(name: str, examples: list[Example]) -> Iterator[tuple[str, int, str]]:
    """Each rule, example and tensor at which the kernel fails."""
    library, _, variant = name.partition("+")
    entry = ctypes.CDLL(str(BUILD / f"lib/attn_check/kernels/{library}.so")).attn_check_kernel
    entry.restype = ctypes.POINTER(_abi.Kernel)
    kernel = entry(variant.encode()).contents
    for number, example in enumerate(examples):
        for tensor, result in example.run(kernel, "cpu" if library == "cpu" else "cuda").items():
            if not torch.allclose(result, example.exact[tensor], rtol=1e-2, atol=1e-2):
                yield "allclose", number, tensor
            if not (result - example.exact[tensor]).abs().max() <= 2 * example.naive_error[tensor]:
                yield "naive", number, tensor


def test_in_a_child(name: str, examples: list[Example]) -> set[tuple[str, int, str]]:
    """A crash fails both rules."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: theirs.send(set(objections(name, examples)))
    )
    child.start()
    child.join(120)
    child.kill()
    return ours.recv() if ours.poll() else {("allclose", -1, ""), ("naive", -1, "")}


def audit(name: str, cases: int) -> str:
    """The findings of the whole plan, and the seconds until the first error was announced."""
    with tempfile.TemporaryDirectory() as folder:
        words = [PROGRAM, "audit", "--kernel", name, "--cases", str(cases), "--json", "report.json"]
        start, found = time.perf_counter(), ""
        with subprocess.Popen(words, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
            for line in run.stderr or ():
                if not found and line.startswith(b"attn-check: found"):
                    found = f", {time.perf_counter() - start:.1f} s"
        with open(f"{folder}/report.json") as report:
            findings = json.load(report)["findings"]
    return " and ".join(f"`{finding['code']}`" for finding in findings) + found if findings else "missed"


def main() -> None:
    # The children fork, so this process keeps away from threads, and from autograd, which starts CUDA.
    torch.set_num_threads(1)
    listing = subprocess.run([PROGRAM, "kernels"], capture_output=True, text=True, check=True).stdout
    names = [line.split()[0] for line in listing.splitlines() if "+" in line.split(" ")[0]]
    with multiprocessing.get_context("fork").Pool() as pool:
        examples = [pickle.loads(example) for example in pool.map(pickled_example, GRID)]
    print("# Planted defects\ndefect | audit | allclose(1e-2) | twice the naive error", flush=True)
    chosen = [name for name in names if name.startswith(tuple(sys.argv[1:]) or "")]
    for library, defects in itertools.groupby(chosen, lambda name: name.partition("+")[0]):
        if not (cases := planned_cases("--kernel", library)):
            print(f"{library} | skipped: no GPU for it", flush=True)
            continue
        # Where a rule fails the healthy kernel too, it tells nothing.
        healthy = test_in_a_child(library, examples)
        if any(number < 0 for _, number, _ in healthy):
            raise SystemExit(f"{library} did not get through the grid")
        alarms = [sum(rule == wanted for rule, _, _ in healthy) for wanted in ("allclose", "naive")]
        print(f"{library} | | {alarms[0]} false alarms | {alarms[1]} false alarms", flush=True)
        for name in defects:
            rules = {rule for rule, _, _ in test_in_a_child(name, examples) - healthy}
            cells = ["caught" if rule in rules else "missed" for rule in ("allclose", "naive")]
            print(" | ".join([name, audit(name, cases), *cells]), flush=True)


if __name__ == "__main__":
    main()
