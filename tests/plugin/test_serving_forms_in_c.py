"""Codes, new rows, lists and parts through the plug-in header."""

import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
QUICK = ["--device", "cpu", "--probe", "reference,values,bounds,poison,empty", "--cases", 40]


@pytest.fixture
def audit(report_of, tmp_path):
    def run(form, fault="NONE"):
        words = [
            "cc",
            "-O2",
            "-shared",
            "-fPIC",
            f"-I{HERE.parents[1] / 'src' / 'plugin'}",
            f"-DFAULT={fault}",
        ]
        subprocess.run([*words, HERE / "serving.c", "-lm", "-o", tmp_path / "mine.so"], check=True)
        return report_of("audit", "--kernel", f"./mine.so+{form}", *QUICK)

    return run


@pytest.mark.parametrize("form", ["slots", "blocks", "merge"])
def test_a_kernel_that_takes_only_one_form_passes(audit, form):
    report = audit(form)
    assert (report["exit"], report["codes"]) == (0, [])
    assert report["coverage"]["forward"]["judged"] > 40


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("READS_PAST_THE_LISTS", "out-of-bounds", "lists and counts"),
        ("SORTS_IN_PLACE", "input-modified", "slot_lists"),
        ("READS_PADDING", "masked-nan", "belong to no sequence"),
    ],
)
def test_lists_are_guarded_and_their_padding_is_poisoned(audit, fault, code, words):
    (finding,) = audit("slots", fault)["findings"]
    assert finding["code"] == code and words in str(finding)


@pytest.mark.parametrize(
    "flags",
    [
        "--kv-dtype int8:tensor --dtype fp16",
        "--kv-dtype e5m2:head",
        "--kv-dtype int8:16 --dtype fp32",
        "--kv-dtype mxfp8",
        "--kv-dtype nvfp4 --latent 32",
        "--kv-dtype mxfp4 --slot-lists",
        "--append --kv-dtype fp8",
        "--append --latent 32",
        "--block-lists --backward",
        "--merge-parts 4 --causal",
    ],
)
def test_the_cpu_kernel_passes_in_each_form(report_of, flags):
    report = report_of("audit", "--kernel", "cpu", *flags.split(), *QUICK)
    assert (report["exit"], report["codes"]) == (0, [])
    assert report["coverage"]["forward"]["judged"] > 20


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--slot-lists", "more queries or options than go with lists of slots"),
        ("--merge-parts 2 --softcap 5", "more queries or options than go with merging"),
    ],
)
def test_a_call_that_does_not_fit_its_form_is_no_pass(cli, flags, cause):
    done = cli("check", "--kernel", "cpu", "--shape", "1,2,9,8", *flags.split())
    assert done.returncode == 3 and cause in done.stdout
