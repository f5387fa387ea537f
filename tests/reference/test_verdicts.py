"""The input families and the small faults, through `check`."""

import json
import sys

import calibration
import pytest
from calibration import FAMILIES, FAULTS, draw, inputs_for_faults, rounded_attention, run
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import torch


@pytest.fixture
def check(cli, tmp_path):
    """Returns the verdict and the codes of the findings."""

    def judge(device, tensors, *flags):
        torch.save(tensors, tmp_path / "call.pt")
        result = cli(
            "check", "call.pt", "--causal", "--layout", "bhsd", "--device", device, "--json", "-", *flags
        )
        print(result.stderr)
        report = json.loads(result.stdout)
        return report["verdict"], {finding["code"] for finding in report["findings"]}

    return judge


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_correct_kernels_pass(check, device, family, dtype):
    inputs = draw(device, dtype, 4096 if device == "cuda" else 256, heads=2, kv_heads=2, family=family)
    assert check(device, inputs, "--kernel", device, "--probe", "reference") == ("pass", set())

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION if device == "cuda" else SDPBackend.MATH):
        results = run(lambda *qkv: scaled_dot_product_attention(*qkv, is_causal=True), inputs)
    verdict, codes = check(device, inputs | results)
    assert verdict == "pass"
    assert codes <= ({"suspect"} if family in calibration.CORRELATED else set())


@pytest.mark.parametrize("fault", FAULTS)
def test_small_faults_fail_in_stored_results(check, device, fault):
    inputs = inputs_for_faults(device)
    tensors = inputs | {"out": rounded_attention(**inputs, **FAULTS[fault])}
    assert check(device, tensors, "--align", "bottom-right") == ("fail", {"mismatch"})


@pytest.mark.gpu
@pytest.mark.parametrize("fault", FAULTS)
def test_small_faults_fail_with_the_kernel(check, fault):
    inputs = inputs_for_faults("cuda")
    kernel = [
        "--kernel",
        f"{calibration.__file__}:faulty_attention",
        "--python",
        sys.executable,
        "--probe",
        "reference",
    ]
    verdict, codes = check("cuda", inputs, *kernel, "--arg", f"fault={list(FAULTS).index(fault)}")
    assert verdict == "fail"
    assert codes <= {"mismatch", "wrong-mask"}


@pytest.mark.parametrize("period", [100, 256])
def test_keys_that_repeat_far_apart_are_not_blamed_on_the_sums(check, period):
    inputs = draw("cpu", torch.bfloat16, period, heads=1, kv_heads=1)
    inputs = {name: inputs[name].repeat(1, 1, 4096 // period, 1) for name in "qkv"}
    assert check("cpu", inputs | {"out": rounded_attention(**inputs)}) == ("pass", {"suspect"})


@pytest.mark.parametrize("size", [128, 256, 576, 1024])
def test_a_wide_head_may_be_summed_one_product_at_a_time(check, size):
    """Behind one large column, each addition rounds at the size of the whole score."""
    inputs = draw("cpu", torch.float32, 256, size, heads=4, kv_heads=4)
    q, k, v = (inputs[name] for name in "qkv")
    q[..., 0], k[..., 0] = 512, -130
    scores = torch.zeros(*q.shape[:3], k.shape[2])
    for column in range(size):
        scores.addcmul_(q[..., column, None], k[..., None, :, column])
    hidden = torch.ones(scores.shape[2:], dtype=torch.bool).triu(1)
    out = (0.3 * scores).masked_fill(hidden, -torch.inf).softmax(3) @ v
    assert check("cpu", dict(q=q, k=k, v=v, out=out, scale=0.3)) == ("pass", set())
