"""Correct results in other conventions and orders of summing pass, and wrong ones beside them do not."""

import attn_check
import pytest
from attn_check import AttentionError, assert_attention

import torch


def inputs(device, heads=2, kv_heads=2, rows=40, keys=56, dtype=torch.float16):
    torch.manual_seed(0)
    sizes = ((heads, rows), (kv_heads, keys), (kv_heads, keys))
    return [torch.randn(2, *size, 32).to(device, dtype) for size in sizes]


def logits(q, k):
    return q.double() @ k.double().mT / 32**0.5


def ahead(q, k):
    rows, keys = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    return keys - rows[:, None] - (len(keys) - len(rows))


def test_an_lse_that_counts_alibi_from_key_0(device):
    q, k, v = inputs(device)
    slopes = torch.tensor([0.1, 0.3], device=device)
    s = logits(q, k) + slopes[:, None, None] * torch.arange(56, device=device)
    s = s.masked_fill(ahead(q, k) > 0, -torch.inf)
    out, lse = (s.softmax(3) @ v.double()).half(), s.logsumexp(3).float()
    assert not assert_attention(q, k, v, out, lse=lse, causal=True, alibi_slopes=slopes).findings
    with pytest.raises(AttentionError, match="lse"):
        assert_attention(q, k, v, out, lse=lse + 0.05, causal=True, alibi_slopes=slopes)


def test_a_finite_lse_for_a_row_without_keys(device):
    q, k, v = inputs(device, rows=56, keys=40)
    s = logits(q, k).masked_fill(ahead(q, k) > 0, -torch.inf)
    out, lse = (s.softmax(3).nan_to_num() @ v.double()).half(), s.logsumexp(3).float()
    options = dict(causal=True, align="bottom-right")
    assert not assert_attention(q, k, v, out, lse=lse.clamp(min=-5e4), **options).findings
    with pytest.raises(AttentionError, match="lse"):
        assert_attention(q, k, v, out, lse=lse.nan_to_num(neginf=0), **options)


def test_interleaved_kv_heads(device):
    q, k, v = (x.requires_grad_() for x in inputs(device, heads=6))
    out = (logits(q, k.double().repeat(1, 3, 1, 1)).softmax(3) @ v.double().repeat(1, 3, 1, 1)).half()
    dout = torch.randn_like(out)
    more = dict(zip(("dq", "dk", "dv"), torch.autograd.grad(out, (q, k, v), dout), strict=True), dout=dout)
    with pytest.raises(AttentionError, match="--kv-head-order modulo"):
        assert_attention(q, k, v, out, **more)
    attn_check.save_case("case.h5", q, k, v, out, kv_head_order="modulo", **more)
    assert not assert_attention(**attn_check.load_case("case.h5", device=device)).findings


def test_a_mask_in_which_true_hides(device):
    q, k, v = inputs(device)
    hidden = ahead(q, k) > 0
    out = (logits(q, k).masked_fill(hidden, -torch.inf).softmax(3) @ v.double()).half()
    with pytest.raises(AttentionError, match="--mask-inverted"):
        assert_attention(q, k, v, out, bias=hidden)
    assert not assert_attention(q, k, v, out, bias=hidden, mask_inverted=True).findings


def test_the_mask_before_the_softcap(device):
    q, k, v = inputs(device)
    s = 2 * torch.tanh(logits(q, k).masked_fill(ahead(q, k) > 0, -torch.inf) / 2)
    with pytest.raises(AttentionError, match="mask comes before the softcap"):
        assert_attention(
            q, k, v, (s.softmax(3) @ v.double()).half(), causal=True, align="bottom-right", softcap=2
        )


def test_blocks_merged_by_interpolation(device):
    q, k, v = inputs(device, rows=512, dtype=torch.float32)
    s = 8 * logits(q, k)
    out, lse = torch.zeros_like(q), torch.full((2, 2, 512, 1), -torch.inf, device=device).double()
    for block, values in zip(s.split(7, 3), v.split(7, 2), strict=True):
        own = block.logsumexp(3, keepdim=True)
        out = out - torch.sigmoid(own - lse).float() * (out - (block.softmax(3) @ values.double()).float())
        lse = torch.logaddexp(lse, own)
    assert not assert_attention(q, k, v, out, scale=8 / 32**0.5).findings
    with pytest.raises(AttentionError):
        assert_attention(q, k, v, out + 2e-5, scale=8 / 32**0.5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_partial_results_in_16_bits_in_both_passes(device, dtype):
    q, k, v = inputs(device, rows=256, keys=256, dtype=dtype)
    dout = torch.randn_like(q)

    def in_parts(weights, operand):
        parts = zip(weights.to(dtype).split(64, 3), operand.split(64, 2), strict=True)
        return sum((a.float() @ b.float()).to(dtype).float() for a, b in parts).to(dtype)

    p = logits(q, k).softmax(3).float()
    out = in_parts(p, v)
    ds = p * (dout.float() @ v.float().mT - (dout.float() * out).sum(3, keepdim=True)) / 32**0.5
    gradients = dict(dq=in_parts(ds, k), dk=in_parts(ds.mT, q), dv=in_parts(p.mT, dout))
    assert not assert_attention(q, k, v, out, dout=dout, **gradients).findings
