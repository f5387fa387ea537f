"""Turns a call into Python source. The source that is run is also the source that a bug report shows."""

import enum
import math

from . import _abi
from . import _serving_views as serving
from ._axes import packed_axis, step_to
from ._binding import Argument, Binding
from ._framework import View
from ._parameters import BLOCK_LISTS, FACTORS, GLOBAL_SCALES, NEW_ROWS, OPERANDS, PARTS
from ._tables import FUNCTIONS, INPUTS

Value = tuple[str, bool]  # Its source, and whether it leaves its option off.

_FLEX = "__import__('torch.nn.attention.flex_attention', fromlist=['_'])"
# For a function that must be given one.
_NO_CHANGE = {"mask_mod": "lambda b, h, q, k: q >= 0", "score_mod": "lambda score, b, h, q, k: score"}
_WORKSPACE_BYTES = (16 << 20, 128 << 20)  # By the device. Each call zeroes it, which takes a CPU long.
_LENGTHS = "seqused_k[0, 0, 0]"


class Guess(enum.Flag):
    """What a signature suggests, and a function may still not take."""

    LSE_FLAG = enum.auto()  # Its flag for the LSE can be set.
    NONE_FOR_A_SIDE = enum.auto()  # Where the whole window defaults to None, so does one open side.
    SHARED_BIAS = enum.auto()  # A bias that is shared and learned may have a batch or head axis of size 1.
    FLAT_LISTS = enum.auto()  # Index lists have no axis for the KV head.
    LISTS_BY_HEAD = enum.auto()  # Those on dense K and V have one.
    SLOPES_BY_ENTRY = enum.auto()  # ALiBi slopes that all batch entries share still have an axis for them.
    FLAT_SCALES = enum.auto()  # A scale for each token has no axis of columns.


