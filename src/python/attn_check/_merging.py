"""A function that merges partial results, as split-KV, cascade and ring attention do, made into attention.

The parts are computed in fp64 over runs of the keys, and rounded once. So whatever is wrong is the merge's.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ._adapter import Declaration
from ._merge_signature import MergeSignature, merge_signature

_SIDE = 4  # Of every axis in a trial call, so that no reading of it reaches outside a tensor.
_LIKELY_ERROR = 0.3
_FIRST_PART = 5  # Keys. Each further part has more.
_LIMITS = "contiguous finite same-dims max-queries=1024 max-keys=4096"


@dataclass(frozen=True)
class _Form:
    rank: int  # The axes of a part before its columns: (tokens, heads) or (batch, rows, heads).
    parts_axis: int | None  # Where the parts are stacked, if they are.
    lse_order: tuple[int, ...]  # Of those axes, in the LSEs that it takes.
    has_column: bool  # The LSEs end in an axis of size 1.
    base: float


def _merged(outs: torch.Tensor, lses: torch.Tensor, base: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The parts lie along the first axis."""
    natural = lses.double() * math.log(base)
    return (natural.softmax(0)[..., None] * outs.double()).sum(0), natural.logsumexp(0) / math.log(base)


def _error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    if actual.numel() != expected.numel():
        return math.inf
    return float(((actual.reshape(expected.shape) - expected).norm() / expected.norm()).nan_to_num(math.inf))


def _restoring(order: Iterable[int]) -> list[int]:
    return [axis for _, axis in sorted((place, axis) for axis, place in enumerate(order))]


