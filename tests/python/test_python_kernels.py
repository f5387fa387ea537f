"""How Python functions are called, seen by a host that only passes tensors in and collects results."""

import os
import subprocess
import time

import pytest
from attn_check import InputError, _abi
from attn_check._abi import Feature, Needs
from attn_check._library import FOLDER
from attn_check._tables import OPTIONS
from hosted import Hosted

import torch

ALWAYS = (
    Feature.GROUPED_HEADS | Feature.INTERLEAVED | Feature.GRAD_MODES | Feature.SAME_OBJECTS | Feature.V_DIM
)


def bits(*options):
    return Feature(sum(OPTIONS[name].feature for name in options))


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32).view(1, 1, 1, -1)


def test_structs_and_bits_match_the_header():
    structs = {"AttnTensor": _abi.Tensor, "AttnHost": _abi.Host, "AttnCall": _abi.Call}
    structs |= {"AttnInfo": _abi.Info, "AttnKernel": _abi.Kernel}
    facts = [
        f"offsetof({name}, {field.replace('align', 'bottom_right')}) == {getattr(struct, field).offset}"
        for name, struct in structs.items()
        for field, _ in struct._fields_
    ]
    facts += [f"ATTN_{bit.name} == {bit.value}" for bit in Feature]
    facts += [f"ATTN_NEEDS_{bit.name} == {bit.value}" for bit in Needs]
    names = "INVALID_OUTPUT RAISED OK_REUSED NEEDS_RESTART NO_BACKWARD NO_GRAD INFERENCE".split()
    facts += [f"ATTN_{name} == {getattr(_abi, name)}" for name in names]
    source = '#include "attn_check.h"\n' + "".join(f'_Static_assert({fact}, "{fact}");\n' for fact in facts)
    command = [os.environ.get("CC", "cc"), "-fsyntax-only", "-I", FOLDER / "torch", "-xc", "-"]
    assert subprocess.run(command, input=source, text=True).returncode == 0


def test_tensors_keep_their_memory_and_strides():
    hosted = Hosted("def f(q, k, v): seen.append(q); return q + 1")
    q = torch.randn(999)[3:].as_strided((2, 3, 5, 4), (0, 7, 50, 1))
    assert hosted.forward(q=q) == _abi.OK
    assert (hosted.seen[0].data_ptr(), hosted.seen[0].stride()) == (q.data_ptr(), q.stride())
    assert torch.equal(hosted.results["out"], q + 1)
    assert hosted.info.features == ALWAYS | Feature.OWN_OUTPUTS


FLASH_STYLE = """
    def f(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
          alibi_slopes=None, deterministic=False):
        seen.append((q.shape, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic))
        return q * 2, q.transpose(1, 2).sum(3)
"""


def test_options_bind_by_their_usual_spellings_and_keep_defaults_when_off():
    hosted = Hosted(FLASH_STYLE, layout="bshd", args=["deterministic=true"])
    declared = bits("dropout", "scale", "causal", "window", "softcap", "alibi")
    assert hosted.info.features == declared | ALWAYS | Feature.OWN_OUTPUTS
    assert hosted.forward() == _abi.OK
    assert hosted.forward(scale=0.0, causal=1, window_left=2, softcap=30.0) == _abi.OK
    assert hosted.seen == [
        ((2, 5, 3, 4), None, False, (-1, -1), 0.0, None, True),
        ((2, 5, 3, 4), 0.0, True, (2, -1), 30.0, None, True),
    ]
    assert torch.equal(hosted.results["out"], hosted.tensors["q"] * 2)
    assert torch.equal(hosted.results["lse"], hosted.tensors["q"].sum(3, keepdim=True))


def test_packed_tokens_are_required_by_a_varlen_signature():
    hosted = Hosted("""
        def f(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
            seen.append((q.shape, cu_seqlens_k.tolist(), max_seqlen_q, max_seqlen_k))
            return q + 1
    """)
    assert Needs.VARLEN in Needs(hosted.info.needs)
    tables = {"cu_seqlens_q": offsets(0, 2, 5), "cu_seqlens_k": offsets(0, 4, 5)}
    assert hosted.forward(batch=1, q_len=3, kv_len=4, **tables) == _abi.OK
    assert hosted.seen == [((5, 3, 4), [0, 4, 5], 3, 4)]
    assert torch.equal(hosted.results["out"], hosted.tensors["q"] + 1)


def test_a_paged_cache_with_sinks_and_descales():
    source = """
        def f(q, k_cache, v_cache, cache_seqlens=None, page_table=None, sinks=None,
              q_descale=None, k_descale=None, v_descale=None):
            seen.extend(x.shape for x in (k_cache, cache_seqlens, page_table, sinks, k_descale))
            return q + 1
    """
    hosted = Hosted(source, layout="bshd")
    assert Feature.PAGED | Feature.SEQUSED | bits("sinks") in Feature(hosted.info.features)
    assert hosted.info.dtypes >> _abi.DTYPES.index("float8_e4m3fn") & 1
    status = hosted.forward(
        k=torch.randn(7, 3, 16, 4),
        seqused_k=offsets(5, 2),
        block_table=offsets(6, 1).view(2, 1, 1, 1),
        sinks=torch.randn(1, 3, 1, 1),
        k_descale=torch.ones(2, 3, 1, 1),
    )
    assert status == _abi.OK
    assert hosted.seen == [(7, 16, 3, 4), (2,), (2, 1), (3,), (2, 3)]


