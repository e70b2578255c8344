"""What an output says of the runs before it."""

import json
import os
import shlex
import shutil
import tarfile
import threading

import pytest
import warm
import yaml
from hub_stand_in import COMMIT, Hub
from support import CORPUS, Q_PROJ, ROOT, SMALL, contents, edited, read_json

import rbln_quant
from rbln_quant.reporting import summaries

SAVED = ("rbln_quant_evaluation.json", "rbln_quant_comparison.json")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def told(result, tmp_path):
    """The summary, the card and the page."""
    folder = tmp_path / result["output"]
    rbln_quant.report(folder, "page.html")
    return [
        "\n".join(summaries.written(result)),
        (folder / "README.md").read_text(),
        (tmp_path / "page.html").read_text(),
    ]


def front_matter(folder):
    return yaml.safe_load((folder / "README.md").read_text().split("---")[1])


def suggested_reference(result):
    words = shlex.split(next(line for line in summaries.written(result) if "rbln-quant evaluate" in line))
    return words[words.index("--reference") + 1]


def test_three_runs_remember_the_original_and_the_rounding(tmp_path):
    (edited("ct-w4a16-group", tmp_path / "theirs") / "README.md").write_text("---\nlicense: gemma\n---\n")
    first = rbln_quant.convert("theirs", "a")
    second = rbln_quant.calibrate_scales("a", "b", kv_cache="fp8", **SMALL)
    (tmp_path / "b" / "README.md").unlink()
    third = rbln_quant.convert("b", "c")
    assert first["history"] == [] and third["history"][:1] == second["history"]
    assert [run["command"] for run in read_json(tmp_path / "c" / "rbln_quant.json")["history"]] == [
        "convert",
        "calibrate",
    ]
    for run, result in zip(third["history"], (first, second), strict=True):
        for key in ("recipe", "rbln_quant_version", "source", "quantization", "calibration", "notes"):
            assert run[key] == result[key]
    errors = [record["error"] for record in first["layers"].values()]
    assert third["history"][0]["treatments"] == {
        "rounded": {"count": 14, "mean_error": pytest.approx(sum(errors) / 14, rel=1e-3), "worst_error": max(errors)}
    }
    assert {record["treatment"] for record in third["layers"].values()} == {"carried"}
    for text in told(third, tmp_path):
        assert ", which was already quantized" in text and "gemma" in text and f"{max(errors):.2%}" in text
        assert "exact" not in text
    assert suggested_reference(third) == "theirs" and front_matter(tmp_path / "c")["license"] == "gemma"


def test_carried_codes_are_exact_but_not_the_float_models(tmp_path):
    card = "---\nbase_model: maker/float\nbase_model_relation: quantized\n---\n"
    (edited("ct-w4a16-channel", tmp_path / "theirs") / "README.md").write_text(card)
    rbln_quant.convert("theirs", "a")
    for text in told(rbln_quant.convert("a", "b"), tmp_path):
        assert "exactly" in text and ", which was already quantized from maker/float" in text
    assert front_matter(tmp_path / "b")["base_model"] == "maker/float"


def test_an_edited_folder_breaks_the_claim(tmp_path):
    rbln_quant.convert(CORPUS / "ct-w4a16-channel", "a")
    shutil.copy(tmp_path / "a" / "rbln_quant.json", edited("ct-w8a8", tmp_path / "other"))
    for text in told(rbln_quant.convert("other", "b"), tmp_path)[1:]:
        assert "edited" in text and "kept exactly" not in text


@pytest.mark.parametrize("name", ["fp8", "int4-sdk-0.8", "int8-vllm"])
def test_a_folder_of_0_1_0_gives_its_run_but_not_its_scores(name, tmp_path):
    with tarfile.open(ROOT / "tests" / "fixtures" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    old = read_json(tmp_path / name / "rbln_quant.json")
    (tmp_path / name / SAVED[1]).write_text("{}")
    shutil.copytree(tmp_path / name, tmp_path / "new")  # which has saved results of its own
    result = rbln_quant.convert(name, "new", overwrite=True)
    (run,) = result["history"]
    assert (run["rbln_quant_version"], run["notes"]) == ("0.1.0", old["notes"])
    assert (run["calibration"] or {}).items() >= (old["calibration"] or {}).items()
    assert suggested_reference(result) == "model" and "edited" not in result["source"]
    assert not contents(tmp_path / "new").keys() & set(SAVED) and SAVED[1] not in " ".join(result["notes"])
    assert rbln_quant.report("new", "page.html")["verdict"].startswith(
        "Not yet compared with a reference: Rounded by an earlier quantize"
    )


def test_a_pushed_output_leads_back_to_the_original(tmp_path):

    with Hub() as hub:
        hub.repos["them/model"] = contents(CORPUS / "base-llama") | {"README.md": b"---\nlicense: mit\n---\n"}
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": "hf_stand_in"}
        settings |= {"HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
        settings |= {"HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        for line in ("quantize them/model -o a --weights int8 --push-to-hub me/ready", "convert me/ready -o b"):
            words = ["-m", "rbln_quant", *line.split()]
            result = warm.run(*words, env=os.environ | settings, cwd=tmp_path, libraries=warm.TORCH)
            assert result.returncode == 0, result.stderr
        hub.shutdown()
    assert "--reference them/model" in result.stdout and "not at that path" not in result.stdout
    assert (front_matter(tmp_path / "b")["base_model"], front_matter(tmp_path / "b")["license"]) == (
        "them/model",
        "mit",
    )
    assert read_json(tmp_path / "b" / "rbln_quant.json")["history"][0]["source"]["revision"] == COMMIT


def test_suspect_weights_stay_suspect(tmp_path):
    edited("ct-w8a8", tmp_path / "theirs", lambda stored: stored[f"{Q_PROJ}.weight_scale"].mul_(1000))
    rbln_quant.convert("theirs", "a")
    assert Q_PROJ in rbln_quant.convert("a", "b")["suspect"]["weights"]
    assert rbln_quant.report("b", "page.html")["verdict"].startswith("Suspect")


def test_a_suspect_cache_is_forgotten_with_its_scales(tmp_path):
    rbln_quant.convert(CORPUS / "ct-fp8-kv", "a")
    path = tmp_path / "a" / "rbln_quant.json"
    path.write_text(json.dumps(read_json(path) | {"suspect": {"kv_cache": "The keys suffer."}}))
    assert rbln_quant.convert("a", "kept")["suspect"] == {"kv_cache": "The keys suffer."}
    assert rbln_quant.convert("a", "dropped", kv_cache="fp16")["suspect"] == {}


def test_a_damaged_history_is_refused_before_the_work(refused, tmp_path):
    rbln_quant.convert(CORPUS / "ct-fp8-kv", "a")
    path = tmp_path / "a" / "rbln_quant.json"
    path.write_text(json.dumps(read_json(path) | {"history": [{"command": "convert"}]}))
    refused(["convert", "a"], "history[0]", "remove its rbln_quant.json")
