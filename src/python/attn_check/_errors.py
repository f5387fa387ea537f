"""Tells a kernel's deliberate refusal from an accident. This is the one place that reads exceptions."""

import ast
import dis
import functools
import linecache
import re
import sys
from dataclasses import dataclass, field
from types import CodeType, TracebackType
from typing import Any

from . import _abi
from ._target import user_traceback


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


CALL_SITE = "<attn-check call>"  # The file name of the code by which we call a kernel.
_SHORTAGE = _any_of(
    "out of memory", "OUT_OF_MEMORY", "can't allocate memory", "ALLOC_FAILED", "_STATUS_NOT_INITIALIZED"
)
_CUDA_ERROR = re.compile(
    r"CUDA error|CUDA driver error|Error \[CUDA\]|cudaError|cudaSuccess|CUDA_ERROR_|_STATUS_EXECUTION_FAILED"
)
_WRONG_CALL = _any_of("positional argument", "keyword argument", "keyword-only", "incompatible function arg")
# PyTorch's ways to say that a function has no backward pass, or no code for a dtype.
_NOT_OFFERED = _any_of(
    "that requires? grad",
    "support automatic differentiation",
    "must implement (either )?the backward",
    "no autograd formula",
    "derivative for .* is not implemented",
    "not implemented for '",
    "unsupported ScalarType",
)
# What ordinary operations say, also when an extension or a fused operator calls them.
_MISFIT = _any_of(
    "size of tensor",
    "expanded size",
    "invalid for input of size",
    "Expected size for first two dimensions",
    "shapes cannot be multiplied",
    "view size is not compatible",
    "more than one element of the written-to tensor",
    "INTERNAL ASSERT",
)
_LIMIT = _any_of(r"support|implement|\b(must|only|requires?|required|needs?|should|cannot|can't|expected)\b")
_OPERATOR_LIMIT = _any_of("support", "not implemented", "must be", "requires", "aligned")
# By name, since their modules may be absent. Dynamo and Inductor wrap what Triton raises in the last four.
_COMPILER_REFUSALS = {
    *("OutOfResources", "CompilationError", "PTXASError", "NoValidChoicesError", "Unsupported"),
    *("BackendCompilerFailed", "InductorError", "LoweringException", "SubprocException"),
}
_XLA_REFUSAL = _any_of("shared memory size limit exceeded")
_FRAMEWORKS = ("torch", "numpy", "jax", "jaxlib", "cupy", "einops", "builtins", "math", "_operator")
_ASSERTIONS = ("_assert", "_check", "_check_with", "_check_value", "_check_not_implemented")


class Outcome(Exception):
    """Ends a pass with a status that is not OK. Without a message, the host has written its own."""

    def __init__(self, status: int, message: str = "") -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Circumstances:
    backward: bool = False
    unvouched_types: set[str] = field(default_factory=set)  # That we passed on a guess.
    after_inference: bool = False  # An earlier call ran in inference mode, and this one does not.


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, CALL_SITE, "eval")


def evaluate(source: str, names: dict[str, Any]) -> Any:
    return eval(_compiled(source), names)


def _is_framework(module: object) -> bool:
    return str(module).partition(".")[0] in _FRAMEWORKS


@functools.lru_cache(maxsize=8)
def _calls_in(source: str) -> list[ast.Call]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    except (SyntaxError, ValueError):
        return []


