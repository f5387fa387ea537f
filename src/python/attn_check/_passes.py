"""The two passes of a Python function: from a call of the plug-in header to its results."""

import contextlib
import ctypes
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from . import _abi
from ._axes import packed_axis, shape_in, step_from, step_to
from ._binding import Binding
from ._errors import Circumstances, Outcome, evaluate, outcome_of
from ._framework import Array, Arrays, Framework, Pullback
from ._functions import PassedFunctions
from ._helpers import HELPERS
from ._library import InputError
from ._lse import lse_among
from ._parameters import OPERANDS, PARTS, is_torch_module
from ._passing import Guess, Passing
from ._results import History, Item, checked_out, items_of, out_among
from ._source import source_of
from ._tables import OUTPUTS, PARAMETERS

_GRADIENTS = {"q": _abi.DQ, "k": _abi.DK, "v": _abi.DV}


@dataclass
class _Graph:
    """What a backward call needs of its forward call."""

    out: Array  # As the function gave it.
    results: dict[int, Array]  # With four axes each.
    pull_back: Pullback
    parts: Arrays  # The arguments of a latent call's split form.


def _wanted(call: _abi.Call) -> list[str]:
    """Those of Q, K and V that get a gradient. A latent V that is no argument has none of its own."""
    return [
        name
        for name, output in _GRADIENTS.items()
        if call.backward_follows and getattr(call, "d" + name) and not call.frozen >> output & 1
    ]


def _learned(call: _abi.Call, passing: Passing) -> list[str]:
    """The arguments that get one."""
    wanted = _wanted(call) + [
        name for name, x in PARAMETERS.items() if call.backward_follows and getattr(call, x)
    ]
    return [name for name, view in passing.views.items() if not set(view.fields).isdisjoint(wanted)]


def _size_of_out(call: _abi.Call) -> tuple[int, ...]:
    return (*call.q.contents.size[:3], call.v_dim)


