"""Reads a function's signature: what each parameter gets, and which calls the function takes."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from inspect import Parameter

from ._abi import Feature, Needs
from ._adapter import Declaration
from ._axes import Axes
from ._library import InputError
from ._parameters import (
    DERIVED,
    OPERANDS,
    PARTS,
    leading_tensors,
    meaning_of,
    parameters_of,
    takes_any_keyword,
)
from ._tables import CALL_FIELDS, OPTIONS, PARAMETERS
from ._target import Target, literal_of

_BITS = {rule.tensor or name: Feature(rule.feature) for name, rule in OPTIONS.items()}
_BITS |= {name: _BITS[name] | _BITS[gradient] for name, gradient in PARAMETERS.items()}
# Each set of parameters, if all are there, declares the features beside it.
_DECLARATIONS = _BITS | {
    "window_left": Feature.WINDOW,
    "window_width": Feature.WINDOW,
    "attn_mask": _BITS["bias"] | Feature.BOOL_MASK,
    "mask": Feature.BIAS | Feature.BOOL_MASK,
    "block_mask": _BITS["mask_mod"],
    "cu_seqlens": Feature.VARLEN,
    "cu_seqlens_q cu_seqlens_k": Feature.VARLEN,
    "cu_seqlens_q seqused_k": Feature.VARLEN,
    "cu_seqlens_q kv_indices": Feature.VARLEN,
    "seqused_k": Feature.SEQUSED,
    "seqused_k block_table": Feature.PAGED,
    "kv_indptr kv_indices": Feature.PAGED,
    "indices": Feature.PAGED,
    "k_descale v_descale": _BITS["kv_dtype"],
    "k_scale v_scale": _BITS["kv_dtype"],
    "k_scale latent": _BITS["kv_dtype"],
    "k_new seqused_k": _BITS["append"],
    "k_new slot_mapping": _BITS["append"],
    "block_indices": _BITS["mask_mod"],
    "out lse": Feature.WRITES_LSE,
}
_DENSE_AXES = (
    *("bhsd", "bshd", "bhsd,bhsd,bshd", "bshd,bshd,bhsd", "bhsd,bhsd,bse", "bshd,bshd,bse", "sbhd"),
    *("shd", "hsd", "shd,hsd", "bhd,bshd", "bhd,bhsd", "hd,shd"),
)
_USUAL_BLOCK = 64
_TEMPLATE = """
An adapter can make any call. Start from this one, and pass it as the kernel:

@attn_check.kernel(takes="{takes}")
def adapter(call):
    return {name}({arguments})"""


@dataclass
class Argument:
    name: str
    meaning: str | None = None  # A tensor or an option of the call, or else
    constant: str = ""  # the source of a constant.
    keyword: bool = False
    default: object = Parameter.empty
    annotation: str = ""

    @property
    def is_required(self) -> bool:
        return self.default is Parameter.empty


def _meaning_for(parameter: Parameter) -> str | None:
    """Libraries count a window's one width in different ways, and a size that is preset may be a tile's."""
    meaning, default = meaning_of(parameter.name), parameter.default
    if meaning == "window_width" and isinstance(default, tuple | list):
        return "window"
    if meaning == "window" and (isinstance(default, int) or parameter.annotation in (int, "int")):
        return None
    if meaning in ("indices", "block_indices") and default is not Parameter.empty:
        return None  # It selects another kernel than the call without it.
    is_count = meaning != "latent" and any(
        name == meaning and kind in ("int64", "optional") for _, name, kind in CALL_FIELDS
    )
    if is_count and meaning in OPTIONS and isinstance(default, int) and default > 0:
        return None
    return None if meaning in DERIVED and default is not Parameter.empty else meaning


def _operands_in(meanings: Iterable[str | None]) -> set[str]:
    wholes = (PARTS[x][0] if x in PARTS else x for x in meanings)
    return {letter for x in wholes if x in OPERANDS for letter in x}


def _wanted_operands(meanings: set[str | None], declared: Declaration) -> str:
    is_latent = declared.latent or not meanings.isdisjoint(("latent", "ckv"))
    return "qk" if is_latent and "v" not in meanings else "qkv"


def _from_words(words: list[str], constants: dict[str, str], declared: Declaration) -> list[Argument]:
    arguments = []
    for word in words:
        if word in constants:
            arguments.append(Argument(word, constant=constants.pop(word)))
        elif meaning := meaning_of(word):
            arguments.append(Argument(word, meaning))
        elif literal := literal_of(word):
            arguments.append(Argument(word, constant=literal))
        else:
            raise InputError(f"--call: '{word}' is no tensor, option or literal; pass --arg {word}=VALUE")
    meanings = {x.meaning for x in arguments}
    if _operands_in(meanings) != set(_wanted_operands(meanings, declared)):
        raise InputError(f"--call must name q, k and v, apart or packed, but is '{','.join(words)}'")
    return arguments


def _lse_request(target: Target) -> str | None:
    """The source of the object by which PyTorch's newer functions are asked for their LSE."""
    home = getattr(target.function, "__module__", "")
    if hasattr(sys.modules.get(home), "AuxRequest"):
        return f"__import__({home!r}, fromlist=['AuxRequest']).AuxRequest(lse=True)"
    return None


