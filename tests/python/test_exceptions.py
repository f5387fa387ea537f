"""What a Python function raises is a refusal, an accident, or neither."""

import pytest
from attn_check import _abi
from hosted import Hosted

SDPA = "torch.nn.functional.scaled_dot_product_attention"
FLEX = "torch.nn.attention.flex_attention"
FORWARD = [
    ("assert q.shape[3] == 64", _abi.REFUSED, "assert q.shape[3] == 64"),
    ("raise NotImplementedError('bf16 only')", _abi.REFUSED, "bf16 only"),
    ("raise RuntimeError('head size')", _abi.REFUSED, "head size"),
    ("raise TypeError('fp16 please')", _abi.REFUSED, "fp16 please"),
    ("torch._check(q.shape[3] == 64, lambda: 'size')", _abi.REFUSED, "size"),
    ("import fractions; fractions.Fraction('x')", _abi.REFUSED, "Invalid literal"),
    ("import _struct; _struct.Struct('i').iter_unpack(None)", _abi.RAISED, "TypeError"),
    ("import _random; _random.Random().getrandbits(-1)", _abi.REFUSED, "non-negative"),
    (f"with torch.nn.attention.sdpa_kernel([]): {SDPA}(q, k, v)", _abi.REFUSED, "No viable backend"),
    (f"import {FLEX} as flex; flex.flex_attention(q[0], k, v)", _abi.REFUSED, "4D"),
    ("raise type('OutOfResources', (Exception,), {})('shared memory')", _abi.REFUSED, "shared memory"),
    ("int('Shared memory size limit exceeded')", _abi.REFUSED, "size limit"),
    ("q.requires_grad_().numpy()", _abi.REFUSED, "requires grad"),
    (f"{SDPA}(q, k, v, torch.zeros(7, 7))", _abi.RAISED, "RuntimeError"),
    ("q + torch.zeros(7)", _abi.RAISED, "RuntimeError: The size of tensor a"),
    ("(q + 1).softmax(3).unflatten(2, (2, 2))", _abi.RAISED, "RuntimeError"),
    ("torch.cat([q, k[0]])", _abi.RAISED, "same number of dimensions"),
    ("torch.ops.aten.cat([q, k[0]])", _abi.RAISED, "same number of dimensions"),
    ("torch.nn.functional.dropout(q, 2)", _abi.RAISED, "ValueError"),
    ("a, b = q.shape", _abi.RAISED, "too many values"),
    ("int('x')", _abi.RAISED, "ValueError"),
    ("return {}['tile']", _abi.RAISED, 'mine.py", line 4, in f'),
    ("1 // (q.shape[2] // 64)", _abi.RAISED, "ZeroDivisionError"),
    ("raise RuntimeError('CUDA error: invalid argument')", _abi.ERROR, "invalid argument"),
    ("raise RuntimeError('status == cudaSuccess failed: invalid argument')", _abi.ERROR, "invalid argument"),
    ("raise torch.OutOfMemoryError('full')", _abi.UNDECIDED, "full"),
    ("import no_such_module", _abi.UNDECIDED, "no_such_module"),
    ("raise SystemExit(0)", _abi.UNDECIDED, "SystemExit"),
    ("return None", _abi.INVALID_OUTPUT, "the function returned NoneType"),
    ("return q.transpose(1, 2)", _abi.INVALID_OUTPUT, "out has shape (2, 5, 3, 4)"),
    ("return q.to('meta')", _abi.INVALID_OUTPUT, "out is no dense tensor on the CPU or a GPU"),
    ("out = q + 1; out.untyped_storage().resize_(8); return out", _abi.INVALID_OUTPUT, "no memory"),
]


@pytest.mark.parametrize(("body", "status", "message"), FORWARD)
def test_the_forward_pass(body, status, message):
    hosted = Hosted(f"def f(q, k, v):\n    {body}")
    assert hosted.forward() == status, hosted.message
    assert message in hosted.message


@pytest.mark.parametrize(
    "source", ["def g(q, k, v, tile): pass\ndef f(*x): g(*x)", "def f(q, k, v, bias): return q + bias"]
)
def test_a_call_that_we_got_wrong_decides_nothing(source):
    assert Hosted(source).forward() == _abi.UNDECIDED


FUNCTION = """
class F(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v): return q + k + v
    @staticmethod
    def {}(ctx, dout): {}
f = F.apply
"""


@pytest.mark.parametrize(
    ("name", "body", "status"),
    [
        ("backward", "assert dout.shape[3] == 64", _abi.REFUSED),
        ("backward", "raise NotImplementedError", _abi.REFUSED),
        ("backward", "raise RuntimeError('this head size is not supported')", _abi.REFUSED),
        ("other", "pass", _abi.REFUSED),
        ("backward", "raise RuntimeError('lost the saved state')", _abi.RAISED),
        ("backward", "dout + torch.zeros(7)", _abi.RAISED),
        ("backward", "return dout, dout[:, :2], dout", _abi.RAISED),
        ("backward", "return dout, dout", _abi.RAISED),
    ],
)
def test_the_backward_pass(name, body, status):
    hosted = Hosted(FUNCTION.format(name, body))
    assert (hosted.forward(backward_follows=1), hosted.run("backward")) == (_abi.OK, status), hosted.message


def test_one_missing_gradient_is_delivered_as_missing():
    hosted = Hosted(FUNCTION.format("backward", "return dout, None, dout"))
    assert (hosted.forward(backward_follows=1), hosted.run("backward")) == (_abi.OK, _abi.ERROR)
    assert hosted.results["dk"] is None


def test_a_result_without_a_graph_refuses_only_the_backward_pass():
    hosted = Hosted("def f(q, k, v): return q.detach() + 1")
    assert (hosted.forward(backward_follows=1), hosted.run("backward")) == (_abi.OK, _abi.NO_BACKWARD)
