"""Each probe alone fires on a kernel with its kind of fault, and stays quiet on the healthy one."""

import pytest

SMALL = ["--head-dim", 16, "--dtype", "bf16"]
# The probe, a defect that it must find, and the finding's code.
ON_CPU = [
    ("reference", "drop-tail", "wrong-mask"),
    ("mask", "causal-off-by-one", "wrong-mask"),
    ("values", "max-starts-at-zero", "non-finite-output"),
    ("options", "masked-row-nan", "non-finite-output"),
    ("bounds", "read-before-start", "out-of-bounds"),
    ("poison", "page-stale-slots", "masked-nan"),
    ("layout", "assumes-dense-dout", "layout-dependent"),
    ("history", "pointer-cache", "history-dependent"),
    ("dropout", "dropout-rate", "bad-dropout"),
    ("far", "index-u32", "index-overflow"),
    ("race", "thread-race", "race"),
    ("batch", "batch-split", "batch-variant"),
    ("queries", "decode-split", "query-variant"),
    ("empty", "hang-on-empty", "hang"),
    ("pages", "page-16", "mismatch"),
    ("limits", "grid-limit", "launch-failed"),
]


@pytest.mark.parametrize(("probe", "defect", "code"), ON_CPU)
def test_fires(report_of, probe, defect, code):
    flags = ["--probe", probe, "--cases", 60, "--fail-fast", "--strict", *SMALL]
    report = report_of("audit", "--kernel", f"cpu+{defect}", *flags, *(["--timeout", 2] * (code == "hang")))
    assert report["codes"] == [code]


@pytest.mark.parametrize("probe", [probe for probe, _, _ in ON_CPU] + ["stream", "calls", "sizes"])
def test_stays_quiet(report_of, probe):
    cases = 1 if probe == "limits" else 6
    report = report_of("audit", "--kernel", "cpu", "--probe", probe, "--cases", cases, *SMALL)
    assert (report["exit"], report["codes"]) == (0, [])
    assert report["coverage"]["probes"][probe]["judged"] > 0


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize(
    ("probe", "defect", "code"),
    [
        ("stream", "default-stream", "stream-order"),
        ("poison", "stale-shared", "stale-read"),
        ("large", "index-u32", "index-overflow"),
    ],
)
def test_on_a_gpu(report_of, probe, defect, code):
    flags = ["--probe", probe, "--cases", 1 if probe == "large" else 6, "--fail-fast", "--head-dim", 64]
    assert report_of("audit", "--kernel", f"cuda+{defect}", *flags)["codes"] == [code]
    healthy = report_of("audit", "--kernel", "cuda", *flags)
    assert (healthy["exit"], healthy["codes"]) == (0, [])


def test_a_probe_that_is_never_reached_is_inconclusive(report_of):
    report = report_of(
        "audit", "--kernel", "cpu", "--probe", "layout,far", "--requires", "contiguous", "--cases", 4
    )
    assert report["exit"] == 3
    assert "the far probe was asked for" in str(report["coverage"]["unanswered"])


def test_check_runs_the_memory_probes_on_the_given_shape(report_of):
    flags = ["--shape", "1,2,40,16", "--backward"]
    healthy = report_of("check", "--kernel", "cpu", *flags)
    assert healthy["exit"] == 0
    assert {"bounds", "poison", "layout", "far"} <= set(healthy["coverage"]["probes"])
    assert report_of("check", "--kernel", "cpu+read-past-end", *flags)["codes"] == ["out-of-bounds"]


def test_a_row_that_would_lose_keys_with_the_queries_is_no_sign_of_variance(report_of):
    flags = ["--chunk", 64, "--align", "bottom-right", "--probe", "queries", "--cases", 12]
    report = report_of("audit", "--kernel", "cpu", "--device", "cpu", *flags)
    assert (report["exit"], report["codes"]) == (0, []) and report["coverage"]["forward"]["judged"] > 12
