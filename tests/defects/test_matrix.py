"""Every planted defect, audited with no hint: the finding's code, and words of its cause or message."""

import shlex

import pytest

WRONG = "mismatch wrong-mask"
ON_CPU = {
    "scale-half-percent": ("mismatch", "a scale of"),
    "scale-one-percent": ("mismatch", "a scale of"),
    "late-diagonal": (WRONG, "key on the diagonal"),
    "lose-one-key": (WRONG, "without key "),
    "lose-key-tile": (WRONG, "without keys 128 to 191"),
    "top-left": (WRONG, "aligned top-left"),
    "causal-off-by-one": (WRONG, "the key after its diagonal"),
    "window-off-by-one": (WRONG, "one key shorter on the left"),
    "bias-ignored": (WRONG, "without the"),
    "softcap-ignored": ("mismatch", "without the softcap"),
    "scale-ignored": ("mismatch", "the scale given is ignored"),
    "head-modulo": (WRONG, "h mod"),
    "drop-tail": (WRONG, "partial key tile is dropped"),
    "attend-padding": ("mismatch", "padding"),
    "lse-base-2": ("mismatch", "--lse-base 2"),
    "group-not-summed": ("mismatch", "not summed over the group"),
    "max-starts-at-zero": ("non-finite-output", "logits near -120"),
    "masked-row-nan": ("non-finite-output", "sees no key"),
    "fp16-accumulator": ("low-precision mismatch non-finite-output", "V and dO of size 0.0001"),
    "nan-swallowed": ("nan-swallowed", "does not reach out\n"),
    "q-scaled-16": ("low-precision", "scale"),
    "truncate": ("low-precision", "toward zero"),
    "read-past-end": ("out-of-bounds", "past the end of k"),
    "read-before-start": ("out-of-bounds", "before the start of k"),
    "write-past-end": ("out-of-bounds", "past the end of out"),
    "workspace-overrun": ("out-of-bounds", "past the end of workspace"),
    "modifies-q": ("input-modified", "input q"),
    "unwritten-rows": ("unwritten-output", "out is not written"),
    "dirty-workspace": ("stale-read", "workspace"),
    "reads-gap": ("stale-read out-of-bounds", "between"),
    "assumes-dense-dout": ("layout-dependent mismatch", "takes dout"),
    "v-uses-k-strides": ("layout-dependent", "other strides"),
    "index-32": ("index-overflow", "32 bits"),
    "index-u32": ("index-overflow", "32 bits"),
    "grid-limit": ("launch-failed", "65,536"),
    "plan-cache": ("history-dependent", "earlier call"),
    "pointer-cache": ("history-dependent", "earlier call"),
    "thread-race": ("race", "from run to run"),
    "batch-split": ("batch-variant", "alone and beside others"),
    "hang-on-empty": ("hang", "does not end within 9 s"),
    "crash-on-tail": ("crash", "not a multiple of 64"),
    "dangling-output": ("invalid-output", "not mapped"),
    "misaligned": ("misaligned", "multiple of 16 bytes"),
    "dropout-same-heads": ("bad-dropout", "heads share"),
    "dropout-backward-mask": ("bad-dropout", "backward pass uses another"),
    "dropout-rate": ("bad-dropout", "dropout removes"),
    "dropout-ignores-seed": ("bad-dropout", "two seeds"),
    "varlen-tail-unwritten": ("unwritten-output", "past the last offset"),
    "varlen-empty": (WRONG + " non-finite-output", "an empty sequence"),
    "page-16": ("mismatch", "16 bits"),
    "page-stale-slots": ("masked-nan", "belong to no sequence"),
    "pages-in-order": ("mismatch", "pages"),
    "sink-ignored": ("mismatch", "without the sinks"),
    "alibi-sign": ("mismatch", "ALiBi rewards distance"),
    "diagonal-ignored": (WRONG, "without the stated diagonal"),
    "mask-mod-kv-head": (WRONG, "gets the KV head"),
    "mask-mod-corners": (WRONG, "mask function"),
    "score-mod-slope": ("mismatch", "the score function's derivative"),
    "dbias-not-summed": ("mismatch", "dbias"),
    "dsinks-sign": ("mismatch", "dsinks"),
    "chunk-by-row": (WRONG, "chunk is that of its row"),
    "latent-last-columns": ("mismatch", "first columns of K"),
    "cache-descales-swapped": ("mismatch", "of K and V swapped"),
    "reads-freed-pages": ("masked-nan", "a window"),
    "decode-split": ("query-variant", "at 9 queries"),
    "nibbles-swapped": ("mismatch", "the two codes in each byte of K and V swapped"),
    "first-block-scale": ("mismatch", "each block of columns of K and V has the scales of the first"),
    "append-keys-only": ("input-modified", "the new rows of v are missing"),
    "append-padding": ("input-modified", "changes other slots of the cache"),
    "slot-count-ignored": ("mismatch", "the lanes past each list's count"),
    "padding-ends-list": (WRONG + " non-finite-output", "the first -1 ends a list"),
    "blocks-of-first-head": (WRONG + " non-finite-output", "always gets head 0"),
    "merge-odd-part": ("mismatch", "without the last of the parts"),
    "merge-empty-nan": ("non-finite-output", "a merge of partial results"),
    "descale-head": ("mismatch", "descale factors of the first"),
}
ON_GPU = {
    "cuda+dangling-output": ("invalid-output", "not mapped"),
    "cuda+index-32": ("index-overflow", "32 bits"),
    "cuda+index-u32": ("index-overflow", "32 bits"),
    "cuda+misaligned-dout": ("misaligned layout-dependent", "dout"),
    "cuda+read-past-end": ("out-of-bounds", "past the end of k"),
    "cuda+write-past-end": ("out-of-bounds", "past the end of out"),
    "cuda+stale-shared": ("stale-read", "shared memory"),
    "cuda+missing-barrier": ("race", ""),
    "cuda+rare-race": ("race", ""),
    "cuda+default-stream": ("stream-order", "stream"),
    "cuda+deadlock": ("hang", "does not end"),
    "cuda+split-merge": ("mismatch", "paged"),
    "hopper+missing-wait": ("race", ""),
    "hopper+early-release": ("race", ""),
    "ring+missing-barrier": ("race", "held"),
    "ring+early-release": ("race", "held"),
    "ring+short-wait": ("race", "lands as late"),
    "ring+early-merge": ("race", "held"),
}
MATRIX = {f"cpu+{name}": expected for name, expected in ON_CPU.items()} | ON_GPU
ALONE = {"cuda+stale-shared", "cuda+deadlock"}
WARNINGS = {"low-precision", "batch-variant", "query-variant", "masked-nan", "nan-swallowed"}
# Each of these shows in several guises. `scripts/bench defects` counts the findings of all.
MANY_SIDED = ["modifies-q", "write-past-end", "max-starts-at-zero", "assumes-dense-dout", "fp16-accumulator"]
SERVING = {
    "nibbles-swapped": {"kv-dtype"},
    "first-block-scale": {"kv-dtype"},
    "append-keys-only": {"append"},
    "append-padding": {"append", "spare-rows"},
    "slot-count-ignored": {"slot-lists"},
    "padding-ends-list": {"slot-lists"},
    "blocks-of-first-head": {"block-lists"},
    "merge-odd-part": {"merge"},
    "merge-empty-nan": {"merge"},
}