def _partial_results(scores: torch.Tensor, v: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """As (parts, batch, rows, heads, columns). A part that a row sees nothing of has zeros and -inf."""
    # They lie at fixed keys, so that a row's parts do not depend on the keys that it cannot see.
    edges = [*(_FIRST_PART * i * i for i in range(count)), scores.shape[3]]
    outs, lses = [], []
    for begin, end in itertools.pairwise(edges):
        lses.append(scores[..., begin:end].logsumexp(3))
        outs.append((scores[..., begin:end] - lses[-1][..., None]).exp().nan_to_num(0) @ v[:, :, begin:end])
    return torch.stack(outs).transpose(2, 3), torch.stack(lses).transpose(2, 3)


class Merging:
    attn_check_declaration = Declaration(
        "bhsd", _LIMITS, conventions="BOTTOM_RIGHT", constants={"parts_base": "None"}
    )

    def __init__(self, function: Callable[..., Any], constants: Iterable[str]) -> None:
        signature = merge_signature(function, constants)
        assert signature is not None
        self._function, self._signature = function, signature
        self._form: _Form | None = None
        self._result_order: tuple[int, ...] = ()
        self.attn_check_remark = ""

    def _call(
        self, outs: Any, lses: Any, shapes: tuple[torch.Size, torch.Size], others: dict[str, Any]
    ) -> tuple[Any, Any]:
        """Takes a tensor for each parameter, and the results' shapes. Returns out, and the LSE or None."""
        signature: MergeSignature = self._signature
        given = {
            name: x.contiguous().clone()
            for name, x in zip(signature.outs + signature.lses, [*outs, *lses], strict=True)
        }
        for name, like, shape in zip((signature.out, signature.lse), (outs[0], lses[0]), shapes, strict=True):
            if name:
                given[name] = like.new_full(shape, math.nan)
        result = self._function(**given, **others)
        if signature.out:
            return given[signature.out], given.get(signature.lse)
        if result is None:  # It works in place.
            return given[signature.outs[0]], given[signature.lses[0]]
        out, lse, *_ = (*result, None) if isinstance(result, tuple | list) else (result, None)
        return out, lse

    def _call_in(self, form: _Form, outs: Any, lses: Any, others: dict[str, Any]) -> tuple[Any, Any]:
        """The parts lie along the first axis of both."""
        shape, column = outs.shape[1:], (..., None) if form.has_column else ...
        if form.parts_axis is None:
            lses = [lse.permute(form.lse_order)[column] for lse in lses]
            return self._call(outs, lses, (shape, lses[0].shape), others)
        stacked = lses.movedim(0, form.parts_axis).permute(form.lse_order)[column]
        lse_shape = stacked.select(form.lse_order.index(form.parts_axis), 0).shape
        return self._call([outs.movedim(0, form.parts_axis)], [stacked], (shape, lse_shape), others)

    def _fits(
        self, rank: int, has_column: bool, like: torch.Tensor, bases: list[float], others: dict[str, Any]
    ) -> Iterator[tuple[float, _Form, tuple[int, ...]]]:
        """Calls it once. Gives each form of this rank with its error, and the order of the result's LSE."""
        is_stacked, seeded = len(self._signature.outs) == 1, torch.Generator().manual_seed(rank)
        size = (_SIDE if is_stacked else len(self._signature.outs), *[_SIDE] * rank)
        outs = torch.randn(*size, like.shape[3], generator=seeded).to(like)
        lses = 3 * torch.randn(size, generator=seeded).to(like.device)
        plain = _Form(rank, 0 if is_stacked else None, tuple(range(rank + is_stacked)), has_column, math.e)
        out, lse = self._call_in(plain, outs, lses, others)
        axes: Iterable[int | None] = range(rank + 1) if is_stacked else [None]
        for axis, order, base in itertools.product(axes, itertools.permutations(plain.lse_order), bases):
            restored = lses.permute(
                _restoring(order) if is_stacked else [0, *(1 + x for x in _restoring(order))]
            )
            right, total = _merged(outs.movedim(axis or 0, 0), restored.movedim(axis or 0, 0), base)
            orders = itertools.permutations(range(rank)) if lse is not None else [()]
            result_order = min(orders, key=lambda x: _error(lse, total.permute(x)) if x else 0)
            yield _error(out, right), _Form(rank, axis, order, has_column, base), result_order

    def _find_form(self, like: torch.Tensor, bases: list[float], others: dict[str, Any]) -> _Form:
        """The one that fits a trial call best."""
        fits: list[tuple[float, _Form, tuple[int, ...]]] = []
        failures = []
        for rank, has_column in itertools.product((2, 3), (False, True)):
            try:
                fits += self._fits(rank, has_column, like, bases, others)
            except Exception as error:
                failures.append(error)
            if fits and min(fit[0] for fit in fits) < _LIKELY_ERROR:
                break
        if not fits:
            raise failures[0]
        _, form, self._result_order = min(fits, key=lambda fit: fit[0])
        self.attn_check_remark = (
            "the function merges parts of attention, which are computed for it over runs of the keys"
        )
        if len(bases) > 1:
            base = "2" if form.base == 2 else "e"
            self.attn_check_remark += (
                f"; it was seen to take LSEs in base {base}, which --arg parts_base={base} states"
            )
        return form

    def __call__(
        self,
        q: Any,
        k: Any,
        v: Any,
        causal: bool = False,
        window: tuple[int, int] = (-1, -1),
        parts_base: object = None,
        **others: Any,
    ) -> Any:
        bases = [math.e, 2] if parts_base is None else [2 if parts_base == 2 else math.e]
        form = self._form = self._form or self._find_form(v.detach(), bases, others)
        dtype, group = q.dtype, q.shape[1] // k.shape[1]
        q, k, v = (x.detach().double().repeat_interleave(n, 1) for x, n in ((q, 1), (k, group), (v, group)))
        rows, keys = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        ahead, (left, right) = keys - rows[:, None] - len(keys) + len(rows), window
        hidden = (ahead > 0) & causal | (ahead < -left) & (left >= 0) | (ahead > right) & (right >= 0)
        scores = (q @ k.mT / math.sqrt(q.shape[3])).masked_fill(hidden, -math.inf)
        count = (
            len(self._signature.outs) if form.parts_axis is None else 1 + math.isqrt(len(keys) // _FIRST_PART)
        )
        outs, lses = _partial_results(scores, v, count)
        shape, last = outs.shape[1:], 4 - form.rank
        out, lse = self._call_in(
            form,
            outs.to(dtype).flatten(1, last),
            (lses / math.log(form.base)).float().flatten(1, last),
            others,
        )
        out = out.reshape(shape).transpose(1, 2)
        if lse is None:
            return out
        lse = (lse[..., 0] if lse.dim() > form.rank else lse).permute(_restoring(self._result_order))
        return {"out": out, "lse": (lse * math.log(form.base)).reshape(shape[:3]).transpose(1, 2)}