def _callees(entry: TracebackType) -> list[list[str]]:
    """The dotted name of what the frame was calling, which begins with "" if it follows an expression.

    Python 3.10 knows only the line, so there all that is called on it counts.
    """
    code, line = entry.tb_frame.f_code, entry.tb_lineno
    calls = _calls_in("".join(linecache.getlines(code.co_filename, entry.tb_frame.f_globals)))
    if hasattr(code, "co_positions"):
        _, end_line, _, end_column = list(code.co_positions())[entry.tb_lasti // 2]
        calls = [call for call in calls if (call.end_lineno, call.end_col_offset) == (end_line, end_column)]
    else:
        calls = [call for call in calls if line in (call.lineno, call.func.end_lineno)]
    names = []
    for call in calls:
        node, parts = call.func, list[str]()
        while isinstance(node, ast.Attribute):
            parts.insert(0, node.attr)
            node = node.value
        names.append([node.id if isinstance(node, ast.Name) else "", *parts])
    return names


def _has_own_checks(entry: TracebackType, name: list[str]) -> bool:
    """Whether compiled code of this name is an extension or a fused operator, and no ordinary operation."""
    scope = entry.tb_frame.f_builtins | entry.tb_frame.f_globals | dict(entry.tb_frame.f_locals)
    try:
        callee = functools.reduce(getattr, name[1:], scope[name[0]])
    except Exception:
        return not hasattr(getattr(sys.modules.get("torch"), "Tensor", None), name[-1])
    if "attention" in getattr(callee, "__name__", ""):
        return True
    owner = getattr(callee, "__self__", None)
    return not _is_framework(
        getattr(callee, "__module__", None) or type(callee if owner is None else owner).__module__
    )


def _is_in_attention(entries: list[TracebackType]) -> bool:
    """Whether a framework's own attention function, or its helper in the same file, has raised."""
    codes = [entry.tb_frame.f_code for entry in entries]
    return any("attention" in code.co_name and code.co_filename == codes[-1].co_filename for code in codes)


def _is_deliberate(error: BaseException) -> bool:
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    while (
        entries[-1].tb_frame.f_code.co_name in _ASSERTIONS
        and entries[-1].tb_frame.f_globals["__name__"] == "torch"
    ):
        entries.pop()  # These stand for an assert statement of their caller.
    last = entries[-1]
    frame = last.tb_frame
    module = frame.f_globals.get("__name__", "")
    operation = dis.opname[frame.f_code.co_code[last.tb_lasti]]
    if operation == "RAISE_VARARGS" or last.tb_next is not None:
        is_fused = "attention" in module or ".flex" in module or _is_in_attention(entries)
        is_compiler = ".pallas." in module and module.endswith("lowering")
        return is_fused or is_compiler or not _is_framework(module)

    # Compiled code has raised it.
    if not isinstance(error, RuntimeError | ValueError | AssertionError) or _MISFIT.search(str(error)):
        return False
    if module == "torch._ops":
        operator = str(frame.f_locals.get("self"))
        return "attention" in operator or not operator.startswith(("aten.", "prims."))
    if frame.f_code.co_filename.startswith("<"):  # We called it, or generated code did.
        return frame.f_code.co_filename == CALL_SITE
    if _is_framework(module) or isinstance(error, RecursionError):
        # The checks of a backward pass that is written in C++ surface in autograd, beside autograd's own.
        return module == "torch.autograd.graph" and bool(_OPERATOR_LIMIT.search(str(error)))
    return any(_has_own_checks(last, name) for name in _callees(last))


def _is_wrong_call(error: BaseException, circumstances: Circumstances) -> bool:
    if not isinstance(error, TypeError | AttributeError) or circumstances.backward:
        return False
    in_no_frame = "Traceback" not in user_traceback(error)
    named = any(name in str(error) for name in circumstances.unvouched_types)
    return in_no_frame or named or bool(_WRONG_CALL.search(str(error)))


def headline(error: BaseException) -> str:
    text = str(error).strip()
    if (
        type(error).__name__ == "CompilationError"
    ):  # Triton quotes the source of each level, and then says why.
        cause = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        text = str(cause).strip().rpartition("\n")[2]
    if not text:  # A bare assert: its source line is the reason.
        lines = [line.strip() for line in user_traceback(error).splitlines()[:-1] if line.strip(" ^~")]
        text = lines[-1] if lines else ""
    return f"{type(error).__name__}: {text}"


def outcome_of(error: BaseException, circumstances: Circumstances) -> Outcome:
    text = str(error).strip()
    is_environment = not isinstance(error, Exception) or isinstance(
        error, MemoryError | ImportError | OSError
    )
    if is_environment or type(error).__name__ == "OutOfMemoryError" or _SHORTAGE.search(text):
        return Outcome(_abi.UNDECIDED, user_traceback(error))
    if isinstance(error, RuntimeError) and _CUDA_ERROR.search(text):
        return Outcome(_abi.ERROR, text.splitlines()[0])
    # A buffer that was made in inference mode serves no other, and it was we who mixed the modes.
    if circumstances.after_inference and "inference tensor" in text.lower():
        return Outcome(_abi.NEEDS_RESTART, text)

    refusal = Outcome(_abi.REFUSED, headline(error))
    is_of_compiler = any(kind.__name__ in _COMPILER_REFUSALS for kind in type(error).__mro__)
    if is_of_compiler or _XLA_REFUSAL.search(text) or _NOT_OFFERED.search(text):
        return refusal
    if _is_deliberate(error):
        # Having taken the forward pass, a kernel may only say that its backward pass has narrower limits.
        states_limit = isinstance(error, AssertionError | NotImplementedError | ValueError) or _LIMIT.search(
            text
        )
        if states_limit or not circumstances.backward:
            return refusal
    elif _is_wrong_call(error, circumstances):
        return Outcome(_abi.UNDECIDED, user_traceback(error))
    return Outcome(_abi.RAISED, f"{headline(error).splitlines()[0]}\n{user_traceback(error)}")
