"""`check` on files that hold a call, right or wrong."""

import pickle
import shlex
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.torch

import torch

ROOT = Path(__file__).resolve().parents[2]
PLACE = {"batch": 1, "head": 2, "row": 30, "column": 7}
AT = tuple(PLACE.values())


def test_the_shipped_example_passes(report):
    assert report(0, "check", ROOT / "examples/data/causal.pt")["coverage"]["forward"]["judged"] == 1


def test_all_formats_give_the_same_figures(call, as_bshd, save, report, tmp_path):
    del call["causal"]
    flipped = as_bshd(call)
    wide = {name: tensor.float().numpy() for name, tensor in call.items()}
    save(call, "dict.pt")
    save(flipped, "bshd.pt")
    save({name: tensor.transpose(1, 2) for name, tensor in flipped.items()}, "views.pt")
    save(tuple(call.values()), "no-extension")
    save({"qkv": torch.stack([flipped[name] for name in "qkv"], 2), "o": flipped["out"]}, "packed.pt")
    save({name: tensor.flatten(0, 1) for name, tensor in call.items()}, "three-axes.pt")
    torch.save(call, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(call, tmp_path / "call.safetensors")
    np.savez_compressed(tmp_path / "call.npz", **wide)
    (tmp_path / "call.pkl").write_bytes(pickle.dumps(wide))
    (tmp_path / "folder").mkdir()
    with h5py.File(tmp_path / "call.h5", "w") as file:
        for name, array in wide.items():
            file[name] = array
            np.save(tmp_path / "folder" / name, array)

    figures = {
        path.name: report(0, "check", path, "--causal")["coverage"]["tensors"] for path in tmp_path.iterdir()
    }
    (expected,) = figures["dict.pt"]
    assert len(figures) == 12 and 0.1 < expected["typical"] < 1
    assert figures == dict.fromkeys(figures, [pytest.approx(expected)])


def test_tensors_past_4_gib(call, report, tmp_path):
    """The file is sparse: skip_data leaves holes for the elements, and only the call's are filled in."""
    path = tmp_path / "large.pt"
    with torch.serialization.skip_data():
        torch.save({"unused": torch.empty(5 << 30, dtype=torch.uint8)} | call, path)
    with zipfile.ZipFile(path) as archive, open(path, "r+b") as file:
        for number, name in enumerate(("q", "k", "v", "out"), 1):
            with archive.open(f"large/data/{number}"):
                file.seek(archive.fp.tell())
            file.write(call[name].view(torch.uint8).numpy().tobytes())
    assert path.stat().st_size > 5 << 30
    assert report(0, "check", path)["coverage"]["tensors"][0]["typical"] > 0.1


@pytest.mark.parametrize("save_arrays", [np.savez, np.savez_compressed])
def test_npz_in_the_form_that_large_ones_have(call, report, tmp_path, monkeypatch, save_arrays):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    save_arrays(tmp_path / "call.npz", **{name: torch.as_tensor(x).float() for name, x in call.items()})
    assert report(0, "check", "call.npz")["coverage"]["forward"]["judged"] == 1


@pytest.mark.parametrize("name", ["out", "dq", "dk", "dv"])
@pytest.mark.parametrize(("change", "code"), [(0.5, "mismatch"), (torch.nan, "non-finite-output")])
def test_one_bad_result_is_named(with_gradients, as_bshd, save, finding, name, change, code):
    with_gradients[name][AT] += change
    found = finding(1, "check", save(as_bshd(with_gradients)))
    assert (found["code"], found["tensor"], found["index"]) == (code, name, PLACE)


@pytest.mark.parametrize(("name", "value"), [("q", torch.nan), ("v", -torch.inf), ("dout", torch.inf)])
def test_bad_inputs_are_not_held_against_the_kernel(with_gradients, save, finding, name, value):
    with_gradients[name][AT] = value
    with_gradients["dq"][1, 2] = torch.nan
    found = finding(1, "check", save(with_gradients))
    assert (found["code"], found["tensor"], found["index"]) == ("non-finite-input", name, PLACE)


def test_a_case_file_replays_its_finding(call, as_bshd, save, finding):
    call["out"][AT] += 0.5
    first = finding(1, "check", save(as_bshd(call)))
    again = finding(1, *shlex.split(first["replay"])[1:])
    assert (again["id"], again["index"]) == (first["id"], PLACE)


def test_a_kernel_is_judged_apart_from_the_stored_result(call, save, report):
    call["out"][AT] += 0.5
    result = report(1, "check", save(call), "--kernel", "cpu", "--probe", "reference")
    assert [found["message"].startswith("the stored out") for found in result["findings"]] == [True]
    assert result["coverage"]["forward"]["judged"] > 1


def test_causality_is_never_guessed_into_a_pass(call, save, finding):
    del call["causal"]
    assert "pass --causal" in finding(1, "check", save(call))["cause"]


@pytest.mark.parametrize("bshd", [False, True])
def test_a_wrong_scale_is_named_in_either_layout(call, attention, as_bshd, save, finding, report, bshd):
    call["out"] = attention(call["q"], call["k"], call["v"], is_causal=True, scale=1.0)
    name = save(as_bshd(call) if bshd else call)
    assert "--scale 1" in finding(1, "check", name)["cause"]
    report(0, "check", name, "--scale", 1)


def test_a_layout_that_nothing_settles_is_asked_for(call, randn, save, refusal, finding):
    name = save(call | {"out": randn(2, 3, 40, 16)})
    assert "--layout bhsd for 3 heads of 40 rows, or --layout bshd for 40 heads" in refusal("check", name)
    assert finding(1, "check", name, "--layout", "bhsd")["code"] == "mismatch"


def test_other_calls_settle_the_layout_of_a_ruined_one(call, randn, save, finding):
    assert finding(1, "check", save([call, call | {"out": randn(2, 3, 40, 16)}, call]))["call"] == 1


def test_short_sequences_of_many_heads_need_no_flag(attention, randn, as_bshd, save, report):
    q, k, v = randn(1, 8, 2, 16), randn(1, 8, 5, 16), randn(1, 8, 5, 16)
    report(0, "check", save(as_bshd({"q": q, "k": k, "v": v, "out": attention(q, k, v)})))


@pytest.mark.parametrize("pattern", ["layer{n}_{name}.pt", "{name}_step{n}.pt", "{n}/{name}.pt"])
def test_files_of_several_calls_in_one_folder(call, save, report, pattern):
    for n in range(3):
        for name in ("q", "k", "v", "out"):
            tensor = call[name].clone()
            tensor[AT] += (n, name) == (2, "out")
            save(tensor, "dumps/" + pattern.format(n=n, name=name))
    result = report(1, "check", "dumps", "--causal")
    assert result["coverage"]["forward"]["judged"] == 3
    assert [(found["call"], found["index"]) for found in result["findings"]] == [(2, PLACE)]


def test_dumps_of_both_passes(call, as_bshd, save, cli, finding):
    for name in "qkv":
        for side in ("fwd", "bwd"):
            save(as_bshd(call)[name], f"dumps/{side}_{name.upper()}.pt")
    assert "pass: inputs finite; no kernel result checked" in cli("check", "dumps").stdout

    call["k"][AT] += 1
    save(as_bshd(call)["k"], "dumps/bwd_K.pt")
    found = finding(0, "check", "dumps")
    assert (found["code"], found["tensor"], found["index"]) == ("inputs-differ", "k", PLACE)
    assert finding(1, "check", "dumps", "--strict")["id"] == found["id"]


def test_a_nan_in_the_backward_dump_alone(call, save, report):
    for name in "qkv":
        save(call[name], f"dumps/fwd_{name}.pt")
    call["q"][AT] = torch.nan
    save(call["q"], "dumps/bwd_q.pt")
    found = report(1, "check", "dumps")["findings"][0]
    assert (found["code"], found["index"]) == ("non-finite-input", PLACE)
    assert "in the backward dump" in found["message"]


@pytest.mark.parametrize("name", ["fwd_Q.pt", "hidden.pt"])
def test_a_lone_tensor_is_scanned(call, save, refusal, cli, name):
    assert "A scan found no NaN or Inf" in refusal("check", save(call["q"], name))
    call["q"][AT] = torch.nan
    result = cli("check", save(call["q"].reshape(2, 3, 5, 8, 16), name))
    assert result.returncode == 1
    assert "holds 1 NaN" in result.stdout and "[1, 2, 3, 6, 7]" in result.stdout


def test_a_nan_under_an_unknown_name_is_a_warning_unless_it_has_a_results_shape(call, save, finding):
    call["y"] = torch.tensor([1, torch.nan, 3])
    name = save(call | {"scores": torch.tensor([0, -torch.inf])})
    assert finding(0, "check", name)["message"] == "y holds 1 NaN"
    call["y"] = call.pop("out")
    call["y"][AT] = torch.nan
    assert finding(1, "check", save(call))["code"] == "non-finite-output"


def test_what_cannot_be_judged_is_no_pass(with_gradients, save, report):
    report(3, "check", save(with_gradients | {"dropout_p": 0.1}), "--layout", "bhsd")
    report(3, "check", save(with_gradients | {"cache_leftpad": 8}))
    report(3, "check", save(with_gradients | {"dout": None}))


def test_flags_are_taken_as_people_type_them(cli, report_of):
    plain = ["--kernel", "cpu", "--probe", "reference", "--causal", "--kv-len", 9]
    usual = ["--dtype", "fp16", "--shape", "1,2,8,16", "--align", "top-left"]
    for dtype in ("torch.float16", "FP16"):
        typed = ["--dtype", dtype, "--shape", "1x2x8x16", "--align", "top_left", "--layout", "BSHD"]
        assert report_of("check", *plain, *typed, "--max-dump", "1G") == report_of("check", *plain, *usual)
    done = cli("check", "--kernel", "cpu", "--causal", "True")
    assert done.returncode == 2 and "--no-causal for false" in done.stderr
