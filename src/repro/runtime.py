# From here on, all scripts are the same. Tensors have the axes (batch, head, row, column).
import contextlib
import ctypes
import faulthandler
import itertools
import math
import mmap
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Change = tuple[str, tuple[int, ...], float]
PAGE = 2 << 20
NO_RESERVE = 0x4000  # Linux's flag for a mapping that may exceed the memory.
MOST_SCORES = 1 << 24  # Of one block of the reference.
MOST_HEADS = 256  # That are compared.


class Draw(NamedTuple):
    """Seeded values, as a function of the position."""

    seed: int
    uniform: bool = False
    scale: float = 1
    offset: float = 0
    row_period: int = 0
    outlier_scale: float = 0
    column_0: tuple[float, float] | None = None  # In row 0, and its growth with each row.
    mask: tuple[str, int, float] | None = None  # The pattern, the key at its edge, and what it puts.


class Input(NamedTuple):
    size: tuple[int, ...]
    dtype: torch.dtype
    values: Draw | list[int] | str  # A string is the path of a case file.
    stride: tuple[int, ...] | None = None
    offset: int = 0
    guard: str = ""  # Which end lies against unmapped memory.


class Call(NamedTuple):
    attention: Callable[..., Any]
    inputs: dict[str, Input]
    scale: float
    logit: Callable[..., Tensor]  # Of the scaled product and the pair. It is -inf where a key is hidden.
    roughness: float = 0  # The relative error that its arithmetic may add.
    diagonal: int | None = None  # The key on the diagonal of row 0, unless the last row's is the last key.
    sink: str = ""  # The input with one more logit for each head.
    learned: dict[str, tuple[int, ...]] = {}  # Inputs beside Q, K and V, with the shapes of their gradients.
    functions: dict[str, Callable[..., Tensor]] = {}  # For a kernel that takes them.
    dropout: float = 0
    latent: bool = False  # V is the first columns of K.
    joint_gradient: bool = False  # Its gradient is added to those of dk.
    score_error: float = 0  # Relative errors, from operands that the kernel rounds by design.
    weight_error: float = 0
    freed: Sequence[int] = ()  # The first keys of each sequence, whose pages it has given up.
    lse_base_2: bool = False
    kv_head_modulo: bool = False
    edits: Sequence[list[Change]] = ()
    stepwise: bool = False  # A call comes before each edit.
    unused_byte: int | None = None  # Fills the rows that belong to no sequence.
    mode: Callable[[], Any] = contextlib.nullcontext
    frozen: Sequence[str] = ()
    interleaved: bool = False  # Both passes of another layer come between its two.
    launch: str = "plain"


class Case:
    """Some calls, of which the last fails."""

    def __init__(
        self,
        device: str,
        check: Callable[["Case", Tensors], None],
        *calls: Call,
        first_head: tuple[int, int] = (0, 0),  # The batch entry and KV head to compare first.
        independent: bool = False,  # Rounding errors cannot line up.
        gradients_only: bool = False,
        same_objects: bool = False,
        loud: bool = False,  # An exception is the fault.
        timeout: float = 0,
        runs: int = 1,
        soiled: bool = False,  # New allocations hold NaN.
    ) -> None:
        self.device, self.check, self.calls, self.call = device, check, calls, calls[-1]
        self.first_head, self.independent, self.gradients_only = first_head, independent, gradients_only
        self.same_objects, self.loud, self.timeout = same_objects, loud, timeout
        self.runs, self.soiled = runs, soiled
        self.inputs: Tensors = {}


def fault(text: str) -> NoReturn:
    print("fault:", text, flush=True)
    raise SystemExit(1)


# The inputs.


def shifted(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << 64 - bits) - 1)


def signed(x: int) -> int:
    return (x + 2**63) % 2**64 - 2**63


