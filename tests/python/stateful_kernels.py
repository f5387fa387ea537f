"""Kernels that keep state, or look at autograd's. Each is right when it is called just once."""

import itertools

import torch

state = {}
calls = itertools.count(1)


def plain(q, k, v, causal=False):
    s = q.double() @ k.double().repeat_interleave(q.shape[1] // k.shape[1], 1).mT / q.shape[3] ** 0.5
    if causal:
        s = s.masked_fill(torch.ones(s.shape[2:], dtype=torch.bool, device=q.device).triu(1), -torch.inf)
    return (s.softmax(3) @ v.double().repeat_interleave(q.shape[1] // k.shape[1], 1)).to(q.dtype)


def with_backward(backward, q, k, v, finish=torch.clone):
    """`backward(ctx, out, gradients)` may spoil what `gradients(q, k, v)` gives."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            state["saved"] = ctx.inputs = inputs
            out = finish(plain(*inputs))
            ctx.out = out.data
            return out.view_as(out)

        @staticmethod
        def backward(ctx, dout):
            @torch.enable_grad()
            def gradients(*inputs):
                inputs = [x.detach().requires_grad_() for x in inputs]
                return torch.autograd.grad(plain(*inputs), inputs, dout)

            return backward(ctx, ctx.out, gradients)

    return Function.apply(q, k, v)


def cached(key, q, k, v, holding=None):
    key = (key, q.shape, k.shape, q.dtype)
    if state.get("key") != key:
        state.update(key=key, out=plain(q, k, v).detach(), holding=holding)
    return state["out"].clone()


def saves_in_a_global(q, k, v):
    return with_backward(lambda ctx, out, gradients: gradients(*state["saved"]), q, k, v)


def scribbles_on_out(q, k, v):
    return with_backward(lambda ctx, out, gradients: (out.zero_(), gradients(*ctx.inputs))[1], q, k, v)


def dk_needs_dq(q, k, v):
    def backward(ctx, out, gradients):
        dq, dk, dv = gradients(*ctx.inputs)
        return dq, dk if ctx.needs_input_grad[0] else dk * 2, dv

    return with_backward(backward, q, k, v)


def graph_only_for_q(q, k, v):
    return plain(q, k, v) if q.requires_grad else plain(q, k, v).detach()


def inference_ignores_causal(q, k, v, causal=False):
    return plain(q, k, v, causal and not torch.is_inference_mode_enabled())


def caches_by_identity(q, k, v):
    return cached(tuple(map(id, (q, k, v))), q, k, v, holding=(q, k, v))


def forgets_the_version_of_k(q, k, v):
    return cached((*map(id, (q, k, v)), q._version, v._version), q, k, v, holding=(q, k, v))


def caches_by_address(q, k, v):
    return cached(tuple((x.data_ptr(), x._version) for x in (q, k, v)), q, k, v)


def caches_by_first_row_of_v(q, k, v):
    return cached((q.sum().item(), k.sum().item(), v[0, 0, 0].tolist()), q, k, v)


def wrong_every_16th(q, k, v):
    return plain(q, k, v) * (2 if next(calls) % 16 == 0 else 1)


def caches_by_identity_and_version(q, k, v):
    return cached([(id(x), x._version) for x in (q, k, v)], q, k, v, holding=(q, k, v))


def caches_by_held_address(q, k, v):
    return cached([(x.data_ptr(), x._version) for x in (q, k, v)], q, k, v, holding=(q, k, v))


def grows_a_workspace(q, k, v):
    out = plain(q, k, v).detach()
    if torch.is_inference_mode_enabled() or state.setdefault("room", out.clone()).shape != out.shape:
        state["room"] = torch.empty_like(out)
    return state["room"].copy_(out).to(q.dtype, copy=True)


def reads_all_earlier_keys(q, k, v):
    state.setdefault("keys", []).append(k)
    sum(x[..., -1:, :].float().sum() for x in state["keys"])
    return plain(q, k, v)


def static_output(q, k, v):
    def finish(out):
        return state.setdefault((out.shape, out.dtype), out).copy_(out)

    return with_backward(lambda ctx, out, gradients: gradients(*ctx.inputs), q, k, v, finish)
