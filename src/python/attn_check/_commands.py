"""The commands as functions. Each starts the program, so that a faulting kernel cannot harm the caller.

A keyword is the flag of the same name: `kv_heads=2` is `--kv-heads 2`, `causal=False` is `--no-causal`, a
sequence is joined with commas, and a mapping repeats its flag with each `NAME=VALUE`. `mask_mod` and
`score_mod` also take the function itself.
"""

import inspect
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from ._library import PROGRAM, Inconclusive, InputError
from ._report import Report

File = str | os.PathLike[str]
Kernel = File | Callable[..., object]
Flag = bool | int | float | Kernel | Sequence[int | float | str] | Mapping[str, object] | None


def check(*files: File, kernel: Kernel | None = None, **flags: Flag) -> Report:
    """Scans saved tensors and judges their stored results; with a kernel, runs it too."""
    return _report("check", flags | _kernel_flag(kernel), files)


def diff(first: File, second: File, **flags: Flag) -> Report:
    """Compares two saved sets, tensor by tensor."""
    return _report("diff", flags, [first, second])


def sweep(kernel: Kernel, *files: File, **flags: Flag) -> Report:
    """Finds out why runs differ."""
    return _report("sweep", flags | _kernel_flag(kernel), files)


def audit(kernel: Kernel, **flags: Flag) -> Report:
    """Searches for faults in a kernel."""
    return _report("audit", flags | _kernel_flag(kernel))


def capture_program(program: Sequence[File], **flags: Flag) -> Report:
    """Runs a program, and finds the attention call that broke it."""
    return _report("capture", flags, _words(program))


def sanitize(
    program: Sequence[File] = (), *, kernel: Kernel | None = None, reports: Sequence[File] = (), **flags: Flag
) -> Report:
    """Runs compute-sanitizer over a program or a kernel, or reads its saved XML `reports`."""
    saved = [f"--from={os.fspath(path)}" for path in _words(reports)]
    return _report("sanitize", flags | _kernel_flag(kernel), _words(program), saved)


def merge(*reports: File, **flags: Flag) -> Report:
    """Joins the JSON reports of shards."""
    return _report("merge", flags, reports)


def kernels() -> str:
    """The list of kernels, as the command prints it."""
    return _text(["kernels"])


def explain(code: str) -> str:
    """What a finding's code means."""
    return _text(["explain", "--", code])


def _words(words: Sequence[File]) -> Sequence[File]:
    if isinstance(words, str | os.PathLike):
        raise InputError(f"a list is needed, such as [{os.fspath(words)!r}]")
    return words


def _kernel_flag(kernel: Kernel | None) -> dict[str, Flag]:
    if not callable(kernel):
        return {"kernel": kernel}
    # A worker imports it anew, so it needs a name at the top of a module. Its callers' modules are tried
    # first, since a wrapper such as `torch.compile(f)` or `F.apply` reports the wrapped function's.
    scopes = [frame.frame.f_globals for frame in inspect.stack(0)]
    scopes += [vars(module) for module in [inspect.getmodule(kernel)] if module]
    for scope in scopes:
        for name, value in scope.items():
            if value is kernel or (inspect.ismethod(value) and value == kernel):
                if str(scope.get("__file__")).endswith(".py"):
                    return {"kernel": f"{scope['__file__']}:{name}"}
    raise InputError(f"{kernel!r} has no name at the top of a file; pass 'file.py:function'")


def _flags(flags: Mapping[str, Flag]) -> Iterator[str]:
    for keyword, value in flags.items():
        name = keyword.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        elif isinstance(value, Mapping):
            yield from (f"--{name}={key}={item}" for key, item in value.items())
        elif isinstance(value, Sequence) and not isinstance(value, str):
            yield f"--{name}={','.join(map(str, value))}"
        elif value is not None:
            yield f"--{name}={os.fspath(value) if isinstance(value, os.PathLike) else value}"


def _traced(name: str, function: Callable[..., object], folder: str) -> Path:
    from ._tracing import trace

    path = Path(folder, f"{name}.json")
    path.write_text(trace(name, function))
    return path


def _run(words: Sequence[File], stdout: int | None) -> tuple[int, str]:
    """The exit code and what went to stderr, which is also passed on as it comes."""
    environment = {"ATTN_CHECK_PYTHON": sys.executable, **os.environ}
    log = ""
    with subprocess.Popen(
        [PROGRAM, *words], stdout=stdout, stderr=subprocess.PIPE, env=environment, text=True, errors="replace"
    ) as process:
        try:
            for line in process.stderr or ():
                sys.stderr.write(line)
                log = (log + line)[-8000:]
        except BaseException:
            process.terminate()
            raise
    return process.returncode, log.strip()


def _failure(code: int, log: str) -> Exception:
    return InputError(log) if code == 2 else Inconclusive(log or f"attn-check ended with code {code}")


def _text(words: Sequence[File]) -> str:
    done = subprocess.run([PROGRAM, *words], capture_output=True, text=True)
    if done.returncode != 0:
        raise _failure(done.returncode, done.stderr.strip())
    return done.stdout


def _report(
    command: str, flags: dict[str, Flag], words: Sequence[File] = (), more: Sequence[str] = ()
) -> Report:
    """`words` are the files or the program, and `more` holds flags that are already spelled out."""
    with tempfile.TemporaryDirectory(prefix="attn-check-") as folder:
        path, copy = Path(folder, "report.json"), flags.pop("json", None)
        flags = {name: _traced(name, x, folder) if callable(x) else x for name, x in flags.items()}
        line = [command, f"--json={path}", *_flags(flags), *more, *(["--", *words] if words else [])]
        # A program's own output is the user's to see.
        code, log = _run(line, None if command in ("capture", "sanitize") else subprocess.DEVNULL)
        if not path.exists():
            raise _failure(code, log)
        if copy:
            shutil.copyfile(path, str(copy))
        return Report(path.read_text(encoding="utf-8"))
