"""The reference's values against PyTorch's fp64 autograd."""

import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch


def normal(reference, dtype, *shape):
    return torch.randn(shape, device=reference.device).to(dtype)


def normal_inputs(reference, dtype, heads, kv_heads, q_len, kv_len, head_dim, v_dim):
    return {
        "q": normal(reference, dtype, 2, q_len, heads, head_dim).transpose(1, 2),
        "k": normal(reference, dtype, 2, kv_heads, kv_len, head_dim),
        "v": normal(reference, dtype, 2, kv_heads, kv_len, v_dim),
        "dout": normal(reference, dtype, 2, heads, q_len, v_dim),
    }


def assert_as_autograd(expected, inputs, attend):
    leaves = [inputs[role].double().requires_grad_() for role in "qkv"]
    results = attend(*leaves)
    gradients = torch.autograd.grad(results["out"], leaves, inputs["dout"].double())
    for role, value in (results | dict(zip(["dq", "dk", "dv"], gradients, strict=True))).items():
        torch.testing.assert_close(
            expected[role].value, value, rtol=1e-11, atol=1e-11, msg=lambda text, r=role: f"{r}: {text}"
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [
        (4, 4, 257, 257, 128, 128),
        (6, 2, 100, 333, 64, 40),
        (2, 1, 150, 70, 192, 128),
        (4, 1, 3, 600, 576, 512),
        (2, 1, 40, 70, 1024, 1024),
    ],
    ids=str,
)
@pytest.mark.parametrize("causal", [False, True])
def test_math_attention(reference, dtype, sizes, causal):
    inputs = normal_inputs(reference, dtype, *sizes)

    def attend(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            return {
                "out": torch.nn.functional.scaled_dot_product_attention(
                    q, k, v, is_causal=causal, enable_gqa=True
                )
            }

    assert_as_autograd(reference(inputs, causal=causal, align="top-left"), inputs, attend)


def test_all_options_at_once(reference):
    heads, q_len, kv_len, scale, cap, rate, left, right = 4, 90, 130, -0.3, 3.0, 0.25, 50, 7
    inputs = normal_inputs(reference, torch.bfloat16, heads, 2, q_len, kv_len, 24, 48)
    inputs["bias"] = normal(reference, torch.float32, 1, heads, q_len, kv_len).expand(2, -1, -1, -1)
    inputs["alibi_slopes"] = normal(reference, torch.float32, 2, heads, 1, 1).abs() / 8
    inputs["sinks"] = normal(reference, torch.float32, 1, heads, 1, 1)
    inputs["dropout_keep"] = torch.rand(2, heads, q_len, kv_len, device=reference.device) > rate
    keys = torch.arange(kv_len, device=reference.device)
    ahead = keys - keys[-q_len:, None]

    def attend(q, k, v):
        k, v = (x.repeat_interleave(2, dim=1) for x in (k, v))
        scores = (
            cap * torch.tanh(scale * (q @ k.mT) / cap)
            + inputs["bias"]
            - inputs["alibi_slopes"].double() * ahead.abs()
        )
        scores = scores.masked_fill((ahead < -left) | (ahead > right), -torch.inf)
        lse = torch.cat([scores, inputs["sinks"].expand(2, -1, q_len, 1)], dim=3).logsumexp(
            dim=3, keepdim=True
        )
        return {"out": ((scores - lse).exp() * inputs["dropout_keep"] / (1 - rate)) @ v, "lse": lse}

    expected = reference(inputs, scale=scale, softcap=cap, dropout=rate, window_left=left, window_right=right)
    assert_as_autograd(expected, inputs, attend)


@pytest.mark.parametrize("summed", [(), (0,), (0, 1), (1, 2), (3,)], ids=str)
def test_gradients_of_bias_and_sinks(reference, summed):
    inputs = normal_inputs(reference, torch.bfloat16, 4, 2, 70, 90, 24, 16)
    whole = (2, 4, 70, 90)
    bias = normal(reference, torch.float32, *[1 if axis in summed else n for axis, n in enumerate(whole)])
    inputs |= {"bias": bias.expand(whole), "sinks": normal(reference, torch.float32, 1, 4, 1, 1)}
    expected = reference(
        inputs, softcap=2.0, bias_gradient=sum(1 << axis for axis in summed), sink_gradient=True
    )

    leaves = [x.double().requires_grad_() for x in (bias, inputs["sinks"])]
    k, v = (inputs[role].double().repeat_interleave(2, dim=1) for role in "kv")
    scores = 2 * torch.tanh(inputs["q"].double() @ k.mT / 24**0.5 / 2) + leaves[0]
    out = torch.cat([scores, leaves[1].expand(2, -1, 70, 1)], dim=3).softmax(3)[..., :-1] @ v
    for role, value in zip(
        ["dbias", "dsinks"], torch.autograd.grad(out, leaves, inputs["dout"].double()), strict=True
    ):
        torch.testing.assert_close(expected[role].value, value, rtol=1e-11, atol=1e-11)
