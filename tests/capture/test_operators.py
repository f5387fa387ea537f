"""Single calls: what counts as bad, and how each operator's arguments are read."""

import json
import random
from pathlib import Path

import attn_check
import h5py
import pytest
from torch.nn.functional import scaled_dot_product_attention as attend

import torch

NAN, INF = float("nan"), float("inf")


def inputs(shape, device="cpu", dtype=torch.float16):
    torch.manual_seed(0)
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for _ in "qkv"]


def stored_problem(pattern):
    (path,) = Path("attn-check-out").glob(pattern)
    with h5py.File(path) as case:
        return json.loads(case.attrs["problem"])


@pytest.mark.parametrize("seed", range(8))
def test_any_one_bad_element_is_located(device, seed):
    chance = random.Random(seed)
    dtype = chance.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
    shape = [
        chance.randint(1, 3),
        chance.randint(1, 5),
        chance.randint(1, 300),
        chance.choice([5, 8, 64, 72]),
    ]
    order = chance.sample(range(3), 3) + [3]
    tensors = []
    for _ in "qkv":
        memory = torch.full(
            [shape[axis] + chance.choice([0, 8]) for axis in order], NAN, dtype=dtype, device=device
        )
        view = memory.permute([order.index(axis) for axis in range(4)])[tuple(map(slice, shape))]
        tensors.append(view.normal_())
    which, place = chance.randrange(3), [chance.randrange(length) for length in shape]
    same = attn_check.watch(lambda q, k, v: torch.zeros_like(q), layout="bhsd")
    with attn_check.capture() as run:
        same(*tensors)
        tensors[which][tuple(place)] = chance.choice([NAN, INF, -INF])
        same(*tensors)
    (finding,) = run.report.findings
    assert (finding.call, finding.tensor, list(finding.index.values())) == (1, "qkv"[which], place)


def test_masks_may_hold_minus_infinity_only(device):
    q, k, v = inputs((2, 4, 32, 16), device)
    mask = torch.zeros(32, 32, dtype=q.dtype, device=device)
    mask[3], mask[:, 20:] = -INF, -INF
    with attn_check.capture(verify=1) as run:
        attend(q, k, v, mask).sum().backward()
        attend(q, k, v, mask == 0).sum().backward()
    assert run.report.passed, run.report
    mask[5, 6] = INF
    with attn_check.capture() as run:
        attend(q, k, v, mask)
    assert [(found.code, found.tensor) for found in run.report.findings] == [("non-finite-input", "bias")]


def test_overflow_inside_the_kernel_is_its_fault(device):
    q, k, v = inputs((1, 2, 64, 64), device, torch.bfloat16)
    with attn_check.capture() as run:
        attend(attend(0 * q, k, torch.full_like(v, 3e38)), k, v)
    assert [(found.code, found.call) for found in run.report.findings] == [("non-finite-output", 0)]


def test_options_reach_the_case_file(device):
    q = inputs((2, 4, 40, 16), device)[0]
    _, k, v = inputs((2, 2, 40, 16), device)
    with attn_check.capture(calls=(0, 1), verify=1) as run:
        attend(q, k, v, is_causal=True, scale=0.5, enable_gqa=True).sum().backward()
    assert run.report.passed and run.report.coverage["counts"]["verified"] == 2
    problem = stored_problem("*backward*")
    assert [problem[key] for key in ("causal", "scale", "kv_heads", "backward")] == [True, 0.5, 2, True]


def test_no_call_is_inconclusive():
    with attn_check.capture() as run:
        attend(*inputs((1, 1, 8, 8), "meta"))
    assert run.report.verdict == "inconclusive"


def test_a_scaler_that_never_recovers_is_no_excuse():
    q, k, v = inputs((1, 1, 8, 8))
    scale, growth = torch.tensor(65536.0), torch.zeros((), dtype=torch.int32)
    with attn_check.capture() as run:
        for _ in range(45):
            attend(q, k, v).backward(torch.full_like(q, NAN))
            torch._amp_update_scale_(scale, growth, torch.ones(1), 2.0, 0.5, 2000)
    assert [(found.code, found.call) for found in run.report.findings] == [("non-finite-input", 0)]


def test_infinity_that_reaches_the_weights_was_no_scalers():
    q, k, v = inputs((1, 1, 8, 8))
    with attn_check.capture() as skipped:
        attend(q, k, v).backward(torch.full_like(q, INF))
        attend(q, k, v)
    assert [found.code for found in skipped.report.findings] == ["scaled-overflow"]
    with attn_check.capture() as applied:
        attend(q, k, v).backward(torch.full_like(q, INF))
        attend(q - q.grad, k, v)
    assert [(found.code, found.call, found.tensor) for found in applied.report.findings] == [
        ("non-finite-input", 0, "dout")
    ]


