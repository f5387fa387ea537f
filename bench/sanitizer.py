"""Which planted GPU defect each of compute-sanitizer's tools catches, with its default settings.

Every kernel gets the same small, ordinary calls, each tensor in a cudaMalloc of its exact size. Results are
not compared with a reference. Arguments name the kernels to run; without any, all shipped GPU kernels are.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import BUILD, has_gpu

PROGRAM = BUILD.resolve() / "bin" / "attn-check"
TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
CASES = 12
# The last is the audit's own exit code.
NO_REPORTS = ("", "COMPUTE-SANITIZER", "Target application returned an error")


def gpu_kernels() -> list[str]:
    listing = subprocess.check_output([PROGRAM, "kernels"], text=True)
    names = [line.split()[0] for line in listing.splitlines() if line.startswith(("cuda", "hopper", "ring"))]
    return [name for name in names if name != "cuda+deadlock"]  # It hangs under the tools as well.


def first_report(output: Iterable[str]) -> str:
    for line in output:
        text = line.removeprefix("=========").strip()
        if line.startswith("=========") and text not in NO_REPORTS:
            return "-" if re.search(r"SUMMARY: 0 (errors|hazards)", text) else text[:60]
    return "the sanitizer gave no summary"


def caught(kernel: str, tool: str) -> str:
    """How the tool's first report begins, or "-" if it has none."""
    words = ["compute-sanitizer", "--tool", tool, "--target-processes", "all", "--max-connections", "128"]
    words += [str(PROGRAM), "audit", "--kernel", kernel, "--device", "cuda", "--cases", str(CASES)]
    words += ["--timeout", "300", "--for-sanitizer", "calls.log"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE, text=True, start_new_session=True) as run,
    ):
        report = first_report(run.stdout or ())
        os.killpg(run.pid, signal.SIGKILL)
        return report if Path(folder, "calls.log").exists() else f"not run: {report}"


def main() -> None:
    if not has_gpu("compute-sanitizer on planted defects"):
        return
    if shutil.which("compute-sanitizer") is None:
        print("compute-sanitizer on planted defects | skipped: it is not in PATH")
        return
    print(f"# compute-sanitizer on planted defects, {CASES} cases each")
    print(" | ".join(["kernel", *TOOLS]), flush=True)
    with ThreadPoolExecutor(8) as pool:
        rows = {
            kernel: [pool.submit(caught, kernel, tool) for tool in TOOLS]
            for kernel in sys.argv[1:] or gpu_kernels()
        }
        for kernel, cells in rows.items():
            print(" | ".join([kernel, *(cell.result() for cell in cells)]), flush=True)


if __name__ == "__main__":
    main()