def words_of(finding):
    """Without the paths and commands, which hold the kernel's name."""
    notes = [note["text"] for note in finding["notes"] if note["label"] != "try"]
    return "\n".join([finding["message"], finding.get("cause", ""), *notes])


def test_the_matrix_lists_every_planted_defect(cli):
    listed = {line.split()[0] for line in cli("kernels").stdout.splitlines() if "+" in line.split(" ")[0]}
    assert {f"cpu+{name}" for name in ON_CPU} <= listed <= set(MATRIX)


def marks_of(kernel):
    return [pytest.mark.gpu] * (kernel in ON_GPU) + [pytest.mark.alone] * (kernel in ALONE)


@pytest.mark.parametrize("kernel", [pytest.param(name, marks=marks_of(name)) for name in MATRIX])
def test_audit_names_the_defect_and_its_case_file_replays_it(report_of, kernel):
    codes, words = MATRIX[kernel]
    strict = ["--strict"] if codes.split()[0] in WARNINGS else []
    timeout = ["--timeout", 3] if codes == "hang" else []
    # A large case would take the memory of the tests that run beside this one.
    flags = ["--cases", 3000, "--skip", "large", "--fail-fast"]
    report = report_of("audit", "--kernel", kernel, *flags, *strict, *timeout)
    assert report["exit"] == 1
    finding = report["findings"][0]
    assert finding["code"] in codes.split(), finding
    assert words in words_of(finding) and kernel not in words_of(finding)
    if finding["code"] == "race":
        return

    replayed = report_of(*shlex.split(finding["replay"])[1:], *strict)
    assert (replayed["exit"], replayed["codes"]) == (1, [finding["code"]])
    healthy = report_of("check", finding["case_file"], "--kernel", kernel.partition("+")[0])
    assert "fail" != healthy["verdict"]


@pytest.mark.parametrize("defect", MANY_SIDED)
def test_one_defect_is_one_finding(report_of, defect):
    flags = ["--device", "cpu", "--cases", 90, "--skip", "limits,sizes"]
    assert len(report_of("audit", "--kernel", f"cpu+{defect}", *flags)["findings"]) == 1


@pytest.mark.parametrize("defect", SERVING)
def test_a_defect_of_a_serving_form_is_one_finding_that_needs_the_form(report_of, defect):
    probes = "reference,options,poison,pages,empty"
    (finding,) = report_of("audit", "--kernel", f"cpu+{defect}", "--probe", probes, "--cases", 220)[
        "findings"
    ]
    assert SERVING[defect] <= set(finding["trigger"]) and ON_CPU[defect][1] in words_of(finding)


def test_a_misplaced_window_is_named_though_it_meets_freed_pages(report_of):
    report = report_of("audit", "--kernel", "cpu+top-left", "--probe", "pages", "--cases", 12)
    assert report["codes"] == ["wrong-mask"]


def test_a_lost_key_is_not_taken_for_8_bit_products_too(report_of):
    flags = ["--kv-dtype", "e5m2", "--probe", "reference,pages", "--cases", 16]
    (finding,) = report_of("audit", "--kernel", "cpu+lose-one-key", *flags)["findings"]
    assert "without key" in finding["cause"]
