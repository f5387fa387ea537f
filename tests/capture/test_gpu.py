"""What only a GPU shows: a host that runs ahead, CUDA graphs, and faults that are live in PyTorch 2.11."""

import json
import shlex
import sys
from pathlib import Path

import attn_check
import h5py
import pytest
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend
from train import BACKENDS, LAYERS, train

import torch

pytestmark = pytest.mark.gpu
TRAIN = Path(__file__).resolve().parent / "train.py"
is_known_release = pytest.mark.skipif(
    not torch.__version__.startswith("2.11."), reason="a fault of PyTorch 2.11"
)


def inputs(*shape):
    torch.manual_seed(0)
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]


def start_replay(command, finding):
    return command.start(*shlex.split(finding["replay"])[1:])


@pytest.mark.alone
def test_the_host_never_waits_and_reused_buffers_are_copied_in_time():
    q, k, v = (tensor.detach() for tensor in inputs(2, 4, 256, 64))
    with attn_check.capture() as run, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for busy_cycles in (0, 2_000_000_000):  # The first round loads the kernels, which does wait.
            torch.cuda._sleep(busy_cycles)
            for number in range(20):
                attend(q.fill_(torch.nan if busy_cycles and number == 7 else 1), k.fill_(number), v)
        assert not torch.cuda.current_stream().query()
    (finding,) = run.report.findings
    case = attn_check.load_case(finding.case_file)
    assert finding.call == 27 and case["q"].isnan().all() and (case["k"] == 7).all()


@pytest.mark.parametrize("backend", ["flash", "efficient", "cudnn"])
def test_dropout_state_is_recorded(backend):
    q, k, v = inputs(1, 2, 64, 64)
    with attn_check.capture(calls=(1, 2)), sdpa_kernel(BACKENDS[backend]):
        torch.manual_seed(1234)
        attend(q, k, v, dropout_p=0.25)
        offset = torch.cuda.default_generators[0].get_offset()
        attend(q, k, v, dropout_p=0.25).sum().backward()
    for which in ("forward", "backward"):
        with h5py.File(f"attn-check-out/dump-call1-{which}-1.h5") as case:
            problem = json.loads(case.attrs["problem"])
        assert (problem["dropout"], int(problem["dropout_seed"]), int(problem["dropout_offset"])) == (
            0.25,
            1234,
            offset,
        )


@pytest.mark.parametrize("window", [(-1, 0), (20, 5)])
def test_variable_length_verifies(window):
    from torch.nn.attention.varlen import varlen_attn

    offsets = torch.tensor([0, 144, 432, 946], dtype=torch.int32, device="cuda")
    with attn_check.capture(verify=1) as run:
        out = varlen_attn(*inputs(946, 4, 64), offsets, offsets, 514, 514, window_size=window)
        out.backward(torch.randn_like(out))
    assert (run.report.findings, run.report.assumed, run.report.coverage["counts"]["verified"]) == ([], [], 2)


@pytest.mark.parametrize("backend", ["flash", "efficient"])
def test_bottom_right_and_nested_calls_verify(backend):
    from torch.nn.attention.bias import causal_lower_right

    q, (_, k, v) = inputs(2, 4, 50, 64)[0], inputs(2, 4, 130, 64)
    parts = [torch.randn(length, 4, 64, device="cuda", dtype=torch.bfloat16) for length in (70, 33)]
    nested = torch.nested.nested_tensor(parts, layout=torch.jagged, requires_grad=True).transpose(1, 2)
    with attn_check.capture(verify=1) as run, sdpa_kernel(BACKENDS[backend]):
        attend(q, k, v, causal_lower_right(50, 130)).backward(torch.randn_like(q))
        attend(nested, nested, nested).values().square().sum().backward()
    assert run.report.passed and run.report.coverage["counts"]["verified"] == 4, run.report


@is_known_release
def test_cudnn_nan_gradient_is_blamed_on_the_kernel_and_replays(command):
    with attn_check.capture() as run:
        train("low-logits", length=192, device="cuda", dtype="bfloat16", backend="cudnn")
    (finding,) = run.report.data["findings"]
    assert [finding[key] for key in ("code", "call", "pass", "tensor")] == [
        "non-finite-output",
        2 * LAYERS + 1,
        "backward",
        "dq",
    ]
    assert "--kernel torch:cudnn" in finding["replay"]
    same = start_replay(command, finding)
    other = command("check", finding["case_file"], "--kernel", "torch:flash")
    assert "non-finite-output" in command.finish(same).codes
    assert other.report["coverage"]["backward"]["judged"] > 0 and "non-finite-output" not in other.codes


@is_known_release
def test_verify_catches_cudnn_on_an_offset_base():
    with attn_check.capture(verify=1) as run:
        train("misaligned", step=0, steps=1, length=64, device="cuda", dtype="bfloat16", backend="cudnn")
    assert (run.report.findings[0].code, run.report.findings[0].call) == ("mismatch", 1)


# A fault ends a process's use of the GPU, so each has a child and a rank of its own.
FAULTS = """
import os, torch, train
from torch.nn.functional import scaled_dot_product_attention as attend

def run(rank):
    os.environ["RANK"] = str(rank)
    if rank < 2:
        backend = ["flash", "efficient"][rank]
        return train.train("misaligned", device="cuda", dtype="bfloat16", backend=backend)
    q = torch.randn(1, 2, 64, 64, device="cuda", dtype=torch.float16)
    attend(q, q, q)
    far = torch.tensor([99], device="cuda")
    q[far - 99]
    torch.cuda._sleep(100_000_000)
    q[far]
    attend(q, q, q).cpu()

children = [torch.multiprocessing.get_context("fork").Process(target=run, args=[rank]) for rank in range(3)]
for child in children: child.start()
for child in children: child.join()
raise SystemExit(any(child.exitcode for child in children))
"""


@is_known_release
def test_sync_blames_a_fault_and_leaves_a_case_that_reproduces_it(command):
    options = ["--fault", "misaligned", "--device", "cuda", "--dtype", "bfloat16"]
    without_sync = command.start("capture", "--", sys.executable, TRAIN, *options)
    by_rank = {finding.get("rank"): finding for finding in command.script(FAULTS, "--sync").findings}
    replays = [start_replay(command, by_rank[rank]) for rank in (0, 1)]
    for rank, replay in enumerate(replays):
        assert (by_rank[rank]["code"], by_rank[rank]["call"]) == ("misaligned", 2 * LAYERS + 1)
        assert "came from this call" in by_rank[rank]["cause"]
        assert "misaligned" in command.finish(replay).codes
    assert by_rank[2]["call"] == 1 and "pending before" in by_rank[2]["message"]
    command.finish(without_sync)
    assert without_sync.codes == ["program-failed"] and "attn-check capture --sync --" in without_sync.out
