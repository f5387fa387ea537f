"""FlexAttention, compiled or not, with its own mask and score functions."""

import shlex
import subprocess
import sys
from pathlib import Path

import attn_check
import pytest

PROGRAM = """
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

device, learns = "{device}", "{device}" == "cuda"
torch.manual_seed(0)
dtype = torch.bfloat16 if learns else torch.float32
weight = (torch.randn(3, 1, 2, 256, 32) / 2).to(device, dtype).requires_grad_(learns)
slopes = torch.tensor([0.02, 0.05], device=device)
gain = torch.ones((), device=device)
documents = torch.arange(256, device=device) // 100

def score(s, b, h, row, key):
    return s * gain * gain - slopes[h] * (row - key).abs()

def mask(b, h, row, key):
    return (documents[row] == documents[key]) & (row >= key)

def attend(x, blocks):
    return flex_attention(2 * x[0], 2 * x[1], 2 * x[2], score_mod=score, block_mask=blocks)

attend = torch.compile(attend) if {compiled} else attend
for step in range(3):
    gain.fill_(1e30 if step == {bad_step} else 1)
    documents.copy_(torch.arange(256) // (100 + 10 * step))
    blocks = create_block_mask(mask, None, None, 256, 256, device=device)
    if {compiled} and step == 1:  # A kernel goes by the blocks, also where the mask shows more.
        blocks.kv_num_blocks.clamp_(max=1)
        blocks = BlockMask.from_kv_blocks(blocks.kv_num_blocks, blocks.kv_indices, mask_mod=mask)
    out = attend(weight, blocks)
    if learns:
        weight.data -= torch.autograd.grad(out, weight, out.detach())[0] / 64
gain.fill_(1)
torch.save((weight, out), "result.pt")
"""


def program(device, compiled, bad_step=None):
    return PROGRAM.format(device=device, compiled=compiled, bad_step=bad_step)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_clean_run_verifies_and_is_unchanged(command, device, compiled):
    run = command.script(program(device, compiled), "--verify", 1)
    assert run.returncode == 0 and not run.findings
    assert run.report["coverage"]["counts"]["verified"] == (6 if device == "cuda" else 3)
    watched = Path("result.pt").read_bytes()
    subprocess.run([sys.executable, "script.py"], check=True)
    assert Path("result.pt").read_bytes() == watched


def test_nan_from_a_compiled_score_function_gives_a_case_with_the_functions_of_that_call(command, device):
    finding = command.script(program(device, True, bad_step=2)).findings[0]
    assert (finding["code"], finding["call"], finding["tensor"]) == ("non-finite-output", 2, "out")
    assert attn_check.load_case(finding["case_file"])["out"].isnan().any()
    assert "non-finite-output" in command(*shlex.split(finding["replay"])[1:]).codes


TWO_CAPTURES = """
import attn_check, torch
q = torch.randn(1, 2, 16, 16)
for turn in range(2):
    if turn == {loaded_before}:
        import torch._inductor.compile_fx, torch.nn.attention.flex_attention
    with attn_check.capture() as run:
        torch.nn.functional.scaled_dot_product_attention(q, q, q)
    print(sum("FlexAttention" in sentence for sentence in run.report.assumed))
"""


@pytest.mark.parametrize(("loaded_before", "notes"), [(0, ["1", "1"]), (1, ["0", "0"])])
def test_what_was_compiled_before_the_first_capture_is_a_blind_spot_of_each(loaded_before, notes):
    words = [sys.executable, "-c", TWO_CAPTURES.format(loaded_before=loaded_before)]
    run = subprocess.run(words, cwd=Path(attn_check.__file__).parents[1], capture_output=True, text=True)
    assert run.stdout.split() == notes, run.stderr
