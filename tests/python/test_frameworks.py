"""Kernels in NumPy, JAX and CuPy, and their arrays in assert_attention."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import attn_check
import pytest
from attn_check._framework import inferred_framework
from own_kernel import errors

SOURCE = """
import os
import {module} as xp

def f(q, k, v, causal=False):
    assert q.shape[2] == k.shape[2] and k.shape[1] > 0
    wide = [x.astype("float32").swapaxes(1, 2) for x in (q, k, v)]
    s = wide[0] @ wide[1].swapaxes(2, 3) / q.shape[3] ** 0.5
    edge = k.shape[1] - q.shape[1] + ("FAULTS" in os.environ)
    s = xp.where(xp.tri(*s.shape[2:], edge, dtype=bool), s, -xp.inf) if causal else s
    p = xp.exp(s - s.max(3, keepdims=True))
    return (p / p.sum(3, keepdims=True) @ wide[2]).swapaxes(1, 2).astype(q.dtype)
"""
JAX_BACKWARD = """
import jax
jax.config.update("jax_default_matmul_precision", "highest")
plain = jax.jit(f, static_argnames="causal")
def f(q, k, v):
    k = k * 1.25 - jax.lax.stop_gradient(k) * 0.25 if "FAULTS" in os.environ else k
    return plain(q, k, v)
"""
GPU = pytest.mark.gpu
PLACES = [
    ("numpy", "cpu"),
    ("jax.numpy", "cpu"),
    pytest.param("jax.numpy", "cuda", marks=GPU),
    pytest.param("cupy", "cuda", marks=GPU),
]


@pytest.fixture
def without_torch(monkeypatch):
    Path("absent/torch").mkdir(parents=True)
    Path("absent/torch/__init__.py").write_text("raise ImportError('there is no torch')")
    monkeypatch.setenv("PYTHONPATH", f"{Path('absent').resolve()}:{os.environ['PYTHONPATH']}")


def written(module, more=""):
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        pytest.skip(f"no {module}")
    Path("mine.py").write_text(SOURCE.format(module=module) + more)
    return "mine.py:f"


@pytest.mark.parametrize(("module", "device"), PLACES)
def test_a_kernel_needs_no_torch(module, device, without_torch, monkeypatch):
    flags = dict(kernel=written(module), device=device, shape=(2, 3, 40, 16), dtype="fp16", causal=True)
    report = attn_check.check(**flags)
    assert report.passed and not report.findings and "pytorch" not in report.environment, str(report)
    monkeypatch.setenv("FAULTS", "")
    assert "the key after its diagonal" in attn_check.check(**flags).findings[0].cause


@pytest.mark.parametrize(("module", "device"), PLACES)
def test_a_script_calls_it_through_torch(module, device, monkeypatch):
    is_jax = module == "jax.numpy"
    monkeypatch.setenv("FAULTS", "")
    flags = dict(shape=(2, 3, 40, 16), dtype="fp16", axes="bshd", causal=not is_jax, backward=is_jax)
    (finding,) = attn_check.check(
        kernel=written(module, JAX_BACKWARD * is_jax), device=device, **flags
    ).findings
    assert finding.tensor == ("dk" if is_jax else "out")
    monkeypatch.delenv("FAULTS")
    assert subprocess.run([sys.executable, finding.script]).returncode == 0


@pytest.mark.parametrize("module", ["numpy", "jax.numpy"])
def test_its_inputs_are_guarded(module):
    reads_on = """
import ctypes
right = f
def f(q, k, v):
    address = k.ctypes.data if hasattr(k, "ctypes") else k.unsafe_buffer_pointer()
    ctypes.string_at(address + k.nbytes, 256)
    return right(q, k, v)
"""
    flags = dict(shape=(2, 3, 40, 16), dtype="fp16", axes="bshd", requires="contiguous", probe="bounds")
    assert errors(attn_check.check(kernel=written(module, reads_on), device="cpu", **flags)) == {
        "out-of-bounds"
    }


@pytest.mark.parametrize(("module", "device"), PLACES)
def test_assert_attention_takes_its_arrays(module, device, without_torch, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", device)
    test = """
import attn_check, numpy, pytest
q, k, v = map(xp.asarray, numpy.random.default_rng(0).normal(size=(3, 2, 40, 3, 16)).astype("float16"))
assert attn_check.assert_attention(q, k, v, f(q, k, v), layout="bshd", seqused_k=xp.full(2, 40))
with pytest.raises(attn_check.AttentionError):
    attn_check.assert_attention(q, k, v, f(q, k, v), layout="bshd", causal=True)
"""
    written(module, test)
    done = subprocess.run([sys.executable, "mine.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("source", "framework"),
    [
        ("def f(q, k, v): ...", "torch"),
        ("import numpy as np", "numpy"),
        ("import numpy as np, triton", "torch"),
        ("import numpy\nfrom jax.experimental import pallas", "jax"),
        ("import torch, cupy as cp\ndef f(q: cp.ndarray, k, v): ...", "cupy"),
        ("import torch\nfrom jax import Array\ndef f(q: Array | None, k, v): ...", "jax"),
    ],
)
def test_the_framework_is_inferred(source, framework):
    Path("mine.py").write_text(source)
    assert inferred_framework("mine.py:f") == inferred_framework("py:mine:f") == framework


def test_jax_s_own_attention(device):
    written("jax")
    flags = dict(
        device=device, probe="reference", shape=(2, 4, 40, 16), kv_heads=2, dtype="fp16", window=(7, -1)
    )
    report = attn_check.check(kernel="py:jax.nn:dot_product_attention", causal=True, backward=True, **flags)
    assert report.passed and report.coverage["backward"]["judged"] == 1, str(report)
