"""Lets a capture see a kernel that is no PyTorch operator."""

import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, TypeVar, cast

from torch.multiprocessing.reductions import StorageWeakRef

import torch

from ._arguments import read_arguments
from ._axes import packed_axis
from ._imports import replace
from ._notes import current_capture, harmless, note
from ._seen import OpenPass, Subject, stands_in

Function = TypeVar("Function", bound=Callable[..., Any])
Rearrangement = Callable[[torch.Tensor], torch.Tensor]

_pairs = itertools.count(1 << 62)  # Far from the numbers of storages, by which operators are paired.


def _unpacked(tensors: dict[str, Any], layout: str, prefix: str = "") -> dict[str, torch.Tensor]:
    apart: dict[str, torch.Tensor] = {}
    for name, tensor in tensors.items():
        if tensor is not None:
            parts = tensor.detach().unbind(packed_axis(layout)) if len(name) > 1 else [tensor]
            apart |= {prefix + letter: part for letter, part in zip(name, parts, strict=True)}
    return apart


def _way_to_q(out: object, q: torch.Size, layout: str, is_swapped: bool) -> Rearrangement | None:
    """Gives a result the axes of Q. It may have its heads and rows swapped, or its heads merged."""
    if not isinstance(out, torch.Tensor) or len(q) < 2:
        return None
    has_swap = len(q) == 4 and out.shape[:-1] == (q[0], q[2], q[1])
    if has_swap and (is_swapped or out.shape[:-1] != q[:-1]):
        return lambda x: x.transpose(1, 2)
    if out.shape[:-1] == q[:-1]:
        return lambda x: x
    if (
        layout == "bhsd"
        and len(q) == 4
        and out.shape[:-1] == (q[0], q[2])
        and out.shape[-1] % max(q[1], 1) == 0
    ):
        return lambda x: torch.unflatten(x, 2, (q[1], -1)).transpose(1, 2)
    if layout != "bhsd" and out.shape[:-1] == q[:-2] and out.shape[-1] % max(q[-2], 1) == 0:
        return lambda x: torch.unflatten(x, -1, (q[-2], -1))
    return None


def _layout_for(tensors: dict[str, torch.Tensor], options: dict[str, Any]) -> str:
    """bhsd, unless the shapes rule it out."""
    if "cu_seqlens_q" in options:
        return "thd"
    if "qkv" in tensors or "kv" in tensors:
        return (
            "bhsd" if any(t.dim() == 5 and t.shape[0] == len(name) for name, t in tensors.items()) else "bshd"
        )
    q, k = tensors["q"], tensors["k"]
    return "bshd" if q.dim() == k.dim() == 4 and q.shape[1] % max(k.shape[1], 1) != 0 else "bhsd"


@dataclass
class _Passage:
    """What the two ends of a call share in the autograd graph. It keeps no activation alive."""

    subject: Subject
    roles: list[str]
    options: dict[str, Any]  # The numbers among them.
    saved_names: list[str] = field(default_factory=list)
    # These keep the storages' addresses, which name them, from being reused.
    storages: list[StorageWeakRef] = field(default_factory=list)
    backward: OpenPass | None = None
    as_q: Rearrangement | None = None


