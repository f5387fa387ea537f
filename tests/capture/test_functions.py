"""attn_check.watch, around kernels that are no operators."""

import gc
import weakref

import attn_check
import pytest
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import torch


def plain(q, k, v, causal=False, softmax_scale=None):
    """On (batch, row, head, column)."""
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


@pytest.fixture
def qkv(device):
    torch.manual_seed(0)
    return [torch.randn(2, 48, 3, 16, device=device, requires_grad=True) for _ in "qkv"]


def blame(run):
    return [(found.code, found.call, found.tensor) for found in run.report.findings]


def test_right_function_passes_unchanged(qkv):
    expected = torch.autograd.grad(plain(*qkv, causal=True, softmax_scale=0.3).square().sum(), qkv)
    watched = attn_check.watch(plain, layout="bshd")
    with attn_check.capture(verify=1) as run:
        out = watched(qkv[0], v=qkv[2], k=qkv[1], causal=True, softmax_scale=0.3)
        gradients = torch.autograd.grad(out.mul_(1).square().sum(), qkv)
    assert (blame(run), run.report.coverage["counts"]["verified"]) == ([], 2)
    assert all(map(torch.equal, gradients, expected))
    assert watched(*qkv).grad_fn.name() == plain(*qkv).grad_fn.name()


def test_verify_catches_silent_wrong_values(qkv):
    watched = attn_check.watch(lambda q, k, v: plain(q, k[:, :-1], v[:, :-1]), layout="bshd")
    with attn_check.capture(verify=3) as run, torch.no_grad():
        for _ in range(6):
            watched(*qkv)
    (finding,) = run.report.data["findings"]
    assert (finding["code"], finding["call"], finding["occurrences"]) == ("mismatch", 0, 2)
    assert [found.code for found in attn_check.check(finding["case_file"]).findings] == ["mismatch"]


def test_nan_made_in_the_backward_pass(qkv):
    watched = attn_check.watch(lambda q, k, v: (plain(q, k, v) + (0 * v).sqrt(), None), layout="bshd")
    with attn_check.capture() as run:
        watched(*qkv)[0].sum().backward()
    assert blame(run) == [("non-finite-output", 0, "dv")]


def test_packed_input_changed_between_the_passes(qkv):
    packed = torch.stack(qkv, 2)
    watched = attn_check.watch(lambda qkv: plain(*qkv.unbind(2)))
    with attn_check.capture() as run:
        out = watched(packed)
        packed.data[0, 1, 1] += 1
        out.sum().backward()
    assert blame(run) == [("input-modified", 0, "k")]


def test_operators_inside_are_not_counted_again(qkv):
    with attn_check.capture() as run:
        attn_check.watch(attn_check.watch(scaled_dot_product_attention))(*qkv).sum().backward()
    assert [run.report.coverage[which]["judged"] for which in ("forward", "backward")] == [1, 1]


def test_checkpointing_still_frees_the_inputs(qkv):
    storages = []

    def layer(q, k, v):
        q = q * 2
        storages.append(weakref.ref(q.untyped_storage()))
        return attn_check.watch(plain, layout="bshd")(q, k, v)

    with attn_check.capture() as run:
        out = checkpoint(layer, *qkv, use_reentrant=False)
        gc.collect()
        assert storages[0]() is None
        out.sum().backward()
    assert run.report.passed and run.report.coverage["backward"]["judged"] == 1


def test_an_exception_passes_through_and_watching_goes_on(qkv):
    watched = attn_check.watch(plain, layout="bshd")
    with attn_check.capture(sync=True) as run:
        with pytest.raises(TypeError):
            watched(*qkv, softmax_scale="large")
        watched(qkv[0] / 0, *qkv[1:])
    assert blame(run) == [("non-finite-input", 1, "q")]


def test_a_call_that_cannot_be_read_still_runs():
    with attn_check.capture() as run:
        assert attn_check.watch(lambda text: text * 2)("a") == "aa"
    assert run.report.verdict == "inconclusive"


def test_compiled_function_is_known_to_run_unseen():
    watched = torch.compile(attn_check.watch(plain), backend="eager", fullgraph=True)
    with attn_check.capture() as run:
        watched(*torch.randn(3, 1, 8, 2, 8))
    assert any("torch.compile" in sentence for sentence in run.report.data["inconclusive"])
