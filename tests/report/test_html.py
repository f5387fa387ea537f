import html
import json
import re
import shutil
import subprocess

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
WORDS = "</h3><img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>&amp;"

# The page forbids scripts, so it is measured from a page around it.
FRAME = """<iframe src="report.html" width="1000" height="800"></iframe><pre id="seen"></pre><script>
onload = () => {
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  const box = (node) => node.getBoundingClientRect();
  seen.textContent = JSON.stringify({
    verdict: page.getElementById("verdict").innerText,
    headlines: all("h3").map((node) => node.textContent),
    active: all("script, img, link, iframe, [src], [href]:not([href^='#'])").length,
    overflow: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    cells: all(".cells i").map((node) => [node.title, frames[0].getComputedStyle(node).backgroundColor,
                                          box(node).width > 4 && box(node).height > 4]),
    masks: all("svg").map((node) => [box(node).top, box(node).left, node.querySelectorAll(".m2").length]),
    text: page.body.innerText,
  });
};</script>"""


@pytest.mark.skipif(CHROMIUM is None, reason="no Chromium")
def test_the_page_in_a_browser(cli, frozen, variant, tmp_path):
    findings = json.loads(frozen.read_text())["findings"]
    findings[0]["heat_map"]["labels"][0] = findings[1]["mask"]["label"] = WORDS
    findings[2] |= {"message": WORDS, "replay": WORDS + "x" * 500}
    report = variant("in.json", findings=findings, subject=WORDS, assumed=[WORDS], environment={WORDS: WORDS})
    assert cli("merge", report, "--html", "report.html").returncode == 1
    (tmp_path / "frame.html").write_text(FRAME)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", "--dump-dom"]
    flags += ["--disable-background-networking", f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.check_output(
        [CHROMIUM, *flags, (tmp_path / "frame.html").as_uri()], text=True, timeout=120
    )
    seen = json.loads(html.unescape(re.search(r'id="seen">(.*?)</pre>', dom, re.S)[1]))

    assert seen["verdict"].startswith("fail: 2 errors, 1 warning")
    assert seen["headlines"][2] == f"warning[nondeterministic] {WORDS}"
    assert (seen["active"], seen["overflow"]) == (0, False)
    colours = {title: colour for title, colour, visible in seen["cells"] if visible}
    assert (
        len(
            {
                colours[title]
                for title in ("rows 0-127: 0.4x", "rows 1024-1056: 31x", "rows 896-1023: not finite")
            }
        )
        == 3
    )
    expected, recovered = seen["masks"]
    assert expected[0] == recovered[0] and expected[1] < recovered[1]
    assert (expected[2], recovered[2]) == (0, 6)
    assert "head size 520 is above 256" in seen["text"]
