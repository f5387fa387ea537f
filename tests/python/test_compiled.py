"""It is the compiled function that is judged, whatever calls came before."""

from pathlib import Path

import attn_check
import pytest
from own_kernel import errors, kernel

# Dynamo would still compile a function that is called from one that it has given up on.
SOURCE = """
    def limits(q, k):
        if q.shape[1] != k.shape[1]:
            raise ValueError("the heads must be equal")

    def inline(q, k, v):
        if q.shape[1] != k.shape[1]:
            raise ValueError("the heads must be equal")
        return (q @ k.mT / 4).softmax(3) @ v

    def nested(q, k, v):
        limits(q, k)
        return (q @ k.mT / 4).softmax(3) @ v

    def looping(q, k, v):
        for _ in range(q.shape[2] == 1):
            torch._dynamo.graph_break()
        return (q @ k.mT / 4).softmax(3) @ v

    def compiler(graph, examples):
        def run(*inputs):
            print(file=open("compiled", "a"), end=".", flush=True)
            return [x * {factor} if torch.is_tensor(x) and x.shape[2] == 65 else x for x in graph(*inputs)]
        return run

    compiled = torch.compile({function}, backend=compiler, dynamic=False)

    def f(q, k, v):
        try:
            out = compiled(q, k, v)
        except ValueError as error:
            raise NotImplementedError(str(error)) from None
        print(file=open("calls", "a"), end=".", flush=True)
        return out
"""


def audit(function, factor, **flags):
    flags |= dict(dtype="fp32", head_dim=16, no_backward=True, probe="reference", device="cpu", jobs=1)
    source = SOURCE.format(function=function, factor=factor)
    return attn_check.audit(kernel(source), cases=14, fail_fast=True, **flags)


@pytest.mark.parametrize("function", ["inline", "nested"])
def test_no_refusal_and_no_number_of_shapes_ends_the_compiling(function):
    report = audit(function, 1)
    assert report.passed and "the heads must be equal" in str(report), str(report)
    assert Path("compiled").read_text() == Path("calls").read_text()


@pytest.mark.parametrize(("function", "requires"), [("inline", None), ("looping", "same-heads")])
def test_a_fault_of_the_compiled_code_is_found_after_a_call_that_was_not_compiled(function, requires):
    assert errors(audit(function, 2, requires=requires)) == {"mismatch"}
