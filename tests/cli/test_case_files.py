"""Version 0.1.0 wrote the files in frozen-0.1.0. Never write them again: later versions must read them.

stored.h5  `check` of a causal bshd call whose out[batch 0, head 1, row 9, column 3] was raised by 0.5
trial.h5   `audit --kernel cpu+causal-off-by-one`
"""

import shutil
from pathlib import Path

import h5py
import numpy as np

FROZEN = Path(__file__).with_name("frozen-0.1.0")


def test_frozen_results_are_judged_as_before(finding):
    found = finding(1, "check", FROZEN / "stored.h5")
    assert (found["code"], list(found["index"].values())) == ("mismatch", [0, 1, 9, 3])


def test_a_frozen_trial_replays(finding, report):
    assert (
        finding(1, "check", FROZEN / "trial.h5", "--kernel", "cpu+causal-off-by-one")["code"] == "wrong-mask"
    )
    report(0, "check", FROZEN / "trial.h5", "--kernel", "cpu")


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
