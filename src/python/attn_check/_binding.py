"""Turns a call into Python source. The source that is run is also the source that a bug report shows."""

import enum
import math
import sys
from dataclasses import dataclass
from inspect import Parameter

from . import _abi
from ._abi import Feature, Needs
from ._library import InputError
from ._parameters import leading_tensors, meaning_of, packed_axis, parameters_of, takes_any_keyword
from ._shapes import Layouts
from ._tables import CALL_FIELDS, FUNCTIONS, INPUTS, OPTIONS, PARAMETERS
from ._target import Target, literal_of

_BITS = {rule.tensor or name: Feature(rule.feature) for name, rule in OPTIONS.items()}
_BITS |= {name: _BITS[name] | _BITS[gradient] for name, gradient in PARAMETERS.items()}
# Each set of parameters, if all are there, declares the features beside it.
_DECLARATIONS = _BITS | {
    "window_left window_right": Feature.WINDOW,
    "attn_mask": _BITS["bias"] | Feature.BOOL_MASK,
    "mask": Feature.BOOL_MASK,
    "block_mask": _BITS["mask_mod"],
    "cu_seqlens": Feature.VARLEN,
    "cu_seqlens_q cu_seqlens_k": Feature.VARLEN,
    "seqused_k": Feature.SEQUSED,
    "seqused_k block_table": Feature.PAGED,
    "out lse": Feature.WRITES_LSE,
}
_TENSORS = ("q", "k", "v", "qkv", "kv")
_FLEX = "__import__('torch.nn.attention.flex_attention', fromlist=['_'])"
# For a function that must be given one.
_NO_CHANGE = {"mask_mod": "lambda b, h, q, k: q >= 0", "score_mod": "lambda score, b, h, q, k: score"}
_WAYS_OF_CALLING = Feature.INTERLEAVED | Feature.GRAD_MODES | Feature.SAME_OBJECTS


class Guess(enum.Flag):
    """What a signature suggests, and a function may still not take."""

    LSE_FLAG = enum.auto()  # Its flag for the LSE can be set.
    NONE_FOR_A_SIDE = enum.auto()  # Where the whole window defaults to None, so does one open side.
    SHARED_BIAS = enum.auto()  # A bias that is shared and learned may have a batch or head axis of size 1.


@dataclass
class _Argument:
    name: str
    meaning: str | None = None  # A tensor or an option of the call, or else
    constant: str = ""  # the source of a constant.
    keyword: bool = False
    default: object = Parameter.empty

    def defaults_to_open_sides(self) -> bool:
        return isinstance(self.default, tuple | list) and list(self.default) == [None, None]


def _is_ambiguous(meaning: str, default: object) -> bool:
    """Libraries count a window's one width in different ways, and a size that is preset may be a tile's."""
    if meaning == "window":
        return isinstance(default, int)
    is_count = any(name == meaning and kind in ("int64", "optional") for _, name, kind in CALL_FIELDS)
    return is_count and meaning in OPTIONS and isinstance(default, int) and default > 0


def _from_words(words: list[str], constants: dict[str, str]) -> list[_Argument]:
    arguments = []
    for word in words:
        meaning = word if word in _TENSORS else meaning_of(word)
        if word in constants:
            arguments.append(_Argument(word, constant=constants.pop(word)))
        elif meaning:
            arguments.append(_Argument(word, meaning))
        elif literal := literal_of(word):
            arguments.append(_Argument(word, constant=literal))
        else:
            raise InputError(f"--call: '{word}' is no tensor, option or literal; pass --arg {word}=VALUE")
    if {letter for word in words if word in _TENSORS for letter in word} != set("qkv"):
        raise InputError(f"--call must name q, k and v, apart or packed, but is '{','.join(words)}'")
    return arguments


def _lse_request(target: Target) -> str | None:
    """The source of the object by which PyTorch's newer functions are asked for their LSE."""
    home = getattr(target.function, "__module__", "")
    if hasattr(sys.modules.get(home), "AuxRequest"):
        return f"__import__({home!r}, fromlist=['AuxRequest']).AuxRequest(lse=True)"
    return None


