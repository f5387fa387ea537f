"""Runs each example as its own text says."""

import os
import subprocess
import sys
from pathlib import Path

import attn_check
import pytest


def assert_passes(report, backward):
    assert report.passed, str(report)
    assert report.coverage["forward"]["judged"] > 0
    assert (report.coverage["backward"]["judged"] > 0) == backward


def test_the_c_plugin_builds_against_an_installed_tree(examples, build_folder):
    script = build_folder / "cmake_install.cmake"
    if not script.exists() or f'"{build_folder}/' not in script.read_text():
        pytest.skip("the build was made in another folder, which CMake's files name")
    prefix = Path("prefix").resolve()
    for arguments in (
        ["--install", build_folder, "--prefix", prefix],
        ["-S", examples / "c_plugin", "-B", "plugin", f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", "plugin"],
    ):
        subprocess.run(["cmake", *arguments], check=True)
    assert_passes(
        attn_check.audit("plugin/libmy_attention.so", cases=10, probe="reference,layout,bounds"),
        backward=False,
    )


def test_triton_behind_function_apply(examples, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    report = attn_check.check(
        kernel=f"{examples}/triton_attention.py:attention",
        shape=(1, 1, 70, 64),
        dtype="fp16",
        causal=True,
        backward=True,
        device=device,
        probe="reference" if device == "cpu" else "reference,bounds,poison",
    )
    assert_passes(report, backward=True)


def test_a_compiled_extension_without_a_signature(examples, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")  # For ninja.
    kernel = f"{examples}/extension/extension.py:forward"
    flags = dict(call="q,k,v,out", layout="bshd", causal=True, device="cpu")
    assert_passes(attn_check.check(kernel=kernel, shape=(2, 3, 17, 8), dtype="fp32", **flags), backward=False)


def test_compiled_flex_attention(examples, device, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # Spares a trial compile for each instruction set.
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    on_gpu = device == "cuda"  # On the CPU it has no backward pass, and compiles for each layout.
    report = attn_check.check(
        kernel=f"{examples}/flex.py:attention",
        shape=(1, 2, 130, 64),
        dtype="bf16",
        causal=True,
        backward=on_gpu,
        device=device,
        probe="reference",
    )
    assert_passes(report, backward=on_gpu)


def test_the_pytest_file(examples):
    plugins = ["-p", "no:cacheprovider", "-p", "attn_check.pytest_plugin"]
    command = [sys.executable, "-m", "pytest", "-q", *plugins, examples / "test_attention.py"]
    assert subprocess.run(command).returncode == 0
