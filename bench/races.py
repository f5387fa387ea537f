"""How often each planted race strikes without and with delays, and what delays cost.

Arguments name the parts to run: planted, healthy, cost.
"""

import shlex
import sys
from pathlib import Path
from typing import Any

from harness import has_gpu, planned_cases, print_header, print_row, report_of

ROOT = Path(__file__).resolve().parents[1]
DEFAULT_BUDGET = 60
LATENT = [f"ring+{name}" for name in ("missing-barrier", "early-release", "short-wait", "early-merge")]
LATENT += ["cuda+rare-race", shlex.quote(f"{ROOT}/tests/delays/racing_triton.py:counts_early")]
# The last needs more tiles than its two stages.
FREQUENT = ["cuda+missing-barrier", "hopper+missing-wait", "hopper+early-release --shape 2,4,1024,64"]
FORWARD_ONLY = ["hopper", "ring"]
BOTH_PASSES = ["cuda", "torch:flash", "torch:efficient", "torch:cudnn"]
BOTH_PASSES += [f"{ROOT}/examples/triton_attention.py:attention"]


def text_of(notes: list[dict[str, str]], label: str) -> str:
    return next((note["text"] for note in notes if note["label"] == label), "")


def plain_rate(kernel: str, *flags: str) -> str:
    """At the default shape, and on a full card."""
    report, _ = report_of("sweep", "--kernel", *shlex.split(kernel), "--no-delays", "--seeds", "2", *flags)
    counts = report["coverage"]["counts"]
    full = text_of(report["results"], "full card").partition(" run")[0]
    return f"{counts['wrong runs']} of {counts['reruns'] + counts['seeds']}; full card {full or 'not run'}"


def first_finding(report: Any) -> Any:
    return next(iter(report["findings"]), {"message": "none", "notes": []})


def rate_planted() -> None:
    print(
        "kernel | undisturbed | disturbed | default sweep | its finding | delays | racecheck, in the finding"
    )
    for kernel in LATENT + FREQUENT:
        report, seconds = report_of("sweep", "--kernel", *shlex.split(kernel))
        finding = first_finding(report)
        cells = [
            plain_rate(kernel, "--no-disturb"),
            plain_rate(kernel),
            f"{seconds:.1f} s",
            finding["message"],
        ]
        cells += [text_of(finding["notes"], label)[:90] for label in ("delays", "racecheck")]
        print(" | ".join([Path(kernel).name, *cells]), flush=True)


def delay_healthy() -> None:
    for kernel in FORWARD_ONLY + BOTH_PASSES:
        passes = ["--backward"] * (kernel in BOTH_PASSES)
        report, seconds = report_of("sweep", "--kernel", kernel, *passes, "--seeds", "1", "--repeats", "1000")
        runs = report["coverage"]["counts"].get("delayed runs", 0)
        met = report["verdict"] == "pass" and runs >= 1000
        outcome = f"{report['verdict']}, {runs} delayed runs in {seconds:.0f} s"
        print_row(Path(kernel).name, outcome, "", "", "no error in 1,000", met)


def time_plans() -> None:
    """A default audit searches until its budget ends, so only the probe that has delays is timed."""
    for kernel in ("cuda", "torch:flash"):
        chosen = ["--kernel", kernel, "--probe", "race"]
        words = ["audit", *chosen, "--cases", str(planned_cases(*chosen))]
        ours, peer = (report_of(*words, *flags)[1] for flags in ([], ["--no-delays"]))
        added = (ours - peer) / max(peer, DEFAULT_BUDGET)
        cells = [f"{ours:.1f} s", f"{peer:.1f} s", f"{added:+.0%} of a default audit", "under 20%"]
        print_row(f"the race probe's plan for {kernel}", *cells, added < 0.2)


if __name__ == "__main__":
    print_header("Races")
    parts = {"planted": rate_planted, "healthy": delay_healthy, "cost": time_plans}
    for name in (sys.argv[1:] or parts) if has_gpu("all rows") else []:
        parts[name]()
