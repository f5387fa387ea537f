"""FlashInfer Trace: a definition with its reference, and workloads that give its free axes their sizes."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ._library import Inconclusive, InputError
from ._parameters import PARTS, meaning_of, parameters_of
from ._target import imported
from ._trace_solutions import built, read_fields, reading

_TABLES = ("cu_seqlens_q", "cu_seqlens_k", "kv_indptr", "kv_indices", "last_page_len")
_MOST_TABLE_ENTRIES = 1 << 26  # Of all workloads together.


class Definition:
    def __init__(self, path: str) -> None:
        fields = read_fields(path, name=str, axes=dict, inputs=dict, outputs=dict, reference=str)
        self.path, self.name, self.reference = path, fields["name"], fields["reference"]
        with reading(path):
            axes = fields["axes"]
            self.constants = {name: int(x["value"]) for name, x in axes.items() if x["type"] == "const"}
            self.inputs, self.outputs = (
                {name: (list(x["shape"] or ()), str(x["dtype"])) for name, x in fields[side].items()}
                for side in ("inputs", "outputs")
            )
        for name, (shape, _) in (self.inputs | self.outputs).items():
            for axis in set(map(str, shape)) - axes.keys():
                raise InputError(f"{path}: {name} has the axis '{axis}', which is not among the axes")
        self.names = self._names_by_meaning()
        self.is_latent = "ckv" in self.names
        self.is_paged = not self.names.keys().isdisjoint(("kv_indices", "indices"))
        self.operands = ("q_nope", "ckv", "ckv") if self.is_latent else ("q", "k", "v")

    def _names_by_meaning(self) -> dict[str, str]:
        names = {meaning_of(name) or name: name for name in self.inputs}
        if "kv_indices" not in names:  # Without pages, the offsets count keys.
            names = {"cu_seqlens_k" if x == "kv_indptr" else x: name for x, name in names.items()}
        if names.keys() - {"scale", "indices", *_TABLES} not in ({*"qkv"}, {*PARTS}):
            raise Inconclusive(
                f"{self.path} is not attention as we model it: its inputs are {', '.join(self.inputs)}"
            )
        if list(map(meaning_of, self.outputs)) not in (["out"], ["out", "lse"]):
            raise Inconclusive(
                f"{self.path} is not attention as we model it: its outputs are {', '.join(self.outputs)}"
            )
        return names

    def shape_of(self, meaning: str, sizes: dict[str, int]) -> list[int]:
        axes = self.inputs[self.names[meaning]][0]
        return [(sizes | self.constants)[axis] for axis in axes]

    def axes(self) -> str:
        ranks = [len(self.inputs[self.names[x]][0]) for x in self.operands]
        is_paged, is_packed = self.is_paged, "cu_seqlens_q" in self.names
        if is_paged and ranks == ([3, 3, 3] if self.is_latent else [3, 4, 4]):
            return ("shd," if is_packed else "bhd,") + ("bsd" if self.is_latent else "bshd")
        if not is_paged and ranks == [3, 3, 3] and is_packed and "cu_seqlens_k" in self.names:
            return "shd"
        raise Inconclusive(
            f"{self.path} is neither paged nor ragged attention: Q, K and V have the ranks {ranks}"
        )

    def sizes(self) -> dict[str, Any]:
        q, k, v = (self.inputs[self.names[x]] for x in self.operands)
        if len({q[1], k[1], v[1]}) > 1:
            raise Inconclusive(f"{self.path}: Q, K and V in {q[1]}, {k[1]} and {v[1]} are not modelled")
        first, cache, values = self.operands
        sizes = {"dtype": q[1], "heads": self.constant(first, -2), "v_dim": self.constant(values, -1)}
        sizes |= {"page_size": self.constant(cache, 1)} if self.is_paged else {}
        if self.is_latent:
            columns = self.constant(first, -1) + self.constant("q_pe", -1)
            return sizes | {"kv_heads": 1, "head_dim": columns, "latent": sizes["v_dim"]}
        return sizes | {"kv_heads": self.constant(cache, -2), "head_dim": self.constant(first, -1)}

    def constant(self, meaning: str, place: int) -> int:
        with reading(self.path):
            axis = self.inputs[self.names[meaning]][0][place]
        if axis not in self.constants:
            raise Inconclusive(f"{self.path}: its axis {axis} varies, where attention tasks have a constant")
        return self.constants[axis]


def _stored(entry: dict[str, Any], workloads: Path) -> list[int]:
    """A path counts from the root of the data set, which is some folder above the workloads."""
    from safetensors import SafetensorError, safe_open

    for folder in workloads.resolve().parents:
        if (path := folder / entry["path"]).is_file():
            try:
                with safe_open(path, "pt") as file:
                    return list(map(int, file.get_tensor(entry["tensor_key"]).flatten().tolist()))
            except SafetensorError as error:
                raise InputError(f"{path}: {error}") from None
    raise InputError(f"{workloads}: there is no {entry['path']} in any folder above it")


def _lengths(offsets: list[int]) -> list[int]:
    return [end - begin for begin, end in itertools.pairwise(offsets)]


def _require_room(entries: int, path: Path) -> None:
    if entries > _MOST_TABLE_ENTRIES:
        raise InputError(f"{path}: its tables pass the limit of {_MOST_TABLE_ENTRIES} entries")


def _listed_keys(
    entry: dict[str, Any], shapes: dict[str, list[int]], size: int, path: Path
) -> dict[str, Any]:
    """Each token gets as many keys as its stored list names, in pages of our own choice."""
    tokens, width, pages = shapes["indices"][0], shapes["indices"][-1], shapes["k"][0]
    _require_room(tokens * width, path)
    lanes = _stored(entry, path) if entry.get("type") == "safetensors" else [0] * (tokens * width)
    used = [sum(x >= 0 for x in lanes[i * width : (i + 1) * width]) for i in range(tokens)]
    table = [i % pages for i in range(tokens * -(-width // size))]
    return {"batch": tokens, "seqused_k": used, "kv_len": max(used), "block_table": table, "pages": pages}


def _problem_of(definition: Definition, workload: dict[str, Any], path: Path) -> dict[str, Any]:
    """A table that the workload leaves to chance shares its total evenly."""
    names, problem = definition.names, definition.sizes()
    shapes = {x: definition.shape_of(x, workload["axes"]) for x in names}
    shapes["q"], shapes["k"] = (shapes[x] for x in definition.operands[:2])
    entries = {x: workload["inputs"].get(name, {"type": "random"}) for x, name in names.items()}
    tables = {
        x: _stored(entries[x], path) for x in _TABLES if entries.get(x, {}).get("type") == "safetensors"
    }
    _require_room(sum(shapes[x][0] for x in _TABLES if x in names), path)

    def offsets(meaning: str, total: int) -> list[int]:
        parts = shapes[meaning][0] - 1
        return tables.get(meaning) or [total * i // parts for i in range(parts + 1)]

    if entries.get("scale", {}).get("type") == "scalar":
        problem["scale"] = float(entries["scale"]["value"])
    if "indices" in names:
        listed = _listed_keys(entries["indices"], shapes, problem["page_size"], path)
        return problem | listed | {"slot_lists": True}
    if "cu_seqlens_q" in names:
        starts = offsets("cu_seqlens_q", shapes["q"][0])
        problem |= {"cu_seqlens_q": starts, "q_tokens": shapes["q"][0], "q_len": max(_lengths(starts))}
    if "cu_seqlens_k" in names:
        starts = offsets("cu_seqlens_k", shapes["k"][0])
        problem |= {"cu_seqlens_k": starts, "kv_tokens": shapes["k"][0], "kv_len": max(_lengths(starts))}
        return problem | {"batch": len(starts) - 1}

    starts, size = offsets("kv_indptr", shapes["kv_indices"][0]), problem["page_size"]
    pages = tables.get("kv_indices") or [i % shapes["k"][0] for i in range(starts[-1])]
    counts = _lengths(starts)
    width = max(counts)
    _require_room(len(counts) * width, path)
    last = tables.get("last_page_len") or [size] * len(counts)
    used = [max((count - 1) * size + last[i], 0) * (count > 0) for i, count in enumerate(counts)]
    rows = (pages[begin:end] + [0] * (width - end + begin) for begin, end in itertools.pairwise(starts))
    problem |= {"block_table": list(itertools.chain(*rows)), "pages": shapes["k"][0]}
    return problem | {"batch": len(counts), "seqused_k": used, "kv_len": max(used)}


def _workloads_of(definition: Definition, path: Path) -> list[dict[str, Any]]:
    with reading(str(path)):
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    trials, entries = [], 0
    for number, line in enumerate(lines, 1):
        with reading(f"{path}, line {number}"):
            if not line.strip() or (record := json.loads(line))["definition"] != definition.name:
                continue
            problem = _problem_of(definition, record["workload"], path)
        entries += len(problem.get("block_table", ()))
        _require_room(entries, path)
        trials.append({"subject": {"problem": problem, "recipe": {"seed": number}}})
    if not trials:
        raise InputError(f"{path} holds no workload of {definition.name}")
    return trials


def describe(task: str, workloads: str) -> dict[str, Any]:
    definition = Definition(task)
    only: dict[str, Any] = {"axes": definition.axes(), "sizes": definition.sizes()}
    only["workloads"] = _workloads_of(definition, Path(workloads)) if workloads else []
    lanes = [f"top-k={definition.constant('indices', -1)}"] if "indices" in definition.names else []
    return {"reference": task, "readings": [only], "requirements": lanes}


def _with_outputs(definition: Definition, function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that takes its outputs as its last arguments."""

    def run(*inputs: Any) -> tuple[torch.Tensor, ...]:
        sizes = dict(definition.constants)
        for value, (axes, _) in zip(inputs, definition.inputs.values(), strict=True):
            sizes |= dict(zip(axes, getattr(value, "shape", ()), strict=False))
        q = inputs[list(definition.names).index(definition.operands[0])]
        outputs = tuple(
            q.new_empty([sizes[axis] for axis in axes], dtype=getattr(torch, dtype))
            for axes, dtype in definition.outputs.values()
        )
        function(*inputs, *outputs)
        return outputs

    return run


