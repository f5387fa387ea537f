"""A default audit finds each fault that docs/pytorch-faults.md lists, with scripts that show them."""

import re
import subprocess
import sys

import attn_check
import pytest

import torch

# The code, and a pattern for the headline.
MISALIGNED = ("misaligned", "takes q, k and v .* and then faults")
MISALIGNED_DOUT = ("misaligned", "takes dout .* faults in the backward pass")
NEGATIVE_SCALE = ("non-finite-output", "out .* a negative scale")
FAULTS = {
    "flash": [
        ("out-of-bounds", "past the end of 4 bytes that it allocated"),
        ("launch-failed", "65,536 batch entries"),
        ("index-overflow", "into q .* faults in the backward pass"),
        MISALIGNED_DOUT,
        MISALIGNED,
        NEGATIVE_SCALE,
    ],
    "efficient": [
        ("stale-read", "never set .* a gradient for the bias"),
        MISALIGNED_DOUT,
        ("layout-dependent", "stride of 0, and then answers wrongly, with causal"),
        ("index-overflow", "into k and v .* answers wrongly"),
        ("crash", "signal 8 .* an empty sequence or batch"),
        ("launch-failed", "65,536 heads"),
        # Random search may find that a misaligned bias faults too.
        ("misaligned", "takes (q, k and v|q, k, v and bias) .* and then faults"),
    ],
    "cudnn": [
        ("non-finite-output", "a bias wider than Q"),
        ("history-dependent", "earlier call in the backward pass"),
        ("non-finite-output", "dq .* all logits near -120"),
        ("wrong-mask", "rows that the mask hides wholly"),
        ("index-overflow", "into k.* answers wrongly"),
        ("index-overflow", "into dout .* answers wrongly"),
        ("invalid-output", "missing, with an empty sequence or batch"),
        ("launch-failed", "mha_graph.execute"),
        MISALIGNED_DOUT,
        ("misaligned", "and then answers wrongly"),
        NEGATIVE_SCALE,
    ],
    "varlen": [
        ("non-finite-output", "lse .* a window"),
        ("launch-failed", "an empty sequence"),
        ("unwritten-output", "rows past the last offset"),
        MISALIGNED_DOUT,
        ("index-overflow", "into q .* faults in the backward pass"),
        MISALIGNED,
        NEGATIVE_SCALE,
    ],
}


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.skipif(not torch.__version__.startswith("2.11."), reason="the faults are those of PyTorch 2.11")
@pytest.mark.parametrize("backend", FAULTS)
def test_the_listed_faults_are_found(backend):
    report = attn_check.audit(f"torch:{backend}", seed=7)
    print(report)
    assert report.coverage["unanswered"] == []
    for code, pattern in FAULTS[backend]:
        assert any(x.code == code and re.search(pattern, x.message) for x in report.findings), (code, pattern)
    first = next(x.script for x in report.findings if x.script)
    assert "fault: " in subprocess.run([sys.executable, first], capture_output=True, text=True).stdout