def mix(x: Tensor, item: Tensor | None = None) -> Tensor:
    """SplitMix64, on the bits of int64."""
    x = x if item is None else x + signed(0x9E3779B97F4A7C15) * (item + 1)
    x = (x ^ shifted(x, 30)) * signed(0xBF58476D1CE4E5B9)
    x = (x ^ shifted(x, 27)) * signed(0x94D049BB133111EB)
    return x ^ shifted(x, 31)


def drawn_rows(draw: Draw, size: Sequence[int], flat: Tensor) -> Tensor:
    row, column = flat[:, None] % size[2], torch.arange(size[3], device=flat.device)
    head = flat[:, None] // size[2]
    key = mix(mix(torch.full_like(row, signed(draw.seed)), head // size[1]), head % size[1])
    key = mix(key, row % draw.row_period if draw.row_period else row)
    first = mix(key, column)
    second = mix(first)
    if draw.uniform:
        unit = shifted(first, 40).float() * 2**-24
    else:
        lanes = torch.stack([x >> bits & 0xFFFF for x in (first, second) for bits in (0, 16, 32, 48)])
        unit = (lanes.sum(0) - 4 * 65535).float() * 1.86882e-5
    if draw.outlier_scale:
        unit = torch.where(mix(second) & 1023 == 0, unit * draw.outlier_scale, unit)
    values = unit.double() * draw.scale + draw.offset
    if draw.mask:
        pattern, edge, value = draw.mask
        masks = {
            "random": (column != 0) & (mix(second, torch.ones_like(second)) & 3 == 0),
            "causal": column > row,
            "last keys": column >= edge,
            "first keys": column < edge,
            "some rows": (row == 1) | ((row > 1) & (key & 7 == 0)),
        }
        values = values.masked_fill(masks[pattern], value)
    if draw.column_0:
        values[:, :1] = draw.column_0[0] + row.double() * draw.column_0[1]
    return values.float()


def values_of(name: str, given: Input, size: Sequence[int], device: str) -> Tensor:
    if isinstance(given.values, list):
        return torch.tensor(given.values, dtype=given.dtype, device=device).view(size)
    if isinstance(given.values, str):
        import h5py

        with h5py.File(given.values) as file:
            saved = file[name].astype("f4")[...][tuple(slice(n) for n in size)]
        return torch.tensor(saved, device=device).to(given.dtype).expand(size)
    rows = torch.split(torch.arange(math.prod(size[:3]), device=device), 1 + (1 << 20) // max(size[3], 1))
    return torch.cat([drawn_rows(given.values, size, part).to(given.dtype) for part in rows]).view(size)


def storage_for(size: int, guard: str, device: str) -> Tensor:
    """Bytes among NaNs. On the GPU, a guarded end is only the end of an allocation of its own."""
    whole = -(-size // PAGE) * PAGE + (10 * PAGE if guard else PAGE)
    if device == "cpu":
        memory = torch.frombuffer(
            mmap.mmap(-1, whole + 2 * PAGE, mmap.MAP_PRIVATE | NO_RESERVE), dtype=torch.uint8
        )
        for start in (0, whole + PAGE):
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + start), PAGE, 0)
        memory = memory[PAGE:-PAGE]
    else:
        memory = torch.empty(whole, dtype=torch.uint8, device=device)
    if device != "cpu" or size < 1 << 28:
        memory.fill_(255)
    start = {"start": 0, "end": whole - -(-size // 16) * 16}.get(guard, PAGE // 2)
    return memory[start : start + size]


def stored(x: Tensor) -> Tensor:
    """Each element once, and without autograd."""
    return x.detach()[tuple(slice(1 if step == 0 else None) for step in x.stride())]


def place(case: Case, call: Call, earlier: Tensors) -> Tensors:
    """The inputs at their strides, in the memory of the earlier call where that has their layout."""
    tensors: Tensors = {}
    for name, given in call.inputs.items():
        stride = given.stride or tuple(math.prod(given.size[axis + 1 :]) for axis in range(4))
        old = earlier.get(name)
        if name == "v" and call.latent:
            is_leaf = "dout" in call.inputs and not call.joint_gradient
            tensors[name] = tensors["k"].detach()[..., : given.size[3]].requires_grad_(is_leaf)
            continue
        if old is not None and (old.shape, old.stride(), old.dtype) == (given.size, stride, given.dtype):
            tensor = old if case.same_objects else old.detach()
        else:
            span = given.offset + 1 + sum(max(n - 1, 0) * s for n, s in zip(given.size, stride, strict=True))
            memory = storage_for(span * given.dtype.itemsize, given.guard, case.device).view(given.dtype)
            tensor = memory.as_strided(given.size, stride, memory.storage_offset() + given.offset).detach()
        stored(tensor).copy_(values_of(name, given, stored(tensor).shape, case.device))
        if name in ("q", "k", "v", *call.learned):
            tensor.requires_grad_("dout" in call.inputs and name not in call.frozen)
        tensors[name] = tensor
    for name in ("q", "k", "v", "dout") if call.unused_byte is not None else ():
        if name in tensors:
            junk = torch.full((8,), call.unused_byte or 0, dtype=torch.uint8).view(tensors[name].dtype)[0]
            x, mask = tensors[name].detach(), unused(tensors, name, call.freed if name in ("k", "v") else ())
            stored(x).copy_(torch.where(mask, junk.item(), x.float())[tuple(map(slice, stored(x).shape))])
    return tensors


def sequence_of(t: Tensors, x: Tensor, i: int, of_keys: bool) -> Tensor:
    """The (head, row, column) part of x that belongs to sequence i."""
    used = int(t["seqused_k"].flatten()[i]) if of_keys and "seqused_k" in t else None
    if of_keys and "block_table" in t:
        pages = t["block_table"][i].flatten()[: -(-(used or 0) // x.shape[2])].tolist()
        return torch.cat([x[0, :, :0], *(x[page] for page in pages)], 1)[:, :used]
    if (offsets := t.get("cu_seqlens_k" if of_keys else "cu_seqlens_q")) is None:
        return x[i, :, :used]
    begin, end = offsets.flatten()[i : i + 2].tolist()
    return x[0, :, begin:end][:, :used]


def sequences(t: Tensors) -> int:
    return t["cu_seqlens_q"].numel() - 1 if "cu_seqlens_q" in t else len(t["q"])


def unused(t: Tensors, name: str, freed: Sequence[int] = ()) -> Tensor:
    rows = torch.arange(t[name].shape[:3].numel(), device=t[name].device).view(*t[name].shape[:3], 1)
    firsts = enumerate(freed or [0] * sequences(t))
    live = [sequence_of(t, rows, i, name in ("k", "v"))[:, first:].flatten() for i, first in firsts]
    return ~torch.isin(rows, torch.cat(live))


# The calls.

shared: dict[tuple[object, ...], tuple[Tensor, tuple[Tensor, ...]]] = {}


def same_object(name: str, tensor: Tensor, *parts: Tensor) -> Tensor:
    """The view or copy that these parts gave before, with the contents of `tensor`."""
    old, _ = shared.setdefault((name, tensor.shape, *map(id, parts)), (tensor, parts))
    if old.data_ptr() != tensor.data_ptr() and not torch.equal(old, tensor):
        old.detach().copy_(tensor.detach())
    return old


def forward(call: Call, t: Tensors) -> Tensors:
    taken = call.attention.__code__.co_varnames + call.attention.__code__.co_cellvars
    with call.mode():
        result = call.attention(**{name: x for name, x in (t | call.functions).items() if name in taken})
    return dict(zip(("out", "lse"), result if isinstance(result, tuple) else (result,), strict=False))


def backward(t: Tensors, out: Tensor) -> Tensors:
    leaves = {"d" + name: x for name, x in t.items() if x.requires_grad}
    gradients = torch.autograd.grad(out, list(leaves.values()), t["dout"], allow_unused=True)
    return dict(zip(leaves, gradients, strict=True))


@contextlib.contextmanager
def prepared(case: Case, call: Call, *inputs: Tensor) -> Iterator[None]:
    """On a side stream, the inputs may be written by work that is still queued when the pass is."""
    if case.soiled:
        [
            torch.full((2**n,), -1, dtype=torch.int8, device=case.device)
            for n in range(9, 25)
            for _ in range(8)
        ]
    saved = [(stored(x), stored(x).clone()) for x in inputs if call.launch != "plain"]
    for x, _ in saved:
        x.zero_()
    if call.launch == "late producer":
        torch.cuda.synchronize()
        torch.cuda._sleep(10**8)  # type: ignore[no-untyped-call]
    if call.launch == "graph":
        yield
    for x, values in saved:
        x.data.copy_(values)
    if call.launch != "graph":
        yield


def passes(case: Case, call: Call, t: Tensors) -> Tensors:
    if call.launch != "plain":
        forward(call, t)  # Warms up.
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    graph = torch.cuda.CUDAGraph() if call.launch == "graph" else None
    with prepared(case, call, t["q"], t["k"], t["v"]):
        with torch.cuda.graph(graph) if graph else contextlib.nullcontext():
            given = forward(call, t)
    if graph:
        graph.replay()
    # A copy is what the next work on the stream would read.
    results = {name: x.detach().clone() for name, x in given.items()} | {"returned": given["out"]}
    if "dout" in t and call.interleaved:
        other = {name: x.detach().clone() for name, x in t.items()}
        other |= {x: (other[x].flip(-1) * 1.5).requires_grad_(t[x].requires_grad) for x in "qkv"}
        backward(other, forward(call, other)["out"])
    if "dout" in t:
        with prepared(case, call._replace(launch="plain") if graph else call, t["dout"]):
            results |= backward(t, given["out"])
    return results


def run(case: Case, call: Call, t: Tensors) -> Tensors:
    if case.timeout:
        faulthandler.dump_traceback_later(case.timeout, exit=True)
    try:
        results = passes(case, call, t)
        if case.device == "cuda":
            torch.cuda.synchronize()
    except Exception as error:
        if not case.loud and "CUDA error" not in str(error):
            raise
        traceback.print_exc()
        fault(f"the call raises {type(error).__name__}")
    finally:
        if case.timeout:
            faulthandler.cancel_dump_traceback_later()
    return results


def read_weights(case: Case, attend: Callable[[Tensors], Tensor]) -> Tensor:
    """With Q = 0, and V marking one key in each column, the output shows which keys a row used."""
    t = {name: x.detach() for name, x in case.inputs.items() if name != "dout"}
    t |= {name: torch.zeros_like(t[name]) for name in ("q", "alibi_slopes", case.call.sink) if name in t}
    if "bias" in t and t["bias"].is_floating_point():
        t["bias"] = torch.zeros_like(t["bias"])
    v, keys = t["v"], t["v"].shape[2]
    marks = torch.split(torch.eye(keys, -(-keys // v.shape[3]) * v.shape[3], device=v.device), v.shape[3], 1)
    parts = [attend(t | {"v": x.to(v.dtype).repeat(*v.shape[:2], 1, 1)}) for x in marks]
    return torch.cat(parts, 3)[..., :keys] != 0


def weights_used(case: Case) -> Tensor:
    return read_weights(case, lambda t: forward(case.call, t)["out"].clone())


# The reference, in fp64, with the rounding errors that a correct kernel may make.


def heads_of(case: Case, t: Tensors) -> Iterator[tuple[int, int, slice]]:
    """Sequences, each with a KV head and its query heads."""
    kv_heads, heads = t["k"].shape[1], t["q"].shape[1]
    others = (x for x in itertools.product(range(sequences(t)), range(kv_heads)) if x != case.first_head)
    for i, g in [case.first_head, *itertools.islice(others, MOST_HEADS - 1)] if sequences(t) else []:
        group = heads // kv_heads
        yield (
            i,
            g,
            slice(g, None, kv_heads) if case.call.kv_head_modulo else slice(g * group, (g + 1) * group),
        )


def dot_error(x: Tensor) -> float:
    """Of an fp32 product over its columns, relative to that of the absolute values."""
    return 2**-21 * math.sqrt(max(x.shape[-1] / 64, 1))


def logits(call: Call, t: Tensors, q: Tensor, k: Tensor, at: tuple[int, slice, slice]) -> tuple[Tensor, ...]:
    """Of some rows of one sequence: the logits, their relative error in P, and their slope."""
    i, heads, rows = at
    s = q[:, rows] @ k.T * call.scale
    error = q[:, rows].abs() @ k.T.abs() * abs(call.scale)
    error *= call.score_error + (2**-12 if "q_descale" in t else dot_error(k))
    index = torch.arange(max(t["q"].shape[1], q.shape[1], len(k)), device=s.device)
    pair = (
        index[0] + i,
        index[: t["q"].shape[1]][heads, None, None],
        index[: q.shape[1]][rows, None],
        index[: len(k)],
    )
    offset = len(k) - q.shape[1] if call.diagonal is None else call.diagonal
    product = s.requires_grad_()
    s = call.logit(product, *pair, offset, {name: x.detach() for name, x in t.items()}) + torch.zeros_like(s)
    slope = torch.autograd.grad(s.sum(), product)[0].nan_to_num() if s.requires_grad else torch.zeros_like(s)
    s = s.detach()
    error = error * slope.abs().clamp(min=1) + s.abs().nan_to_num(0, 0) * call.roughness
    return s, (error + s.abs().nan_to_num(0, 0) * 2**-21 + len(k) * 2**-25).clamp(max=4), slope


def reference(case: Case, t: Tensors, i: int, g: int, heads: slice, keep: Tensor | None) -> dict[str, Tensor]:
    """Each result of one sequence and KV head, stacked with its allowance."""
    call, narrow = case.call, torch.finfo(t["q"].dtype)
    x: Tensors = {
        name: sequence_of(t, t[name].detach(), i, False)[heads].double()
        for name in ("q", "dout")
        if name in t
    }
    x |= {name: sequence_of(t, t[name].detach()[:, g : g + 1], i, True)[0].double() for name in "kv"}
    q, k, v = (
        x[name] * t[name + "_descale"][i, g, 0] if name + "_descale" in t else x[name] for name in "qkv"
    )
    if call.freed:
        k[: call.freed[i]] = v[: call.freed[i]] = 0
    u, tiny = narrow.eps / 2 + call.weight_error, narrow.tiny * narrow.eps

    def product(weights: Tensor, errors: Tensor, operand: Tensor) -> Tensor:
        spread = 6 * (errors**2 @ operand**2).sqrt() if case.independent else 3 * errors @ operand.abs()
        return torch.stack([weights @ operand, spread])

    parts: dict[str, list[Tensor]] = {name: [] for name in ("out", "lse", "dq")}
    dk, dv = (y.new_zeros(2, 1, *y.shape) for y in (k, v))
    step = 1 + MOST_SCORES // max(len(q) * len(k), 1)
    for rows in (slice(begin, begin + step) for begin in range(0, max(q.shape[1], 1), step)):
        s, rel, slope = logits(call, t, q, k, (i, heads, rows))
        sink = [t[call.sink].detach()[0, heads].double().expand(*s.shape[:2], 1)] if call.sink else []
        lse = torch.cat([s, *sink], -1).logsumexp(-1, keepdim=True)
        p = (s - lse.masked_fill(lse == -math.inf, 0)).exp()
        e = p * (u + rel + (p * rel).sum(-1, keepdim=True) + call.dropout / 32) + p.clamp(max=tiny)
        kept = 1 if keep is None else keep[i, heads, rows] / (1 - call.dropout)
        out = product(p * kept, e * kept, v)
        parts["out"].append(out)
        unit = math.log2(math.e) if call.lse_base_2 else 1
        parts["lse"].append(torch.stack([lse, 3 * e.sum(-1, keepdim=True) + 2**-20]) * unit)
        if "dout" not in x:
            continue
        dout = x["dout"][:, rows]
        gap = dout @ v.T * kept - (dout * out[0]).sum(-1, keepdim=True)
        gap_error = (dout.abs() * (u * out[0].abs() + out[1] / 3 + tiny)).sum(-1, keepdim=True)
        gap_error = gap_error / (math.sqrt(v.shape[1]) / 2 if case.independent else 1)
        for name in call.learned:
            # A sink is a key whose dP is 0.
            weight = (sink[0] - lse).exp() if name == call.sink else p
            term = -weight * (dout * out[0]).sum(-1, keepdim=True) if name == call.sink else p * gap
            own = term.abs() * (2 * u + (p * rel).sum(-1, keepdim=True)) + weight * gap_error
            own = own if name == call.sink else own + e * gap.abs()
            parts.setdefault("d" + name, []).append(torch.stack([term, own]))
        ds = p * gap * slope * call.scale
        error = e * gap.abs() + p * (dout.abs() @ v.T.abs()) * dot_error(v)
        error = error * abs(call.scale) * slope.abs().clamp(min=1) + ds.abs().clamp(max=tiny)
        dq = product(ds, error, k)
        dq[1] += 3 * gap_error * (p * slope @ k * call.scale).abs()
        parts["dq"].append(dq)
        dk += product(ds.mT, (error + p * gap_error * abs(call.scale)).mT, q[:, rows]).sum(1, keepdim=True)
        dv += product((p * kept).mT, (e * kept).mT, dout).sum(1, keepdim=True)
    if call.joint_gradient:
        dk[..., : v.shape[1]] += dv
    return {name: torch.cat(rows, 2) for name, rows in parts.items() if rows} | {"dk": dk, "dv": dv}


def comparisons(case: Case, results: Tensors) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
    """Parts of each result, with where they lie, their right values and their allowances."""
    t = case.inputs
    keep = weights_used(case) if case.call.dropout else None
    terms = {
        "d" + name: t["q"].new_zeros(2, sequences(t), *t[name].shape[1:], dtype=torch.float64)
        for name in case.call.learned
    }
    for i, g, heads in heads_of(case, t):
        for name, (exact, allowance) in reference(case, t, i, g, heads, keep).items():
            if name in terms:
                errors = allowance**2 if case.independent else allowance
                terms[name][:, i, heads] = torch.stack([exact, errors]).sum_to_size(
                    terms[name][:, i, heads].shape
                )
                continue
            if name not in results or (case.gradients_only and not name.startswith("d")):
                continue
            of_keys = name in ("dk", "dv")
            actual = sequence_of(t, results[name], i, of_keys)[slice(g, g + 1) if of_keys else heads]
            wide = torch.finfo(actual.dtype)
            allowance = allowance + 2 * wide.eps * exact.abs() + 4 * wide.tiny * wide.eps
            yield (
                f"{name} of sequence {i}, KV head {g}",
                actual.double(),
                exact,
                allowance.nan_to_num(math.inf),
            )
    for name, (exact, errors) in terms.items():
        if results.get(name) is not None and sequences(t) * t["k"].shape[1] <= MOST_HEADS:
            size = case.call.learned[name[1:]]
            actual, exact, errors = (x.double().sum_to_size(size) for x in (results[name], exact, errors))
            yield name, actual, exact, (6 * errors.sqrt() if case.independent else 3 * errors) + 2**-20


# What a script may look for.


def report(where: str, wrong: Tensor, actual: Tensor, exact: Tensor) -> None:
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        fault(
            f"{where}: {actual[at]:.6g} for {exact[at]:.6g} at {at}, one of {int(wrong.sum())} wrong elements"
        )


def check_shapes(case: Case, results: Tensors) -> None:
    t = case.inputs
    sizes = {"out": (*t["q"].shape[:3], t["v"].shape[3])} | {"d" + name: x.shape for name, x in t.items()}
    for name, size in sizes.items():
        if name in results and getattr(results[name], "shape", None) != size:
            fault(f"{name} is no tensor of shape {tuple(size)}")


def check_values(case: Case, results: Tensors) -> None:
    check_shapes(case, results)
    for name in (name for name in "qkv" if "d" + name in results and "cu_seqlens_q" in case.inputs):
        gradient = results["d" + name]
        report(
            f"d{name} in rows of no sequence",
            unused(case.inputs, name) & (gradient != 0),
            gradient,
            gradient.new_zeros(gradient.shape),
        )
    for where, actual, exact, allowance in comparisons(case, results):
        report(where, exact.isfinite() & ~((actual - exact).abs() <= allowance), actual, exact)


def check_finite(case: Case, results: Tensors) -> None:
    for where, actual, exact, _ in comparisons(case, results):
        report(
            where, (exact.isfinite() & ~actual.isfinite()) | (exact.isinf() & actual.isnan()), actual, exact
        )


def check_nan_arrives(case: Case, results: Tensors) -> None:
    for where, actual, exact, _ in comparisons(case, {"out": results["out"]}):
        report(where, exact.isnan() & actual.isfinite(), actual, exact)


def check_untouched(case: Case, results: Tensors) -> None:
    fresh = place(case, case.call, {})
    for edit in case.call.edits:
        apply(edit, fresh)
    pairs = {name: (x, fresh[name]) for name, x in case.inputs.items()}
    for name, (now, before) in (pairs | {"out": (results["returned"], results["out"])}).items():
        if not torch.equal(now.detach().float().nan_to_num(), before.detach().float().nan_to_num()):
            fault(f"the call changes {name}")


def check_own_memory(case: Case, results: Tensors) -> None:
    if results["returned"].data_ptr() == run(case, case.call, case.inputs)["returned"].data_ptr():
        fault("two calls return the same memory")


def weights_wanted(case: Case) -> Tensor:
    def attend(t: Tensors) -> Tensor:
        out = torch.zeros(*t["q"].shape[:3], t["v"].shape[3], device=case.device)
        for i, g, heads in heads_of(case, t):
            sequence_of(t, out, i, False)[heads] = reference(case, t, i, g, heads, None)["out"][0]
        return out

    return read_weights(case, attend)


def check_mask(case: Case, results: Tensors) -> None:
    check_values(case, results)
    used, wanted = weights_used(case), weights_wanted(case)
    report(
        "the mask, with 1 for a key that is seen", (used != wanted) & ~unused(case.inputs, "q"), used, wanted
    )


def check_dropout(case: Case, results: Tensors) -> None:
    visible, keep, rate = weights_wanted(case), weights_used(case), case.call.dropout
    if not torch.equal(keep, weights_used(case)):
        fault("one seed gives two masks")
    share = 1 - keep[visible].double().mean()
    if abs(share - rate) > 1 / 256 + 5 * (rate / visible.sum()).sqrt():
        fault(f"dropout removes {share:.1%} of the weights")
    for axis, name in enumerate(("batch entries", "heads", "rows")):
        both = visible & visible.roll(1, axis)
        agreeing = (keep == keep.roll(1, axis))[both].double().mean()
        if keep.shape[axis] > 1 and both.sum() > 100 and agreeing > 1 - share * (1 - share):
            fault(f"{name} share their dropout mask")
    check_values(case, results)


def apply(edit: list[Change], t: Tensors) -> None:
    for name, index, value in edit:
        stored(t[name])[index] = value


def main(case: Case) -> None:
    print("calling the kernel", flush=True)
    for call in case.calls:
        t = case.inputs = place(case, call, case.inputs)
        for edit in call.edits:
            if call.stepwise:
                run(case, call, t)
            apply(edit, t)
        results = run(case, call, t)
    case.check(case, results)
    deadline = time.monotonic() + 30
    for _ in itertools.takewhile(lambda _: time.monotonic() < deadline, range(case.runs - 1)):
        again = run(case, case.call, t)
        if not all(torch.equal(x, again[name]) for name, x in results.items()):
            case.check(case, again)
    print("no fault shows")
