"""`attn-check capture` around programs that know nothing of it."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import attn_check
import pytest
from train import LAYERS

import torch

HERE = Path(__file__).resolve().parent
TRAIN = HERE / "train.py"
PRELUDE = """
import os, signal, torch
from torch.nn.functional import scaled_dot_product_attention as attend
q = torch.randn(2, 4, 256, 64)
"""


def assert_rank_1_is_blamed(run, which, tensor):
    first, second = run.findings
    assert (run.returncode, run.report["program_exit"], run.report["coverage"]["counts"]["processes"]) == (
        1,
        0,
        2,
    )
    assert [first[key] for key in ("rank", "call", "pass", "tensor")] == [1, 2 * LAYERS + 1, which, tensor]
    assert (second["rank"], second["call"]) == (0, 3 * LAYERS)
    assert any("rank 1 went wrong first" in note["text"] for note in second["notes"])
    assert "rank1" in first["case_file"] and "rank0" in second["case_file"]


def test_two_ranks_under_torchrun(command):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
    ]
    options = ["--fault", "upstream", "--rank", 1]
    run = command(
        "capture", "--", *torchrun, "--local-addr", "127.0.0.1", "--nproc-per-node", 2, TRAIN, *options
    )
    assert_rank_1_is_blamed(run, "forward", "k")


def test_two_forked_ranks(command, device):
    source = f"""
import torch, train
def run(rank):
    torch.distributed.init_process_group("gloo", "file://" + __file__ + ".store", rank=rank, world_size=2)
    train.train("gradient", rank=1, device="{device}", dtype="bfloat16")
