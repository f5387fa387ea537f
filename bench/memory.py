"""Whether a long run holds its memory flat. The GPU's figure is that of the whole card, so it must be idle.

Arguments name the runs, `sweep` or `audit`; without any, both are made.
"""

import contextlib
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import BUILD, print_header, print_row

import torch

KERNEL = "cuda" if torch.cuda.is_available() and shutil.which("nvidia-smi") else "cpu"
# The seconds after which each is interrupted, and a command that would last longer.
RUNS = {
    "sweep": (15, ["sweep", "--shape", "1,4,512,64", "--backward", "--seeds", "100000", "--repeats", "500"]),
    "audit": (600, ["audit", "--budget", "20m"]),
}


def members(process: int) -> dict[int, int]:
    """The resident MiB of a process and of each that descends from it."""
    sizes = {}
    with contextlib.suppress(OSError):
        sizes[process] = int(Path(f"/proc/{process}/statm").read_text().split()[1]) * 4 // 1024
        found = subprocess.run(["pgrep", "-P", str(process)], capture_output=True, text=True, check=False)
        for child in found.stdout.split():
            sizes |= members(int(child))
    return sizes


def gpu_mib() -> int:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query))


def watch(name: str) -> None:
    seconds, words = RUNS[name]
    samples: dict[str, list[int]] = {"host": [], "GPU": []}
    command = [BUILD / "bin/attn-check", *words, "--kernel", KERNEL]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run,
    ):
        end = time.monotonic() + seconds
        while time.monotonic() < end and run.poll() is None:
            samples["host"].append(sum(members(run.pid).values()))
            samples["GPU"] += [gpu_mib()] if KERNEL == "cuda" else []
            time.sleep(seconds / 200)
        lasted, processes = run.poll() is None, members(run.pid)
        run.send_signal(signal.SIGINT)
        print(f"{name} on {KERNEL} | {run.communicate()[0].decode().splitlines()[-1]}", flush=True)
    left = sum(bool(members(process)) for process in processes)
    print_row("processes left after Ctrl-C", str(left), f"of {len(processes)}", "", "0", left == 0)
    for place, sizes in samples.items():
        if fifth := len(sizes) // 5:
            early, late = statistics.median(sizes[fifth : 2 * fifth]), statistics.median(sizes[-fifth:])
            what = f"{place} memory in the last fifth of {seconds} s, beside the second"
            flat = lasted and late <= 1.1 * early
            print_row(what, f"{late:.0f} MiB", f"{early:.0f} MiB", f"{late / early:.2f}x", "flat", flat)


if __name__ == "__main__":
    print_header("Memory")
    for name in sys.argv[1:] or RUNS:
        watch(name)
