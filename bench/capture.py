"""The cost of watching a training step, beside the checks that people use instead."""

import contextlib
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from harness import BUILD, has_gpu, print_header, print_row
from torch.nn import functional

import torch
from torch import Tensor, nn

sys.path.insert(0, str(BUILD / "lib"))
import attn_check  # noqa: E402

LAYERS, WIDTH, HEADS, BATCH, LENGTH = 12, 1024, 16, 8, 2048
ROUNDS, STEPS = 3, 8
VERIFY, VERIFIED_STEPS = 100, 50  # So many steps hold a whole number of periods.
Step = Callable[[], None]
Scope = Callable[[], AbstractContextManager[object]]


def assert_no_nan(tensor: Tensor) -> None:
    assert not tensor.isnan().any().item()


class Block(nn.Module):
    checks_by_hand = False

    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)])
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norms[0](x)).split(WIDTH, dim=2)
        q, k, v = (part.view(BATCH, LENGTH, HEADS, -1).transpose(1, 2) for part in parts)
        out = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        for tensor in (q, k, v, out) if Block.checks_by_hand else ():
            assert_no_nan(tensor)
            tensor.register_hook(assert_no_nan)
        x = x + self.mix(out.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(self.norms[1](x))
        return result


@contextlib.contextmanager
def watching(verify: int = 0) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, attn_check.capture(out=folder, verify=verify) as run:
        yield
    assert run.report.passed and run.report.coverage["backward"]["judged"] > LAYERS * STEPS, run.report


@contextlib.contextmanager
def checks_by_hand() -> Iterator[None]:
    Block.checks_by_hand = True
    yield
    Block.checks_by_hand = False


def step_seconds(step: Step, steps: int = STEPS) -> float:
    """The mean over steps that follow each other without a wait, as in training, after one to warm up."""
    step()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def recorded(step: Step) -> Step:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def compare(what: str, measure: Callable[[], float], scope: Scope, most: float | None = None) -> None:
    """In turns, so that a clock which drifts with the card's temperature favours neither."""
    plain, checked = [], []
    for _ in range(ROUNDS):
        plain.append(measure())
        with scope():
            checked.append(measure())
    ours, peer = statistics.median(checked), statistics.median(plain)
    added = ours / peer - 1
    times = (f"{seconds * 1e3:.2f} ms" for seconds in (ours, peer))
    print_row(what, *times, f"{added:+.1%}", f"under {most:.0%}" if most else "", not most or added < most)


def bench_memory() -> None:
    q = torch.randn(1, 2, 64, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    optimizer = torch.optim.SGD([q], lr=1e-5)

    def memory_after(steps: int) -> int:
        for _ in range(steps):
            for _ in range(4):
                functional.scaled_dot_product_attention(q, q, q).sum().backward()
            optimizer.step()
        torch.cuda.synchronize()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        return resident - torch.cuda.mem_get_info()[0]

    with watching(VERIFY):
        halfway = memory_after(5000)  # By then the tables of past calls are full.
        growth = (memory_after(5000) - halfway) / 2**20
    print_row(
        "host and GPU memory, from step 5,000 to 10,000", f"{growth:+.1f} MiB", "", "", "flat", growth < 4
    )


def main() -> None:
    print_header("capture: a training step, beside an unchecked one")
    if not has_gpu("watching a training step"):
        return
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(LAYERS))).to("cuda", torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True, capturable=True)
    x = torch.randn(BATCH, LENGTH, WIDTH, device="cuda", dtype=torch.bfloat16)

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    def eager() -> float:
        return step_seconds(step)

    compare("watched", eager, watching, 0.03)
    compare("watched in a graph", lambda: step_seconds(recorded(step)), watching, 0.03)
    compare(f"--verify {VERIFY}", lambda: step_seconds(step, VERIFIED_STEPS), lambda: watching(VERIFY), 0.05)
    compare("isnan().any().item()", eager, checks_by_hand)
    compare("anomaly mode", eager, lambda: torch.autograd.set_detect_anomaly(True))
    bench_memory()


if __name__ == "__main__":
    main()
