"""One cache is both K and V, so its gradient is the sum of theirs."""

import shlex

import attn_check
import latent_kernels
import pytest
from attn_check import AttentionError, assert_attention
from test_scripts import assert_scripts_follow_the_fault

import torch

QUICK = dict(dtype="bf16", probe="reference,values,calls,empty", cases=30)


def audit(name, device="cpu", **flags):
    return attn_check.audit(f"{latent_kernels.__file__}:{name}", device=device, **QUICK | flags)


@pytest.mark.parametrize("name", ["trained", "trained_split"])
def test_a_right_kernel_passes(name, device):
    report = audit(name, device)
    assert report.passed and not report.findings, str(report)
    assert report.coverage["backward"]["judged"] > 20


@pytest.mark.parametrize(
    ("name", "fault", "words"),
    [
        ("trained", "detached", "the gradient of K alone"),
        ("trained_split", "rotary", "zero in columns 64 to 95"),
    ],
)
def test_a_fault_is_named_and_replays(name, fault, words, monkeypatch, cli):
    monkeypatch.setenv("FAULTS", fault)
    report = audit(name, probe="reference,calls")
    (finding,) = report.findings
    assert words in str(report)
    assert cli(*shlex.split(finding.replay)[1:]).returncode == 1
    assert cli("check", finding.case_file).returncode == 1
    assert not attn_check.check(finding.case_file, kernel="cpu").findings
    assert_scripts_follow_the_fault(report, monkeypatch)


@pytest.fixture
def call(device):
    """By PyTorch's own kernel, in bf16."""
    torch.manual_seed(0)
    q, kv = (torch.randn(2, heads, 70, 96, device=device).bfloat16().requires_grad_() for heads in (4, 1))
    dout = torch.randn(2, 4, 70, 64, device=device).bfloat16()
    out = torch.nn.functional.scaled_dot_product_attention(q, kv, kv[..., :64], enable_gqa=True)
    dq, dkv = torch.autograd.grad(out, (q, kv), dout)
    return dict(q=q.detach(), kv=kv.detach(), latent=64, out=out.detach(), dout=dout, dq=dq, dkv=dkv)


def test_the_gradient_of_a_saved_cache_is_judged_sharply(call, cli):
    for factor, code in ((1, 0), (1.05, 1)):
        torch.save(call | dict(dkv=call["dkv"] * factor), "call.pt")
        done = cli("check", "call.pt", "--layout", "bhsd")
        assert done.returncode == code, done.stdout + done.stderr


def test_the_gradients_of_the_split_form_are_judged_in_a_file(call, cli):
    parts = dict(q="q_nope q_pe", kv="ckv kpe", dq="dq_nope dq_pe", dkv="dckv dkpe")
    saved = dict(out=call["out"], dout=call["dout"])
    for whole, names in parts.items():
        saved.update(zip(names.split(), call[whole].split(64, dim=-1), strict=True))

    def check(values):
        torch.save(values, "call.pt")
        return cli("check", "call.pt", "--layout", "bhsd")

    assert check(saved).returncode == 0
    for name in ("dq_nope", "dq_pe", "dckv", "dkpe"):
        assert check(saved | {name: saved[name] * 1.1}).returncode == 1, name
        done = check({key: value for key, value in saved.items() if key != name})
        assert done.returncode == 2 and f"but no {name}" in done.stderr


def test_assert_attention_takes_dk_without_dv_for_the_sum(call):
    kv, dkv = call.pop("kv"), call.pop("dkv")
    assert assert_attention(**call, k=kv, v=kv[..., :64], dk=dkv, strict=True)
    dkv[1, 0, 5, 3] += 0.1
    with pytest.raises(AttentionError, match="dk"):
        assert_attention(**call, k=kv, v=kv[..., :64], dk=dkv)
