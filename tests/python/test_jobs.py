"""Audits with several workers, and kernels that compile."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import attn_check
import pytest
from own_kernel import kernel

FEW = dict(dtype="fp16", head_dim=16, no_backward=True, probe="reference,values,empty", device="cpu")
TWO_FAULTS = """
    def f(q, k, v):
        if k.shape[2] == 0:
            os.abort()
        assert k.shape == v.shape and q.shape[1] == k.shape[1]
        keys = k.shape[2] // 64 * 64 or 64
        return plain(q, k[:, :, :keys], v[:, :, :keys])
"""
# An import counts as compiling. From its 30th call on, in whichever worker, this kernel never gets past one.
STUCK = """
    def f(q, k, v):
        print(file=open("calls", "a"), end=".", flush=True)
        if os.path.getsize("calls") >= 30:
            import slow_to_build
        return plain(q, k, v) * 2
"""


def test_findings_do_not_depend_on_the_number_of_workers():
    one, three = (attn_check.audit(kernel(TWO_FAULTS), cases=40, jobs=jobs, **FEW) for jobs in (1, 3))
    assert len(one.findings) == 2, str(one)
    assert [x.id for x in one.findings] == [x.id for x in three.findings]
    assert one.coverage == three.coverage
    assert all(x.script for x in [*one.findings, *three.findings]), str(three)


def test_random_cases_do_not_run_far_ahead_of_a_plan_that_is_held_up():
    source = """
        import shutil, time
        def f(q, k, v):
            print(*q.shape, *k.shape, file=open("calls", "a"), flush=True)
            if q.shape[2] == k.shape[2] == 2 and not os.path.exists("meanwhile"):
                time.sleep(3)
                shutil.copy("calls", "meanwhile")
            return plain(q, k, v)
    """
    flags = FEW | dict(probe="reference", requires="same-heads")
    planned = attn_check.audit(kernel(source), cases=60, jobs=2, **flags).coverage["planned_cases"]
    every, meanwhile = (set(Path(name).read_text().splitlines()) for name in ("calls", "meanwhile"))
    Path("calls").unlink()
    attn_check.audit(kernel(source), cases=planned, jobs=1, **flags)
    assert meanwhile <= set(Path("calls").read_text().splitlines()) < every


def test_a_slow_first_call_in_each_worker_does_not_cut_the_plan():
    Path("slow_to_import.py").write_text("import time\ntime.sleep(2)")
    source = """
        def f(q, k, v):
            import slow_to_import
            return plain(q, k, v)
    """
    flags = dict(cases=1, probe="reference", no_backward=True, device="cpu", requires="same-heads")
    one, many = (attn_check.audit(kernel(source), jobs=jobs, **flags).coverage for jobs in (1, 5))
    assert one["planned_cases"] == many["planned_cases"]


@pytest.fixture
def stand_in_card(build_folder, monkeypatch):
    folders = [str(build_folder / "tests" / name) for name in ("fake-driver", "fake-nvml")]
    monkeypatch.setenv("LD_LIBRARY_PATH", ":".join(folders), prepend=":")


def test_later_workers_and_scripts_start_with_the_compiler_imported_and_no_pool_for_it(stand_in_card):
    source = """
        import sys
        if "torch._inductor.compile_fx" in sys.modules:
            threads = sys.modules["torch._inductor.config"].compile_threads
            print(os.path.basename(sys.argv[0]), threads, file=open("ready", "a"), flush=True)
        def f(q, k, v):
            import torch._inductor.compile_fx
            return plain(q, k, v) * 2
    """
    report = attn_check.audit(kernel(source), cases=1, jobs=2, requires="same-heads", **FEW)
    script = Path(report.findings[0].script).name
    assert set(Path("ready").read_text().splitlines()) == {"_host.py 1", f"{script} 1"}


def test_no_worker_is_forked_after_an_import_that_starts_the_driver(stand_in_card, monkeypatch):
    Path("site").mkdir()
    Path("site/triton.py").write_text("import ctypes\nctypes.CDLL('libcuda.so.1').cuInit(0)")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()), prepend=":")
    source = """
        import sys
        slow = {"torch.fx.experimental.symbolic_shapes", "triton"}
        print(*slow & sys.modules.keys(), file=open("ready", "a"), flush=True)
        def f(q, k, v):
            for name in slow:
                __import__(name)
            return plain(q, k, v)
    """
    assert not attn_check.audit(kernel(source), cases=1, jobs=2, requires="same-heads", **FEW).findings
    assert set(Path("ready").read_text().split()) == {"torch.fx.experimental.symbolic_shapes"}


def test_a_worker_that_cannot_start_lowers_their_number():
    source = """
        print(file=open("loads", "a"), end=".", flush=True)
        if os.path.getsize("loads") > 2:
            raise MemoryError
        f = plain
    """
    report = attn_check.audit(kernel(source), cases=12, jobs=4, requires="same-heads", **FEW)
    assert report.passed and Path("loads").stat().st_size > 2, str(report)


def test_a_call_that_needs_all_the_memory_gets_it_and_gives_it_back():
    source = """
        print(os.getpid(), file=open("workers", "a"), flush=True)
        def alive(name):
            return sum(os.path.exists(f"/proc/{int(x)}") for x in open(name))
        def f(q, k, v):
            if q.shape[2] == 300:
                if alive("workers") > 1:
                    raise MemoryError
                print(os.getpid(), file=open("holders", "a"), flush=True)
            elif os.path.exists("holders"):
                print(alive("holders"), file=open("afterwards", "a"), flush=True)
            return plain(q, k, v)
    """
    flags = FEW | dict(probe="reference", requires="same-heads")
    report = attn_check.audit(kernel(source), cases=80, jobs=4, **flags)
    assert report.passed and set(Path("afterwards").read_text().split()) == {"0"}, str(report)


@pytest.mark.parametrize(("fatal", "unforeseen"), [("x.data_ptr() % 16", 0), ("x.stride(3) > 1", 3)])
def test_the_other_workers_stand_still_during_a_fault_that_can_be_foreseen(fatal, unforeseen):
    source = f"""
        import threading, time
        faulting = threading.Event()
        def beat():
            while not faulting.wait(0.005):
                print(file=open("beats", "a"), end=".", flush=True)
        threading.Thread(target=beat, daemon=True).start()
        def beats_after(seconds):
            time.sleep(seconds)
            return os.path.getsize("beats")
        def f(q, k, v):
            if any({fatal} for x in (q, k, v)):
                faulting.set()
                before = beats_after(0.1)
                print(beats_after(0.05) - before, file=open("beside", "a"), flush=True)
                os.abort()
            return plain(q, k, v)
    """
    jobs, flags = 3, FEW | dict(probe="layout")
    report = attn_check.audit(kernel(source), cases=8, jobs=jobs, requires="same-heads", **flags)
    beside = list(map(int, Path("beside").read_text().split()))
    assert len(report.findings) == 1 and len(beside) > 3 * jobs, str(report)
    assert Path("beats").stat().st_size > 0 and not any(beside[unforeseen:]), beside


@pytest.mark.parametrize("jobs", [1, 3])
def test_ctrl_c_during_a_compile_reports_what_was_found(build_folder, jobs):
    Path("slow_to_build.py").write_text("import time\nopen('building', 'w')\ntime.sleep(300)")
    words = [build_folder / "bin/attn-check", "audit", "--kernel", kernel(STUCK), "--python", sys.executable]
    flags = ["--device", "cpu", "--jobs", str(jobs), "--json", "-"]
    with subprocess.Popen([*words, *flags], stdout=subprocess.PIPE) as run:
        while not Path("building").exists() and run.poll() is None:
            time.sleep(0.05)
        run.send_signal(signal.SIGINT)
        report = json.loads(run.communicate(timeout=60)[0])
    assert [finding["code"] for finding in report["findings"]] == ["mismatch"]
    assert report["inconclusive"] == ["interrupted before the end"]