def _from_signature(
    target: Target, parameters: list[Parameter], constants: dict[str, str]
) -> list[_Argument]:
    tensors = leading_tensors([parameter.name for parameter in parameters])
    if len(parameters) < len(tensors):
        raise InputError(f"{target.name} has too few parameters for q, k and v; describe them with --call")
    arguments = [
        _Argument(parameter.name, tensor, keyword=parameter.kind == Parameter.KEYWORD_ONLY)
        for parameter, tensor in zip(parameters, tensors, strict=False)
    ]
    for parameter in parameters[len(tensors) :]:
        name, default = parameter.name, parameter.default
        argument = _Argument(name, keyword=parameter.kind != Parameter.POSITIONAL_ONLY, default=default)
        meaning = meaning_of(name)
        if name in constants:
            argument.constant = constants.pop(name)
        elif meaning and not _is_ambiguous(meaning, default):
            argument.meaning = meaning
        elif name == "return_aux" and "return_lse" not in constants and (request := _lse_request(target)):
            argument.meaning, argument.constant = "return_lse", request
        elif default is Parameter.empty:
            raise InputError(
                f"{target.name} needs a value for its parameter '{name}'; pass --arg {name}=VALUE"
            )
        elif argument.keyword:
            continue
        else:
            argument.constant = f"defaults[{name!r}]" if literal_of(repr(default)) is None else repr(default)
        arguments.append(argument)
    if constants and not takes_any_keyword(target.function):
        raise InputError(f"--arg: {target.name} has no parameter '{next(iter(constants))}'")
    return arguments


