"""Attention with every option. It is wrong in calls that use $FAULTS, and has the convention $CONVENTION."""

import math
import os

import torch


def documents(b, h, q_idx, kv_idx):
    return (q_idx + b) // 5 == (kv_idx + b) // 5


def tilt(score, b, h, q_idx, kv_idx):
    return score * 1.5 + (q_idx - kv_idx) * (h + 1) / 16


def negated_gradient(x):
    return torch.where(x.isfinite(), 2 * x.detach() - x, x.detach())


def attention(
    q,
    k,
    v,
    causal=False,
    window=(-1, -1),
    diagonal=None,
    chunk=0,
    mask_mod=None,
    scale=None,
    score_mod=None,
    softcap=0.0,
    bias=None,
    mask=None,
    alibi_slopes=None,
    sinks=None,
    dropout_p=0.0,
    latent=0,
    k_descale=None,
    v_descale=None,
):
    given = {
        name
        for name, x in locals().items()
        if x is not None and (torch.is_tensor(x) or x not in (False, (-1, -1)))
    }
    given |= {"diagonal"} if diagonal is not None else set()
    fault, convention = os.environ.get("FAULTS"), os.environ.get("CONVENTION")
    dtype = q.dtype
    if convention == "computes":
        q, k = (x + (x.clamp(-448, 448).to(torch.float8_e4m3fn).to(dtype) - x).detach() for x in (q, k))
    q, k, v = q.double(), k.double(), v.double()
    if k_descale is not None:
        k, v = k * k_descale[..., None, None], v * v_descale[..., None, None]
    q = negated_gradient(q) if fault == "dq" else q
    group = q.shape[1] // k.shape[1]
    k, v = (
        x.repeat(1, group, 1, 1) if convention == "kv_head_order" else x.repeat_interleave(group, 1)
        for x in (k, v)
    )
    s = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    pair = torch.meshgrid(*(torch.arange(n, device=q.device) for n in s.shape), indexing="ij")
    if diagonal is None:
        diagonal = 0 if convention == "align" else s.shape[3] - s.shape[2]
    ahead = pair[3] - pair[2] - diagonal

    s = score_mod(s, *pair) if score_mod else s
    s = softcap * (s / softcap).tanh() if softcap else s
    if bias is not None:
        s = s + (negated_gradient(bias.double()) if fault == "dbias" else bias.double())
    if alibi_slopes is not None:
        s = s - alibi_slopes[..., None, None].double() * ahead.abs()
    left, right = window[0], 0 if causal else window[1]
    hidden = (ahead < -left) & (left >= 0) | (ahead > right) & (right >= 0)
    if chunk:
        hidden = hidden | (pair[3] // chunk != (pair[2] + diagonal) // chunk)
    if mask_mod:
        hidden = hidden | ~mask_mod(*pair)
    if mask is not None:
        hidden = hidden | (mask if convention == "mask_inverted" else ~mask)
    spare = s.new_full(s.shape[1:2], -1e300) if sinks is None else sinks.double()
    spare = negated_gradient(spare) if fault == "dsinks" else spare
    s = torch.cat([s.masked_fill(hidden, -math.inf), spare[:, None, None].expand(*s.shape[:3], 1)], 3)

    p = s.softmax(3)[..., :-1]
    out = p * (torch.rand(p.shape, device=q.device) >= dropout_p) / (1 - dropout_p) @ v
    lse = s.logsumexp(3).detach().float() / (math.log(2) if convention == "lse_base" else 1)
    return (out.roll(1, -1) if fault in given else out).to(dtype), lse
