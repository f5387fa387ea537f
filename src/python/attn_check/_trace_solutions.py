"""FlashInfer Trace's files: reading them, and building the sources that they hold."""

import contextlib
import hashlib
import importlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ._library import Inconclusive, InputError, ask
from ._target import imported

_HOST_SOURCES = (".c", ".cc", ".cpp", ".cxx")


@contextlib.contextmanager
def reading(place: str) -> Iterator[None]:
    """Names the cause of whatever is wrong with the data that the block takes apart."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{place}: {error} is missing") from None
    except (
        OSError,
        ValueError,
        TypeError,
        AttributeError,
        IndexError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise InputError(f"{place}: cannot be read: {error}") from None


def read_fields(path: str, **kinds: type) -> dict[str, Any]:
    with reading(path):
        fields: dict[str, Any] = json.loads(Path(path).read_bytes())
        for name, kind in kinds.items():
            if not isinstance(fields[name], kind):
                raise InputError(f"{path}: '{name}' must be a {kind.__name__}")
    return fields


def _written(place: str, sources: dict[str, str]) -> Path:
    """A folder of the cache, named after its contents, so that workers share one build."""
    for name in sources:
        path = Path(name)
        if path.is_absolute() or ".." in path.parts or not path.name:
            raise InputError(f"{place}: the source path '{name}' leaves the solution's folder")
    digest = hashlib.sha256(json.dumps([sources, sys.modules["torch"].__version__]).encode()).hexdigest()
    folder = Path(ask("attn_check_cache_folder"), "solutions", f"solution_{digest[:20]}")
    if not folder.exists():
        with reading(place):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
                for name, content in ({"__init__.py": ""} | sources).items():
                    path = Path(draft, "all", name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_text(content, encoding="utf-8")
                with contextlib.suppress(OSError):  # Another worker came first.
                    os.rename(Path(draft, "all"), folder)
    return folder


def _compiled(place: str, folder: Path, names: list[str], binding: str) -> object:
    host, device = ([str(folder / x) for x in names if x.endswith(kind)] for kind in (_HOST_SOURCES, ".cu"))
    common = {"name": folder.name, "extra_include_paths": [str(folder)], "build_directory": str(folder)}
    if binding == "torch":
        from torch.utils.cpp_extension import load

        return load(sources=host + device, **common)  # type: ignore[arg-type]
    if binding != "tvm-ffi":
        raise InputError(f"{place}: its binding is '{binding}', and neither 'torch' nor 'tvm-ffi'")
    try:
        builder = importlib.import_module("tvm_ffi.cpp")
    except ImportError:
        raise Inconclusive(f"{place} needs the package apache-tvm-ffi") from None
    return builder.load(cpp_files=host, cuda_files=device, **common)


def built(place: str, sources: dict[str, str], entry: str, binding: str = "") -> Callable[..., Any]:
    """The function that `entry` names, as "file::function"."""
    file, _, name = entry.partition("::")
    if not name or file not in sources:
        raise InputError(f"{place}: its entry point '{entry}' names no function in one of its sources")
    folder = _written(place, sources)
    sys.path.append(str(folder))
    module = (
        imported(str(folder / file))
        if file.endswith(".py")
        else _compiled(place, folder, list(sources), binding)
    )
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"{place}: {file} has no function {name}")
    return function  # type: ignore[no-any-return]
