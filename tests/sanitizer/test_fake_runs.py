"""Every way in which a run can end, with stand-ins for the driver and the sanitizer."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

# Like the real one, it saves after the program has ended, and its exit code says nothing.
SANITIZER = """#!/bin/sh
if [ "$1" = --version ]; then
  printf 'NVIDIA (R) Compute Sanitizer\\nVersion %s (build 1)\\n' "${FAKE_VERSION:-2025.3.1.0}"
  exit
fi
echo "$@" >> arguments
while [ "$1" != setsid ]; do [ "$1" = --save ] && xml=$2; shift; done
"$@"
[ -n "$PYTORCH_NO_CUDA_MEMORY_CACHING" ] && FAKE_RECORDS=$FAKE_RECORDS$FAKE_UNCACHED_RECORDS
[ -z "$FAKE_NO_XML" ] && echo "<ComputeSanitizerOutput>$FAKE_RECORDS</ComputeSanitizerOutput>" > "$xml"
exit 0
"""
# Finds the launch function as the CUDA runtime does.
PROGRAM = """
import ctypes, sys
address = ctypes.c_void_p()
find = ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2
find(b"cuLaunchKernel", ctypes.byref(address), 12000, ctypes.c_uint64(0), None)
launch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_uint)(address.value)
assert launch(b"_Z6failedv", 0) == 1
exec(sys.argv[1])
"""
LAUNCH = "assert launch(b'_Z9flash_fwdv', 1) == 0"
# As PyTorch does, it fails to record a graph without the cache.
GRAPH = f"""{LAUNCH}
import os
find(b"cuStreamBeginCapture", ctypes.byref(address), 10010, ctypes.c_uint64(0), None)
assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(address.value)(None, 0) == 0
assert "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ
"""
TMA = f"""{LAUNCH}
find(b"cuTensorMapEncodeTiled", ctypes.byref(address), 12000, ctypes.c_uint64(2), None)
assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(address.value)(None) == 0
"""
RECORD = "<record><kind>Initcheck</kind><where><func>flash_fwd</func></where></record>"


def program(code=LAUNCH):
    return ["--", sys.executable, "-S", "-c", PROGRAM, code]


@pytest.fixture(autouse=True)
def stand_ins(tmp_path, build_folder, monkeypatch):
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(build_folder / "tests" / "fake-driver"), prepend=":")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    yield
    assert os.listdir(tmp_path / "scratch") == []


def test_a_clean_program_passes_all_four_tools(sanitize, tmp_path):
    checks = "import os; assert os.environ['PYTORCH_NO_CUDA_MEMORY_CACHING']; "
    checks += "print(sys.argv[2], file=open('word', 'w'))"
    code, report = sanitize(*program(f"{LAUNCH}; print('not JSON'); {checks}"), "$(a) 'b' --json")
    assert (code, report["program_exit"]) == (0, 0)
    assert set(report["coverage"]["probes"]) == {"memcheck", "racecheck", "initcheck", "synccheck"}
    assert (tmp_path / "word").read_text() == "$(a) 'b' --json\n"


def test_records_fail_a_program_that_ends_well(sanitize, monkeypatch):
    monkeypatch.setenv("FAKE_RECORDS", RECORD)
    code, report = sanitize("--tool", "initcheck", *program())
    assert code == 1
    assert report["findings"][0]["replay"].startswith("attn-check sanitize --tool initcheck -- ")


@pytest.mark.parametrize(
    ("code", "status"),
    [(f"{LAUNCH}; sys.exit(7)", 7), ("sys.exit(3)", 3), ("import os; os.kill(os.getpid(), 9)", 137)],
)
def test_a_failing_program_fails(sanitize, code, status):
    exit_code, report = sanitize("--tool", "memcheck", *program(code))
    assert (exit_code, report["program_exit"], report["findings"][0]["code"]) == (1, status, "program-failed")


@pytest.mark.parametrize(
    ("variable", "arguments", "reason"),
    [
        ("FAKE_NO_GPU", program(), "no usable GPU"),
        ("FAKE_BROKEN_DRIVER", program(), "fails to start, with CUDA error 999"),
        ("FAKE_NO_XML", program(), "wrote no report"),
        ("", ["--sanitizer", "./absent", *program()], "./absent does not exist"),
        ("", program("pass"), "launched no kernel"),
        (
            "",
            ["--kernel-name", "failed", *program()],
            "leave none of the 1 kernel launched, such as _Z9flash_fwdv",
        ),
        ("", ["--kernel-name-exclude", "flash", *program()], "leave none"),
        ("", ["--timeout", "0.2", "--", "sleep", "20"], "still running after 0.2 s"),
    ],
)
def test_nothing_checked_is_never_a_pass(sanitize, monkeypatch, variable, arguments, reason):
    monkeypatch.setenv(variable or "FAKE_NOTHING", "1")
    code, report = sanitize("--tool", "memcheck", *arguments)
    assert code == 3
    assert reason in report["inconclusive"][0]


@pytest.mark.parametrize(
    ("version", "recorded"), [("2023.3.0.0", "2023.3.0.0"), ("2026.1.0", "2026.1.0"), ("nightly", "unknown")]
)
def test_the_version_is_recorded(sanitize, monkeypatch, version, recorded):
    monkeypatch.setenv("FAKE_VERSION", version)
    code, report = sanitize("--tool", "memcheck", *program())
    assert (code, report["environment"]["sanitizer_version"]) == (0, recorded)


@pytest.mark.parametrize("version", ["2023.2.2", "2022.4.1"])
def test_an_old_sanitizer_is_refused_before_any_run(cli, monkeypatch, tmp_path, version):
    monkeypatch.setenv("FAKE_VERSION", version)
    run = cli("sanitize", *program())
    assert run.returncode == 3
    assert f"version {version}; 2023.3 (CUDA 12.3) or later" in run.stdout + run.stderr
    assert not (tmp_path / "arguments").exists()


def test_a_sound_program_that_records_a_graph_passes(sanitize, monkeypatch, tmp_path):
    failed_launch = (
        "<record><kind>Api</kind><what><api>cudaLaunchKernel</api><result>901</result></what></record>"
    )
    monkeypatch.setenv("FAKE_UNCACHED_RECORDS", failed_launch)
    assert sanitize("--tool", "memcheck", *program())[0] == 1
    (tmp_path / "arguments").unlink()
    code, report = sanitize(*program(GRAPH))
    assert (code, report["program_exit"], report["findings"]) == (0, 0, [])
    assert "PyTorch's cache" in str(report["assumed"])
    assert (tmp_path / "arguments").read_text().count("--xml") == 5


def test_a_graph_hides_neither_a_failure_nor_an_earlier_fault(sanitize, monkeypatch):
    code, report = sanitize("--tool", "initcheck", *program(f"{GRAPH}sys.exit(7)"))
    assert (code, report["program_exit"]) == (1, 7)
    monkeypatch.setenv("FAKE_UNCACHED_RECORDS", RECORD)
    code, report = sanitize("--tool", "initcheck", *program(GRAPH))
    assert (code, [finding["code"] for finding in report["findings"]]) == (1, ["stale-read"])


@pytest.mark.parametrize(
    ("kind", "version", "code", "found"),
    [
        ("Initcheck", "2025.4.1", TMA, "suspect"),
        ("Initcheck", "2026.1.0", TMA, "stale-read"),
        ("Initcheck", "2025.4.1", LAUNCH, "stale-read"),
        ("Analysis", "2026.2.1", TMA, "suspect"),
        ("Analysis", "2026.3.0", TMA, "race"),
        ("Analysis", "nightly", TMA, "race"),
        ("Analysis", "2025.3.1", LAUNCH, "race"),
        ("Synccheck", "2025.3.1", TMA, "barrier-error"),
    ],
    ids=lambda value: {TMA: "tma", LAUNCH: "plain"}.get(value),
)
def test_only_what_that_version_reports_falsely_is_a_warning(
    sanitize, monkeypatch, kind, version, code, found
):
    monkeypatch.setenv("FAKE_VERSION", version)
    monkeypatch.setenv("FAKE_RECORDS", RECORD.replace("Initcheck", kind))
    status, report = sanitize("--tool", "racecheck", *program(code))
    (finding,) = report["findings"]
    assert (status, finding["code"]) == (int(found != "suspect"), found)
    assert (version in str(finding["notes"])) == (found == "suspect")


def test_the_users_own_choice_of_cache_is_kept(sanitize, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    assert sanitize("--tool", "memcheck", *program(GRAPH))[0] == 1
    assert (tmp_path / "arguments").read_text().count("--xml") == 1


@pytest.mark.parametrize("error", [226, 700, 721, 810, 911])
def test_an_error_that_ends_the_context_is_a_crash(sanitize, monkeypatch, error):
    call = f"<api>cudaDeviceSynchronize</api><result>{error}</result>"
    monkeypatch.setenv("FAKE_RECORDS", f"<record><kind>Api</kind><what>{call}</what></record>")
    code, report = sanitize("--tool", "memcheck", *program())
    assert (code, report["findings"][0]["code"]) == (1, "crash")


def test_filters_reach_every_tool_but_initcheck(sanitize, monkeypatch, tmp_path):
    monkeypatch.setenv("FAKE_RECORDS", RECORD)
    both = program(f"{LAUNCH}; launch(b'_Z4gemmv', 1)")
    assert sanitize("--tool", "initcheck", "--kernel-name", "gemm", *both)[0] == 0
    assert sanitize("--tool", "initcheck,racecheck", "--kernel-name", "flash", *both)[0] == 1
    assert ["kns=" in line for line in (tmp_path / "arguments").read_text().split("--xml")[1:]] == [0, 0, 1]


def test_a_report_cut_at_its_limit_cannot_pass_by_a_baseline(cli, sanitize, monkeypatch):
    monkeypatch.setenv("FAKE_RECORDS", RECORD * 3)
    cli("sanitize", "--json", "known.json", "--tool", "initcheck", *program())
    for limit, code in ((3, 3), (4, 0)):
        flags = ["--baseline", "known.json", "--tool", "initcheck", "--max-records", limit]
        assert sanitize(*flags, *program())[0] == code


def test_an_interrupt_reports_what_was_found_and_leaves_no_process(build_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_RECORDS", RECORD)
    words = [build_folder / "bin" / "attn-check", "sanitize", "--", "sh", "-c", "echo $$; exec sleep 20"]
    with subprocess.Popen(
        words, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        assert run.stderr.readline() == "attn-check: running memcheck\n"
        command_line = Path(f"/proc/{int(run.stderr.readline())}/cmdline")
        run.send_signal(signal.SIGTERM)
        report = run.stdout.read()
    assert "error[stale-read]" in report and "memcheck: interrupted" in report and "racecheck" not in report
    time.sleep(0.1)
    assert not command_line.exists() or command_line.read_text() == ""
