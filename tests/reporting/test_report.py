"""The report, in a real browser, and the model card."""

import json
import math
import shutil
from itertools import pairwise

import pytest
import yaml
from playwright.sync_api import sync_playwright
from saved_results import comparison, evaluation, save
from support import CORPUS, SMALL, TEXT, edited, read_json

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
    def open_report(folder, width=1100, **options):
        url, seen = rbln_quant.report(folder, tmp_path / "report.html", **options)["url"], []
        page = browser.new_context(offline=True, viewport={"width": width, "height": 800}).new_page()
        page.on("request", lambda request: seen.append(request.url))
        page.on("console", lambda message: seen.append(message.text))
        page.goto(url)
        assert seen == [url]
        page.eval_on_selector_all("details", "all => all.forEach(each => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    return open_report


def test_a_calibrated_and_evaluated_model(opened, out):
    result = rbln_quant.quantize(CORPUS / "base-llama", out, weights="fp8", activations="fp8", kv_cache="fp8", **SMALL)
    scores = rbln_quant.evaluate(out, reference=CORPUS / "base-llama", data=TEXT, save=True, **SMALL)
    page = opened(out, 375)
    sections = page.eval_on_selector_all("section", "all => all.map(s => s.id)")
    assert sections == ["verdict", "basis", "fit", "history", "cost", "evaluation", "errors", "ranges", "notes"]
    assert "calibrated on" in page.inner_text("#verdict .warnings")
    assert "ATOM has no fp8" in page.inner_text("#fit") and "fp8 KV cache is inferred" in page.inner_text("#basis")
    assert f"KL {scores['kl']:.4f}" in page.inner_text("#verdict")
    assert page.locator("#notes li").all_inner_texts() == [
        *result["notes"],
        f"Warning: {scores['note_records'][0]['text']}",
    ]
    assert page.locator("#errors td").all_inner_texts() == [f"{r['error']:.2%}" for r in result["layers"].values()]
    assert page.locator("#ranges circle").count() == 12  # four inputs, K and V, in two layers
    assert f"{scores['perplexity']:.2f}" in page.inner_text("#evaluation")
    assert f"{scores['kl']:.4g}" in (out / "README.md").read_text()


@pytest.mark.parametrize(("name", "layout"), [("ct-fp8-kv", "optimum"), ("ct-fp8-dynamic-qwen3-moe", "vllm")])
def test_a_conversion_claims_no_quality(name, layout, opened, out):
    rbln_quant.convert(CORPUS / name, out, layout=layout)
    page = opened(out)
    assert "Not yet compared" in page.inner_text("#verdict")
    assert page.get_attribute("#verdict", "class") == "unknown" and "already quantized" in page.inner_text("#basis")


def test_names_from_a_checkpoint_stay_text(opened, tmp_path, out):
    source = edited("ct-fp8-kv", tmp_path / HOSTILE)
    (source / f"{HOSTILE}.txt").touch()
    (source / "README.md").write_text(f"---\nlicense: {json.dumps('mit' + chr(10) + 'base_model: x')}\n---\n")
    rbln_quant.convert(source, out)
    page = opened(out)
    assert page.locator("img").count() == 0 and "not copied" in page.inner_text("#notes")
    front, body = (out / "README.md").read_text().split("\n---\n", 1)
    assert "base_model" not in yaml.safe_load(front)
    assert "<img" not in body.replace("\\<", "")


def test_report_spares_other_files_and_needs_a_manifest(cli, out, tmp_path):
    rbln_quant.convert(CORPUS / "ct-fp8-kv", out)
    assert "not a report" in cli("report", out, "-o", out / "config.json").stderr
    assert cli("report", CORPUS / "ct-fp8-kv", "-o", tmp_path / "report.html").exit_code == 1


def boxes(page, selector):
    return page.eval_on_selector_all(selector, "all => all.map(each => each.getBoundingClientRect().toJSON())")


@pytest.fixture
def written(out):
    rbln_quant.quantize(CORPUS / "base-llama", out, weights="int8")
    return out


def test_a_real_comparison_from_a_file_and_then_saved(opened, written, tmp_path, cli):
    rbln_quant.quantize(CORPUS / "base-llama", tmp_path / "int4", weights="int4", effort="fast")
    words = ["compare", written, tmp_path / "int4", "--reference", CORPUS / "base-llama", "--samples", 8]
    (tmp_path / "compared.json").write_text(cli(*words, "--seq-len", 64, "--json", "--save").stdout)
    compared = read_json(tmp_path / "compared.json")
    page = opened((tmp_path / "int4").rename(tmp_path / "moved"), 375)
    assert compared["verdict"].replace(f"{tmp_path}/", "") in page.inner_text(
        "#verdict"
    ) and "A is better" in page.inner_text("#pairs")
    assert page.inner_text("#candidates .own .label") == "B"
    for file in written.glob("rbln_quant_*.json"):
        file.unlink()
    result = rbln_quant.report(written, tmp_path / "report.html", comparison=tmp_path / "compared.json")
    assert result["comparison"] == compared["verdict"]
    assert f"KL {compared['candidates'][0]['kl']:.4f}" in result["verdict"]


def test_five_candidates_that_nearly_coincide(opened, written):
    names = [str(written), HOSTILE, *(f"an-organisation/{'LongName' * 12}-{n}" for n in range(3))]
    saved = comparison(names, [0.0810, 0.0811, 0.0811, 0.0812, 0.0815], [4e9] * 5)
    save(written, saved["candidates"][0], saved)
    page = opened(written, 375)
    assert page.locator("img, script").count() == 0 and HOSTILE in page.inner_text("#candidates")
    assert (
        f"out and {HOSTILE} come closest" in page.inner_text("#verdict")
        and page.locator("#candidates .own").count() == 1
    )
    assert page.locator("#pairs > table tbody tr").count() == 10
    (frame,), labels = boxes(page, "#plot svg"), boxes(page, "#plot .point text")
    assert len(labels) == 5 and all(a["right"] <= b["left"] for a, b in pairwise(labels))
    for box in boxes(page, "#plot text"):
        assert frame["left"] <= box["left"] and box["right"] <= frame["right"] and frame["top"] <= box["top"]
    for width in (1100, 375, 320):
        page.set_viewport_size({"width": width, "height": 800})
        cells = "td" if width >= 375 else "table:not(.map) td"  # below that, the error map may scroll in its own box
        assert max(cell["right"] for cell in boxes(page, cells)) <= width
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize(("kls", "scale"), [([0.09, 0.02], float), ([0.09, 0.0004], math.log)])
def test_the_plot_reads_back_as_the_figures(kls, scale, opened, written, tmp_path):
    saved = comparison([str(written), "other"], kls, [4.2e9, 7.9e9])
    (tmp_path / "compared.json").write_text(json.dumps(saved))
    page = opened(written, comparison=tmp_path / "compared.json")
    assert "KL 0.0900" in page.inner_text("#verdict")  # though no evaluation is saved

    def reader(axis, attribute, scale):
        first, *_, last = page.locator(f"#plot text.{axis}").all()
        (a, at_a), (b, at_b) = (
            (scale(float(t.text_content())), float(t.get_attribute(attribute))) for t in (first, last)
        )
        return lambda value: pytest.approx(at_a + (at_b - at_a) * (scale(value) - a) / (b - a), abs=0.3)

    x, y = reader("size", "x", float), reader("kl", "y", scale)
    drawn = page.eval_on_selector_all(
        "#plot .point",
        """all => all.map(point => {
            const dot = point.querySelector("circle"), bar = point.querySelector("path").getBBox();
            return [dot.cx.baseVal.value, dot.cy.baseVal.value, bar.y + bar.height, bar.y];
        })""",
    )
    assert drawn == [[x(c["weights"] / 1e9), y(c["kl"]), *map(y, c["kl_interval"])] for c in saved["candidates"]]


def test_what_fits_and_what_costs_most(opened, written):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    sizes |= {"num_hidden_layers": 80, "head_dim": 128, "vocab_size": 128256, "max_position_embeddings": 131072}
    errors = [0.01, 0.02, 0.1, 0.09, 0.12]
    save(written, evaluation(layers=[{"layer": n, "error": e, "error_by_source": {}} for n, e in enumerate(errors)]))
    assert opened(written).locator("#growth th").all_inner_texts()[:2] == ["layer 2", "layer 4"]
    (written / "config.json").write_text(json.dumps(read_json(written / "config.json") | sizes))  # Llama-3.1-70B's
    page = opened(written)
    atom, rebel = (
        table.locator("tbody tr").first.locator("td").all_inner_texts() for table in page.locator("#fit .grid").all()
    )
    # 68.5e9 int8 weights and 2.1e9 in 16 bits; 80 layers of 8 keys and values of 128, for 8,192 tokens.
    assert atom == ["8,192", "1", "8", "9.1 GB", "335.5 MB"] and rebel == ["8,192", "1", "1", "72.7 GB", "2.7 GB"]
