"""The two passes of a Python function: from a call of the plug-in header to its results."""

import contextlib
import ctypes
import functools
import sys
from dataclasses import dataclass
from types import CodeType

import torch

from . import _abi
from ._binding import Binding, Guess
from ._errors import CALL_SITE, Circumstances, Outcome, outcome_of
from ._functions import PassedFunctions
from ._loans import Loans
from ._lse import lse_among
from ._parameters import packed_axis
from ._results import History, Item, checked_out, items_of, out_among
from ._source import seed_of, source_of
from ._tables import OUTPUTS, PARAMETERS
from ._tensors import to_bhsd, view_of

_GRAD_MODES = (contextlib.nullcontext, torch.no_grad, torch.inference_mode)
_GRADIENTS = {"q": _abi.DQ, "k": _abi.DK, "v": _abi.DV}


@functools.lru_cache(maxsize=64)
def _compiled(expression: str) -> CodeType:
    return compile(expression, CALL_SITE, "eval")


def _lift_recompile_limit() -> None:
    """Past its limit of eight shapes, torch.compile quietly runs the uncompiled function instead."""
    if config := sys.modules.get("torch._dynamo.config"):
        for name in ("recompile_limit", "accumulated_recompile_limit"):
            setattr(config, name, 2**30)


@dataclass
class _Graph:
    """What a backward call needs of its forward call."""

    results: dict[int, torch.Tensor]  # With four axes each.
    leaves: dict[str, torch.Tensor]  # As the function got them: Q, K and V, apart or packed.
    parameters: dict[str, torch.Tensor]  # Other inputs whose gradients are wanted, with four axes each.


def _wanted(call: _abi.Call) -> list[str]:
    """Those of Q, K and V that get a gradient."""
    return [
        name for name, output in _GRADIENTS.items() if call.backward_follows and not call.frozen >> output & 1
    ]


def _learned(call: _abi.Call) -> list[str]:
    return [
        name for name, gradient in PARAMETERS.items() if call.backward_follows and getattr(call, gradient)
    ]