class _Inputs(torch.autograd.Function):
    """Changes nothing. Its backward pass runs just after the watched function's."""

    @staticmethod
    def forward(context: Any, passage: _Passage, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.passage = passage
        context.set_materialize_grads(False)
        same = tuple(tensor.detach() for tensor in tensors)
        context.mark_non_differentiable(
            *(new for new, old in zip(same, tensors, strict=True) if not old.requires_grad)
        )
        return same

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        passage = context.passage
        with harmless(f"watching {passage.subject.name}"):
            if passage.backward:
                named = dict(zip(passage.roles, gradients, strict=True))
                passage.backward.end(_unpacked(named, passage.subject.layout, "d"))
        passage.backward = None
        return None, *gradients


class _Output(torch.autograd.Function):
    """Changes nothing. Its backward pass runs just before the watched function's."""

    @staticmethod
    def forward(
        context: Any, passage: _Passage, out: torch.Tensor, saved: list[torch.Tensor]
    ) -> torch.Tensor:
        context.passage = passage
        context.set_materialize_grads(False)
        # Saved so, they follow checkpointing and offloading; and `data` cannot fail a version check.
        context.save_for_backward(*(tensor.data for tensor in saved))
        return out.detach()

    @staticmethod
    def backward(context: Any, dout: Any) -> tuple[Any, ...]:
        passage = context.passage
        saved = context.saved_tensors
        with harmless(f"watching {passage.subject.name}"):
            if dout is not None:
                values = dict(zip(passage.saved_names, saved, strict=True)) | {"dout": passage.as_q(dout)}
                passage.backward = OpenPass(passage.subject, True, values | passage.options)
        return None, dout, None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _note_compiled(name: str) -> bool:
    note("unseen", f"{name} was traced by torch.compile, where its calls cannot be watched")
    return True


@dataclass
class _Watcher:
    function: Callable[..., Any]
    name: str
    kernel: str
    layout: str | None
    built_in: dict[str, Any]  # Options that the function has no parameter for; None if not stated.
    assumed_in: str = ""  # The capture that has been told.

    def _state_assumptions(self, layout: str) -> None:
        if self.assumed_in == current_capture():
            return
        self.assumed_in = current_capture()
        if not self.layout and layout != "thd":
            note("assume", f"{self.name} takes {layout} tensors; --layout states another order")

    def _begin(
        self, arguments: list[Any], keywords: dict[str, Any]
    ) -> tuple[OpenPass, Callable[[Any], Any]] | None:
        """Puts aliases of Q, K and V among the arguments. Returns the pass, and what ends it."""
        reading = read_arguments(self.function, tuple(arguments), keywords)
        holders: dict[str, Any] = {
            role: keywords if isinstance(at, str) else arguments for role, at in reading.leading.items()
        }
        tensors = {role: holders[role][at] for role, at in reading.leading.items()}
        if any(stands_in(tensor) for tensor in tensors.values()):
            return None
        for name, value in self.built_in.items():
            if value is not None:
                reading.options.setdefault(name, value)
        layout = self.layout or _layout_for(tensors, reading.options)
        self._state_assumptions(layout)
        values = _unpacked(tensors, layout) | reading.options
        saved = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
        numbers = {name: value for name, value in values.items() if name not in saved}
        passage = _Passage(
            Subject(self.name, self.kernel, layout, next(_pairs)), list(tensors), numbers, list(saved)
        )
        has_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values())
        if has_graph:
            passage.storages = [StorageWeakRef(values[name].untyped_storage()) for name in "qkv"]  # type: ignore[no-untyped-call]
            for role, same in zip(tensors, _Inputs.apply(passage, *tensors.values()), strict=True):  # type: ignore[no-untyped-call]
                holders[role][reading.leading[role]] = same
        forward = OpenPass(passage.subject, False, values)

        def finish(result: Any) -> Any:
            out = result[0] if isinstance(result, tuple | list) and result else result
            filled = out if reading.out is None else reading.out
            passage.as_q = _way_to_q(filled, values["q"].shape, layout, reading.has_module)
            if passage.as_q is None:
                forward.end({"out": 0})
                return result
            forward.end({"out": passage.as_q(filled.detach())})
            if not (has_graph and filled is out and filled.requires_grad):
                return result
            same = _Output.apply(passage, out, list(saved.values()))  # type: ignore[no-untyped-call]
            return same if out is result else getattr(result, "_make", type(result))([same, *result[1:]])

        return forward, finish

    def __call__(self, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        begun = None
        with harmless(f"watching {self.name}"):
            begun = self._begin(arguments, keywords)
        if not begun:
            return self.function(*arguments, **keywords)
        forward, finish = begun
        try:
            result = self.function(*arguments, **keywords)
            return finish(result)
        finally:
            forward.end({})


def wrap(
    function: Function, name: str, kernel: str, layout: str | None, built_in: dict[str, Any]
) -> Function:
    watcher = _Watcher(function, name, kernel, layout, built_in)

    @functools.wraps(function, updated=())
    def watched(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            _note_compiled(name)
        elif current_capture():
            return watcher(list(arguments), keywords)
        return function(*arguments, **keywords)

    return cast(Function, watched)


def wrap_attribute(
    module: ModuleType, name: str, kernel: str, layout: str | None, built_in: dict[str, Any]
) -> None:
    """`name` is MODULE:PATH, for a function, a method, an autograd function or a module class."""
    *owners, last = name.rpartition(":")[2].split(".")
    owner: Any = functools.reduce(getattr, owners, module)
    found = getattr(owner, last)
    if isinstance(found, type):
        owner, last = found, "apply" if issubclass(found, torch.autograd.Function) else "forward"
    watched: Any = wrap(getattr(owner, last), name, kernel, layout, built_in)
    takes_self = not isinstance(owner, type) or inspect.isfunction(inspect.getattr_static(owner, last))
    replace(module, owner, last, watched if takes_self else staticmethod(watched))