def _is_cache(name: str) -> bool:
    return "cache" in name or "buffer" in name


def _tell_apart(meanings: dict[str, str | None]) -> None:
    """Names whose meaning depends on the others: K beside a cache is new, and counts need their lists."""
    cached = {meaning for name, meaning in meanings.items() if _is_cache(name)}
    present = set(meanings.values())
    for name, meaning in meanings.items():
        if meaning in ("k", "v") and meaning in cached and not _is_cache(name):
            meanings[name] = f"{meaning}_new"
        if meaning == "kv_indices" and "block_counts" in present and "kv_indptr" not in present:
            meanings[name] = "block_indices"
        if meaning == "block_counts" and present.isdisjoint(("block_indices", "kv_indices")):
            meanings[name] = None


def _meanings(target: Target, parameters: list[Parameter], declared: Declaration) -> dict[str, str | None]:
    """Q, K and V go by their names where all have one, and else by position. A meaning is given once."""
    stated = declared.names
    meanings = {p.name: stated[p.name] or None if p.name in stated else _meaning_for(p) for p in parameters}
    _tell_apart(meanings)
    if (wanted := _wanted_operands(set(meanings.values()), declared)) == "qk":
        meanings = {name: "k" if meaning == "kv" else meaning for name, meaning in meanings.items()}
    if _operands_in(meanings.values()) != set(wanted):
        names = [name for name, meaning in meanings.items() if meaning != "module"]
        operands = leading_tensors(names)[: len(wanted)]
        if len(names) < len(operands):
            raise InputError(
                f"{target.name} has too few parameters for q, k and v; describe them with --call"
            )
        meanings |= dict(zip(names, operands, strict=False))
    taken: set[str] = set()
    for name in sorted(meanings, key=lambda name: name not in stated):
        if (meaning := meanings[name]) in OPERANDS and not taken.isdisjoint(meaning):
            meanings[name] = None
        taken.update(meaning if meaning in OPERANDS else "")
    return meanings


def _failure(target: Target, arguments: list[Argument], missing: list[str]) -> InputError:
    used = [x for x in arguments if x.meaning or x.name in missing]
    words = [f"{x.name}=" * x.keyword + (f"call.{x.meaning}" if x.meaning else "...") for x in used]
    takes = " ".join(x.meaning for x in used if x.meaning and x.meaning not in (*OPERANDS, "scale"))
    return InputError(
        f"{target.name} needs a value for its parameter '{missing[0]}'; pass --arg {missing[0]}=VALUE for a "
        f"constant, or name its meaning as in --map scale={missing[0]}."
        + _TEMPLATE.format(takes=takes, name=target.name, arguments=", ".join(words))
    )


def _from_signature(
    target: Target, parameters: list[Parameter], constants: dict[str, str], declared: Declaration
) -> list[Argument]:
    meanings = _meanings(target, parameters, declared)
    optional = {meanings[p.name] for p in parameters if p.default is not p.empty}
    makes_results = "return_lse" in meanings.values() and "out" in optional
    arguments, missing, by_position = [], [], True
    for parameter in parameters:
        name, default, meaning = parameter.name, parameter.default, meanings[parameter.name]
        by_position &= meaning in (*OPERANDS, *PARTS, "module") and parameter.kind != Parameter.KEYWORD_ONLY
        keyword = not by_position and parameter.kind != Parameter.POSITIONAL_ONLY
        argument = Argument(name, keyword=keyword, default=default)
        argument.annotation = "" if parameter.annotation is Parameter.empty else str(parameter.annotation)
        if name in constants or name in declared.constants:
            argument.constant = constants.pop(name, "") or declared.constants[name]
        elif name in declared.arrays:
            argument.meaning = "array"
        elif name in declared.modes:
            argument.meaning = "mode"
        # An LSE that the function makes has its own order of axes.
        elif meaning and not (meaning == "lse" and makes_results and not argument.is_required):
            argument.meaning = meaning
        elif name == "return_aux" and "return_lse" not in constants and (request := _lse_request(target)):
            argument.meaning, argument.constant = "return_lse", request
        elif argument.is_required:
            missing.append(name)
        elif argument.keyword:
            continue
        else:
            argument.constant = f"defaults[{name!r}]" if literal_of(repr(default)) is None else repr(default)
        arguments.append(argument)
    if missing:
        raise _failure(target, arguments, missing)
    if constants and not takes_any_keyword(target.function):
        raise InputError(f"--arg: {target.name} has no parameter '{next(iter(constants))}'")
    return arguments


