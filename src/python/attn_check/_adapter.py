"""What can be declared of a function beyond its signature, and the decorator for explicit adapters."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from inspect import Parameter, Signature
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ._library import InputError

if TYPE_CHECKING:  # It loads the library, which importing the package must not.
    from . import _abi

_TOGETHER = {
    "varlen": "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k",
    "paged": "block_table seqused_k kv_indptr kv_indices last_page_len page_size max_seqlen_k",
    "packed_queries": "cu_seqlens_q max_seqlen_q",
}


@dataclass(frozen=True)
class Declaration:
    axes: str = ""
    requires: str = ""  # As --requires.
    dtypes: tuple[str, ...] = ()
    conventions: str = ""  # Feature bits, by name.
    names: Mapping[str, str] = field(default_factory=dict)  # The meaning of a parameter, or "" for none.
    constants: Mapping[str, str] = field(default_factory=dict)  # As source.
    arrays: Mapping[str, str] = field(default_factory=dict)  # As source, formatted with `call`.
    # As source, for a parameter that must be told what the others hold.
    modes: Mapping[str, Callable[["_abi.Call"], str]] = field(default_factory=dict)
    causal_windows: bool = False  # Without a causal mask, its window is not the pair that it is given.
    open_side: str = ""  # The source for an unbounded side of a window.
    latent: bool = False  # Without a parameter for V, it takes V from K.


class Call(SimpleNamespace):
    """Holds q, k, v, scale, and whatever else the adapter takes."""

    def scratch(self, size: int) -> Any:
        """So many bytes of zeros beside q. In PyTorch they are guarded."""
        from ._framework import framework_of

        xp: Any = getattr(framework_of(self.q), "xp", None)
        return self.q.new_zeros(size, dtype=xp.uint8) if xp.__name__ == "torch" else xp.zeros(size, "uint8")


Adapter = Callable[[Call], Any]


def adapted(adapter: Adapter, takes: str, declaration: Declaration) -> Callable[..., Any]:
    """A function with a parameter for each thing that is taken, which binding treats as any other."""
    from ._parameters import MEANINGS

    words = [
        "q",
        "k",
        "v",
        "scale",
        *(x for word in takes.replace(",", " ").split() for x in _TOGETHER.get(word, word).split()),
    ]
    for word in set(words) - MEANINGS:
        raise InputError(
            f"an adapter cannot take '{word}', but {', '.join(sorted(MEANINGS | set(_TOGETHER)))}"
        )
    signature = Signature([Parameter(word, Parameter.POSITIONAL_OR_KEYWORD) for word in dict.fromkeys(words)])

    @functools.wraps(adapter)
    def function(*arguments: Any, **keywords: Any) -> Any:
        return adapter(Call(**signature.bind(*arguments, **keywords).arguments))

    vars(function).update(__signature__=signature, attn_check_declaration=declaration)
    return function


def kernel(adapter: Adapter | None = None, /, *, takes: str = "", axes: str = "", requires: str = "") -> Any:
    """Makes a kernel of a function that gets one `Call`, and returns out, or out and the LSE.

    `takes` lists the options, tensors and tables that it follows, by their names in the manual. `axes` and
    `requires` are as the flags.
    """
    if adapter is None:
        return functools.partial(kernel, takes=takes, axes=axes, requires=requires)
    return adapted(adapter, takes, Declaration(axes, requires))