torch.multiprocessing.start_processes(run, nprocs=2, start_method="fork")
"""
    assert_rank_1_is_blamed(command.script(source), "backward", "dout")


def test_cpp_program(command):
    root = Path(torch.__file__).parent
    libraries = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-ltorch_cpu", "-lc10"]
    subprocess.run(
        ["c++", "-std=c++20", "-w", f"-I{root}/include", HERE / "program.cpp", *libraries], check=True
    )
    (finding,) = command("capture", "--", "./a.out").findings
    assert (finding["code"], finding["call"], finding["tensor"]) == ("non-finite-input", 1, "v")


def test_watch_in_a_module_and_in_the_script(command):
    Path("kernels.py").write_text(
        "import torch\n"
        "class Fused(torch.autograd.Function):\n"
        "    forward = staticmethod(lambda context, q, k, v: q / 0)\n"
    )
    source = (
        PRELUDE
        + "from kernels import Fused\ndef mine(q, k, v): return attend(q, k, v, None, 0, True, scale=0.3)\n"
        "Fused.apply(mine(q, q, q), q, q)"
    )
    watched = ["--watch", "kernels:Fused", "--watch", "script.py:mine", "--watch", "absent:f"]
    run = command.script(source, *watched, "--verify", 2, "--causal", "--scale", 0.3)
    assert run.report["coverage"]["counts"]["verified"] == 1
    (finding,) = run.findings
    assert (finding["code"], finding["call"]) == ("non-finite-output", 1)
    assert "py:kernels:Fused" in finding["replay"]
    (doubt,) = run.report["inconclusive"]
    assert "absent:f" in doubt


def test_nothing_seen_is_exit_3_and_the_program_is_undisturbed(command):
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("MINE = True")
    check = (
        "import sitecustomize, sys; print(sitecustomize.MINE, input(), '_attn_check_capture' in sys.modules)"
    )
    run = command(
        "capture", "--", "sh", "-c", f'echo heard | PYTHONPATH=own "$0" -c "{check}"', sys.executable
    )
    assert (run.returncode, run.report["program_exit"]) == (3, 0)
    assert run.out.startswith("True heard True\n")


def test_a_failing_program_is_exit_1(command):
    run = command("capture", "--", "sh", "-c", "exit 7")
    assert (run.returncode, run.report["program_exit"], run.codes) == (1, 7, ["program-failed"])
    assert "attn-check sanitize -- sh -c 'exit 7'" in run.out


def test_reports_of_machines_with_different_command_lines_merge(command):
    paths = [command("capture", "--", "false", f"--node-rank={node}").report_path for node in (0, 1)]
    merged = command("merge", *paths)
    assert merged.codes == ["program-failed"] and "not parts of one run" not in merged.out


def test_signals_pass_through(command):
    process = command.start(
        "capture", "--", "sh", "-c", "trap 'exit 9' TERM; echo ready; while sleep 0.05; do :; done"
    )
    assert process.stdout.readline() == "ready\n"
    process.terminate()
    assert command.finish(process).report["program_exit"] == 9


def test_the_program_outlives_us(command):
    process = command.start(
        "capture", "--", "sh", "-c", "echo ready; read line; echo $line", stdin=subprocess.PIPE
    )
    assert process.stdout.readline() == "ready\n"
    process.kill()
    process.wait()
    assert process.communicate("alive\n")[0] == "alive\n"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--calls", "3:3", "--", "true"], "holds no call"),
        (["--verify", "0", "--", "true"], "at least 1"),
        (["--watch", "nothing", "--", "true"], "MODULE:FUNCTION"),
        (["--out", TRAIN / "below", "--", "true"], "not a writable folder"),
        (["--", "./absent"], "cannot run"),
        ([], "name the program"),
    ],
)
def test_bad_usage(command, flags, cause):
    run = command("capture", *flags)
    assert run.returncode == 2 and cause in run.err


def test_a_killed_program_leaves_whole_files(command):
    source = PRELUDE + "attend(q / 0, q, q)\nprint(os.getpid(), flush=True)\nwhile True: attend(q, q, q)"
    Path("script.py").write_text(source)
    process = command.start("capture", "--calls", "1:", "--", sys.executable, "script.py")
    program = int(process.stdout.readline())
    while len(list(Path("attn-check-out").glob("dump*"))) < 2 and process.poll() is None:
        pass
    os.kill(program, signal.SIGKILL)
    run = command.finish(process)
    assert (run.codes[0], run.report["program_exit"]) == ("non-finite-input", 137)
    for path in Path("attn-check-out").glob("*.h5"):
        assert attn_check.load_case(path)["q"].shape == (2, 4, 256, 64)


def test_a_full_disk_loses_only_the_case_file(command):
    source = PRELUDE + "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\nsmall = q[:1, :1, :8]\n"
    source += "attend(small, small, small)\nattend(q / 0, q, q)\nprint('done')"
    run = command.script(
        source,
        "--calls",
        "0:2",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1_500_000, 1_500_000)),
    )
    (finding,) = run.findings
    assert (run.report["program_exit"], finding["call"], "case_file" in finding) == (0, 1, False)
    assert run.out.startswith("done") and "File too large" in run.out
    assert os.listdir("attn-check-out") == ["dump-call0-forward-1.h5"]
    assert attn_check.check("attn-check-out/dump-call0-forward-1.h5").passed


def test_without_a_compiler_the_program_runs_unwatched(command, monkeypatch):
    monkeypatch.setenv("ATTN_CHECK_CACHE", "empty")
    monkeypatch.setenv("CXX", "./absent")
    run = command.script(PRELUDE + "attend(q, q, q)\nprint('done')")
    assert (run.returncode, run.report["program_exit"]) == (3, 0)
    assert run.out.startswith("done") and "needs a C++ compiler" in run.out


CRASH = PRELUDE + "def kernel(q, k, v, causal): return os.abort() if causal else q\n"


def test_sync_keeps_the_call_that_killed_the_process(command):
    run = command.script(
        CRASH + "kernel(q, q, q, False)\nkernel(q, q + 1, q, True)", "--sync", "--watch", "__main__:kernel"
    )
    assert (run.codes, run.findings[0]["call"]) == (["crash", "program-failed"], 1)
    case = attn_check.load_case(run.findings[0]["case_file"])
    assert case["causal"] and torch.equal(case["k"], case["q"] + 1)


def test_sync_in_a_block_survives_the_process():
    source = (
        CRASH
        + "import attn_check\nwith attn_check.capture(sync=True): attn_check.watch(kernel)(q, q, q, True)"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(attn_check.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, text=True)
    assert "the process ended during call 0" in done.stderr
    assert os.listdir("attn-check-out") == ["crash-call0-forward-1.h5"]


def test_forked_children_are_watched():
    q = torch.randn(1, 1, 8, 8)
    with attn_check.capture() as run:
        torch.nn.functional.scaled_dot_product_attention(q, q, q)
        if (child := os.fork()) == 0:
            torch.set_num_threads(1)
            torch.nn.functional.scaled_dot_product_attention(q, q / 0, q)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    assert [(found.call, found.tensor) for found in run.report.findings] == [(0, "k")]


def test_a_block_inside_a_capture_leaves_its_calls_to_it():
    q = torch.randn(1, 1, 8, 8)
    with attn_check.capture() as outer, attn_check.capture() as inner:
        torch.nn.functional.scaled_dot_product_attention(q, q, q)
    assert outer.report.passed and "outer capture" in str(inner.report)