def test_blind_spots_are_named():
    class MyAttention(torch.autograd.Function):
        @staticmethod
        def forward(context, q, k, v):
            return q + k + v

    with attn_check.capture() as run:
        MyAttention.apply(*inputs((1, 1, 16, 16)))
    assert run.report.verdict == "inconclusive"
    assert any("MyAttention" in sentence for sentence in run.report.assumed)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [("none", []), ("dout", [("non-finite-input", "dout")]), ("overwrite", [("input-modified", "k")])],
)
def test_a_large_backward_call_has_its_inputs_read_only_after_trouble(device, fault, expected):
    q, k, v = inputs((96, 16, 32, 64), device, torch.bfloat16)
    dout = torch.ones_like(q)
    dout[5, 3, 7, 9] = NAN if fault == "dout" else 1
    with attn_check.capture() as run:
        out = attend(q, k, v)
        k.data[40, 2] += fault == "overwrite"
        out.backward(dout)
    assert [(found.code, found.tensor) for found in run.report.findings] == expected
    if fault == "dout":
        assert list(run.report.findings[0].index.values()) == [5, 3, 7, 9]


@pytest.fixture(scope="module")
def flash_attn():
    """Operators with the signatures of FlashAttention 2's, which leave NaN in the rows of no sequence."""

    def forward(q, k, v, cu_seqlens_q, cu_seqlens_k, max_q, max_k, dropout_p, softmax_scale, causal):
        out = torch.full_like(q, NAN)
        for begin, end in zip(cu_seqlens_q[:-1], cu_seqlens_q[1:], strict=True):
            parts = [tensor[begin:end].transpose(0, 1)[None] for tensor in (q, k, v)]
            out[begin:end] = attend(*parts, is_causal=causal, scale=softmax_scale)[0].transpose(0, 1)
        return out, torch.zeros(q.shape[1], q.shape[0]), torch.empty(0), torch.tensor([11, 22])

    def backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, *_):
        for gradient in (dq, dk, dv):
            gradient[: cu_seqlens_q[-1]] = 0
        return torch.empty(0)

    options = (
        "Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k, "
        "float dropout_p, float softmax_scale, bool causal"
    )
    library = torch.library.Library("flash_attn", "FRAGMENT")
    library.define(
        f"_flash_attn_varlen_forward(Tensor q, Tensor k, Tensor v, {options})"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    )
    library.define(
        "_flash_attn_varlen_backward(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, "
        f"Tensor softmax_lse, Tensor(a!)? dq, Tensor(b!)? dk, Tensor(c!)? dv, {options}) -> Tensor"
    )
    library.impl("_flash_attn_varlen_forward", forward, "CompositeExplicitAutograd")
    library.impl("_flash_attn_varlen_backward", backward, "CompositeExplicitAutograd")
    yield torch.ops.flash_attn
    library._destroy()


def test_flash_attn_operators_with_unused_rows(flash_attn, device):
    q, k, v = (tensor.detach() for tensor in inputs((40, 2, 16), device))
    q[37:] = k[37:] = NAN
    offsets = torch.tensor([0, 12, 37], dtype=torch.int32, device=device)
    options = offsets, offsets, 25, 25, 0.25, 0.3, True
    with attn_check.capture(calls=(0, 1)) as run:
        out, lse, _, _ = flash_attn._flash_attn_varlen_forward(q, k, v, *options)
        gradients = [torch.full_like(q, NAN) for _ in "qkv"]
        flash_attn._flash_attn_varlen_backward(out.clone(), q, k, v, out, lse, *gradients, *options)
    (finding,) = run.report.findings
    assert (finding.code, finding.call, finding.tensor, finding.index["row"]) == (
        "non-finite-output",
        0,
        "dq",
        37,
    )
    assert "no sequence" in finding.cause
    assert run.report.coverage["forward"]["judged"] == 1
    problem = stored_problem("dump*forward*")
    assert problem["cu_seqlens_q"] == [0, 12, 37]
    assert [int(problem[key]) for key in ("dropout_seed", "dropout_offset", "q_len")] == [11, 22, 25]


@pytest.mark.parametrize(("keys_seen", "codes"), [(6, []), (5, ["mismatch"])])
def test_flash_attn_3_window_is_verified_bottom_right(keys_seen, codes):
    def forward(q, k, v, out, softmax_scale, is_causal, window_size_left, window_size_right):
        behind = torch.arange(20)[:, None] + 10 - torch.arange(30)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * softmax_scale
        scores = scores.masked_fill((behind < 0) | (behind >= keys_seen), -INF)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v), scores.logsumexp(-1)

    with torch.library._scoped_library("flash_attn_3", "FRAGMENT") as library, torch.no_grad():
        library.define(
            "fwd(Tensor q, Tensor k, Tensor v, Tensor? out, float softmax_scale, bool is_causal, "
            "int window_size_left, int window_size_right) -> (Tensor, Tensor)"
        )
        library.impl("fwd", forward, "CompositeExplicitAutograd")
        q, k, v = inputs((2, 30, 3, 16), dtype=torch.float32)
        with attn_check.capture(verify=1) as run:
            torch.ops.flash_attn_3.fwd(q[:, :20], k, v, None, 0.3, True, 5, 0)
    assert [found.code for found in run.report.findings] == codes
    assert run.report.coverage["counts"]["verified"] == 1
