"""A Python function as an ordinary kernel table."""

import ctypes
import dataclasses
from collections.abc import Callable
from typing import Any

from . import _abi
from ._adapter import Declaration
from ._binding import Binding
from ._compiling import CompileWatch
from ._framework import Framework
from ._libraries import declaration_for
from ._library import Inconclusive, InputError
from ._parameters import meaning_of, parameters_of
from ._passes import Passes
from ._tables import FORMATS
from ._target import Target, constants_of, load_target

_VARLEN = "py:torch.nn.attention.varlen:varlen_attn"


def _mapped(target: Target, request: dict[str, Any]) -> dict[str, str]:
    """The meaning that --map gives to each parameter that it names."""
    parameters, names = [parameter.name for parameter in parameters_of(target.function)], {}
    for ours, theirs in request["names"].items():
        name, meaning = (ours, "") if theirs.lower() == "none" else (theirs, meaning_of(ours))
        if name in parameters and meaning is not None:
            names[name] = meaning
        elif not request["shares_names"]:
            cause = (
                f"'{ours}' is no tensor or option"
                if meaning is None
                else f"{target.name} has no parameter '{name}'"
            )
            raise InputError(f"--map {ours}={theirs}: {cause}")
    return names


def bind_kernel(request: dict[str, Any], device: str) -> Binding:
    if request["kernel"] == "torch:varlen":
        return _bind_varlen(device)
    constants = constants_of(request["args"])
    if request["task"]:
        from ._tasks import target_of

        target = target_of(request["task"], request["kernel"], device)
    else:
        target = load_target(request["kernel"], constants, device)
    declared = declaration_for(target.place, target.name, target.function)
    axes = request["axes"] or declared.axes
    requires = " ".join([declared.requires, *request["requirements"]])
    names = {**declared.names, **_mapped(target, request)}
    declared = dataclasses.replace(
        declared, axes=axes, requires=requires, names=names, latent=request["latent"]
    )
    binding = Binding(target, declared, request["layout"], request["call"], constants)
    binding.settle_descales(request["scaled"])
    return binding


def _bind_varlen(device: str) -> Binding:
    if device == "cpu":
        raise Inconclusive("torch:varlen runs only on a GPU")
    try:
        target = load_target(_VARLEN, {}, device)
    except InputError:
        raise Inconclusive("this PyTorch has no varlen_attn") from None
    target.setup = ["import torch.nn.attention.varlen as module", "function = module.varlen_attn"]
    # Where it has no flag for causality, it takes a window that ends at the diagonal.
    declared = Declaration("thd", "same-dims", conventions="CAUSAL BOTTOM_RIGHT")
    return Binding(target, declared, "", "", {"return_aux": "module.AuxRequest(lse=True)"})


class PythonKernel:
    def __init__(
        self, binding: Binding, framework: Framework, after_pass: Callable[[], None], lists_launches: bool
    ) -> None:
        self._binding, self._framework = binding, framework
        self._after_pass = after_pass
        self._summary = (binding.summary() + framework.remark).encode(errors="replace")
        self._watch = CompileWatch()
        self._passes = Passes(binding, framework, lists_launches)
        self.table = _abi.Kernel(
            struct_size=ctypes.sizeof(_abi.Kernel),
            describe=_abi.Describe(lambda _, info: self._describe(info.contents)),
            forward=_abi.Pass(lambda _, call: self._run(self._passes.forward, call.contents)),
            backward=_abi.Pass(lambda _, call: self._run(self._passes.backward, call.contents)),
            python_source=_abi.Pass(lambda _, call: self._passes.write_source(call.contents)),
            holds=_abi.Holds(lambda _, begin, size: self._passes.holds(begin, size)),
        )

    def _describe(self, info: _abi.Info) -> None:
        binding, framework = self._binding, self._framework
        dtypes = set(framework.dtypes).intersection(binding.declared.dtypes or framework.dtypes)
        info.summary = self._summary
        info.devices = sum(1 << ("cpu", "cuda").index(kind) for kind in framework.runs_on)
        info.dtypes = sum(
            1 << i
            for i, row in enumerate(FORMATS)
            if row["is_operand"] and row["name"] in dtypes and (binding.takes_fp8 or not row["is_scaled"])
        )
        info.features = int(binding.features) & ~framework.lacks
        info.needs = binding.needs

    def _run(self, work: Callable[[_abi.Call], int], call: _abi.Call, may_guard: bool = True) -> int:
        guarded = may_guard and bool(call.host.contents.wants_allocations)
        try:
            self._passes.functions.prepare(call)  # They outlive the call, so their memory is not guarded.
            with self._watch.during(call.host.contents), self._framework.during(call, guarded):
                return work(call)
        except BaseException as error:
            # A function that asks for the caching allocator's statistics cannot run without it.
            if guarded and "CUDAPluggableAllocator does not" in str(error):
                return self._run(work, call, may_guard=False)
            status, message = self._passes.classify(error, call, backward=work == self._passes.backward)
        finally:
            self._after_pass()
        if message:
            _abi.write_message(call.message, call.message_size, message)
        return status
