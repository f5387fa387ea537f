"""Delays on a GPU, on kernels whose races do not strike without them."""

import shlex
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

TRITON = Path(__file__).with_name("racing_triton.py")
# With the first and last line of the loop that holds the fault.
LATENT = {
    "ring+missing-barrier": ("void consume(", "int row_of("),
    "ring+early-release": ("Fragment<kKeys> scores", "strip.finish()"),
    "ring+short-wait": ("void load_q(", "Softmax softmax[kStrips]"),
    "ring+early-merge": ("void consume(", "const Params& p;"),
    "cuda+rare-race": ("for (int key = last;", "softmax[strip].finish()"),
    f"{TRITON}:counts_early": ("if EARLY:", "if not EARLY:"),
}


def notes_of(finding):
    return {note["label"]: note["text"] for note in finding["notes"]}


def source_at(note):
    """The kernel's file up to the line, and from it on. The build may have been made in another folder."""
    path, line = note.rsplit(":", 1)
    if not Path(path).exists():
        path = Path(__file__).parents[2].joinpath(*Path(path).parts[-3:])
    lines = Path(path).read_text().splitlines()
    return "\n".join(lines[: int(line)]), "\n".join(lines[int(line) - 1 :])


@pytest.mark.alone
@pytest.mark.parametrize("kernel", LATENT, ids=lambda kernel: Path(kernel).name)
def test_a_latent_race_gets_its_line_and_strikes_in_every_replay(report_of, kernel):
    (finding,) = report_of("sweep", "--kernel", kernel, "--seeds", 2, "--repeats", 100)["findings"]
    assert finding["code"] == "race" and "held" in notes_of(finding)
    first, last = LATENT[kernel]
    sources = [source_at(note["text"]) for note in finding["notes"] if note["label"] == "source"]
    assert any(first in before and last in after for before, after in sources), finding

    (again,) = report_of(*shlex.split(finding["replay"])[1:])["findings"]
    wrong, runs = again["message"].split(" in ")[1].split()[:3:2]
    assert wrong == runs and int(runs) >= 20, again


@pytest.mark.parametrize("kernel", ["ring", f"{TRITON}:counts_late"], ids=["ring", "triton"])
def test_a_sound_twin_passes_under_delays(report_of, kernel):
    report = report_of("sweep", "--kernel", kernel, "--seeds", 1, "--repeats", 100)
    assert (report["exit"], report["codes"], report["coverage"]["counts"]["delayed runs"]) == (0, [], 100)


def test_a_run_without_delays_says_so(report_of):
    report = report_of("sweep", "--kernel", "ring", "--seeds", 1, "--repeats", 5, "--no-delays")
    assert "delays were not tried: --no-delays" in report["assumed"]
    assert "delayed runs" not in report["coverage"]["counts"]


@pytest.mark.alone
def test_a_race_that_strikes_by_itself_gets_its_line(report_of):
    (finding,) = report_of("sweep", "--kernel", "cuda+missing-barrier", "--seeds", 1)["findings"]
    assert "forward.cuh:" in notes_of(finding)["source"], finding


@pytest.mark.alone
def test_a_race_that_patches_hide_says_so_with_what_the_tools_report(report_of):
    report = report_of("sweep", "--kernel", "hopper+missing-wait", "--seeds", 1)
    if "sm_90" not in report["environment"]["device"]:
        pytest.skip("no Hopper GPU")
    notes = notes_of(report["findings"][0])
    assert "asynchronous units" in notes["delays"] and {"racecheck", "synccheck"} <= set(notes), notes
    assert "not run" not in notes["racecheck"]