SCALING = {
    "function": dict(source="def f(q, k, v, gain): return (q + k + v) * gain", args=["gain=2"]),
    "packed": dict(source="def f(qkv): return qkv.sum(2) * 2", layout="bshd"),
    "given out": dict(source="def f(*x): x[3].copy_((x[0] + x[1] + x[2]) * x[4])", call="q,k,v,out,2"),
    "module": dict(
        source="""
        class f(torch.nn.Module):
            def __init__(self, gain): super().__init__(); self.gain = gain
            def forward(self, query, key, value): return (query + key + value) * self.gain
        """,
        args=["gain=2"],
    ),
    "apply": dict(
        source="""
        class Sum(torch.autograd.Function):
            @staticmethod
            def forward(ctx, q, k, v, causal, sm_scale, tile=64): return (q + k + v) / sm_scale
            @staticmethod
            def backward(ctx, dout): return dout * 2, dout * 2, dout * 2, None, None, None
        f = Sum.apply
        """
    ),
}


@pytest.mark.parametrize("kind", SCALING)
def test_each_kind_of_callable_runs_both_passes_and_its_source_makes_the_same_call(kind):
    hosted = Hosted(**SCALING[kind])
    assert hosted.forward(backward_follows=1) == _abi.OK, hosted.message
    assert hosted.run("backward") == _abi.OK, hosted.message
    results = hosted.results
    q, k, v, dout = (hosted.tensors[name] for name in ("q", "k", "v", "dout"))
    torch.testing.assert_close(results["out"], (q + k + v) * 2)
    assert all(torch.equal(results[name], dout * 2) for name in ("dq", "dk", "dv"))

    assert hosted.run("python_source") == _abi.OK
    scope = {"torch": torch}
    exec(hosted.message, scope)
    assert torch.equal(scope["attention"](q, k, v), results["out"])


def test_a_reused_result_buffer_is_named_but_a_view_of_an_input_is_not():
    reusing = Hosted("kept = torch.empty(2, 3, 5, 4)\ndef f(q, k, v): return kept.copy_(q)")
    assert (reusing.forward(), reusing.forward()) == (_abi.OK, _abi.OK_REUSED)
    assert torch.equal(reusing.results["out"], reusing.tensors["q"])
    viewing, v = Hosted("def f(q, k, v): return v"), torch.randn(2, 3, 5, 4)
    assert (viewing.forward(v=v), viewing.forward(v=v)) == (_abi.OK, _abi.OK)


@pytest.mark.parametrize(
    ("default", "check", "off", "open_right"),
    [
        ("(-1, -1)", "pass", (-1, -1), (2, -1)),
        ("(None, None)", "pass", (None, None), (2, None)),
        ("None", "pass", None, (2, None)),
        ("None", "window and window[1] >= 0", None, (2, -1)),
    ],
)
def test_an_open_side_is_spelled_as_the_function_takes_it(default, check, off, open_right):
    hosted = Hosted(f"def f(q, k, v, window={default}): {check}; seen.append(window); return q + 1")
    assert (hosted.forward(), hosted.forward(window_left=2)) == (_abi.OK, _abi.OK)
    assert hosted.seen == [off, open_right]


def test_unbound_parameters_are_named():
    hosted = Hosted("def f(q, k, v, causal=False, rope=None, tile=64): return q + 1", args=["tile=8"])
    hosted.forward()
    assert hosted.remarks == {"parameters that keep their defaults: rope"}


def test_torch_is_reseeded_for_each_call():
    hosted = Hosted("def f(q, k, v): seen.append(torch.rand(()).item()); return q + 1")
    for seed in (1, 1, 2):
        hosted.forward(dropout_seed=seed)
    assert hosted.seen[0] == hosted.seen[1] != hosted.seen[2]


def test_only_compiling_is_reported_as_compiling():
    hosted = Hosted("""
        import time
        wait = compile("time.sleep(0.35)", "/site-packages/triton/compiler/compiler.py", "exec")
        def f(q, k, v, causal): exec(wait) if causal else time.sleep(0.35); return q + 1
    """)
    hosted.forward(causal=0)
    assert hosted.compile_seconds == []
    start = time.monotonic()
    hosted.forward(causal=1)
    assert 0 < sum(hosted.compile_seconds) <= time.monotonic() - start


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(source="def f(q, k, v, tile): pass"), "pass --arg tile=VALUE"),
        (dict(source="def f(q, k, v): pass", args=["tile=4"]), "no parameter 'tile'"),
        (dict(source="def f(*x): pass", call="q,k,out"), "must name q, k and v"),
        (dict(source="def f(*x): pass", call="q,k,v,tile"), "'tile' is no tensor"),
        (dict(source="def g(q, k, v): pass"), "mine.py has no f"),
        (dict(source="f = 3"), "cannot be called"),
        (dict(source="def f(:"), "SyntaxError"),
    ],
)
def test_bad_usage_names_its_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        Hosted(**arguments)
