"""assert_attention and the case files, in process."""

import subprocess
import sys

import attn_check
import pytest
from attn_check import AttentionError, InputError, assert_attention, load_case, save_case

import torch


def exact(q, k, v, diagonal=None, scale=None, bias=0):
    """In fp64, rounded once. `diagonal` is the last key that row 0 sees."""
    scores = q.double() @ k.double().mT * (q.shape[-1] ** -0.5 if scale is None else scale) + bias
    if diagonal is not None:
        scores = scores + torch.full_like(scores, -torch.inf).triu(diagonal + 1)
    return (scores.softmax(-1) @ v.double()).to(q.dtype)


def draw(device="cpu", q_len=70, kv_len=70, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return [torch.randn(2, 3, length, 32, dtype=dtype, device=device) for length in (q_len, kv_len, kv_len)]


def test_importing_the_package_does_not_import_torch():
    check = "import sys, attn_check; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_right_results_pass_and_one_wrong_element_is_located(device, dtype):
    q, k, v = draw(device, dtype=dtype)
    out = exact(q, k, v, diagonal=0)
    assert assert_attention(q, k, v, out, causal=True).coverage["forward"]["judged"] == 1
    out[1, 2, 69, 5] += 0.125
    with pytest.raises(AttentionError, match="mismatch") as failure:
        assert_attention(q, k, v, out, causal=True)
    finding = failure.value.report.findings[0]
    assert (finding.tensor, finding.index) == ("out", {"batch": 1, "head": 2, "row": 69, "column": 5})


@pytest.mark.gpu
def test_the_screen_and_fp64_give_the_same_verdicts_and_numbers():
    q, k, v = draw("cuda", 2048, 2048)
    out = exact(q, k, v, diagonal=0)
    assert all(assert_attention(q, k, v, out, causal=True, exact=choice).passed for choice in (False, True))
    out[1, 2, 2000, 5] += 0.01
    messages = set()
    for choice in (False, True):
        with pytest.raises(AttentionError, match="row 2000, column 5") as failure:
            assert_attention(q, k, v, out, causal=True, exact=choice)
        messages.add(str(failure.value))
    assert len(messages) == 1


def test_causality_is_never_guessed_into_a_pass(device):
    q, k, v = draw(device)
    with pytest.raises(AttentionError) as failure:
        assert_attention(q, k, v, exact(q, k, v, diagonal=0))
    assert "causal" in failure.value.report.findings[0].cause


def test_either_alignment_passes_unless_one_is_stated(device):
    q, k, v = draw(device, q_len=40)
    for diagonal, other in ((0, "bottom-right"), (30, "top-left")):
        out = exact(q, k, v, diagonal)
        assert assert_attention(q, k, v, out, causal=True)
        with pytest.raises(AttentionError):
            assert_attention(q, k, v, out, causal=True, align=other)


def test_gradients_are_judged(device):
    q, k, v = (x.requires_grad_() for x in draw(device))
    bias = torch.randn(70, 70, device=device)
    out, dout = exact(q, k, v, scale=0.1, bias=bias), torch.randn_like(q)
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), dout)
    assert assert_attention(q, k, v, out, scale=0.1, bias=bias, dout=dout, dq=dq, dk=dk, dv=dv)
    with pytest.raises(AttentionError) as failure:
        assert_attention(q, k, v, out, scale=0.1, bias=bias, dout=dout, dq=dq, dk=dk * 1.1, dv=dv)
    assert [finding.tensor for finding in failure.value.report.findings] == ["dk"]


def test_packed_sequences(device):
    q, k, v = (x[0] for x in draw(device))
    out = torch.cat([exact(q[:, part], k[:, part], v[:, part]) for part in (slice(9), slice(9, 70))], 1)
    tensors = [x.transpose(0, 1) for x in (q, k, v, out)]
    offsets = torch.tensor([0, 9, 9, 70], dtype=torch.int32, device=device)
    save_case("packed.h5", *tensors, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    assert assert_attention(**load_case("packed.h5", device=device))
    offsets[1:3] = 10
    with pytest.raises(AttentionError):
        assert_attention(*tensors, cu_seqlens_q=offsets, cu_seqlens_k=offsets)


@pytest.mark.gpu
def test_it_waits_for_the_current_stream():
    q, k, v = draw("cuda")
    right, out = exact(q, k, v), torch.zeros_like(q)
    assert_attention(q, k, v, right)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        assert assert_attention(q, k, v, out.copy_(right))


def test_a_nan_never_passes(device):
    q, k, v = draw(device)
    out = exact(q, k, v)
    out[0, 0, 0, 0] = torch.nan
    with pytest.raises(AttentionError, match="non-finite-output"):
        assert_attention(q, k, v, out)


def test_unfit_arguments_are_refused():
    q, k, v = draw()
    out, freed = exact(q, k, v), q.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="grad_q"):
        assert_attention(q, k, v, out, grad_q=q)
    for change in (
        {"out": None},
        {"out": (out, out)},
        {"out": freed},
        {"q": q.to("meta")},
        {"v": v[:, :, 1:]},
        {"scale": float("nan")},
        {"layout": "sbhd"},
        {"align": "middle"},
    ):
        with pytest.raises(InputError):
            assert_attention(**{"q": q, "k": k, "v": v, "out": out} | change)
    for unjudgeable in ({"dropout_p": 0.1}, {"dq": q}):
        with pytest.raises(attn_check.Inconclusive):
            assert_attention(q, k, v, out, **unjudgeable)


def test_a_case_file_keeps_values_strides_and_options(device):
    q, k, v = torch.randn(2, 33, 3, 4, 16, dtype=torch.float16, device=device).unbind(2)
    out = exact(*(x.transpose(1, 2) for x in (q, k, v)), diagonal=0, scale=0.3).transpose(1, 2)
    save_case("case.h5", q, k, v, out, layout="bshd", causal=True, scale=0.3)
    case = load_case("case.h5", layout="bshd", device=device)
    for name, saved in {"q": q, "k": k, "v": v, "out": out}.items():
        assert torch.equal(case[name], saved)
        assert (case[name].stride(), case[name].storage_offset()) == (saved.stride(), saved.storage_offset())
    assert case["q"].untyped_storage().data_ptr() == case["v"].untyped_storage().data_ptr()
    assert (case["causal"], case["scale"]) == (True, 0.3)
    assert assert_attention(**case)
    assert attn_check.check("case.h5", device="cpu").passed
    assert [finding.code for finding in attn_check.check("case.h5", causal=False, device="cpu").findings] == [
        "mismatch"
    ]
    with pytest.raises(InputError, match="case.h5"):
        save_case("case.h5", q, k, v, layout="bshd")


def test_commands_return_their_reports():
    report = attn_check.check(kernel="cpu", shape=(1, 2, 33, 16), kv_heads=1, causal=True, device="cpu")
    assert (report.verdict, report.findings, bool(report)) == ("pass", [], True)
    assert "pass" in str(report)
    assert "mismatch" in attn_check.explain("mismatch")
    assert "torch:flash" in attn_check.kernels()

    for index in range(2):
        shard = attn_check.audit("cpu", cases=2, probe="reference", shard=f"{index}/2", json=f"{index}.json")
        assert shard.passed
    assert attn_check.merge("0.json", "1.json").passed
    assert not attn_check.merge("0.json")
    with pytest.raises(InputError, match="missing.pt"):
        attn_check.diff("missing.pt", "missing.pt")
