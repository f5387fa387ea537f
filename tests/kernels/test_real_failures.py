"""Failures seen in the field, each reproduced at its real shape by a planted defect, and rightly blamed."""

import json

import pytest

pytestmark = pytest.mark.gpu


@pytest.fixture
def errors(cli):
    """Runs a command that must fail, and returns its findings."""

    def run(*arguments):
        result = cli(*arguments, "--json", "-")
        if result.returncode == 3 and "memory" in result.stderr:
            pytest.skip("too little GPU memory")
        assert result.returncode == 1, result.stderr
        return json.loads(result.stdout)["findings"]

    return run


def test_a_result_that_points_at_freed_memory(errors):
    (finding,) = errors(
        "check", "--kernel", "cuda+dangling-output", "--shape", "2,4,97,80", "--dropout", 0.17
    )
    assert (finding["code"], finding["tensor"]) == ("invalid-output", "out")


@pytest.mark.alone
@pytest.mark.parametrize(("defect", "batch"), [("index-32", 768), ("index-u32", 512)])
def test_32_bit_offsets_at_full_size(errors, defect, batch):
    shape = f"{batch},8,2048,256"
    findings = errors(
        "check", "--kernel", f"cuda+{defect}", "--shape", shape, "--causal", "--probe", "layout"
    )
    assert {(finding["code"], finding["pass"]) for finding in findings} == {("index-overflow", "forward")}


def test_a_transposed_gradient_that_is_read_in_vectors(errors, tmp_path):
    torch = pytest.importorskip("torch")
    sizes = {"q": (1, 28, 4096, 128), "k": (1, 4, 4096, 128), "v": (1, 4, 4096, 128)}
    tensors = {name: torch.randn(size).bfloat16() for name, size in sizes.items()}
    torch.save({**tensors, "dout": torch.randn(1, 28, 128, 4096).bfloat16().mT}, tmp_path / "call.pt")
    (finding,) = errors("check", "call.pt", "--layout", "bhsd", "--kernel", "cuda+misaligned-dout")
    assert (finding["code"], finding["tensor"], finding["pass"]) == ("misaligned", "dout", "backward")
