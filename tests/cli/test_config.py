"""--config: flags from a TOML file."""

import pytest

CONFIG = """
kernel = "cpu+causal-off-by-one"
device = "cpu"
shape = [1, 2, 40, 16]
causal = true
cases = 3  # Only audit has this flag.

[check]
kv_len = 48
probe = ["reference", "bounds"]
"""


def test_a_file_gives_flags_and_typed_ones_override_it(report_of, tmp_path):
    (tmp_path / "mine.toml").write_text(CONFIG)
    report = report_of("check", "--config", "mine.toml")
    assert report["exit"] == 1 and "40 x 48" in " ".join(report["assumed"])
    assert report_of("check", "--no-causal", "--config=mine.toml")["exit"] == 0
    assert report_of("check", "--config", "mine.toml", "--kernel", "cpu")["exit"] == 0
    assert report_of("audit", "--config", "mine.toml", "--kernel", "cpu")["coverage"]["counts"]["cases"] == 3


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("kernal = 'cpu'", "'kernal' is no flag"),
        ("[check]\ncases = 3", "'check.cases' is no flag"),
        ("causal = 'maybe'", "causal must be true or false"),
        (None, "mine.toml"),
    ],
)
def test_a_bad_file_is_named(cli, tmp_path, text, words):
    if text:
        (tmp_path / "mine.toml").write_text(text)
    done = cli("check", "--config", "mine.toml")
    assert done.returncode == 2 and words in done.stderr
