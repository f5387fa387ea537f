"""assert_attention beside the kernel that it judges, and the time that replacing a faulted worker takes.

$ATTN_CHECK_ACTIVATIONS may name a folder of .pt files with a model's q, k, v and scale, to time too.
"""

import functools
import os
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness import BUILD, has_gpu, median_seconds, print_header, print_row, print_speed

import torch

sys.path.insert(0, str(BUILD / "lib"))
import attn_check  # noqa: E402

SHAPE = (16, 8, 8192, 128)
# Notes the time of every call, and faults on the device in each.
FAULTING_KERNEL = """
import time
import torch

def attention(q, k, v):
    torch.cuda.synchronize()
    print(time.monotonic(), file=open(__file__ + ".times", "a"), flush=True)
    return q.flatten()[torch.full((1,), 2**20, device=q.device)] + q
"""


def flash(call: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Its results, by their names."""
    q, k, v = (call[name].detach().requires_grad_("dout" in call) for name in "qkv")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=call.get("scale")
        )
    gradients = torch.autograd.grad(out, (q, k, v), call["dout"]) if "dout" in call else ()
    return dict(zip(("out", "dq", "dk", "dv"), (out.detach(), *gradients), strict=False))


def normal_call(
    shape: tuple[int, ...], backward: bool, dtype: torch.dtype = torch.bfloat16
) -> dict[str, Any]:
    return {
        name: torch.randn(shape, dtype=dtype, device="cuda")
        for name in ("q", "k", "v", "dout")[: 3 + backward]
    }


def verdict_on(call: dict[str, Any]) -> "functools.partial[attn_check.Report]":
    return functools.partial(attn_check.assert_attention, **call, **flash(call), causal=True)


def bench_beside_flash(backward: bool, dtype: torch.dtype, target: float) -> None:
    call = normal_call(SHAPE, backward, dtype)
    verdict = verdict_on(call)
    ours, peer = median_seconds(verdict, 9), median_seconds(lambda: flash(call), 9)
    exact = median_seconds(lambda: verdict(exact=True), 1)
    what = f"{dtype}{', with gradients' * backward}, beside flash ({exact * 1e3:.0f} ms if exact)"
    times = (f"{seconds * 1e3:.2f} ms" for seconds in (ours, peer))
    print_row(what, *times, f"{ours / peer:.2f}x", f"at most {target:g}x", ours <= target * peer)


def tiled(tensor: torch.Tensor) -> torch.Tensor:
    for axis, size in enumerate(SHAPE):
        tensor = tensor.index_select(axis, torch.arange(size, device="cuda") % tensor.shape[axis])
    return tensor


def bench_activations(path: Path) -> None:
    saved = torch.load(path, map_location="cuda")
    q = saved["q"]
    call: dict[str, Any] = {
        name: tiled(saved[name].repeat_interleave(q.shape[1] // saved[name].shape[1], 1)) for name in "qkv"
    }
    call["scale"] = saved["scale"] * q.shape[3] / SHAPE[3]  # The logits stay as they were.
    verdict = verdict_on(call)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", attn_check.AttentionWarning)
        outcome = ", ".join(finding.code for finding in verdict().findings) or "no finding"
        ours, peer = median_seconds(verdict, 3, 0), median_seconds(lambda: verdict(exact=True), 3)
    print_speed(f"{path.stem} ({outcome}), beside exact", ours, peer, 3)


def bench_memory(shape: tuple[int, ...], backward: bool, most: int) -> None:
    """The card's free memory is sampled while a new thread, which has no pool yet, gives the verdict."""
    verdict = verdict_on(normal_call(shape, backward))
    torch.cuda.synchronize()
    before = lowest = torch.cuda.mem_get_info()[0]
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(verdict)
        while not running.done():
            lowest = min(lowest, torch.cuda.mem_get_info()[0])
        running.result()
    taken = (before - lowest) >> 20
    what = f"memory at {','.join(map(str, shape))}{', with gradients' * backward}"
    print_row(what, f"{taken} MiB", "", "", f"under {most} MiB", taken < most)


def bench_recovery() -> None:
    with tempfile.TemporaryDirectory() as folder:
        kernel = Path(folder, "faulting.py")
        kernel.write_text(FAULTING_KERNEL)
        start = time.monotonic()
        attn_check.check(kernel=f"{kernel}:attention", shape=(1, 1, 1, 16), probe="reference", out=folder)
        first, second = map(float, Path(f"{kernel}.times").read_text().split()[:2])
    ours, peer = second - first, first - start
    what = "from a device fault to the next call, beside the first start"
    print_row(what, f"{ours:.2f} s", f"{peer:.2f} s", f"{peer / ours:.1f}x", "under 1.5 s", ours < 1.5)


def main() -> None:
    print_header(f"assert_attention, causal, at {','.join(map(str, SHAPE))}")
    if not has_gpu("assert_attention"):
        return
    torch.manual_seed(0)
    bench_beside_flash(False, torch.bfloat16, 2)
    bench_beside_flash(True, torch.bfloat16, 3)
    bench_beside_flash(False, torch.float16, 2)
    if folder := os.environ.get("ATTN_CHECK_ACTIVATIONS"):
        for path in sorted(Path(folder).glob("*.pt")):
            bench_activations(path)
    bench_memory(SHAPE, False, 256)
    bench_memory(SHAPE, True, 256)
    bench_memory((1, 1, 131072, 128), False, 256)
    bench_recovery()


if __name__ == "__main__":
    main()
