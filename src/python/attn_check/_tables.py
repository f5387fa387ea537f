"""What the library knows of tensors, options, dtypes and their spellings."""

import json
from typing import Any, NamedTuple

from ._library import ask


class TensorRule(NamedTuple):
    name: str
    flow: str
    axes: str
    gradient_of: str


class OptionRule(NamedTuple):
    form: str
    feature: int
    need: int  # Not 0 for a way of calling, which no parameter states.
    tensor: str


_tables = json.loads(ask("attn_check_tables"))

TENSORS = {row["name"]: TensorRule(**row) for row in _tables["tensors"]}
OPTIONS = {name: OptionRule(**row) for name, row in _tables["options"].items()}
NAMES: dict[str, str] = _tables["names"]  # From each spelling.
FORMATS: list[dict[str, Any]] = _tables["dtypes"]  # In the plug-in header's order.
CALL_FIELDS: list[tuple[int, str, str]] = sorted(map(tuple, _tables["call"]))

INDEX_TABLES = tuple(name for name, rule in TENSORS.items() if rule.flow == "indices")
OUTPUTS = tuple(name for name, rule in TENSORS.items() if rule.flow == "result")  # In the header's order.
# Those of the forward pass.
INPUTS = tuple(
    name for name, rule in TENSORS.items() if rule.flow in ("values", "indices") and not rule.gradient_of
)
# The inputs beside Q, K and V that models learn, each with its gradient.
PARAMETERS = {
    rule.gradient_of: name
    for name, rule in TENSORS.items()
    if rule.gradient_of and rule.axes not in ("queries", "keys")
}
FUNCTIONS = tuple(name for name, rule in OPTIONS.items() if rule.form == "function")
