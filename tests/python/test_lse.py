"""An LSE is found in any usual form, and nothing else is taken for one."""

import attn_check
import pytest
from attn_check import _abi
from hosted import Hosted
from own_kernel import SMALL, kernel

import torch

START = """
import collections
Aux = collections.namedtuple("Aux", "max_scores lse")
def f(q, k, v{}):
    o, l = q + 1, q.sum(3)
    """


@pytest.mark.parametrize(
    ("parameters", "body"),
    [
        ("", "return o, l.flatten(0, 1)"),
        ("", "return o, l.transpose(1, 2).contiguous()"),
        ("", "return o, l.transpose(1, 2).flatten(0, 1)"),
        ("", "return o, l[..., None].double()"),
        ("", "return o, torch.nn.functional.pad(l, (0, 123)).flatten(0, 1)"),
        ("", "return o, q @ k.mT, l"),
        ("", "return o, Aux(l + 1, l)"),
        ("", "return {'softmax_lse': l, 'out': o}"),
        (", return_lse=False", "return (o, l) if return_lse else o"),
        (", return_attn_probs=False", "return (o, l, None) if return_attn_probs else o"),
        (", out", "out.copy_(o); return l"),
        (", out", "return out.copy_(o), l"),
        (", out, lse=None, return_lse=False", "out.copy_(o); return_lse and lse.copy_(l)"),
    ],
)
def test_each_form_is_delivered_and_reaches_scripts(parameters, body):
    hosted = Hosted(START.format(parameters) + body)
    assert hosted.forward(lse=torch.empty(2, 3, 5, 1)) == _abi.OK, hosted.message
    q, k, v = (hosted.tensors[name] for name in "qkv")
    assert torch.equal(hosted.results["lse"].float(), q.sum(3, keepdim=True))
    assert hosted.run("python_source") == _abi.OK
    scope = {"torch": torch}
    exec(hosted.message, scope)
    assert torch.equal(scope["attention"](q, k, v)[1], hosted.results["lse"])


@pytest.mark.parametrize(
    ("body", "sizes"),
    [
        ("return o, (q @ k.mT).softmax(3)", dict(k=torch.randn(2, 3, 1, 4), kv_len=1)),
        ("return o, (q @ k.mT).softmax(3).mean(1)", dict(k=torch.randn(2, 3, 3, 4), kv_len=3)),
        ("return o, l", dict(q=torch.randn(2, 5, 5, 4), heads=5, kv_len=7)),
        ("return o, l, l + 1", {}),
        ("return o, l > 0", {}),
    ],
)
def test_what_may_be_something_else_is_named_and_not_judged(body, sizes):
    hosted = Hosted(START.format("") + body)
    assert hosted.forward(**sizes) == _abi.OK, hosted.message
    assert "lse" not in hosted.results
    assert any("result[1] is not judged" in remark for remark in hosted.remarks)


def test_a_flag_that_the_function_refuses_is_left_off():
    hosted = Hosted(START.format(", return_lse=False") + "assert not return_lse; return o")
    assert hosted.forward() == _abi.OK
    assert any("refuses its flag" in remark for remark in hosted.remarks)


@pytest.mark.parametrize(("shift", "tensors"), [(0, []), (0.25, ["lse"])])
def test_a_16_bit_lse_is_allowed_its_rounding(device, shift, tensors):
    source = f"""
    def f(q, k, v):
        lse = (q.double() @ k.double().mT / q.shape[3] ** 0.5).logsumexp(3) + {shift}
        return plain(q, k, v), lse.bfloat16().flatten(0, 1)
    """
    report = attn_check.check(kernel=kernel(source), probe="reference", device=device, **SMALL)
    assert [finding.tensor for finding in report.findings] == tensors
