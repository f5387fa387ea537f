"""Calls that run in the replays of CUDA graphs."""

import shlex

import attn_check
import pytest
from torch.nn.functional import scaled_dot_product_attention as attend

import torch

pytestmark = pytest.mark.gpu


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mix = torch.nn.Linear(64, 192, device="cuda", dtype=torch.bfloat16)

    def forward(self, x):
        return attend(*self.mix(x).chunk(3, -1), is_causal=True).float().square().mean()


def train_in_a_graph(bad_replay=None):
    model, x = Model(), torch.zeros(2, 4, 64, 64, device="cuda", dtype=torch.bfloat16)
    optimizer, graph = torch.optim.SGD(model.parameters(), lr=0.1), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        model(x).backward()
    torch.cuda.synchronize()
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        model(x).backward()
    for replay in range(1, 13):
        x.normal_()[1, 2, 3, 4] = torch.nan if replay == bad_replay else 0
        graph.replay()
        optimizer.step()
    return model.mix.weight, graph


def test_a_clean_run_passes_with_the_same_weights():
    expected, _ = train_in_a_graph()
    with attn_check.capture(sync=True, verify=1) as run:
        weights, graph = train_in_a_graph()
    assert run.report.passed and torch.equal(weights, expected), run.report
    assert [run.report.coverage[name]["judged"] for name in ("forward", "backward")] == [13, 13]
    graph.replay()  # It outlives the capture.
    torch.cuda.synchronize()


def test_nan_in_the_tenth_replay_gives_a_case_that_replays(command):
    with attn_check.capture() as run:
        train_in_a_graph(bad_replay=10)
    (finding,) = run.report.findings
    assert (finding.code, finding.tensor) == ("non-finite-input", "q")
    assert (finding.where["replay"], finding.where["step"], finding.index["row"]) == (10, 9, 3)
    assert "non-finite-input" in command(*shlex.split(finding.replay)[1:]).codes


def test_reduce_overhead_is_watched():
    model = torch.compile(Model(), mode="reduce-overhead")
    with attn_check.capture() as run:
        for step in range(8):
            x = torch.randn(2, 4, 64, 64, device="cuda", dtype=torch.bfloat16)
            model(x * torch.nan if step == 6 else x).backward()
            model.zero_grad()
    (finding,) = run.report.findings
    assert finding.where["replay"] > 1 and run.report.coverage["backward"]["judged"] == 8, run.report


def test_the_slots_of_dead_graphs_are_used_again():
    q = torch.randn(1, 1, 16, 64, device="cuda", dtype=torch.bfloat16)
    with attn_check.capture() as run:
        attend(q, q, q)
        for _ in range(18):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                for _ in range(500):
                    attend(q, q, q)
            graph.replay()
    assert run.report.passed and run.report.coverage["forward"]["judged"] == 9001, run.report


def test_a_graph_from_before_the_capture_is_a_blind_spot():
    _, graph = train_in_a_graph()
    with attn_check.capture() as run:
        graph.replay()
    assert run.report.verdict == "inconclusive"
    assert any("recorded before" in sentence for sentence in run.report.assumed)
