"""The function `attention` of a standalone script, which makes a call as the host makes it."""

import textwrap

import torch

from . import _abi
from ._binding import Binding
from ._shapes import FROM_LAYOUT
from ._tables import FUNCTIONS, INPUTS


def seed_of(call: _abi.Call) -> int:
    """The odd factor keeps (seed + 1, offset) apart from (seed, offset + 1)."""
    return int(call.dropout_seed + call.dropout_offset * 0x9E3779B97F4A7C15) % 2**64


def source_of(binding: Binding, call: _abi.Call, out_path: str | None, lse_source: str | None) -> str:
    """The last two say where an earlier call had its results, if that is known."""
    layout = binding.layouts(call).queries
    lines = []
    if isinstance(binding.target.function, torch.nn.Module):
        lines.append(f"function.train({call.dropout > 0})")
    if call.dropout > 0:
        lines.append(f"torch.manual_seed({seed_of(call)})")
    if "lse" in binding.meanings:
        lines.append("lse = torch.full((*q.shape[:3], 1), torch.nan, device=q.device)")
        lse_source = "lse"
    if binding.fills_out:
        dtype = "torch.bfloat16" if call.q_descale else "q.dtype"
        shape, stride = (tuple(x) for x in (call.out.contents.size, call.out.contents.stride))
        lines.append(f"out = torch.empty_strided({shape}, {stride}, dtype={dtype}, device=q.device)")
        lines.append("out.fill_(torch.nan)")

    views = binding.views(call)
    if all(name == source for name, (_, source) in views.items()):
        lines.append(f"result = {binding.expression(call)}")
    else:
        lines += [f"def call({', '.join(views)}):", f"    return {binding.expression(call)}", ""]
        sources = [
            f"same_object({source}, {', '.join(fields)})" if call.series and name != source else source
            for name, (fields, source) in views.items()
        ]
        lines.append(f"result = call({', '.join(sources)})")

    if not binding.fills_out:
        if out_path is None:
            lines.append("out = result[0] if isinstance(result, (tuple, list)) else result")
        else:
            lines.append(f"out = result{out_path}")
    out = "out" if binding.fills_out else f"out{FROM_LAYOUT[layout]}"
    lines.append(f"return {out}, {lse_source}" if lse_source else f"return {out}")
    parameters = ", ".join(field for field in (*INPUTS, *FUNCTIONS) if getattr(call, field))
    body = textwrap.indent("\n".join(lines), "    ")
    return "\n".join(binding.target.setup) + f"\n\n\ndef attention({parameters}):\n{body}\n"
