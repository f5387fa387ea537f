import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("ATTN_CHECK_BUILD", HERE.parents[1] / "build")).resolve()
sys.path[:0] = [str(BUILD / "lib"), str(HERE)]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(HERE))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("ATTN_CHECK_PYTHON", sys.executable)
    monkeypatch.setenv("ATTN_CHECK_CACHE", os.environ.get("ATTN_CHECK_CACHE", str(BUILD / "adapters")))


@pytest.fixture(autouse=True)
def no_earlier_compilations(monkeypatch):
    """Another test in this process may have compiled FlexAttention."""
    monkeypatch.setattr("attn_check._flex_watch._came_first", lambda: False)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


class Command:
    """Runs attn-check, and gives back the finished process with its JSON as `report`."""

    def __init__(self):
        self.numbers = itertools.count()

    def start(self, command, *words, **options):
        path = Path(f"report-{next(self.numbers)}.json")
        line = [BUILD / "bin" / "attn-check", command, "--json", path, *map(str, words)]
        process = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
        process.report_path = path
        return process

    def finish(self, process):
        process.out, process.err = process.communicate(timeout=300)
        exists = process.report_path.exists()
        process.report = json.loads(process.report_path.read_text()) if exists else None
        process.findings = process.report["findings"] if exists else []
        process.codes = [finding["code"] for finding in process.findings]
        print(process.out, process.err)
        return process

    def __call__(self, *words, **options):
        return self.finish(self.start(*words, **options))

    def script(self, source, *flags, **options):
        """Captures a Python script."""
        Path("script.py").write_text(source)
        return self("capture", *flags, "--", sys.executable, "script.py", **options)


@pytest.fixture
def command():
    return Command()