class Binding:
    """How one Python function is called, and which features it has."""

    def __init__(self, target: Target, layout: str, words: str, constants: dict[str, str]) -> None:
        self.target = target
        parameters = parameters_of(target.function)
        stated = set(constants)
        self.defaults = {parameter.name: parameter.default for parameter in parameters}
        self.guessed = not words and not parameters
        if words or self.guessed:
            self._arguments = _from_words([word.strip() for word in (words or "q,k,v").split(",")], constants)
        else:
            self._arguments = _from_signature(target, parameters, constants)
        self._arguments += [_Argument(name, constant=text, keyword=True) for name, text in constants.items()]

        stated |= {argument.name for argument in self._arguments if argument.meaning}
        self.unbound = [] if words else [name for name in self.defaults if name not in stated]
        # One flag is enough, and a function may forbid two.
        for flag in [argument for argument in self._arguments if argument.meaning == "return_lse"][:-1]:
            if flag.keyword and flag.default is not Parameter.empty:
                self._arguments.remove(flag)
        self.guesses = ~Guess(0)

        self.meanings = {argument.meaning for argument in self._arguments}
        required = {argument.meaning for argument in self._arguments if argument.default is Parameter.empty}
        self.features = _WAYS_OF_CALLING | (Feature(0) if "qkv" in self.meanings else Feature.GROUPED_HEADS)
        for names, features in _DECLARATIONS.items():
            self.features |= features if self.meanings.issuperset(names.split()) else Feature(0)
        self.fills_out = "out" in self.meanings
        self.features |= Feature(0) if self.fills_out else Feature.OWN_OUTPUTS
        self.takes_fp8 = self.meanings.issuperset(("q_descale", "k_descale", "v_descale"))

        has_offsets = Feature.VARLEN in self.features
        only_packed = has_offsets and not required.isdisjoint(("cu_seqlens", "cu_seqlens_q"))
        self.layout = layout or ("thd" if only_packed else "bhsd")
        self.needs = Needs(0) if self.layout == "bhsd" else Needs.ROW_MAJOR_HEADS
        self.needs |= Needs.VARLEN if only_packed or (has_offsets and layout == "thd") else Needs(0)
        self.needs |= (
            Needs.PAGED if "block_table" in required and Feature.PAGED in self.features else Needs(0)
        )
        self.needs |= Needs(0) if self.meanings.isdisjoint(("qkv", "cu_seqlens")) else Needs.SAME_LENGTH

    def summary(self) -> str:
        """As "attend(q, k, v, causal=causal, block=64) on bshd tensors"."""
        words = [(f"{a.name}=" if a.keyword else "") + (a.meaning or a.constant) for a in self._arguments]
        return f"{self.target.name}({', '.join(words)}) on {self.layout} tensors"

    def layouts(self, call: _abi.Call) -> Layouts:
        return Layouts.of(
            self.layout, bool(call.cu_seqlens_q), bool(call.cu_seqlens_k), bool(call.block_table)
        )

    def obstacle(self, call: _abi.Call) -> str | None:
        """Why the call cannot be put to this function."""
        if self.layout == "thd" and not call.cu_seqlens_q and call.batch != 1:
            return "packed tokens without cu_seqlens hold one sequence"
        if "qkv" in self.meanings and call.heads != call.kv_heads:
            return "packed QKV has as many KV heads as query heads"
        return None

    def views(self, call: _abi.Call) -> dict[str, tuple[tuple[str, ...], str]]:
        """Each tensor that the function gets: the call's fields that it is made of, and its source.

        The source names them as they are in the call, with their four axes.
        """
        layouts, views = self.layouts(call), {}
        for text in (self._value(argument, call)[0] for argument in self._arguments if argument.meaning):
            name = text.partition("[")[0]
            if name in ("qkv", "kv"):
                parts = ", ".join(part + layouts.step(part) for part in name)
                views[name] = (tuple(name), f"torch.stack([{parts}], {packed_axis(layouts.of_tensor(name))})")
            elif name in (*INPUTS, "out", "lse"):
                views[name] = ((name,), name + layouts.step(name))
        return views

    def expression(self, call: _abi.Call) -> str:
        """The call of `function`, on the tensors that `views` names."""
        words = []
        for argument in self._arguments:
            text, off = self._value(argument, call) if argument.meaning else (argument.constant, False)
            if argument.keyword and off and (argument.default is None or repr(argument.default) == text):
                continue
            if off and argument.default is None:
                text = "None"
            words.append(f"{argument.name}={text}" if argument.keyword else text)
        return f"function({', '.join(words)})"

    def guesses_in(self, call: _abi.Call) -> Guess:
        """Those that shape this call."""
        used = Guess(0)
        # Inference goes without the flag, so that the path without it is tried too.
        if "return_lse" in self.meanings and "lse" not in self.meanings and not call.grad_mode:
            used |= Guess.LSE_FLAG
        if self._window(call).count(-1) == 1 and any(
            argument.meaning == "window" and argument.default is None for argument in self._arguments
        ):
            used |= Guess.NONE_FOR_A_SIDE
        if call.dbias and call.dbias.contents.size[:2] != call.bias.contents.size[:2]:
            used |= Guess.SHARED_BIAS
        return used & self.guesses

    def unvouched_types(self, call: _abi.Call) -> set[str]:
        """The names of the types that we pass where no default says that the function takes them."""
        types = set()
        for argument in self._arguments:
            if argument.meaning and self._value(argument, call)[0] == "None" and argument.default is not None:
                types.add("NoneType")
            if argument.meaning == "window" and not isinstance(argument.default, tuple):
                types.add("tuple")
        return types

    def _window(self, call: _abi.Call) -> tuple[int, int]:
        return call.window_left, 0 if call.causal and "causal" not in self.meanings else call.window_right

    def _value(self, argument: _Argument, call: _abi.Call) -> tuple[str, bool]:
        """The source of a value, and whether it leaves its option off."""
        meaning = argument.meaning or ""
        if meaning in (*_TENSORS, "out", "lse"):
            return meaning, False
        if meaning == "return_lse":
            wanted = "lse" in self.meanings or Guess.LSE_FLAG in self.guesses_in(call)
            return (argument.constant or "True", False) if wanted else ("False", True)

        if meaning in ("bias", "attn_mask", "mask"):
            is_boolean = bool(call.bias) and _abi.DTYPES[call.bias.contents.dtype] == "bool"
            takers = ("mask", "attn_mask", "bias") if is_boolean else ("bias", "attn_mask", "mask")
            takes_it = call.bias and meaning == next(name for name in takers if name in self.meanings)
            if takes_it and Guess.SHARED_BIAS in self.guesses_in(call):
                return "bias[:{}, :{}]".format(*call.dbias.contents.size), False
            return ("bias", False) if takes_it else ("None", True)
        if meaning == "block_mask" and call.mask_mod:
            sizes = f"{call.batch}, {call.heads}, {call.q_len}, {call.kv_len}"
            return f"{_FLEX}.create_block_mask(mask_mod, {sizes}, {('cpu', 'cuda')[call.device]!r})", False
        if meaning in (*FUNCTIONS, "block_mask"):
            absent = _NO_CHANGE.get(meaning, "None") if argument.default is Parameter.empty else "None"
            return (meaning, False) if getattr(call, meaning, None) else (absent, True)
        field = "cu_seqlens_q" if meaning == "cu_seqlens" else meaning
        if field in INPUTS:
            return (field, False) if getattr(call, field) else ("None", True)

        left, right = window = self._window(call)
        if meaning == "window" and (
            argument.defaults_to_open_sides() or Guess.NONE_FOR_A_SIDE in self.guesses_in(call)
        ):
            return repr(tuple(None if side < 0 else side for side in window)), window == (-1, -1)
        if meaning == "diagonal":
            aligned = call.kv_len - call.q_len if call.align else 0
            absent = repr(aligned if argument.default is Parameter.empty else argument.default)
            return (repr(call.diagonal[0]), False) if call.diagonal else (absent, True)
        value, off = {
            "causal": (bool(call.causal), False),
            "scale": (call.scale, 1 / math.sqrt(call.head_dim)),
            "window": (window, (-1, -1)),
            "window_left": (left, -1),
            "window_right": (right, -1),
            "enable_gqa": (call.heads != call.kv_heads, False),
            "max_seqlen": (call.q_len, None if call.cu_seqlens_q else call.q_len),
            "max_seqlen_q": (call.q_len, None if call.cu_seqlens_q else call.q_len),
            "max_seqlen_k": (call.kv_len, None if call.cu_seqlens_q else call.kv_len),
        }.get(meaning) or (getattr(call, meaning), 0)
        # None may stand for "decide for me", so causality is always stated.
        return repr(value), value == off and not (meaning == "causal" and argument.default is None)