class Passes:
    def __init__(self, binding: Binding, device: torch.device) -> None:
        self._binding = binding
        self._device = device
        self.functions = PassedFunctions(device)
        self._history = History()
        self._loans = Loans(self._device)
        self._graphs: dict[bool, _Graph] = {}  # Of a call, and of one that is nested in it.
        self._proven = Guess(0)
        self._saw_inference = False
        self._out_path: str | None = None  # These two are of the latest call, for scripts.
        self._lse_source: str | None = None

    def holds(self, begin: int, size: int) -> bool:
        self._graphs.clear()
        return self._loans.holds(begin, size)

    def classify(self, error: BaseException, call: _abi.Call, backward: bool = False) -> tuple[int, str]:
        if isinstance(error, Outcome):
            return error.status, str(error)
        after_inference = self._saw_inference and call.grad_mode != _abi.INFERENCE
        outcome = outcome_of(
            error, Circumstances(backward, self._binding.unvouched_types(call), after_inference)
        )
        message = str(outcome)
        if isinstance(error, TypeError) and self._binding.guessed:
            message += "\nThe function has no signature; list its parameters with --call, as 'q,k,v,out'."
        return outcome.status, message

    def _deliver(self, call: _abi.Call, output: int, tensor: torch.Tensor | None) -> None:
        host = call.host.contents
        if status := host.deliver(
            host.self, output, None if tensor is None else ctypes.byref(view_of(tensor))
        ):
            raise Outcome(status)

    def _remark(self, call: _abi.Call, text: str) -> None:
        call.host.contents.remark(call.host.contents.self, text.encode(errors="replace"))

    def _reseed(self, call: _abi.Call) -> None:
        torch.default_generator.manual_seed(seed_of(call))
        if self._device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            torch.cuda.default_generators[self._device.index].manual_seed(seed_of(call))

    def _arguments(self, call: _abi.Call, fields: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The tensors as the function gets them. Q, K and V are leaves, so that they can serve many calls."""
        self._loans.begin_call(call)
        arguments = {}
        for name, (parts, source) in self._binding.views(call).items():
            if name in _learned(call):
                arguments[name] = eval(_compiled(source), {name: fields[name].requires_grad_()})
                continue
            tensor = eval(_compiled(source), {"torch": torch}, fields).detach()
            # A result that the function fills becomes a part of this call's graph.
            if call.series and not (name in ("out", "lse") and call.backward_follows):
                tensor = self._loans.share(name, tensor, [getattr(call, part).contents for part in parts])
            if parts[0] in _GRADIENTS:
                tensor.requires_grad_(any(part in _wanted(call) for part in parts))
            arguments[name] = tensor
        return arguments

    def _invoke(self, call: _abi.Call, arguments: dict[str, torch.Tensor]) -> object:
        """Gives up a guess of the binding's that has never worked, if the call works without it."""
        binding, target = self._binding, self._binding.target
        if isinstance(target.function, torch.nn.Module):
            target.function.train(call.dropout > 0)
        self._reseed(call)
        self._saw_inference |= call.grad_mode == _abi.INFERENCE
        _lift_recompile_limit()
        names = {
            "torch": torch,
            "module": target.module,
            "function": target.function,
            "defaults": binding.defaults,
            **self.functions.by_name,
        }
        try:
            with _GRAD_MODES[call.grad_mode]():
                result = eval(_compiled(binding.expression(call)), names, arguments)
        except Exception as error:
            doubted = binding.guesses_in(call) & ~self._proven
            if form := doubted & (Guess.NONE_FOR_A_SIDE | Guess.SHARED_BIAS):
                doubted = form
            elif not doubted or self.classify(error, call)[0] != _abi.REFUSED:
                raise
            binding.guesses &= ~doubted
            try:
                return self._invoke(call, arguments)
            except Exception:
                binding.guesses |= doubted
            raise
        self._proven |= binding.guesses_in(call) & ~Guess.SHARED_BIAS
        return result

    def forward(self, call: _abi.Call) -> int:
        self._graphs.pop(bool(call.nested), None)
        binding, layout = self._binding, self._binding.layouts(call).queries
        if binding.unbound:
            self._remark(call, "parameters that keep their defaults: " + ", ".join(binding.unbound))
        if obstacle := binding.obstacle(call):
            raise Outcome(_abi.REFUSED, obstacle)
        used = {part for parts, _ in binding.views(call).values() for part in parts}
        fields = {part: self._loans.lend(getattr(call, part).contents) for part in used}
        arguments = self._arguments(call, fields)
        items = items_of(self._invoke(call, arguments))

        results, reused = {}, False
        if binding.fills_out:
            results[_abi.OUT] = to_bhsd(arguments["out"], layout)
        else:
            out = out_among(items)
            self._out_path = out.path
            items = [item for item in items if item is not out]
            results[_abi.OUT] = checked_out(
                out.value, (*fields["q"].shape[:3], call.v_dim), layout, self._device
            )
            reused = self._history.reuses_memory(results[_abi.OUT], list(fields.values()))
        lse = self._take_lse(call, items, fields, arguments)
        results |= {} if lse is None else {_abi.LSE: lse}
        for output, tensor in results.items():
            self._deliver(call, output, tensor)
        if call.backward_follows and results[_abi.OUT].requires_grad:
            leaves = {
                name: x for name, x in arguments.items() if set(name) <= set(_GRADIENTS) and x.requires_grad
            }
            self._graphs[bool(call.nested)] = _Graph(
                results, leaves, {name: fields[name] for name in _learned(call)}
            )
        return _abi.OK_REUSED if reused else _abi.OK

    def _take_lse(
        self,
        call: _abi.Call,
        items: list[Item],
        fields: dict[str, torch.Tensor],
        arguments: dict[str, torch.Tensor],
    ) -> torch.Tensor | None:
        """Finds it among the further results, unless the function fills it, and names the others."""
        given = {tensor.data_ptr() for tensor in arguments.values()}
        tensors = [(item, item.value) for item in items if isinstance(item.value, torch.Tensor)]
        items = [item for item, x in tensors if x.is_nested or (x.numel() and x.data_ptr() not in given)]
        lse = (
            None
            if "lse" in fields
            else lse_among(items, call, self._binding.layouts(call).queries, self._device)
        )
        for item in items:
            if lse is None or item is not lse.item:
                self._remark(call, f"result{item.path} is not judged where it is no LSE beyond doubt")
        if Guess.LSE_FLAG not in self._binding.guesses:
            self._remark(call, "the function refuses its flag for the LSE, so none is judged")
        self._lse_source = f"result{lse.item.path}{lse.step}" if lse else None
        if lse is None:
            return fields.get("lse")
        shaped: torch.Tensor = eval(_compiled("lse" + lse.step), {"lse": lse.item.value, "q": fields["q"]})
        return shaped

    def backward(self, call: _abi.Call) -> int:
        graph = self._graphs.pop(bool(call.nested), None)
        found: dict[str, torch.Tensor] = {}
        if graph is not None:
            dout = self._loans.lend(call.dout.contents)
            leaves = graph.leaves | graph.parameters
            gradients = torch.autograd.grad(
                graph.results[_abi.OUT], list(leaves.values()), dout, allow_unused=True
            )
            for name, gradient in zip(leaves, gradients, strict=True):
                if name in PARAMETERS:
                    size = getattr(call, PARAMETERS[name]).contents.size[:]
                    summed = None if gradient is None else gradient.float().sum_to_size(size)
                    self._deliver(call, OUTPUTS.index(PARAMETERS[name]), summed)
                elif gradient is not None:
                    layout = self._binding.layouts(call).of_tensor(name)
                    parts = gradient.unbind(packed_axis(layout)) if len(name) > 1 else (gradient,)
                    found |= {part: to_bhsd(x, layout) for part, x in zip(name, parts, strict=True)}
            for output, tensor in graph.results.items():
                self._deliver(call, output, tensor)
        if not found and not (call.frozen and self._has_backward_when_thawed(call)):
            raise Outcome(
                _abi.NO_BACKWARD, "no gradient reaches q, k or v" if graph else "the result has no grad_fn"
            )
        for name in _wanted(call):
            # None stands for zeros, which are right in so small a call.
            if name not in found and (call.kv_len <= 1 or call.batch * call.q_len == 0):
                found[name] = torch.zeros(getattr(call, name).contents.size[:], device=self._device)
            self._deliver(call, _GRADIENTS[name], found.get(name))
        return _abi.OK

    def _has_backward_when_thawed(self, call: _abi.Call) -> bool:
        """A function may look at just one input to decide whether it needs a graph."""
        thawed = _abi.Call.from_buffer_copy(call)
        thawed.frozen = 0
        self.forward(thawed)
        return self._graphs.pop(bool(call.nested), None) is not None

    def write_source(self, call: _abi.Call) -> int:
        if "defaults[" in self._binding.expression(call):
            _abi.write_message(call.message, call.message_size, "a default of the function has no source")
            return _abi.REFUSED
        source = source_of(self._binding, call, self._out_path, self._lse_source)
        _abi.write_message(call.message, call.message_size, source)
        return _abi.OK
