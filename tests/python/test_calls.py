"""The ways in which models call a kernel, in real workers."""

from pathlib import Path

import attn_check
import pytest
from own_kernel import SMALL, errors, kernel

KERNELS = Path(__file__).with_name("stateful_kernels.py")


def audit(name, device="cpu", **flags):
    flags = dict(probe="calls", cases=1, head_dim=16, dtype="fp16", device=device) | flags
    return attn_check.audit(name if ":" in name else f"{KERNELS}:{name}", **flags)


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        ("saves_in_a_global", "dq dk dv"),
        ("scribbles_on_out", "out"),
        ("dk_needs_dq", "dk"),
        ("graph_only_for_q", "dk dv"),
        ("inference_ignores_causal", "out"),
        ("caches_by_identity", "out"),
        ("forgets_the_version_of_k", "out"),
        ("caches_by_address", "out"),
        ("caches_by_first_row_of_v", "out"),
        ("wrong_every_16th", "out"),
    ],
)
def test_a_fault_is_found(name, tensors):
    report = audit(name, fail_fast=True)
    assert errors(report) and report.findings[0].tensor in tensors.split(), str(report)


@pytest.mark.parametrize(
    "name", ["caches_by_identity_and_version", "caches_by_held_address", "grows_a_workspace", "torch:math"]
)
def test_sound_state_is_not_accused(name, device):
    report = audit(name, device)
    assert report.passed and not report.findings, str(report)
    assert report.coverage["probes"]["calls"]["judged"] >= 5


def test_memory_that_a_kernel_holds_stays_mapped(device):
    report = audit("reads_all_earlier_keys", device, probe="calls,far,bounds", cases=6)
    assert report.passed and not report.findings, str(report)


def test_a_static_output_is_only_a_warning(device):
    report = audit("static_output", device, backward=True)
    assert [(x.code, x.severity) for x in report.findings] == [("history-dependent", "warning")], str(report)
    assert report.coverage["backward"]["judged"] > 0


@pytest.mark.parametrize(("factor", "severity"), [(1, "warning"), (2, "error")])
def test_the_values_in_a_static_output_are_judged(factor, severity):
    source = f"""
    kept = torch.empty(1, 2, 33, 16).half()
    def f(q, k, v): return kept.copy_({factor} * plain(q, k, v))
    """
    (finding,) = attn_check.check(kernel=kernel(source), probe="reference", device="cpu", **SMALL).findings
    assert finding.severity == severity


@pytest.mark.parametrize(("kv_len", "codes"), [(33, ["exception"]), (40, [])])
def test_an_accident_is_a_defect_only_in_plain_self_attention(kv_len, codes):
    source = "def f(q, k, v): return plain(q, k, v) + torch.zeros(64)"
    report = attn_check.check(kernel=kernel(source), kv_len=kv_len, device="cpu", **SMALL)
    assert [finding.code for finding in report.findings] == codes
    assert "The size of tensor a" in str(report) and ('mine.py", line' in str(report)) == bool(codes)