class Binding:
    """How one Python function is called, and which features it has."""

    axes: Axes
    choices: list[Axes]
    requires: list[str]

    def __init__(
        self, target: Target, declared: Declaration, layout: str, words: str, constants: dict[str, str]
    ) -> None:
        self.target, self.declared = target, declared
        parameters = parameters_of(target.function)
        stated = {*constants, *declared.constants}
        self.defaults = {parameter.name: parameter.default for parameter in parameters}
        self.lacks_signature = not words and not parameters
        if words or self.lacks_signature:
            self.arguments = _from_words(
                [word.strip() for word in (words or "q,k,v").split(",")], constants, declared
            )
        else:
            self.arguments = _from_signature(target, parameters, constants, declared)
        self.arguments += [Argument(name, constant=text, keyword=True) for name, text in constants.items()]

        stated |= {argument.name for argument in self.arguments if argument.meaning}
        self.unbound = [] if words else [name for name in self.defaults if name not in stated]
        # One flag is enough, and a function may forbid two.
        for flag in [argument for argument in self.arguments if argument.meaning == "return_lse"][:-1]:
            if flag.keyword and not flag.is_required:
                self.arguments.remove(flag)
        self.takes_fp8 = False
        self._settle(layout)
        keys = next((argument.name for argument in self.arguments if argument.meaning == "k"), "")
        if "indices" in self.meanings and set("bs") <= set(self.axes.q) and not _is_cache(keys):
            self._list_each_query(layout)
        elif "block_indices" in self.meanings:
            self._state_blocks()

    def _settle(self, layout: str) -> None:
        self.meanings = {argument.meaning for argument in self.arguments}
        self.required = {argument.meaning for argument in self.arguments if argument.is_required}
        self.fills_out = "out" in self.meanings
        self.is_latent = "v" not in _operands_in(self.meanings)
        self._find_features()
        self._find_needs(layout)

    def _list_each_query(self, layout: str) -> None:
        """With axes of rows and no cache, the lists name keys of the query's own batch entry."""
        renamed = {"indices": "block_indices", "topk_length": "block_counts"}
        for argument in self.arguments:
            argument.meaning = renamed.get(argument.meaning or "", argument.meaning)
        choices, self.declared = self.choices, replace(self.declared, axes=str(self.axes))
        self._settle(layout)
        self.choices, self.requires = choices, ["list-rows=1", "list-keys=1", *self.requires]

    def _state_blocks(self) -> None:
        """What --requires says goes before these."""
        size = next(
            (x.constant for x in self.arguments if x.name == "block_size"), self.defaults.get("block_size")
        )
        keys = int(str(size)) if str(size).isdigit() else _USUAL_BLOCK
        is_per_query = any(
            x.meaning == "block_indices" and x.name.startswith("block_") for x in self.arguments
        )
        self.requires = [f"list-rows={1 if is_per_query else keys}", f"list-keys={keys}", *self.requires]

    def stated(self, limit: str) -> int:
        """The N of --requires limit=N, or 0."""
        return next(
            (int(x.partition("=")[2]) for x in reversed(self.requires) if x.startswith(limit + "=")), 0
        )

    def settle_descales(self, is_asked_for_fp8: bool) -> None:
        """Any function of tensors can be given fp8, so one without factors gets it only on request."""

        def has(operands: str, kind: str) -> bool:
            return self.meanings.issuperset(name + kind for name in operands)

        self.takes_fp8 = has("qkv", "_descale") or has("qkv", "_scale") or is_asked_for_fp8
        operands = "qkv" if self.takes_fp8 else "kv"
        if not has(operands, "_descale"):
            self.requires.append("one-descale" if has(operands, "_scale") else "no-descales")

    def _find_features(self) -> None:
        self.features = Feature.INTERLEAVED | Feature.GRAD_MODES | Feature.SAME_OBJECTS
        self.features |= Feature(0) if "qkv" in self.meanings else Feature.GROUPED_HEADS
        self.features |= Feature(0) if self.fills_out else Feature.OWN_OUTPUTS
        for names, features in _DECLARATIONS.items():
            self.features |= features if self.meanings.issuperset(names.split()) else Feature(0)
        for name in self.declared.conventions.split():
            self.features |= Feature[name]
        self.guessed = Feature.V_DIM if "v" in self.meanings else Feature(0)
        if "mask" in self.meanings and self.meanings.isdisjoint(("bias", "attn_mask")):
            self.guessed |= Feature.BIAS | Feature.BOOL_MASK
        self.features |= self.guessed | (Feature.V_DIM if self.is_latent else Feature(0))
        self.guessed |= self.features & _BITS["alibi_slopes"]
        if not self.meanings.isdisjoint(("q_descale", "q_scale")):
            self.guessed |= self.features & _BITS["kv_dtype"]

    def _find_needs(self, layout: str) -> None:
        has_offsets = Feature.VARLEN in self.features
        only_packed = has_offsets and not self.required.isdisjoint(("cu_seqlens", "cu_seqlens_q"))
        only_paged = Feature.PAGED in self.features and not self.required.isdisjoint(
            ("block_table", "kv_indices", "indices")
        )
        has_slots = "kv_indices" in self.meanings and "last_page_len" not in self.meanings
        self.choices = self._axes_to_try(only_packed, only_paged, has_slots, layout)
        self.axes = self.choices[0]
        self.requires = self.declared.requires.replace(",", " ").split() + ["max-page=1"] * has_slots

        is_packed = only_packed or (has_offsets and self.axes.q == "shd")
        order = self.axes.q.replace("e", "hd") if "s" in self.axes.q else self.axes.kv
        self.needs = Needs.ROW_MAJOR_HEADS if order.find("s") < order.find("h") else Needs(0)
        self.needs |= Needs.VARLEN if is_packed else Needs(0)
        self.needs |= Needs.PAGED if only_paged else Needs(0)
        self.needs |= Needs(0) if self.meanings.isdisjoint(("qkv", "cu_seqlens")) else Needs.SAME_LENGTH
        self.requires += ["max-batch=1"] * ("b" not in self.axes.q and not is_packed)
        self.requires += ["max-queries=1"] * ("s" not in self.axes.q or "indices" in self.meanings)
        self.requires += ["max-kv-heads=1"] * (self.is_latent or set(self.axes.kv).isdisjoint("he"))
        self.needs |= Needs.SLOT_LISTS if "indices" in self.required else Needs(0)
        self.needs |= Needs.LATENT if self.is_latent else Needs(0)
        if "k_new" in self.required:
            self.needs |= Needs.APPEND
            self.requires.append("no-more-queries")

    def _axes_to_try(self, only_packed: bool, only_paged: bool, has_slots: bool, layout: str) -> list[Axes]:
        """The likeliest first. Of a stated layout, only the result's axes and a cache's are open."""
        if self.declared.axes:
            return [Axes.parse(self.declared.axes)]
        texts: tuple[str, ...] = _DENSE_AXES
        if "indices" in self.meanings:
            texts = ("bhd,bshd", "bhd", "bshd", "bhsd")
        elif "block_indices" in self.meanings:
            texts = ("bshd", "bhsd") if "block_indices" in self.defaults else ("bhsd", "bshd")
        elif has_slots:
            texts = ("shd,bhd",) if only_packed else ("bhd", "bshd,bhd")
        elif only_packed:
            texts = ("shd", "shd,bhsd") if only_paged else ("shd",)
        elif only_paged:
            texts = ("bhsd", "bshd", "bhd,bshd", "bhd,bhsd", "bshd,bhsd")
        elif "module" in self.meanings:
            texts = ("bhsd,bhsd,bshd", *texts)
        elif "num_heads" in self.meanings:
            texts = (*texts[:2], "bse", *texts[2:])
        choices = list(dict.fromkeys(map(Axes.parse, texts)))
        if self.is_latent:
            headless = [replace(axes, kv=axes.kv.replace("h", "")) for axes in choices]
            pairs = zip(
                *((headless, choices) if "ckv" in self.meanings else (choices, headless)), strict=True
            )
            choices = list(dict.fromkeys(axes for pair in pairs for axes in pair))
        stated = Axes.parse(layout or "bhsd")
        return [axes for axes in choices if not layout or axes.q == stated.q] or [stated]

    def summary(self) -> str:
        """As "attend(q, k, v, causal=causal, block=64) on bshd tensors"."""
        words = [(f"{a.name}=" if a.keyword else "") + (a.meaning or a.constant) for a in self.arguments]
        return f"{self.target.name}({', '.join(words)}) on {self.axes} tensors"
