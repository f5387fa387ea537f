"""The library's few operations, and PyTorch's many in terms of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


def dtype_name(dtype: torch.dtype) -> str:
    """All integers are one kind."""
    is_named = dtype.is_floating_point or dtype == torch.bool
    return str(dtype).removeprefix("torch.") if is_named else "int32"


def stored_number(value: float) -> float | str:
    """JSON has no infinities."""
    return str(value) if math.isinf(value) else value * 1


@dataclass(frozen=True)
class Value:
    """A node of a graph."""

    index: int
    dtype: str


Operand = Value | bool | int | float


class Graph:
    def __init__(self) -> None:
        self.nodes: list[dict[str, Any]] = []
        self.tables: list[dict[str, Any]] = []

    def node(self, op: str, dtype: str, *operands: Operand, **more: object) -> Value:
        of = [self.value_of(operand).index for operand in operands]
        self.nodes.append({"op": op, "dtype": dtype, "of": of, **more})
        return Value(len(self.nodes) - 1, dtype)

    def value_of(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        if math.isnan(operand):
            raise NotImplementedError("a NaN")
        dtype = {bool: "bool", int: "int32", float: "float32"}[type(operand)]
        return self.node("constant", dtype, value=stored_number(operand))


class Arithmetic:
    """Builds the nodes of one PyTorch operation, whose result has `dtype`. Methods have ATen's names."""

    def __init__(self, graph: Graph, dtype: str) -> None:
        self._graph, self._dtype = graph, dtype

    def _op(self, op: str, *operands: Operand) -> Value:
        if self._dtype == "bool":
            op = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}.get(op, op)
        return self._graph.node(op, self._dtype, *operands)

    def _test(self, op: str, a: Operand, b: Operand) -> Value:
        return self._graph.node(op, "bool", a, b)

    def _truth(self, x: Operand) -> Value:
        value = self._graph.value_of(x)
        return value if value.dtype == "bool" else self._graph.node("cast", "bool", value)

    def _truncated(self, a: Operand, b: Operand) -> Value:
        size = self._op("floor_divide", self._op("abs", a), self._op("abs", b))
        return self.where(self.lt(self.mul(a, b), 0), self.neg(size), size)

    def find(self, name: str) -> Callable[..., Operand]:
        if name in _DIRECT:
            return lambda *operands: self._op(_DIRECT[name], *operands)
        method = getattr(self, _ALIASES.get(name, name).lstrip("_"), None)
        if method is None:
            raise NotImplementedError(f"the operation {name}")
        return method  # type: ignore[no-any-return]

    def add(self, a: Operand, b: Operand, alpha: float = 1) -> Value:
        return self._op("add", a, b if alpha == 1 else self.mul(b, alpha))

    def sub(self, a: Operand, b: Operand, alpha: float = 1) -> Value:
        return self._op("subtract", a, b if alpha == 1 else self.mul(b, alpha))

    def rsub(self, a: Operand, b: Operand, alpha: float = 1) -> Value:
        return self.sub(b, a, alpha)

    def mul(self, a: Operand, b: Operand) -> Value:
        return self._op("multiply", a, b)

    def neg(self, x: Operand) -> Value:
        return self.sub(0, x)

    def div(self, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
        if rounding_mode == "trunc":
            return self._truncated(a, b)
        return self._op("floor_divide" if rounding_mode else "divide", a, b)

    def reciprocal(self, x: Operand) -> Value:
        return self.div(1, x)

    def fmod(self, a: Operand, b: Operand) -> Value:
        return self.sub(a, self.mul(self._truncated(a, b), b))

    def lshift(self, a: Operand, b: Operand) -> Value:
        return self.mul(a, self._op("power", 2, b))

    def rshift(self, a: Operand, b: Operand) -> Value:
        return self._op("floor_divide", a, self._op("power", 2, b))

    def lt(self, a: Operand, b: Operand) -> Value:
        return self._test("less", a, b)

    def le(self, a: Operand, b: Operand) -> Value:
        return self._test("less_equal", a, b)

    def gt(self, a: Operand, b: Operand) -> Value:
        return self.lt(b, a)

    def ge(self, a: Operand, b: Operand) -> Value:
        return self.le(b, a)

    def eq(self, a: Operand, b: Operand) -> Value:
        return self._test("equal", a, b)

    def ne(self, a: Operand, b: Operand) -> Value:
        return self.logical_not(self.eq(a, b))

    def isinf(self, x: Operand) -> Value:
        return self._test("or", self.eq(x, math.inf), self.eq(x, -math.inf))

    def logical_not(self, x: Operand) -> Value:
        return self._test("xor", self._truth(x), True)

    def logical_and(self, a: Operand, b: Operand) -> Value:
        return self._test("and", self._truth(a), self._truth(b))

    def logical_or(self, a: Operand, b: Operand) -> Value:
        return self._test("or", self._truth(a), self._truth(b))

    def logical_xor(self, a: Operand, b: Operand) -> Value:
        return self._test("xor", self._truth(a), self._truth(b))

    def bitwise_not(self, x: Operand) -> Value:
        return self.logical_not(x) if self._dtype == "bool" else self.sub(-1, x)

    def where(self, condition: Operand, a: Operand, b: Operand) -> Value:
        return self._op("select", self._truth(condition), a, b)

    def masked_fill(self, x: Operand, condition: Operand, value: Operand) -> Value:
        return self.where(condition, value, x)

    def clamp(self, x: Operand, min: Operand | None = None, max: Operand | None = None) -> Operand:
        x = x if min is None else self._op("maximum", x, min)
        return x if max is None else self._op("minimum", x, max)

    def relu(self, x: Operand) -> Operand:
        return self.clamp(x, 0)

    def leaky_relu(self, x: Operand, negative_slope: float = 0.01) -> Value:
        return self.where(self.gt(x, 0), x, self.mul(x, negative_slope))

    def sign(self, x: Operand) -> Value:
        return self.where(self.gt(x, 0), 1, self.where(self.lt(x, 0), -1, self.mul(x, 0)))

    def ceil(self, x: Operand) -> Value:
        return self.neg(self._op("floor", self.neg(x)))

    def trunc(self, x: Operand) -> Value:
        return self._truncated(x, 1)

    def round(self, x: Operand) -> Value:
        up = self._op("floor", self.add(x, 0.5))
        is_odd_tie = self.logical_and(self.eq(self.sub(up, x), 0.5), self._op("remainder", up, 2))
        return self.where(is_odd_tie, self.sub(up, 1), up)

    def rsqrt(self, x: Operand) -> Value:
        return self.div(1, self._op("sqrt", x))

    def exp2(self, x: Operand) -> Value:
        return self._op("power", 2.0, x)

    def log2(self, x: Operand) -> Value:
        return self.div(self._op("log", x), math.log(2))

    def log10(self, x: Operand) -> Value:
        return self.div(self._op("log", x), math.log(10))

    def log1p(self, x: Operand) -> Value:
        return self._op("log", self.add(x, 1))

    def cos(self, x: Operand) -> Value:
        return self._op("sin", self.add(x, math.pi / 2))

    def sigmoid(self, x: Operand) -> Value:
        # Beyond this limit it is 0 to any precision, and exp would overflow.
        return self.div(1, self.add(self._op("exp", self.clamp(self.neg(x), max=80)), 1))

    def silu(self, x: Operand) -> Value:
        return self.mul(x, self.sigmoid(x))

    def softplus(self, x: Operand, beta: float = 1, threshold: float = 20) -> Value:
        scaled = self.mul(x, beta)
        soft = self.div(self.log1p(self._op("exp", self.clamp(scaled, max=threshold))), beta)
        return self.where(self.gt(scaled, threshold), x, soft)

    def same(self, x: Operand, *_: object, **__: object) -> Operand:
        return x

    def detach(self, x: Operand) -> Operand:
        return self._op("detach", x) if "float" in self._dtype else x

    def to_copy(self, x: Operand, *_: object, **__: object) -> Operand:
        return x if isinstance(x, Value) and x.dtype == self._dtype else self._op("cast", x)


_DIRECT = {
    name: name for name in "floor_divide remainder minimum maximum abs floor exp log sqrt tanh sin".split()
}
_DIRECT |= {"pow": "power", "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_DIRECT |= {"clamp_min": "maximum", "clamp_max": "minimum", "fmax": "maximum", "fmin": "minimum"}
_ALIASES = {"__lshift__": "lshift", "bitwise_left_shift": "lshift", "__rshift__": "rshift"}
_ALIASES |= {
    "bitwise_right_shift": "rshift",
    "hardtanh": "clamp",
    "sgn": "sign",
    "convert_element_type": "to_copy",
}
_ALIASES |= dict.fromkeys(("clone", "alias", "lift_fresh", "view", "expand", "squeeze", "unsqueeze"), "same")
