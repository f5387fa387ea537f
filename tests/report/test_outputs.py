import json
import os
import xml.etree.ElementTree as ElementTree

import pytest

WARNING = {"code": "low-precision", "message": "Q is scaled in bf16"}


def is_within(old, new):
    """A later version may add keys, and may not drop or change one."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


@pytest.mark.parametrize(("version", "code"), [("0.1.0", "mismatch"), ("0.2.0", "wrong-mask")])
def test_a_frozen_report_is_read_and_written_unchanged(cli, frozen, version, code):
    stored = frozen.with_name(f"frozen-{version}.json")
    result = cli("merge", stored, "--json", "-")
    assert result.returncode == 1
    assert is_within(json.loads(stored.read_text()), json.loads(result.stdout))
    assert f"error[{code}]" in result.stderr


def test_the_terminal_form(cli, frozen):
    assert cli("merge", frozen).stdout == frozen.with_name("terminal.txt").read_text()


def test_a_huge_ratio_stays_short(cli, frozen, variant):
    coverage = json.loads(frozen.read_text())["coverage"]
    coverage["tensors"][0] |= {"typical": 3.9e37, "worst": 18756.83}
    text = cli("merge", variant("check.json", command="check", coverage=coverage)).stdout
    assert "up to 3.9e+37 of the typical allowance (1.1% of the norm), 18,757 of" in text


def test_figures_are_left_out_only_of_a_failed_audit(cli, variant):
    line = "error up to 31.00 of the typical allowance (1.1% of the norm), inf of the worst-case one"
    line += "; 64 of 135,296 elements unchecked"
    assert line in cli("merge", variant("check.json", command="check")).stdout
    assert "up to out 31.00" in cli("merge", variant("pass.json", findings=[], verdict="pass")).stdout
    assert "up to" not in cli("merge", variant("fail.json")).stdout


@pytest.mark.parametrize(
    ("fields", "flags", "code", "last_line"),
    [
        ({"findings": [], "verdict": "pass"}, [], 0, "pass: forward 1,180 judged, 20 refused; backward 410"),
        ({"findings": [WARNING], "verdict": "pass"}, [], 0, "pass: 1 warning; forward"),
        ({"findings": [WARNING], "verdict": "pass"}, ["--strict"], 1, "fail: 1 warning (--strict)"),
        ({"findings": [], "verdict": "inconclusive", "inconclusive": ["no GPU"]}, [], 3, "inconclusive: "),
        ({"inconclusive": ["no GPU"]}, [], 1, "fail: 2 errors, 1 warning"),
    ],
)
def test_all_forms_agree_with_the_exit_code(cli, variant, tmp_path, fields, flags, code, last_line):
    result = cli("merge", variant("in.json", **fields), *flags, "--json", "r.json", "--junit", "r.xml")
    assert result.returncode == code
    assert result.stdout.splitlines()[-1].startswith(last_line)
    assert json.loads((tmp_path / "r.json").read_text())["verdict"] == last_line.split(":")[0]
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    counts = [len(suite.findall(path)) for path in ("testcase", "*/failure", "*/error")]
    assert counts == [int(suite.get(name)) for name in ("tests", "failures", "errors")]
    assert (counts[1] > 0, counts[1] + counts[2] > 0) == (code == 1, code != 0)


def test_a_baseline_accepts_just_its_findings_and_names_the_fixed(cli, frozen, variant):
    first, second, warning = json.loads(frozen.read_text())["findings"][:3]
    baseline = variant("baseline.json", findings=[first, warning])

    reworded = variant("same.json", findings=[first | {"message": "at another size"}])
    result = cli("merge", reworded, "--baseline", baseline, "--strict", "--json", "-")
    assert (result.returncode, json.loads(result.stdout)["fixed"]) == (0, [warning["id"]])
    assert "accepted[mismatch]" in result.stderr

    result = cli("merge", variant("more.json", findings=[first, second]), "--baseline", baseline)
    assert result.returncode == 1
    assert "fail: 1 error, 1 accepted by the baseline" in result.stdout


def test_an_inconclusive_run_calls_nothing_fixed(cli, frozen, variant):
    cut_short = variant("in.json", findings=[], inconclusive=["no GPU"], verdict="inconclusive")
    result = cli("merge", cut_short, "--baseline", frozen, "--json", "-")
    assert (result.returncode, json.loads(result.stdout)["fixed"]) == (3, [])


@pytest.mark.parametrize("flag", ["--json", "--junit", "--html"])
def test_only_our_own_reports_are_overwritten(cli, frozen, tmp_path, flag):
    target = tmp_path / "target"
    for theirs in ("notes", '{"schema": 1, "findings": []}', "<!DOCTYPE html><p>attn-check report</p>"):
        target.write_text(theirs)
        result = cli("merge", frozen, flag, target)
        assert (result.returncode, result.stdout, target.read_text()) == (2, "", theirs)
        assert f"{target}: exists and is not a report" in result.stderr
    target.write_text("")
    for _ in range(2):
        assert cli("merge", frozen, flag, target).returncode == 1
        assert "mismatch" in target.read_text()
    assert os.listdir(tmp_path) == ["target"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--json", "absent/r.json"], "absent/r.json: cannot be written: its folder does not exist"),
        (["--html", "."], "is a folder"),
        (["--json", "r", "--html", "./r"], "--json and --html both name"),
        (["--json", "-", "--junit", "-"], "--json and --junit both name"),
        (["--baseline", "absent.json"], "absent.json: cannot be read"),
    ],
)
def test_bad_paths_are_refused_before_the_work(cli, frozen, flags, message):
    result = cli("merge", frozen, *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_full_disk_is_not_a_verdict(cli, frozen):
    result = cli("merge", frozen, "--json", "/dev/full")
    assert result.returncode == 2
    assert "/dev/full: cannot be written" in result.stderr


def test_a_kernels_words_stay_text(cli, variant, tmp_path):
    words = "<b>&\"' ]]> \x1b[2J \x00 é\npass: all is well"
    findings = [{"code": "crash", "message": words, "notes": [{"label": "said", "text": words}]}]
    result = cli("merge", variant("in.json", findings=findings, subject=words), "--junit", "r.xml")
    assert "\x1b" not in result.stdout
    assert "\npass:" not in result.stdout
    failure = ElementTree.parse(tmp_path / "r.xml").find(".//failure")
    assert failure.text.startswith("<b>&\"' ]]> \\x1b[2J \\x00 é\n")


def test_explain_takes_codes_and_ids(cli):
    codes = [line.split()[0] for line in cli("explain").stdout.splitlines()]
    assert {"mismatch", "race", "masked-nan"} <= set(codes)
    everything = cli("explain", *codes).stdout
    assert all(f"[{code}]: " in everything for code in codes)
    assert cli("explain", "wrong-mask-0a1b2c3d").stdout.startswith("error[wrong-mask]")
    unknown = cli("explain", "mismatched")
    assert (unknown.returncode, unknown.stdout) == (2, "")
    assert "'mismatched'" in unknown.stderr