class Passes:
    def __init__(self, binding: Binding, framework: Framework, lists_launches: bool) -> None:
        self._lists_launches = lists_launches
        self._binding, self._framework = binding, framework
        self.functions = PassedFunctions(framework.device)
        self._history = History()
        self._graphs: dict[bool, _Graph] = {}  # Of a call, and of one that is nested in it.
        self._guesses, self._proven = ~Guess(0), Guess(0)
        self._saw_inference = False
        self._out_path: str | None = None  # These two are of the latest call, for scripts.
        self._lse_source: str | None = None

    def holds(self, begin: int, size: int) -> bool:
        self._graphs.clear()
        return self._framework.holds(begin, size)

    def classify(self, error: BaseException, call: _abi.Call, backward: bool = False) -> tuple[int, str]:
        if isinstance(error, Outcome):
            return error.status, str(error)
        after_inference = self._saw_inference and call.grad_mode != _abi.INFERENCE
        outcome = outcome_of(
            error, Circumstances(backward, self._passing(call).unvouched_types, after_inference)
        )
        message = str(outcome)
        if isinstance(error, TypeError) and self._binding.lacks_signature:
            message += "\nThe function has no signature; list its parameters with --call, as 'q,k,v,out'."
        return outcome.status, message

    def _passing(self, call: _abi.Call) -> Passing:
        return Passing(self._binding, call, self._guesses)

    def _deliver(self, call: _abi.Call, output: int, array: Array | None) -> None:
        host = call.host.contents
        view = None if array is None else ctypes.byref(self._framework.describe(array).view())
        if status := host.deliver(host.self, output, view):
            raise Outcome(status)

    def _remark(self, call: _abi.Call, text: str) -> None:
        call.host.contents.remark(call.host.contents.self, text.encode(errors="replace"))

    def _invoke(self, call: _abi.Call, passing: Passing) -> tuple[Arrays, object, Pullback | None]:
        """Gives up a guess that has never worked, if the call works without it."""
        target = self._binding.target
        arguments = self._framework.arguments(call, passing.views, _learned(call, passing))
        if is_torch_module(target.function):
            target.function.train(call.dropout > 0)  # type: ignore[attr-defined]
        self._saw_inference |= call.grad_mode == _abi.INFERENCE
        names: dict[str, Any] = {
            "module": target.module,
            "function": target.function,
            "torch": self._framework.xp,
        }
        names |= {"defaults": self._binding.defaults, **self.functions.by_name, **HELPERS}

        def work(arrays: Arrays) -> object:
            if not self._lists_launches:
                return evaluate(passing.expression, names | arrays)
            from ._launches import launches_of

            value, text = launches_of(
                lambda: evaluate(passing.expression, names | arrays), self._framework.device
            )
            self._remark(call, "launches " + text)
            return value

        try:
            result = self._framework.run(call, work, arguments, _learned(call, passing))
        except Exception as error:
            doubted = passing.guessed & ~self._proven
            if form := doubted & ~Guess.LSE_FLAG:
                doubted = form
            elif not doubted or self.classify(error, call)[0] != _abi.REFUSED:
                raise
            self._guesses &= ~doubted
            try:
                return self._invoke(call, self._passing(call))
            except Exception:
                self._guesses |= doubted
            raise
        self._proven |= passing.guessed & ~Guess.SHARED_BIAS
        return arguments, *result

    def forward(self, call: _abi.Call) -> int:
        self._graphs.pop(bool(call.nested), None)
        binding, framework, passing = self._binding, self._framework, self._passing(call)
        if binding.unbound:
            self._remark(call, "parameters that keep their defaults: " + ", ".join(binding.unbound))
        if obstacle := passing.obstacle():
            raise Outcome(_abi.REFUSED, obstacle)
        arguments, result, pull_back = self._invoke(call, passing)
        if remark := getattr(binding.target.function, "attn_check_remark", ""):
            self._remark(call, remark)
        items, axes, size, reused = items_of(result), passing.axes.out, _size_of_out(call), False
        if binding.fills_out:
            out = arguments["out"]
        else:
            item = out_among(items)
            out, self._out_path = item.value, item.path
            items = [other for other in items if other is not item]
            place = checked_out(framework, out, shape_in(axes, size), axes)
            inputs = list(map(framework.describe, arguments.values()))
            reused = self._history.reuses_memory(framework.detached(out), place, inputs)
        results = {_abi.OUT: evaluate("x" + step_from(axes, size), {"x": framework.detached(out)})}
        if (lse := self._take_lse(call, passing, items, arguments)) is not None:
            results[_abi.LSE] = lse
        for output, array in results.items():
            self._deliver(call, output, array)
        if pull_back is not None:
            self._graphs[bool(call.nested)] = _Graph(
                out, results, pull_back, {name: x for name, x in arguments.items() if name in PARTS}
            )
        return _abi.OK_REUSED if reused else _abi.OK

    def _take_lse(
        self, call: _abi.Call, passing: Passing, items: list[Item], arguments: Arrays
    ) -> Array | None:
        """Finds it among the further results, unless the function fills it, and names the others."""
        framework = self._framework
        items = [item for item in items if framework.is_array(item.value)]
        given = {framework.describe(array).address for array in arguments.values()} if items else set()
        candidates = []
        for item in list(items):
            with contextlib.suppress(InputError):
                place = framework.describe(item.value)
                if 0 in place.shape or place.address in given:
                    items = [other for other in items if other is not item]
                elif place.device == framework.device:
                    candidates.append((item, place))
        lse = None if "lse" in arguments else lse_among(candidates, call, passing.axes.q)
        for item in items:
            if lse is None or item is not lse.item:
                self._remark(call, f"result{item.path} is not judged where it is no LSE beyond doubt")
        if Guess.LSE_FLAG not in self._guesses:
            self._remark(call, "the function refuses its flag for the LSE, so none is judged")
        self._lse_source = f"result{lse.item.path}{lse.step}" if lse else None
        if lse is None:
            return framework.lend(call.lse.contents) if "lse" in arguments else None
        q = SimpleNamespace(shape=call.q.contents.size[:])
        return evaluate("x" + lse.step, {"x": framework.detached(lse.item.value), "q": q})

    def _joined(self, gradients: Arrays, parts: Arrays) -> Arrays:
        """Those of a latent call's split tensors, side by side. A part that has none gets zeros."""
        xp = self._framework.xp
        for whole in {PARTS[name][0] for name in gradients if name in PARTS}:
            names = [name for name in PARTS if PARTS[name][0] == whole and name in parts]
            gradients[whole] = xp.concatenate(
                [gradients.pop(name) if name in gradients else xp.zeros_like(parts[name]) for name in names],
                -1,
            )
        return gradients

    def _gradients(self, call: _abi.Call, graph: _Graph) -> Arrays:
        """With four axes each."""
        passing, size, found = self._passing(call), _size_of_out(call), {}
        axes = passing.axes.out
        if "e" in axes:
            dout = evaluate("x" + step_to(axes, size), {"x": self._framework.lend(call.dout.contents)})
        else:
            dout = self._framework.lend(call.dout.contents, axes)
        for name, gradient in self._joined(graph.pull_back(graph.out, dout), graph.parts).items():
            for i, part in enumerate(
                fields := passing.views[name].fields if name in passing.views else (name,)
            ):
                axes = passing.axes.of(part)
                picked = f"[{':, ' * packed_axis(axes)}{i}]" if len(fields) > 1 else ""
                found[part] = evaluate(
                    "x" + picked + step_from(axes, getattr(call, part).contents.size), {"x": gradient}
                )
        return found

    def backward(self, call: _abi.Call) -> int:
        graph = self._graphs.pop(bool(call.nested), None)
        found = self._gradients(call, graph) if graph else {}
        if found.keys().isdisjoint(OPERANDS) and not (call.frozen and self._has_backward_when_thawed(call)):
            raise Outcome(_abi.NO_BACKWARD, "no gradient reaches q, k or v")
        for output, array in graph.results.items() if graph else ():
            self._deliver(call, output, array)
        for name, output in PARAMETERS.items():
            if wanted := getattr(call, output):
                summed = found[name].float().sum_to_size(wanted.contents.size[:]) if name in found else None
                self._deliver(call, OUTPUTS.index(output), summed)
        for name in _wanted(call):
            # None stands for zeros, which are right in so small a call.
            if name not in found and (call.kv_len <= 1 or call.batch * call.q_len == 0):
                found[name] = self._framework.filled(tuple(getattr(call, name).contents.size), 0, "float32")
            self._deliver(call, _GRADIENTS[name], found.get(name))
        return _abi.OK

    def _has_backward_when_thawed(self, call: _abi.Call) -> bool:
        """A function may look at just one input to decide whether it needs a graph."""
        thawed = _abi.Call.from_buffer_copy(call)
        thawed.frozen = 0
        self.forward(thawed)
        return bool(self._graphs.pop(bool(call.nested)).out.requires_grad)

    def write_source(self, call: _abi.Call) -> int:
        passing = self._passing(call)
        if "defaults[" in passing.expression:
            _abi.write_message(call.message, call.message_size, "a default of the function has no source")
            return _abi.REFUSED
        source = source_of(self._binding, passing, call, self._framework, self._out_path, self._lse_source)
        _abi.write_message(call.message, call.message_size, source)
        return _abi.OK
