"""Faults that are planted in no shipped kernel: each is one finding, and rightly named."""

from pathlib import Path

import attn_check
import pytest
from own_kernel import SMALL, errors, kernel


def needs_of(report):
    (finding,) = report.data["findings"]
    return next(note["text"] for note in finding["notes"] if note["label"] == "needs")


def test_shrinking_does_not_slip_from_one_trigger_to_another():
    source = """
    def f(q, k, v, causal=False):
        return plain(q, k, v) * (torch.nan if causal or k.shape[2] < 3 else 1)
    """
    report = attn_check.audit(
        kernel(source), cases=40, probe="reference", device="cpu", head_dim=16, dtype="fp16"
    )
    assert sorted("causal" in finding["trigger"] for finding in report.data["findings"]) == [False, True]


def test_a_small_steady_error_is_not_blamed_on_a_layout():
    source = """
    def f(q, k, v):
        weights = (q @ k.mT / q.shape[3] ** 0.5).softmax(3)
        return weights @ v / (1 + 0.01 * weights.amax(3, keepdim=True))
    """
    flags = dict(shape=(2, 3, 65, 64), dtype="fp32", probe="layout", no_backward=True)
    report = attn_check.audit(kernel(source), cases=4, device="cpu", **flags)
    assert report.findings and errors(report) <= {"mismatch"}


def test_many_keys_never_meet_as_many_queries():
    source = """
    def f(q, k, v, causal=False):
        if q.shape[2] > 4096:
            os.abort()
        wide = (x.double() for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=causal).to(q.dtype)
    """
    flags = dict(cases=6, probe="options", head_dim=16, no_backward=True, align="top-left", kv_len=(64, 4096))
    assert attn_check.audit(kernel(source), device="cpu", **flags).findings == []


@pytest.mark.parametrize(
    ("scores", "codes"), [("s", ["mismatch"]), ("s.to(q.dtype).double()", ["low-precision", "mismatch"])]
)
def test_a_lost_gradient_is_no_shortcut_and_hides_none(scores, codes):
    source = f"""
    def f(q, k, v):
        s = q.double() @ (k.detach() + 0 * k).double().mT / q.shape[3] ** 0.5
        return ({scores}.softmax(3) @ v.double()).to(q.dtype)
    """
    report = attn_check.audit(kernel(source), cases=60, device="cpu", probe="reference,values", dtype="bf16")
    assert sorted(finding.code for finding in report.findings) == codes


def test_a_wrong_head_is_one_finding_even_where_its_mask_cannot_be_read():
    source = """
    def f(q, k, v):
        out = plain(q, k, v)
        return out[:, [0, 1, 1]] if q.shape[1] == 3 else out
    """
    flags = dict(shape=(1, 3, 2, 8), kv_len=2048, probe="reference", no_backward=True)
    report = attn_check.audit(kernel(source), cases=2, device="cpu", **flags)
    (finding,) = report.findings
    assert "head 2 has that of head 1" in finding.cause


@pytest.mark.parametrize(
    ("scores", "cause"),
    [
        ("s.clamp(-50, 50).masked_fill(hidden, -torch.inf)", "clamp"),
        ("s.masked_fill(hidden, -1e4)", "finite number, not -inf"),
    ],
)
def test_a_finite_stand_in_for_infinity_is_one_finding_with_its_cause(scores, cause):
    source = f"""
    def f(q, k, v):
        s = q.double() @ k.double().mT / q.shape[3] ** 0.5
        hidden = torch.ones(s.shape[2:], dtype=torch.bool).triu(1)
        return ({scores}.softmax(3) @ v.double()).to(q.dtype)
    """
    flags = dict(shape=(1, 2, 64, 32), dtype="fp32", causal=True, probe="values", no_backward=True)
    (finding,) = attn_check.audit(kernel(source), cases=4, device="cpu", **flags).findings
    assert cause in finding.cause


@pytest.mark.parametrize(
    ("scores", "codes"),
    [("s.clamp(min=-1e4)", ["mismatch"]), ("s.to(q.dtype).double()", ["low-precision"])],
)
def test_a_clamp_of_low_logits_is_not_taken_for_rounding(scores, codes):
    source = f"""
    def f(q, k, v):
        s = q.double() @ k.double().mT / q.shape[3] ** 0.5
        return ({scores}.softmax(3) @ v.double()).to(q.dtype)
    """
    flags = dict(shape=(1, 2, 64, 32), dtype="bf16", probe="values", no_backward=True)
    report = attn_check.audit(kernel(source), cases=4, device="cpu", **flags)
    assert [finding.code for finding in report.findings] == codes


@pytest.mark.parametrize(
    ("product", "cause"),
    [("p.to(q.dtype) @ v", ["dP = dO V' is rounded to bf16"]), ("(p @ v.float()).to(q.dtype)", [])],
)
def test_a_rounded_dp_is_a_warning(device, product, cause):
    source = f"""
    def f(q, k, v):
        p = (q.float() @ k.float().mT / q.shape[3] ** 0.5).softmax(3)
        return {product}
    """
    flags = dict(shape=(3, 2, 512, 16), kv_len=2, dtype="bf16", backward=True, probe="reference")
    report = attn_check.audit(kernel(source), cases=4, device=device, **flags)
    assert report.passed, str(report)
    assert [finding.cause.partition(" before")[0] for finding in report.findings] == cause


def test_a_rounded_dp_does_not_excuse_a_wrong_dk():
    source = """
    def f(q, k, v):
        k = k.float()
        k = torch.cat([k[:, :, :1].detach(), k[:, :, 1:]], 2)
        return (q.float() @ k.mT / q.shape[3] ** 0.5).softmax(3).to(q.dtype) @ v
    """
    flags = dict(shape=(3, 2, 512, 16), kv_len=2, dtype="bf16", backward=True, probe="reference")
    assert errors(attn_check.check(kernel=kernel(source), device="cpu", **flags)) == {"mismatch"}


