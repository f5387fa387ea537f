import shlex

import h5py
import pytest

SMALL = ["--head-dim", "16,24", "--skip", "limits"]


def test_a_default_audit_of_the_healthy_kernel_finishes_its_plan_and_is_clean(report_of, tmp_path):
    report = report_of("audit", "--kernel", "cpu", "--device", "cpu", "--seed", 7)
    coverage = report["coverage"]
    assert (report["exit"], report["codes"], coverage["unanswered"]) == (0, [], [])
    assert coverage["planned_cases_run"] == coverage["planned_cases"] < coverage["counts"]["cases"]
    assert len(coverage["probes"]) == 19
    least = {"q_len": 32768, "kv_len": 32768, "heads": 128, "group": 64, "window": 4096, "batch": 65}
    assert all(coverage["largest"][axis] >= size for axis, size in least.items())
    assert not (tmp_path / "attn-check-out").exists()


@pytest.mark.parametrize("diagonal", [-900, 816])
def test_a_far_diagonal_hides_no_listed_slot_from_the_healthy_kernel(report_of, diagonal):
    call = ["--shape", "2,2,1,16", "--kv-len", 40, "--slot-lists", f"--diagonal={diagonal}"]
    report = report_of("check", "--kernel", "cpu", *call, "--probe", "reference")
    assert (report["exit"], report["codes"]) == (0, [])


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["cuda", "hopper", "ring"])
def test_the_healthy_gpu_kernels_are_clean(report_of, kernel):
    report = report_of("audit", "--kernel", kernel, "--cases", 400, "--skip", "large")
    assert (report["exit"], report["coverage"]["unanswered"]) == (0, [])
    assert set(report["codes"]) <= {"nondeterministic"}


@pytest.mark.gpu
@pytest.mark.alone
def test_too_little_gpu_memory_is_no_finding(report_of):
    report = report_of("check", "--kernel", "cuda", "--shape", "4096,32,8192,128")
    assert (report["exit"], report["codes"]) == (3, [])
    assert "memory" in report["inconclusive"][0]


def test_a_run_that_is_cut_short_says_so_and_is_no_strict_pass(cli):
    flags = ["audit", "--kernel", "cpu", "--cases", 2, *SMALL]
    done = cli(*flags)
    assert done.returncode == 0
    assert done.stdout.splitlines()[-1].startswith("pass: partial, with these open: ")
    assert cli(*flags, "--strict").returncode == 3


def test_a_probe_that_a_limit_rules_out_is_no_pass_whole_or_merged(cli, report_of):
    flags = ["audit", "--kernel", "cpu", "--probe", "reference,far", "--requires", "contiguous", "--cases", 8]
    for index in range(2):
        cli(*flags, "--shard", f"{index}/2", "--json", f"{index}.json")
    for report in (report_of(*flags), report_of("merge", "0.json", "1.json")):
        assert report["exit"] == 3
        assert "the far probe" in str(report["coverage"]["unanswered"])


def test_a_seed_repeats_and_another_differs(report_of):
    first, again, other = (
        report_of("audit", "--kernel", "cpu", "--cases", 4, "--seed", seed, *SMALL)["coverage"]
        for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize("kernel", ["cpu", "cpu+window-off-by-one"])
def test_four_shards_and_two_devices_give_what_one_run_gives(cli, report_of, kernel):
    flags = ["audit", "--kernel", kernel, "--cases", 20, "--seed", 3, *SMALL]
    whole = report_of(*flags)
    for index in range(4):
        cli(*flags, "--shard", f"{index}/4", "--json", f"{index}.json")
    for parts in (
        report_of("merge", *(f"{index}.json" for index in range(4))),
        report_of(*flags, "--device", "cpu,cpu"),
    ):
        assert parts["exit"] == whole["exit"] == (kernel != "cpu")
        assert [found["id"] for found in parts["findings"]] == [found["id"] for found in whole["findings"]]
        assert parts["coverage"] == whole["coverage"]
    assert report_of("merge", "0.json", "1.json", "3.json")["exit"] == (1 if whole["exit"] else 3)


def test_flags_pin_parameters_or_list_their_values(report_of):
    pins = ["--dtype", "fp16,bf16", "--head-dim", 32, "--causal", "--no-backward", "--skip", "limits"]
    coverage = report_of("audit", "--kernel", "cpu", "--cases", 16, *pins)["coverage"]
    assert set(coverage["values"]["dtype"]) == {"fp16", "bf16"}
    assert set(coverage["values"]["head size"]) == {"32"}
    assert coverage["values"]["option"]["causal"] == coverage["forward"]["judged"]
    assert coverage["backward"]["judged"] == 0


def test_declared_limits_keep_a_fault_out_of_reach_and_are_listed(report_of):
    report = report_of(
        "audit", "--kernel", "cpu+drop-tail", "--cases", 12, "--requires", "multiple=64", *SMALL
    )
    assert report["exit"] == 0
    assert "lengths are multiples of 64" in report["assumed"]


def test_another_convention_stops_the_audit_with_the_corrected_command(report_of):
    report = report_of("audit", "--kernel", "cpu+lse-base-2", "--cases", 3)
    assert report["coverage"]["forward"]["judged"] == 1
    (command,) = (note["text"] for note in report["findings"][0]["notes"] if note["label"] == "try")
    words = [word for word in shlex.split(command)[1:] if word not in ("--json", "-")]
    assert words[-2:] == ["--lse-base", "2"]
    assert report_of(*words)["exit"] == 0


def test_a_failure_is_shrunk_and_says_what_it_needs(report_of, tmp_path):
    (finding,) = report_of("audit", "--kernel", "cpu+drop-tail", "--cases", 8, *SMALL)["findings"]
    assert "kv-len not a multiple of 64" in str(finding["notes"])
    with h5py.File(tmp_path / finding["case_file"]) as case:
        assert case["k"].shape[:2] == (1, 1)
        assert case["k"].shape[2] < 128
        assert case["k"].shape[3] == 16


def test_a_baseline_accepts_a_finding_under_another_seed(cli, report_of):
    flags = ["audit", "--kernel", "cpu+modifies-q", "--cases", 2, *SMALL]
    assert cli(*flags, "--json", "known.json").returncode == 1
    assert report_of(*flags, "--seed", 5, "--baseline", "known.json")["exit"] == 0


def test_above_max_dump_the_recipe_replays(report_of, tmp_path):
    flags = ["--kernel", "cpu+scale-one-percent"]
    path = report_of("check", *flags, "--max-dump", "1KiB")["findings"][0]["case_file"]
    assert (tmp_path / path).stat().st_size < 30_000
    assert report_of("check", path, *flags)["codes"] == ["mismatch"]
    assert report_of("check", path)["exit"] == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--kernel"),
        (["--kernel", "nothing"], "no such kernel"),
        (["--kernel", "cpu+nothing"], "no variant"),
        (["--kernel", "cpu", "--probe", "nothing"], "no probe 'nothing'"),
        (["--kernel", "cpu", "--shape", "1,2,3"], "B,H,S,D"),
        (["--kernel", "cpu", "--shape", "1,3,8,8", "--kv-heads", "2"], "heads"),
        (["--kernel", "cpu", "--shard", "4/4", "--cases", "8"], "I/N"),
        (["--kernel", "cpu", "--shard", "0/4"], "--cases"),
        (["--kernel", "cpu", "--requires", "align=3"], "power of two"),
        (["--kernel", "cpu", "--dropout", "1"], "below 1"),
    ],
)
def test_bad_usage_names_its_cause(cli, flags, cause):
    done = cli("audit", *flags)
    assert done.returncode == 2
    assert cause in done.stderr
