"""Default audits on a GPU, with cold compile caches. Names after the command pick some of them."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import BUILD, has_gpu, print_header, print_row

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
PLANS = {
    "flash": ("torch:flash", 75),
    "efficient": ("torch:efficient", 75),
    "cudnn": ("torch:cudnn", 75),
    "flex": (f"{EXAMPLES}/flex.py:attention", 180),
}


def audit(kernel: str, *flags: str) -> tuple[Any, float]:
    """Its coverage, and the seconds that the command took."""
    with tempfile.TemporaryDirectory() as folder:
        words = [BUILD / "bin/attn-check", "audit", "--kernel", kernel, *flags, "--json", "-"]
        environment = os.environ | {name: f"{folder}/{name}" for name in CACHES}
        start = time.perf_counter()
        done = subprocess.run(words, cwd=folder, env=environment, stdout=subprocess.PIPE, check=False)
        return json.loads(done.stdout)["coverage"], time.perf_counter() - start


def bench_plan(name: str) -> None:
    kernel, most = PLANS[name]
    coverage, seconds = audit(kernel)
    what = f"{name}: {coverage['forward']['judged']} trials, {len(coverage['unanswered'])} questions open"
    print_row(
        what, f"{seconds:.0f} s", "", "", f"within {most} s", seconds <= most and not coverage["unanswered"]
    )


def bench_jobs() -> None:
    kernel = f"{EXAMPLES}/triton_attention.py:attention"
    ours, peer = (
        60 * coverage["forward"]["judged"] / seconds
        for coverage, seconds in (audit(kernel), audit(kernel, "--jobs", "1"))
    )
    print_row(
        "triton: trials a minute, beside --jobs 1",
        f"{ours:.0f}",
        f"{peer:.0f}",
        f"{ours / peer:.1f}x",
        "6x",
        ours >= 6 * peer,
    )


if __name__ == "__main__":
    print_header("Audits")
    for chosen in sys.argv[1:] or ["triton", *PLANS] if has_gpu("all rows") else []:
        bench_jobs() if chosen == "triton" else bench_plan(chosen)