class Passing:
    """One call of one function."""

    def __init__(self, binding: Binding, call: _abi.Call, guesses: Guess) -> None:
        self._binding, self._call, self._guesses = binding, call, guesses
        self.axes = binding.axes.in_call(
            bool(call.cu_seqlens_q), bool(call.cu_seqlens_k), bool(call.block_table)
        )
        self.views: dict[str, View] = {}
        self.guessed = Guess(0)  # Those that shape this call.
        self.unvouched_types: set[str] = set()  # That we pass where no default says that they are taken.
        self._window = (
            call.window_left,
            0 if call.causal and "causal" not in binding.meanings else call.window_right,
        )
        words = [word for word in map(self._word, binding.arguments) if word]
        self.expression = f"function({', '.join(words)})"  # On the arrays of `views`.

    def obstacle(self) -> str | None:
        """Why the call cannot be put to this function."""
        call, meanings = self._call, self._binding.meanings
        for name in "qk":
            sizes = zip("bhs", getattr(call, name).contents.size, strict=False)
            if any(size != 1 and axis not in self.axes.of(name) + "h" for axis, size in sizes):
                return f"the call does not fit the axes {self.axes}"
        if "qkv" in meanings and call.heads != call.kv_heads:
            return "packed QKV has as many KV heads as query heads"
        if call.cu_seqlens_k and meanings.isdisjoint(("cu_seqlens", "cu_seqlens_k")):
            return "the function takes no offsets for the keys"
        if meanings.isdisjoint(("window", "window_right")) and call.window_right >= 0 and not call.causal:
            return "the function's window has no right side"
        has_one_width = "window_width" in meanings or self._binding.declared.causal_windows
        if has_one_width and max(call.window_left, call.window_right) >= 0 and not call.causal:
            return "a window of one width needs a causal mask"
        if "module" in meanings and call.causal and (call.bias or call.q_len != call.kv_len):
            return "a module passes causality in its mask, unless the lengths are equal and there is none"
        if "block_indices" in meanings and (call.cu_seqlens_q or call.block_table):
            return "lists of blocks are made only for a dense batch"
        return serving.obstacle_to_codes(call, self._binding, self.axes)

    def _word(self, argument: Argument) -> str:
        text, off = self._value(argument) if argument.meaning else (argument.constant, False)
        if text == "None" and argument.meaning and argument.default is not None:
            self.unvouched_types.add("NoneType")
        if argument.keyword and off and (argument.default is None or repr(argument.default) == text):
            return ""
        text = "None" if off and argument.default is None else text
        return f"{argument.name}={text}" if argument.keyword else text

    def _tries(self, guess: Guess) -> bool:
        self.guessed |= guess & self._guesses
        return guess in self._guesses

    def _array(self, name: str, source: str, *fields: str, axes: str = "") -> Value:
        return self._view(name, View(fields, source, axes))

    def _view(self, name: str, view: View) -> Value:
        self.views[name] = view
        return name, False

    def _stepped(self, name: str) -> str:
        return name + step_to(self.axes.of(name), getattr(self._call, name).contents.size)

    def _tensor(self, name: str) -> Value:
        if not getattr(self._call, name):
            return "None", True
        axes = self.axes.of(name)
        return self._array(name, self._stepped(name), name, axes="" if "e" in axes else axes)

    def _value(self, argument: Argument) -> Value:
        call, meaning = self._call, argument.meaning or ""
        if value := self._serving_value(argument):
            return value
        if meaning in OPERANDS and len(meaning) > 1:
            axis = 1 if call.block_table else packed_axis(self.axes.of(meaning))
            return self._array(
                meaning, f"xp.stack([{', '.join(map(self._stepped, meaning))}], {axis})", *meaning
            )
        if meaning in PARTS:
            name, is_shared = PARTS[meaning]
            columns = f":{call.v_dim}" if is_shared else f"{call.v_dim}:"
            return self._array(meaning, f"xp.concatenate([{self._stepped(name)}[..., {columns}]])", name)
        if meaning == "v" and call.has_latent_cache:
            # An engine's V shares K's storage, and not just its address.
            return f"{self._tensor('k')[0]}[..., :{call.v_dim}]", False
        if meaning in ("indices", "topk_length"):
            return self._index_list(meaning)
        if meaning == "array":
            return self._array(argument.name, self._binding.declared.arrays[argument.name].format(call=call))
        if meaning == "mode":
            return self._binding.declared.modes[argument.name](call), False
        if meaning == "workspace":
            return self._array(meaning, f"filled(({_WORKSPACE_BYTES[call.device]},), 0, 'uint8')")
        if meaning == "return_lse":
            # Inference goes without the flag, so that the path without it is tried too.
            wanted = "lse" in self._binding.meanings or (not call.grad_mode and self._tries(Guess.LSE_FLAG))
            return (argument.constant or "True", False) if wanted else ("False", True)
        if meaning in ("bias", "attn_mask", "mask"):
            return self._bias(meaning)
        if meaning in (*FUNCTIONS, "block_mask"):
            return self._function(argument)
        if meaning in ("kv_indptr", "kv_indices", "last_page_len"):
            return self._page_list(meaning)
        if meaning == "seqused_k" and argument.is_required and not call.seqused_k:
            return self._all_keys()
        if meaning == "alibi_slopes" and call.alibi_slopes and call.alibi_slopes.contents.stride[0] == 0:
            entries = ":" if self._tries(Guess.SLOPES_BY_ENTRY) else "0"
            return self._array(meaning, f"xp.concatenate([{meaning}[{entries}, :, 0, 0]])", meaning)
        if meaning in FACTORS or meaning.endswith("_descale"):
            return self._descale(argument)
        if meaning in (*INPUTS, "cu_seqlens", "out", "lse"):
            return self._tensor("cu_seqlens_q" if meaning == "cu_seqlens" else meaning)
        return self._window_value(argument) if meaning.startswith("window") else self._number(argument)

    def _serving_value(self, argument: Argument) -> Value | None:
        call, meaning, binding = self._call, argument.meaning or "", self._binding
        name, coding = meaning[:1], serving.coding_of(call)
        if coding and meaning in ("k", "v"):
            return self._view(meaning, serving.codes_view(name, call, self.axes))
        if coding and meaning == serving.scale_taker(name, call, binding):
            drops_axis = coding.endswith(":token") and self._tries(Guess.FLAT_SCALES)
            self._view(meaning, serving.scales_view(name, call, binding, self.axes, drops_axis))
            is_number = coding.endswith(":tensor") and serving.takes_number(argument)
            return f"{meaning}.item()" if is_number else meaning, False
        if meaning in GLOBAL_SCALES:
            factor = GLOBAL_SCALES[meaning] if coding == "nvfp4" else 1.0
            if serving.takes_number(argument):
                return repr(factor), factor == 1
            return self._array(meaning, f"filled((1,), {factor}, 'float32')")[0], factor == 1
        if meaning in BLOCK_LISTS:
            is_flat = binding.stated("list-rows") == 1 and not self._tries(Guess.LISTS_BY_HEAD)
            return serving.block_list_source(meaning, call, binding, self.axes, is_flat), False
        if meaning in (*NEW_ROWS, "slot_mapping") and not call.append:
            return "None", True
        if meaning in NEW_ROWS:
            return self._view(meaning, serving.new_rows_view(name, call, binding, self.axes))
        if meaning == "slot_mapping":
            return self._view(meaning, serving.new_slots_view(call))
        return (
            self._view("lengths", serving.lengths_view(argument, call))
            if meaning == "seqused_k" and call.append
            else None
        )

    def _descale(self, argument: Argument) -> Value:
        meaning, binding = argument.meaning or "", self._binding
        name = meaning[0] + "_descale"
        is_given = bool(getattr(self._call, name))
        if meaning == name and is_given and "one-descale" in binding.requires:
            return self._array(name, f"{name}[0, 0, 0]", name)
        if meaning == name:
            return self._tensor(name)
        if is_given and name not in binding.meanings:
            self._array(name, name, name)
            return f"float({name}[0, 0, 0, 0].item())", False
        return ("1.0", False) if argument.is_required else (repr(argument.default), True)

    def _bias(self, meaning: str) -> Value:
        call = self._call
        is_boolean = bool(call.bias) and _abi.DTYPES[call.bias.contents.dtype] == "bool"
        takers = ("mask", "attn_mask", "bias") if is_boolean else ("bias", "attn_mask", "mask")
        if not call.bias or meaning != next(name for name in takers if name in self._binding.meanings):
            return "None", True
        self._tensor("bias")
        is_shared = call.dbias and call.dbias.contents.size[:2] != call.bias.contents.size[:2]
        if is_shared and self._tries(Guess.SHARED_BIAS):
            return "bias[:{}, :{}]".format(*call.dbias.contents.size), False
        return "bias", False

    def _function(self, argument: Argument) -> Value:
        call, meaning = self._call, argument.meaning or ""
        if meaning == "block_mask" and call.mask_mod:
            sizes = f"{call.batch}, {call.heads}, {call.q_len}, {call.kv_len}"
            return f"{_FLEX}.create_block_mask(mask_mod, {sizes}, {('cpu', 'cuda')[call.device]!r})", False
        if getattr(call, meaning, None):
            return meaning, False
        return _NO_CHANGE.get(meaning, "None") if argument.is_required else "None", True

    def _page_list(self, meaning: str) -> Value:
        if not self._call.block_table:
            return "None", True
        size = self._call.k.contents.size[2]
        pages = f"(({_LENGTHS} + {size - 1}) // {size})"
        if meaning == "kv_indices":
            used = f"xp.ones_like(block_table[:, 0, 0]).cumsum(1) <= {pages}[:, None]"
            return self._array(meaning, f"block_table[:, 0, 0][{used}]", "block_table", "seqused_k")
        if meaning == "kv_indptr":
            source = (
                f"xp.asarray(xp.concatenate([filled((1,), 0, 'int32'), {pages}]).cumsum(0), dtype=xp.int32)"
            )
        else:
            source = f"(({_LENGTHS} - 1) % {size} + 1) * ({_LENGTHS} > 0)"
        return self._array(meaning, source, "seqused_k")

    def _index_list(self, meaning: str) -> Value:
        call, binding = self._call, self._binding
        width = serving.lanes_for(call, binding)
        if meaning == "topk_length":
            source = f"{_LENGTHS} + ({width} - {_LENGTHS}) * (xp.ones_like({_LENGTHS}).cumsum(0) % 3 != 1)"
            return self._array(meaning, source, "seqused_k")
        ones, cache = f"filled(({call.batch}, {width}), 1, 'int32')", tuple(call.k.contents.size[::2])
        has_counts = "topk_length" in binding.meanings
        source = f"index_lists(xp, {ones}, block_table[:, 0, 0], {_LENGTHS}, {cache}, {has_counts})"
        source += "" if self._tries(Guess.FLAT_LISTS) else "[:, None]"
        return self._array(meaning, source, "block_table", "seqused_k")

    def _all_keys(self) -> Value:
        if self._call.cu_seqlens_k:
            return self._array(
                "lengths", "cu_seqlens_k[0, 0, 0, 1:] - cu_seqlens_k[0, 0, 0, :-1]", "cu_seqlens_k"
            )
        return self._array("lengths", f"filled(({self._call.batch},), {self._call.kv_len}, 'int32')")

    def _window_value(self, argument: Argument) -> Value:
        left, right = self._window
        if argument.meaning == "window_width":
            return (
                (repr(left + 1), False)
                if left >= 0
                else (repr(None if argument.is_required else argument.default), True)
            )
        if argument.meaning != "window":
            side = left if argument.meaning == "window_left" else right
            return repr(side), side < 0
        if not isinstance(argument.default, tuple):
            self.unvouched_types.add("tuple")
        has_none = isinstance(argument.default, tuple | list) and list(argument.default) == [None, None]
        one_is_open = self._window.count(-1) == 1 and argument.default is None
        open_side = self._binding.declared.open_side
        open_side = open_side or (
            "None" if has_none or (one_is_open and self._tries(Guess.NONE_FOR_A_SIDE)) else "-1"
        )
        return "({}, {})".format(
            *(open_side if side < 0 else side for side in self._window)
        ), left == right == -1

    def _number(self, argument: Argument) -> Value:
        call, meaning = self._call, argument.meaning or ""
        if meaning == "diagonal":
            aligned = call.kv_len - call.q_len if call.align else 0
            absent = repr(aligned if argument.is_required else argument.default)
            return (repr(call.diagonal[0]), False) if call.diagonal else (absent, True)
        if meaning == "module":
            facts = (
                f"num_key_value_groups={call.heads // call.kv_heads}, head_dim={call.head_dim}, layer_idx=0, "
            )
            facts += f"is_causal={bool(call.causal)}, training={call.dropout > 0}, scaling={call.scale!r}"
            return f"__import__('types').SimpleNamespace({facts})", False
        value, off = {
            "causal": (bool(call.causal), False),
            "scale": (call.scale, 1 / math.sqrt(call.head_dim)),
            "enable_gqa": (call.heads != call.kv_heads, False),
            "max_seqlen": (call.q_len, None if call.cu_seqlens_q else call.q_len),
            "max_seqlen_q": (call.q_len, None if call.cu_seqlens_q else call.q_len),
            "max_seqlen_k": (call.kv_len, None if call.cu_seqlens_q else call.kv_len),
            "batch_size": (call.batch, None),
            "num_heads": (call.heads, None),
            "kv_num_heads": (call.kv_heads, None),
            "head_dim": (call.head_dim, None),
            "page_size": (call.k.contents.size[2], None),
            "unit_factor": (1.0, None),
            "latent": (call.v_dim, None) if argument.default else (call.latent, 0),
        }.get(meaning) or (getattr(call, meaning), 0)
        # None may stand for "decide for me", so causality is always stated.
        return repr(value), value == off and not (meaning == "causal" and argument.default is None)
