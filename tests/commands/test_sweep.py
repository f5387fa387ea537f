import h5py
import numpy as np
import pytest

SHAPE = ["--shape", "1,4,130,32"]


def results(report):
    return {note["label"]: note["text"] for note in report["results"]}


def test_a_clean_sweep_is_bit_exact_and_says_what_it_excludes(report_of):
    report = report_of("sweep", "--kernel", "cpu", *SHAPE, "--backward", "--seeds", 3, "--repeats", 9)
    assert (report["exit"], report["codes"]) == (0, [])
    assert results(report)["out"] == results(report)["dq"] == "bit-exact over 27 reruns"
    assert results(report)["excluded"].startswith(
        "30 runs without a failure exclude a failure rate above 9.5%"
    )


def test_a_race_has_a_rate_and_two_outputs_in_its_case_file(report_of, tmp_path):
    (finding,) = report_of("sweep", "--kernel", "cpu+thread-race", *SHAPE, "--seeds", 2)["findings"]
    assert finding["code"] == "race"
    assert "95% interval" in str(finding["notes"])
    with h5py.File(tmp_path / finding["case_file"]) as case:
        names = []
        case.visit(names.append)
        (other,) = (name for name in names if name.endswith(("good_out", "other_out")))
        assert np.asarray(case["out"]).tobytes() != np.asarray(case[other]).tobytes()


def test_a_large_race_keeps_one_head_of_two_runs(report_of, tmp_path):
    flags = ["--kernel", "cpu+thread-race", *SHAPE, "--seeds", 2, "--max-dump", "20KiB"]
    (finding,) = report_of("sweep", *flags)["findings"]
    with h5py.File(tmp_path / finding["case_file"]) as case:
        names = []
        case.visit(names.append)
        heads = [case[name].shape for name in names if name.endswith("_out")]
    assert heads == [(1, 1, 130, 32)] * 2


def test_a_steady_fault_is_no_race(report_of):
    assert report_of("sweep", "--kernel", "cpu+drop-tail", *SHAPE, "--seeds", 2, "--repeats", 4)["codes"] == [
        "mismatch"
    ]


def test_a_crash_does_not_end_the_sweep(report_of):
    report = report_of("sweep", "--kernel", "cpu+crash-on-tail", *SHAPE, "--seeds", 3)
    assert report["codes"] == ["crash"]
    assert report["coverage"]["counts"]["seeds"] == 3


def test_saved_inputs_are_swept(report_of):
    dumped = results(report_of("check", "--kernel", "cpu", *SHAPE, "--probe", "reference", "--dump"))["dump"]
    assert report_of("sweep", dumped, "--kernel", "cpu", "--seeds", 2, "--repeats", 3)["exit"] == 0
    assert report_of("sweep", dumped, "--kernel", "cpu+thread-race", "--seeds", 2)["codes"] == ["race"]


@pytest.mark.gpu
@pytest.mark.alone
def test_a_hung_kernel_is_reported_and_the_sweep_goes_on(report_of):
    report = report_of(
        "sweep", "--kernel", "cuda+deadlock", "--shape", "1,1,65,64", "--seeds", 2, "--timeout", 1
    )
    assert report["codes"] == ["hang"]
    assert report["coverage"]["counts"]["seeds"] == 2


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["flash", "efficient", "cudnn"])
def test_pytorch_drifts_in_dq_and_has_no_race(report_of, backend):
    flags = ["--shape", "4,8,2048,128", "--causal", "--backward", "--seeds", 2, "--repeats", 10]
    report = report_of("sweep", "--kernel", f"torch:{backend}", *flags)
    assert report["exit"] == 0
    assert [(found["code"], found["tensor"]) for found in report["findings"]] == [("nondeterministic", "dq")]


@pytest.mark.parametrize("flag", ["--delays", "--no-delays"])
def test_the_cpu_has_no_warps_to_delay(report_of, flag):
    report = report_of("sweep", "--kernel", "cpu", "--shape", "1,1,16,16", "--seeds", 1, "--repeats", 2, flag)
    assert report["exit"] == 0 and "delay" not in str([report["assumed"], report["coverage"]["counts"]])
