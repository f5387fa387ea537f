"""An interrupted or killed run leaves no process behind."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest


def marked_processes(mark):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            if mark.encode() in path.read_bytes():
                found.append(path.parent.name)
        except OSError:
            pass
    return found


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("command", [["audit", "--budget", "10m"], ["sweep", "--seeds", "100000"]])
@pytest.mark.parametrize("kernel", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_signal_ends_every_process(build_folder, tmp_path, kernel, command, number):
    mark = str(tmp_path)
    words = [build_folder / "bin/attn-check", *command, "--kernel", kernel, "--json", "-"]
    environment = os.environ | {"RUN_MARK": mark, "SPDLOG_LEVEL": "debug"}
    with subprocess.Popen(
        words, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as run:
        for _ in range(3):
            run.stderr.readline()
        assert len(marked_processes(mark)) >= 3  # The supervisor, the host and a worker.
        run.send_signal(number)
        output, _ = run.communicate(timeout=60)
    assert wait_until(lambda: not marked_processes(mark))
    if number != signal.SIGKILL:
        report = json.loads(output)
        assert (run.returncode, report["verdict"]) == (3, "inconclusive")
        assert report["coverage"]["forward"]["judged"] > 0
