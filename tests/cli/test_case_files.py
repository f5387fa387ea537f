"""Each frozen folder holds files that its version wrote. Never write them again: later ones must read them.

stored.h5   `check` of a causal bshd call whose out[batch 0, head 1, row 9, column 3] was raised by 0.5
trial.h5    `audit --kernel cpu+causal-off-by-one`
chunks.h5   `audit --kernel cpu+chunk-by-row`
lists.h5    `audit --kernel cpu+padding-ends-list`
delayed.h5  `sweep --kernel ring+early-release --shape 1,2,256,64`
"""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

FROZEN = Path(__file__).with_name("frozen-0.1.0")


def test_frozen_results_are_judged_as_before(finding):
    found = finding(1, "check", FROZEN / "stored.h5")
    assert (found["code"], list(found["index"].values())) == ("mismatch", [0, 1, 9, 3])


@pytest.mark.parametrize(
    ("file", "defect", "code"),
    [
        ("frozen-0.1.0/trial.h5", "causal-off-by-one", "wrong-mask"),
        ("frozen-0.2.0/chunks.h5", "chunk-by-row", "wrong-mask"),
        ("frozen-0.2.0/lists.h5", "padding-ends-list", "non-finite-output"),
    ],
)
def test_a_frozen_trial_replays(finding, report, file, defect, code):
    assert finding(1, "check", FROZEN.parent / file, "--kernel", f"cpu+{defect}")["code"] == code
    report(0, "check", FROZEN.parent / file, "--kernel", "cpu")


def test_a_frozen_race_keeps_its_bad_run_and_takes_a_control_without_delays(finding, report):
    file = FROZEN.with_name("frozen-0.2.0") / "delayed.h5"
    assert finding(1, "check", file)["code"] == "mismatch"
    report(0, "check", file, "--kernel", "cpu")


def test_a_later_format_is_refused(refusal, tmp_path):
    with h5py.File(shutil.copy(FROZEN / "stored.h5", tmp_path), "r+") as file:
        file.attrs["attn_check_case"] = 3
    assert "stored.h5: it is a case file of format 3" in refusal("check", "stored.h5")


def test_h5py_reads_values_and_strides(with_gradients, as_bshd, save, report, tmp_path):
    report(0, "check", save(as_bshd(with_gradients)), "--dump", "--out", ".")
    with h5py.File(tmp_path / "pass-1.h5") as file:
        for name in ("q", "k", "v", "out", "dout", "dq", "dk", "dv"):
            np.testing.assert_array_equal(file[name][()], with_gradients[name].float().numpy())
        assert list(file["q"].attrs["strides"]) == [40 * 3 * 16, 16, 3 * 16, 1]
