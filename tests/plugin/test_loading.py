"""A user's C plug-in: old ones keep working, and a broken one is named with its cause."""

import subprocess
from pathlib import Path

import pytest

FROZEN = Path(__file__).with_name("frozen-0.1.0.c").read_text()
HEADER_FOLDER = Path(__file__).resolve().parents[2] / "src" / "plugin"
TABLE = "{sizeof kernel, NULL, describe, NULL, forward}"


@pytest.fixture
def check(cli, tmp_path):
    """Compiles a plug-in and checks one small case with it."""

    def run(source, *flags, variant=""):
        words = ["cc", "-O1", "-shared", "-fPIC", f"-I{HEADER_FOLDER}", "-xc", "-", "-lm", "-o", "mine.so"]
        subprocess.run(words, input=source, text=True, cwd=tmp_path, check=True)
        return cli("check", "--kernel", f"./mine.so{variant}", "--shape", "1,2,9,8", *flags)

    return run


def edited(old, new):
    assert old in FROZEN
    return FROZEN.replace(old, new)


def test_the_frozen_plugin_passes(check):
    result = check(FROZEN)
    assert result.returncode == 0, result.stdout


def test_the_layout_of_later_releases_stands_too(check):
    result = check(FROZEN + Path(__file__).with_name("frozen-0.2.0.h").read_text())
    assert result.returncode == 0, result.stdout


def test_an_option_that_it_does_not_declare_is_never_passed(check):
    result = check(FROZEN, "--softcap", "1")
    assert result.returncode == 3
    assert "does not declare softcap" in result.stdout


def test_a_table_is_read_only_as_far_as_its_size(check):
    shorter = "{offsetof(AttnKernel, backward), NULL, describe, NULL, forward, forward}"
    result = check(edited(TABLE, shorter), "--backward", "--probe", "reference")
    assert result.returncode == 3
    assert "no backward pass" in result.stdout


@pytest.mark.parametrize(
    ("source", "variant", "cause"),
    [
        pytest.param("int other;", "", "does not export attn_check_kernel", id="no entry"),
        pytest.param("extern int absent; int* p = &absent;", "", "undefined symbol: absent", id="unresolved"),
        pytest.param(edited("{sizeof kernel,", "{0,"), "", "must set struct_size", id="no size"),
        pytest.param(edited("NULL, forward}", "NULL, NULL}"), "", "describe and forward", id="no forward"),
        pytest.param(FROZEN, "+fast", "no variant 'fast'", id="unknown variant"),
    ],
)
def test_a_broken_plugin_is_bad_input(check, source, variant, cause):
    result = check(source, variant=variant)
    assert result.returncode == 2
    assert "mine.so" in result.stderr
    assert cause in result.stderr