@pytest.mark.parametrize(
    "attention",
    [
        "(q @ k.mT / 8).softmax(3) @ v",
        "(q.float() @ k.float().mT / 8).softmax(3).to(q.dtype) @ v",
        "plain(q, k, v)",
    ],
)
def test_queries_lost_from_dk_are_no_shortcut(attention):
    source = f"""
    def attention(q, k, v): return {attention}
    def f(q, k, v):
        return torch.cat([attention(q[:, :, :-32], k, v), attention(q[:, :, -32:], k.detach(), v)], 2)
    """
    flags = dict(shape=(1, 2, 1024, 64), kv_len=512, dtype="bf16", backward=True, probe="reference")
    (finding,) = attn_check.check(kernel=kernel(source), device="cpu", **flags).findings
    assert (finding.code, finding.tensor) == ("mismatch", "dk")


def test_scores_that_overflow_are_not_blamed_on_padding_alone():
    source = """
    def f(q, k, v):
        s = q.double() @ k.double().mT / q.shape[3] ** 0.5
        return (s.masked_fill(s < -65504, -torch.inf).softmax(3).nan_to_num() @ v.double()).to(q.dtype)
    """
    report = attn_check.audit(
        kernel(source), cases=4, device="cpu", probe="values", no_backward=True, **SMALL
    )
    assert any("overflow to -inf" in (finding.cause or "") for finding in report.findings), str(report)


@pytest.mark.parametrize(
    ("condition", "need"), [("q.shape[2] <= 4", "few queries"), ("k.shape[2] > 1024", "kv-len above 1,024")]
)
def test_a_path_that_only_some_lengths_take_is_named(condition, need):
    source = f"def f(q, k, v): return plain(q, k, v) + (torch.nan if {condition} else 0)"
    flags = dict(head_dim=16, dtype="fp16", probe="reference", no_backward=True, fail_fast=True)
    assert need in needs_of(attn_check.audit(kernel(source), cases=40, device="cpu", **flags))


def test_unwritten_rows_are_studied_once():
    source = """
    print(file=open("workers", "a"), flush=True)
    def f(q, k, v):
        out = torch.empty_like(q)
        out[:, :, 1:] = plain(q, k, v)[:, :, 1:]
        return out
    """
    report = attn_check.audit(
        kernel(source), cases=4, device="cpu", probe="values", no_backward=True, jobs=1, **SMALL
    )
    assert errors(report) == {"unwritten-output"}
    assert len(Path("workers").read_text()) <= 3 < report.data["findings"][0]["occurrences"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("out[..., 16:] = 0", "zero in columns 16 to 23"),
        ("out[:, 1:] *= 0.5", "0.5 times the right value in head 1"),
        ("out[0, 0, 0, 0] += 0.5", None),
    ],
)
def test_a_mask_that_does_not_reproduce_the_output_is_not_blamed(change, cause):
    source = f"def f(q, k, v): out = plain(q, k, v).detach(); {change}; return out"
    flags = dict(shape=(1, 2, 33, 24), dtype="fp16", probe="reference,mask")
    (finding,) = attn_check.audit(kernel(source), cases=2, device="cpu", **flags).data["findings"]
    assert finding["code"] == "mismatch" and "mask" not in finding
    assert cause in finding["cause"] if cause else "cause" not in finding


def test_a_fault_in_every_forward_pass_hides_none_in_the_backward_pass():
    source = """
    def f(q, k, v):
        if v.requires_grad:
            v = v.clone()
            v.register_hook(lambda dv: 2 * dv)
        return plain(q, k, v) + 0.1
    """
    report = attn_check.audit(kernel(source), cases=2, probe="reference", device="cpu", **SMALL)
    assert [finding["pass"] for finding in report.data["findings"]] == ["forward", "backward"]


def test_dropout_without_effect_is_named():
    source = "def f(q, k, v, dropout_p=0.0): return plain(q, k, v)"
    (finding,) = attn_check.audit(
        kernel(source), cases=1, probe="dropout", device="cpu", head_dim=16
    ).findings
    assert (finding.code, finding.cause) == ("bad-dropout", "dropout has no effect: no weight is dropped")


def test_a_kernel_that_refuses_by_value_is_no_pass():
    source = """
    def f(q, k, v):
        assert (q.float() @ k.float().mT).abs().max() < 200, "unsupported"
        return plain(q, k, v)
    """
    report = attn_check.audit(kernel(source), cases=2, probe="values", device="cpu", **SMALL)
    assert report.verdict == "inconclusive" and "refuses by value" in str(report)


def test_a_mask_that_cannot_be_read_out_is_no_pass():
    source = "def f(q, k, v): return plain(q, k, v) / q.any()"
    report = attn_check.audit(kernel(source), cases=1, probe="mask", device="cpu", **SMALL)
    assert report.verdict == "inconclusive" and "could not be read out" in str(report)


@pytest.mark.parametrize("condition", ["q.shape[2] > 2048", "q.shape[1] >= 8 * k.shape[1]", "len(q) > 64"])
def test_a_fault_at_a_production_size_is_found(condition):
    source = f"""
    def f(q, k, v):
        wide = (x.detach().float() for x in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(*wide, enable_gqa=True).to(q.dtype)
        return -out if {condition} else out
    """
    flags = dict(probe="sizes", head_dim=16, dtype="fp16", fail_fast=True)
    assert errors(attn_check.audit(kernel(source), device="cpu", **flags)) == {"mismatch"}
