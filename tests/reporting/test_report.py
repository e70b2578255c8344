"""The report, in a real browser, and the model card."""

import json
import shutil

import pytest
import yaml
from playwright.sync_api import sync_playwright
from support import CORPUS, SMALL, TEXT, edited

import rbln_quant

HOSTILE = "<img src=x onerror=\"document.title='owned'\">"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def opened(browser, tmp_path):
    def open_report(folder, width=1100):
        url, seen = rbln_quant.report(folder, tmp_path / "report.html")["url"], []
        page = browser.new_context(offline=True, viewport={"width": width, "height": 800}).new_page()
        page.on("request", lambda request: seen.append(request.url))
        page.on("console", lambda message: seen.append(message.text))
        page.goto(url)
        assert seen == [url]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    return open_report


@pytest.mark.parametrize("width", [1100, 375])
def test_a_calibrated_and_evaluated_model(width, opened, out):
    result = rbln_quant.quantize(CORPUS / "base-llama", out, weights="fp8", activations="fp8", kv_cache="fp8", **SMALL)
    scores = rbln_quant.evaluate(out, reference=CORPUS / "base-llama", data=TEXT, save=True, **SMALL)
    page = opened(out, width)
    assert page.eval_on_selector_all("section", "all => all.map(s => s.id)") == [
        "verdict",
        "notes",
        "size",
        "errors",
        "ranges",
        "evaluation",
    ]
    assert f"KL {scores['kl']:.4f}" in page.inner_text("#verdict")
    assert page.locator("#notes li").all_inner_texts() == result["notes"]
    assert page.locator("#errors td").all_inner_texts() == [f"{r['error']:.2%}" for r in result["layers"].values()]
    assert page.locator("#ranges circle").count() == 12  # four inputs, K and V, in two layers
    assert f"{scores['perplexity']:.2f}" in page.inner_text("#evaluation")
    assert f"{scores['kl']:.4g}" in (out / "README.md").read_text()


@pytest.mark.parametrize(("name", "layout"), [("ct-fp8-kv", "optimum"), ("ct-fp8-dynamic-qwen3-moe", "vllm")])
def test_a_conversion_claims_no_quality(name, layout, opened, out):
    rbln_quant.convert(CORPUS / name, out, layout=layout)
    page = opened(out)
    assert "Not yet compared" in page.inner_text("#verdict")
    assert page.locator("#errors td").count() == 14


def test_names_from_a_checkpoint_stay_text(opened, tmp_path, out):
    source = edited("ct-fp8-kv", tmp_path / HOSTILE)
    (source / f"{HOSTILE}.txt").touch()
    (source / "README.md").write_text(f"---\nlicense: {json.dumps('mit' + chr(10) + 'base_model: x')}\n---\n")
    rbln_quant.convert(source, out)
    page = opened(out)
    assert page.locator("img").count() == 0 and HOSTILE in page.inner_text("#notes")
    front, body = (out / "README.md").read_text().split("\n---\n", 1)
    assert "base_model" not in yaml.safe_load(front)
    assert "<img" not in body.replace("\\<", "")


def test_report_spares_other_files_and_needs_a_manifest(cli, out, tmp_path):
    rbln_quant.convert(CORPUS / "ct-fp8-kv", out)
    assert "not a report" in cli("report", out, "-o", out / "config.json").stderr
    assert cli("report", CORPUS / "ct-fp8-kv", "-o", tmp_path / "report.html").exit_code == 1
