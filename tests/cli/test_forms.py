"""Results under other names, files of several records, options that are not understood, and blunt inputs."""

import collections
import dataclasses
import pickle

import numpy as np
import pytest
import safetensors.torch

import torch

Call = collections.namedtuple("Call", "q k v out")


@dataclasses.dataclass
class Record:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor


def spoilt(tensor):
    wrong = tensor.clone()
    wrong.view(-1)[100] += 1
    return wrong


def onnx(q, k, v, out):
    merged = (tensor.transpose(1, 2).flatten(2) for tensor in (q, k, v, out))
    return dict(zip("QKVY", merged, strict=True)) | {"q_num_heads": 3, "kv_num_heads": 3}


FORMS = {
    "another name": lambda q, k, v, out: {"q": q, "k": k, "v": v, "mine": out},
    "two names for out": lambda q, k, v, out: {"q": q, "k": k, "v": v, "o": out.clone(), "out": out},
    "nested tuple": lambda q, k, v, out: ((q, k, v), out),
    "tagged": lambda q, k, v, out: {"l0_q": q, "l0_k": k, "l0_v": v, "l0_result": out},
    "onnx": onnx,
    "named tuple": Call,
    "list of objects": lambda *tensors: [Record(*tensors)],
    "five axes": lambda *tensors: dict(zip(Call._fields, (x.unsqueeze(2) for x in tensors), strict=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_result_is_judged_in_any_form(form, call, save, report):
    q, k, v, out = (call[name] for name in Call._fields)
    assert (
        report(0, "check", save(FORMS[form](q, k, v, out)), "--causal")["coverage"]["forward"]["judged"] > 0
    )
    found = report(1, "check", save(FORMS[form](q, k, v, spoilt(out))), "--causal")["findings"]
    assert {finding["code"] for finding in found} == {"mismatch"}


def test_several_results_are_judged_each(call, save, finding, report):
    out = call.pop("out")
    path = save(call | {"out_ref": out.float(), "out_test": spoilt(out)})
    found = finding(1, "check", path)
    assert found["tensor"] == "out_test" and found["message"].startswith("out_test, taken for out, is wrong")
    assert finding(1, "check", found["case_file"])["index"] == found["index"]
    for names in ("out=out_ref", "out_test=none"):
        assert any(
            "not used: out_test" in line for line in report(0, "check", path, "--map", names)["assumed"]
        )


def test_gradients_are_told_apart_by_their_values(with_gradients, save, report, finding):
    call = with_gradients
    call |= {name: call.pop(role) for name, role in zip("abc", ("dv", "dq", "dk"), strict=True)}
    assert "a is judged as dv, whose shape it has" in report(0, "check", save(call))["assumed"]
    assert finding(1, "check", save(call | {"c": spoilt(call["c"])}))["message"].startswith("c, taken for dk")


def test_what_is_named_as_an_input_is_not_accused(call, randn, save, report):
    assert report(0, "check", save(call | {"q_copy": call["q"].clone(), "w": randn(7, 5)}))["findings"] == []
    doubtful = report(3, "check", save(call | {"q_before_rope": randn(*call["q"].shape)}))
    assert doubtful["findings"] == [] and "--map q_before_rope=none" in doubtful["inconclusive"][0]


def test_grouped_heads_on_two_axes(attention, randn, save, report):
    q, k, v = randn(2, 6, 40, 16), randn(2, 2, 40, 16), randn(2, 2, 40, 16)
    grouped = {"q": q, "out": attention(q, k, v), "k": k, "v": v}
    grouped = {name: tensor.unflatten(1, (2, -1)) for name, tensor in grouped.items()}
    rows_first = {name: x.expand(2, 2, 3, 40, 16).permute(0, 3, 1, 2, 4) for name, x in grouped.items()}
    for contents in (grouped, rows_first):
        assert report(0, "check", save(contents))["coverage"]["forward"]["judged"] == 1


def as_numpy(call):
    return {name: tensor.float().numpy() for name, tensor in call.items()}


WRITERS = {
    "pickle": lambda call, file: pickle.dump(as_numpy(call), file),
    "npy": lambda call, file: np.save(file, as_numpy(call)),
    "zip": torch.save,
    "old": lambda call, file: torch.save(call, file, _use_new_zipfile_serialization=False),
    "safetensors": lambda call, file: file.write(safetensors.torch.save(call)),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_every_record_is_read(writer, call, tmp_path, report):
    del call["causal"]
    with open(tmp_path / "records", "wb") as file:
        for out in (call["out"], spoilt(call["out"]), call["out"]):
            WRITERS[writer](call | {"out": out}, file)
    result = report(1, "check", "records", "--causal")
    assert result["coverage"]["forward"]["judged"] == 3
    assert [finding["call"] for finding in result["findings"]] == [1]


def test_a_record_that_is_cut_short_is_not_passed_over(call, tmp_path, refusal):
    record = pickle.dumps(as_numpy({name: call[name] for name in Call._fields}))
    (tmp_path / "records").write_bytes(record + record[:500])
    assert "record 1" in refusal("check", "records", "--causal")


def test_an_unknown_option_makes_a_mismatch_inconclusive(call, save, report):
    wrong = call | {"out": spoilt(call["out"])}
    for option in (16, "local", torch.tensor([30, 40])):
        assert "--map reach=none" in report(3, "check", save(wrong | {"reach": option}))["inconclusive"][0]
    report(1, "check", "call.pt", "--map", "reach=none")
    report(0, "check", save(call | {"reach": 16}))
    report(1, "check", save(wrong | {"step": 7, "torch_version": "2.11", "is_local": False}))


def test_inputs_that_cannot_tell_a_mean_of_v_earn_no_pass(attention, randn, save, report):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.rand(1, 1, rows, 64, generator=generator).bfloat16() for rows in (64, 2048, 2048))
    blunt = {"q": q, "k": k, "v": v, "out": attention(q, k, v, scale=0.0)}
    assert "mean of V" in report(3, "check", save(blunt))["inconclusive"][0]
    report(3, "diff", "call.pt", save(blunt | {"out": attention(q, k, v)}, "right.pt"))
    report(0, "check", "call.pt", "--scale", "0")
    report(0, "check", save(blunt | {"q": torch.zeros_like(q)}))
    q, k, v = randn(1, 1, 1, 64), randn(1, 1, 65536, 64), randn(1, 1, 65536, 64)
    report(0, "check", save({"q": q, "k": k, "v": v, "out": attention(q, k, v)}))


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize("new_keys", [6, 9])
def test_an_onnx_past_comes_before_the_keys(is_merged, new_keys, randn, save, report, refusal):
    q, k, v = randn(2, 3, 6, 16), randn(2, 3, 20 + new_keys, 16), randn(2, 3, 20 + new_keys, 16)
    seen = torch.ones(6, k.shape[2]).bool().tril(20)
    out = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), seen).to(
        q.dtype
    )
    tensors = (q, k[:, :, 20:], v[:, :, 20:], out)
    saved = onnx(*tensors) if is_merged else dict(zip("QKVY", tensors, strict=True))
    saved |= {"past_key": k[:, :, :20], "past_value": v[:, :, :20], "is_causal": 1}
    assert report(0, "check", save(saved))["coverage"]["forward"]["judged"] == 1
    report(1, "check", save(saved | {"past_value": saved["past_value"].flip(2)}))
    assert "past of" in refusal("check", save(saved | {"past_key": k[:1]}))
