"""Each layer includes only those before it in the top CMakeLists.txt."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LAYERS = re.search(r"foreach\(layer ([^)]*)\)", (ROOT / "CMakeLists.txt").read_text())[1].split()
# A shipped kernel is an ordinary plug-in, and must share no mistake with the reference that judges it.
NARROWER = {"kernels": ["src/core", "src/plugin", "kernels"]}


def includes(layer):
    """Pairs of a file in the layer and a file of the project that it includes."""
    for source in (ROOT / layer).rglob("*"):
        if source.suffix not in {".c", ".h", ".cpp", ".hpp", ".cu", ".cuh"}:
            continue
        for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', source.read_text(), re.MULTILINE):
            found = [base / name for base in (source.parent, ROOT / "src", ROOT) if (base / name).is_file()]
            if found:
                yield source.relative_to(ROOT), found[0].resolve().relative_to(ROOT)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_includes_only_those_before_it(layer):
    allowed = NARROWER.get(layer, LAYERS[: LAYERS.index(layer) + 1])
    upward = [
        f"{source} includes {header}"
        for source, header in includes(layer)
        if not any(header.is_relative_to(folder) for folder in allowed)
    ]
    assert upward == []


def test_every_folder_is_a_layer():
    assert {f"src/{folder.name}" for folder in (ROOT / "src").iterdir() if folder.is_dir()} <= set(LAYERS)


def test_includes_are_found():
    assert (Path("src/diagnose/diagnose.hpp"), Path("src/attention/problem.hpp")) in includes("src/diagnose")


def test_only_the_adapter_includes_libtorch():
    users = {
        source.relative_to(ROOT).parts[:2]
        for layer in LAYERS
        for source in (ROOT / layer).rglob("*.[ch]*")
        if source.suffix != ".pyc"
        and source.is_file()
        and re.search(rb"#\s*include\s*<(ATen|c10|torch)/", source.read_bytes())
    }
    assert users == {("src", "torch")}
