"""Each option of the library's table, through every way in and out. A new one fails until it has a row."""

import json
from pathlib import Path

import attn_check
import every_option
import pytest
from attn_check import AttentionError, assert_attention, load_case, save_case
from attn_check._tables import OPTIONS
from test_scripts import assert_scripts_follow_the_fault

import torch

SOURCE = every_option.__file__
torch.manual_seed(0)
Q, DOUT = torch.randn(2, 2, 4, 19, 16).bfloat16()
K, V = torch.randn(2, 2, 2, 27, 16).bfloat16()
BIAS, SINKS, MASK = torch.randn(2, 4, 19, 27).bfloat16(), torch.randn(4) + 2, torch.rand(2, 4, 19, 27) < 0.7
FP8, FACTORS = torch.float8_e4m3fn, torch.rand(2, 2) / 2 + 0.25

# The keywords that turn an option on, its own last; and the flags that do.
ROWS = {
    "causal": (dict(causal=True), "--causal"),
    "window": (dict(window=(5, 2)), "--window 5,2"),
    "align": (dict(causal=True, align="top-left"), "--align top-left"),
    "diagonal": (dict(causal=True, diagonal=3), "--diagonal 3"),
    "chunk": (dict(chunk=6), "--chunk 6"),
    "mask_mod": (dict(mask_mod=every_option.documents), f"--mask-mod {SOURCE}:documents"),
    "scale": (dict(scale=0.4), "--scale 0.4"),
    "score_mod": (dict(score_mod=every_option.tilt), f"--score-mod {SOURCE}:tilt"),
    "softcap": (dict(softcap=1.5), "--softcap 1.5"),
    "bias": (dict(bias=BIAS), ""),
    "boolean_mask": (dict(bias=MASK), ""),
    "bias_gradient": (dict(bias=BIAS[:1], dout=DOUT, dbias=None), ""),
    "alibi": (dict(alibi_slopes=torch.rand(2, 4)), ""),
    "sinks": (dict(sinks=SINKS), ""),
    "sink_gradient": (dict(sinks=SINKS, dout=DOUT, dsinks=None), ""),
    "dropout": (dict(dropout_p=0.25), "--dropout 0.25"),
    "backward": (dict(dout=DOUT, dq=None), "--backward"),
    "lse_base": (dict(lse_base=2), "--lse-base 2"),
    "kv_head_order": (dict(kv_head_order="modulo"), "--kv-head-order modulo"),
    "mask_inverted": (dict(bias=MASK, mask_inverted=True), "--mask-inverted"),
    "latent": (dict(v=K[..., :8], latent=8), "--latent 8"),
    "kv_dtype": (dict(k=K.to(FP8), v=V.to(FP8), v_descale=FACTORS + 2, k_descale=FACTORS), ""),
    "computes": (dict(computes="qk=e4m3"), "--computes qk=e4m3"),
}
# No parameter of the kernel tells these. Each stands with one that it affects.
CONVENTIONS = {
    "align": "causal",
    "lse_base": "q",
    "kv_head_order": "q",
    "mask_inverted": "mask",
    "computes": "q",
}
WAYS_OF_CALLING = [name for name, rule in OPTIONS.items() if rule.need]


def computed(keywords):
    """The whole call, with its results."""
    case = dict(q=Q, k=K, v=V, align="bottom-right") | keywords
    wanted = [name for name, value in keywords.items() if value is None]
    given = {
        name: x for name, x in case.items() if name not in (*CONVENTIONS, *WAYS_OF_CALLING, *wanted, "dout")
    }
    leaves = [
        given.__setitem__(name[1:], given[name[1:]].clone().requires_grad_()) or given[name[1:]]
        for name in wanted
    ]
    if given.get("bias") is MASK:
        given["mask"] = given.pop("bias")
    torch.manual_seed(1)
    out, lse = every_option.attention(**given)
    if "dropout_p" in case:
        torch.manual_seed(1)
        case["dropout_keep"] = torch.rand(MASK.shape) >= case["dropout_p"]
    gradients = torch.autograd.grad(out, leaves, DOUT) if wanted else ()
    return case | dict(zip(wanted, gradients, strict=True)) | dict(out=out.detach(), lse=lse)


@pytest.mark.parametrize("name", WAYS_OF_CALLING)
def test_a_way_of_calling_is_kept_by_a_case_file_and_changes_no_result(name):
    """test_cache_forms.py and tests/defects follow these through binding, shrinking and replay."""
    save_case("case.h5", **computed({name: 2 if OPTIONS[name].form == "numbers" else True}))
    assert load_case("case.h5")[name] and assert_attention(**load_case("case.h5"), strict=True)


@pytest.mark.parametrize("name", [name for name in OPTIONS if name not in WAYS_OF_CALLING])
def test_an_option_goes_everywhere(name, monkeypatch, cli):
    keywords, flags = ROWS[name]
    monkeypatch.setenv("CONVENTION", name)
    case, own = computed(keywords), list(keywords)[-1]
    without = {key: x for key, x in case.items() if key not in (own, "dropout_keep")}
    if keywords[own] is None:
        without[own] = -case[own]
    if name == "latent":  # V is there either way.
        without["v"] = V[..., :8]
    without.setdefault("align", "bottom-right")

    # As a keyword, and through a case file's JSON.
    assert assert_attention(**case, strict=True)
    with pytest.raises(AttentionError):
        assert_attention(**without)
    save_case("case.h5", **case)
    assert own in load_case("case.h5") and assert_attention(**load_case("case.h5"), strict=True)

    # Under its name in a file, and as a flag beside a file that lacks it.
    if not callable(case[own]):
        torch.save(case, "named.pt")
        assert cli("check", "named.pt", "--layout", "bhsd", "--strict").returncode == 0
    if flags and keywords[own] is not None:
        torch.save({key: x for key, x in case.items() if key != own}, "bare.pt")
        done = cli("check", "bare.pt", "--layout", "bhsd", "--strict", *flags.split())
        assert done.returncode == 0, done.stdout + done.stderr

    # Bound to a kernel, found by an audit, kept by shrinking, and written into a script.
    monkeypatch.setenv("FAULTS", CONVENTIONS.get(name, "mask" if name == "boolean_mask" else own))
    pins = flags.split() if name in CONVENTIONS else []
    narrow = [
        "--probe",
        "reference,options",
        "--dtype",
        "bf16",
        "--head-dim",
        16,
        "--device",
        "cpu",
        "--fail-fast",
    ]
    done = cli("audit", "--kernel", f"{SOURCE}:attention", *narrow, *pins, "--json", "report.json")
    assert done.returncode == 1, done.stdout + done.stderr
    report = attn_check.Report(Path("report.json").read_text())
    (finding,) = report.findings
    shrunk = load_case(finding.case_file)
    assert shrunk["q"].numel() <= 4096
    assert own in shrunk or name in CONVENTIONS, json.dumps(list(shrunk))
    assert_scripts_follow_the_fault(report, monkeypatch)