def solution(task: str, kernel: str, device: str) -> tuple[Callable[..., Any], list[str]]:
    definition = Definition(task)
    function: Any
    if kernel == task:
        function, takes_outputs = (
            built(task, {"reference.py": definition.reference}, "reference.py::run"),
            False,
        )
    elif kernel.endswith(".json"):
        fields = read_fields(kernel, definition=str, spec=dict, sources=list)
        if fields["definition"] != definition.name:
            raise InputError(f"{kernel} solves {fields['definition']}, and not {definition.name}")
        with reading(kernel):
            spec = fields["spec"]
            sources = {str(source["path"]): str(source["content"]) for source in fields["sources"]}
            entry, binding = str(spec["entry_point"]), spec.get("binding") or "tvm-ffi"
        function, takes_outputs = (
            built(kernel, sources, entry, binding),
            spec.get("destination_passing_style", True),
        )
    else:
        place, name = (kernel, "run") if kernel.endswith(".py") else kernel.rsplit(":", 1)
        if not callable(function := getattr(imported(place), name, None)):
            raise InputError(f"{place} has no function {name}")
        required = [x for x in parameters_of(function) if x.default is x.empty]
        takes_outputs = len(required) > len(definition.inputs)
    return _with_outputs(definition, function) if takes_outputs else function, list(definition.names)
