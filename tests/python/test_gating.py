"""What a CI job leans on: baselines, --no-refusals, and reports that arrive whatever the kernel does."""

import json
import subprocess
from pathlib import Path

import attn_check
import pytest
from own_kernel import SMALL, kernel

# Written by 0.1.0, for the kernel below with only its known fault.
OLD_BASELINE = Path(__file__).with_name("baseline-0.1.0.json")
KNOWN = "out[:1, :1, :1, :1] += 0.5"


def audit(*changes, **flags):
    body = "; ".join(["out = plain(q, k, v).detach()", *changes, "return out"])
    flags = dict(probe="reference,empty,layout", cases=6, head_dim=16, dtype="fp16") | flags
    return attn_check.audit(kernel(f"def f(q, k, v): {body}"), device="cpu", **flags)


@pytest.fixture(params=["today", "0.1.0"])
def baseline(request):
    if request.param == "0.1.0":
        return OLD_BASELINE
    Path("known.json").write_text(json.dumps(audit(KNOWN).data))
    return "known.json"


def test_a_baseline_accepts_its_fault_and_no_larger_or_other_one(baseline):
    same = audit(KNOWN, baseline=baseline, seed=5)
    assert same.passed and same.data["fixed"] == [], str(same)
    junk = audit("out = out.sin() * 3 + 1", baseline=baseline, fail_fast=True)
    assert junk.verdict == "fail" and junk.data["fixed"] == []
    more = audit(KNOWN, "k.shape[2] or os.abort()", baseline=baseline, fail_fast=True)
    assert [(x["code"], x["accepted"]) for x in more.data["findings"]] == [
        ("crash", False),
        ("mismatch", True),
    ]


def test_a_fault_that_is_gone_is_called_fixed(baseline):
    report = audit(baseline=baseline, probe="reference", cases=60)
    assert report.passed and len(report.data["fixed"]) == 1


@pytest.mark.parametrize(("limit", "verdict"), [("q.dtype != torch.float32", "fail"), ("True", "pass")])
def test_no_refusals_counts_the_survey_but_not_a_missing_backward_pass(limit, verdict):
    source = f"def f(q, k, v): assert {limit}; return plain(q, k, v).detach()"
    flags = dict(shape=SMALL["shape"], probe="reference", cases=1, device="cpu")
    assert attn_check.audit(kernel(source), **flags).passed
    assert attn_check.audit(kernel(source), no_refusals=True, **flags).verdict == verdict


def test_chdir_escape_codes_and_a_closed_stdout_lose_nothing(build_folder):
    Path("elsewhere").mkdir()
    source = f"""
    def f(q, k, v):
        os.chdir({str(Path("elsewhere").resolve())!r})
        print("\\x1b[2Jhello")
        assert q.dtype == torch.float16, "\\x1b[31mno"
        return -plain(q, k, v)
    """
    flags = ["--kernel", kernel(source), "--device=cpu", "--probe=reference", "--cases=1", "--json=r.json"]
    command = ["sh", "-c", 'exec "$@" >&-', "sh", build_folder / "bin/attn-check", "audit", *flags]
    done = subprocess.run(command, stderr=subprocess.PIPE)
    assert b"hello" in done.stderr and b"\x1b" not in done.stderr
    (finding,) = json.loads(Path("r.json").read_text())["findings"]
    assert Path(finding["case_file"]).is_file() and Path(finding["script"]).is_file()
    assert not list(Path("elsewhere").iterdir())
