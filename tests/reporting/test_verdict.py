"""What the report concludes from saved results, and which results it refuses."""

import json
import os
import shutil

import pytest
from saved_results import comparison, evaluation, measures, save, task
from support import CORPUS

import rbln_quant
from rbln_quant.reporting.card import write_card


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdict") / "first"
    rbln_quant.quantize(CORPUS / "base-llama", folder, weights="int8")
    return folder


@pytest.fixture
def folder(first, out):
    return shutil.copytree(first, out)


def reported(folder, **options):
    result = rbln_quant.report(folder, folder / "page.html", **options)
    return result, (folder / "page.html").read_text()


@pytest.mark.parametrize(
    ("scores", "tone", "words"),
    [
        (evaluation(), "good", "Close to the reference: KL 0.0100 (95% interval 0.0090 to 0.0110)"),
        (evaluation(0.045, [0.03, 0.06]), "fair", "Either close to the reference or a noticeable loss:"),
        (evaluation(0.1, [0.09, 0.11]), "fair", "A noticeable loss:"),
        (evaluation(0.3, None), "poor", "A large loss: KL 0.3000 (no interval)"),
        (evaluation(images=measures(0.4, [0.3, 0.5])), "poor", "A large loss on answers about images:"),
        (evaluation(max_kl=0.005, passed=False), "poor", "Failed its gate:"),
        (evaluation(max_kl=0.0105), "fair", "the interval reaches past"),
        (evaluation(notes=["Warning: it was calibrated on this text."]), "fair", "calibrated on the scored text"),
        (evaluation(notes=["The text is short."]), "good", "Close to the reference:"),
        (evaluation(tasks={"maths": task(0.46)}), "fair", "On maths it scores 46.0%"),
    ],
)
def test_the_verdict(scores, tone, words, folder):
    save(folder, scores)
    result, page = reported(folder)
    assert words in " ".join([result["verdict"], *result["warnings"]])
    assert f'id="verdict" class="{tone}"' in page


def test_a_reference_that_is_already_rounded_is_no_proof(first, out):
    rbln_quant.convert(first, out)
    save(out, evaluation(0.0, [0.0, 0.0], reference=str(first)))
    (warning,) = reported(out)[0]["warnings"]
    assert "earlier output" in warning

    rbln_quant.convert(CORPUS / "ct-w8a8", out, activations="fp16", overwrite=True)
    save(out, evaluation(reference=str(CORPUS / "ct-w8a8")))
    assert "itself quantized" in reported(out)[0]["warnings"][0]


def test_the_card_has_the_interval_the_tasks_and_the_images(folder):
    scores = evaluation(images=measures(0.4, [0.3, 0.5]), notes=["Warning: mind <b>this."])
    save(folder, scores)
    write_card(folder)
    card = (folder / "README.md").read_text()
    assert "0.01 (95% interval 0.009 to 0.011)" in card and "0.4 (95% interval 0.3 to 0.5)" in card
    assert "| 2500 | 49.0% ± 1.0% | 50.0% ± 1.0% |" in card and r"mind \<b\>this" in card
    assert str(CORPUS) not in card


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda saved: saved.pop("pairs"), "pairs"),
        (lambda saved: saved["candidates"][1].update(kl="0.1"), "candidates[1].kl"),
        (lambda saved: saved["candidates"][1].update(kl=float("nan")), "kl is not a number"),
        (lambda saved: saved["candidates"][1].update(kl_interval=[0.2]), "not an interval"),
        (lambda saved: saved["candidates"].pop(), "other is not among its candidates"),
        (lambda saved: saved["candidates"][0]["quantization"].update(weights="int4"), "written again"),
    ],
)
def test_a_comparison_that_is_not_one(change, cause, folder, tmp_path, cli):
    saved = comparison([str(folder), "other"], [0.01, 0.02], [1e9, 2e9])
    change(saved)
    (tmp_path / "c.json").write_text(json.dumps(saved))
    result = cli("report", folder, "-o", tmp_path / "page.html", "--comparison", tmp_path / "c.json")
    assert result.exit_code == 1 and cause in result.stderr and "c.json" in result.stderr
    assert not (tmp_path / "page.html").exists()


def test_a_comparison_of_other_folders_or_of_an_older_one(folder, tmp_path):
    file = tmp_path / "c.json"
    with pytest.raises(rbln_quant.RblnQuantError, match="is not a file"):
        reported(folder, comparison=file)
    file.write_text(json.dumps(comparison(["a", "b"], [0.01, 0.02], [1e9, 2e9])))
    result, page = reported(folder, comparison=file)
    assert result["verdict"].startswith("Not yet compared") and "not among these candidates" in page
    file.write_text(json.dumps(comparison([str(folder), "b"], [0.01, 0.02], [1e9, 2e9])))
    os.utime(file, (0, 0))
    with pytest.raises(rbln_quant.RblnQuantError, match="written again"):
        reported(folder, comparison=file)
