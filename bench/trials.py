"""What the instrumentation costs on a GPU: guards beside memcheck, reruns, and small trials."""

import subprocess

from harness import BUILD, has_gpu, print_header, print_row, report_of

LARGE = ["--shape", "16,8,8192,128", "--causal"]


def launch_times(*wrapper: str, runs: int) -> list[float]:
    """The median milliseconds of a forward pass: plain, and with guards at each end."""
    words = [*wrapper, BUILD / "bench/guarded_launch", BUILD / "lib/attn_check/kernels/cuda.so", str(runs)]
    output = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    return next([float(word) for word in line.split()] for line in output.splitlines() if line[0].isdigit())


def time_guards() -> None:
    plain, *guarded = launch_times(runs=21)
    ratio = max(guarded) / plain
    print_row(
        "guarded launch",
        f"{max(guarded):.3f} ms",
        f"{plain:.3f} ms",
        f"{ratio:.3f}x",
        "under 1.05x",
        ratio < 1.05,
    )
    checked = launch_times("compute-sanitizer", "--tool", "memcheck", runs=1)[0]
    print(f"the same under memcheck | {checked:.0f} ms | {plain:.3f} ms | {checked / plain:.0f}x", flush=True)


def time_reruns() -> None:
    report, _ = report_of(
        "sweep",
        "--kernel",
        "hopper",
        *LARGE,
        "--seeds",
        "1",
        "--repeats",
        "100",
        "--no-disturb",
        "--no-delays",
    )
    (line,) = (note["text"] for note in report["results"] if note["label"] == "time")
    rerun, kernel = (float(part.split()[0]) for part in line.split(", "))
    print_row(
        "rerun with its comparison",
        f"{rerun} ms",
        f"{kernel} ms",
        f"{rerun / kernel:.2f}x",
        "under 1.25x",
        rerun < 1.25 * kernel,
    )


def time_small_trials() -> None:
    report, seconds = report_of(
        "audit", "--kernel", "cuda", "--shape", "2,4,128,64", "--cases", "3000", "--skip", "race,dropout,mask"
    )
    rate = report["coverage"]["forward"]["judged"] / seconds
    print_row("small trials a second", f"{rate:.0f}", "", "", "2,000", rate >= 2000)


if __name__ == "__main__":
    print_header("Trials")
    if has_gpu("all rows"):
        for measure in (time_guards, time_reruns, time_small_trials):
            measure()
