import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("ATTN_CHECK_BUILD", ROOT / "build")).resolve()
sys.path[:0] = [str(BUILD / "lib"), str(Path(__file__).parent)]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Case files land in the test's folder, and what is compiled stays in the build tree."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(BUILD / "lib"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # On tensors this small, more threads only spin.
    monkeypatch.setattr(sys, "path", list(sys.path))  # Loading a kernel extends it.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, folder in (("ATTN_CHECK_CACHE", "adapters"), ("TORCH_EXTENSIONS_DIR", "extensions")):
        monkeypatch.setenv(name, os.environ.get(name, str(BUILD / folder)))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def build_folder():
    return BUILD


@pytest.fixture
def examples():
    return ROOT / "examples"
