"""Embedding models, against sentence-transformers."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer
from support import ATOM, CORPUS, SMALL, TEXT, edited, random_model, read_json
from tiny_models import tiny, with_sentence_modules

import rbln_quant

SENTENCES = [
    "The quick brown fox jumps over it.",
    "def add(a, b): return a + b  # sum",
    "Seoul is the capital of Korea, yes",
]


def cosines(ours, theirs):
    decoded = {"dtype": "float32", "quantization_config": transformers.CompressedTensorsConfig(run_compressed=False)}
    models = [SentenceTransformer(str(ours), model_kwargs=decoded), SentenceTransformer(str(theirs)).float()]
    return torch.cosine_similarity(*(model.encode(SENTENCES, convert_to_tensor=True) for model in models))


def adding_an_end_token(folder):
    settings = read_json(folder / "tokenizer.json")
    pieces = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "</s>", "type_id": 0}}]
    special = {"</s>": {"id": "</s>", "ids": [257], "tokens": ["</s>"]}}
    settings["post_processor"] = {
        "type": "TemplateProcessing",
        "single": pieces,
        "pair": pieces,
        "special_tokens": special,
    }
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    "pooling",
    [
        None,
        {"pooling_mode_mean_tokens": True},
        {"pooling_mode": "weightedmean"},
        {"pooling_mode": ["cls", "max", "mean_sqrt_len_tokens"]},
    ],
)
def test_the_cosine_is_that_of_sentence_transformers(pooling, source, out, tmp_path):
    adding_an_end_token(with_sentence_modules(shutil.copytree(tiny("qwen3 embeddings")[0], source), pooling))
    rbln_quant.quantize(source, out, weights="int4", effort="fast")
    (tmp_path / "a.txt").write_text("".join(SENTENCES))
    scores = rbln_quant.evaluate(out, reference=source, data=tmp_path / "a.txt", seq_len=len(SENTENCES[0]) + 1)
    expected = cosines(out, source)
    assert scores["cosine"] == pytest.approx(float(expected.mean()), abs=1e-5)
    assert scores["worst_cosine"] == pytest.approx(float(expected.min()), abs=1e-5)
    assert scores["cosine"] < 0.999 and scores["kl"] is scores["perplexity"] is None


@pytest.mark.parametrize(
    ("label", "prefix", "written"),
    [
        ("Qwen3Model", "", "Qwen3Model"),
        ("Qwen3Model", "model.", "Qwen3Model"),  # with a head left over
        ("Qwen3ForCausalLM", "", "Qwen3Model"),  # as Qwen3-Embedding is published
        ("Qwen3ForCausalLM", "model.", "Qwen3ForCausalLM"),  # both uses in one
    ],
)
def test_int4_embeddings_stay_in_the_sources_basis(label, prefix, written, source, out):
    def change(stored):
        if not prefix:
            del stored["lm_head.weight"]
            stored.update({name.removeprefix("model."): stored.pop(name) for name in list(stored)})

    with_sentence_modules(edited("base-qwen3", source, change, lambda config: config.update(architectures=[label])))
    result = rbln_quant.quantize(source, out, weights="int4", samples=8, seq_len=128)
    assert read_json(out / "config.json")["architectures"] == [written]
    assert result["task"] == "feature-extraction" and "not rotated" in " ".join(result["notes"])
    for file in ("modules.json", "config_sentence_transformers.json", "1_Pooling/config.json"):
        assert (out / file).read_bytes() == (source / file).read_bytes()
    assert cosines(out, source).min() > 0.95


def test_later_modules_are_copied_unless_they_are_pickles(source, out, tmp_path, cli):
    with_sentence_modules(shutil.copytree(tiny("qwen2 embeddings")[0], source))
    dense = {"path": "3_Dense", "type": "sentence_transformers.models.Dense"}
    (source / "modules.json").write_text(json.dumps([*read_json(source / "modules.json"), dense]))
    (source / "3_Dense").mkdir()
    (source / "3_Dense" / "pytorch_model.bin").touch()
    assert "3_Dense/pytorch_model.bin is a pickle" in cli("quantize", source, "-o", out, "--weights", "int8").stderr
    save_file({"linear.weight": torch.eye(64)}, source / "3_Dense" / "model.safetensors")
    rbln_quant.quantize(source, out, weights="int8")
    assert [file.name for file in (out / "3_Dense").iterdir()] == ["model.safetensors"]
    assert "Dense" in rbln_quant.evaluate(out, reference=source, data=TEXT, **SMALL)["notes"][0]


@pytest.mark.parametrize("path", ["../elsewhere", "/etc"])
def test_a_module_outside_the_folder(path, source, refused):
    (edited("base-llama", source) / "modules.json").write_text(json.dumps([{"path": path, "type": "Dense"}]))
    refused(["quantize", source, "--weights", "int8"], "modules.json", "inside the folder")


def test_the_gate_the_card_and_the_report(out, cli):
    source = tiny("llama embeddings")[0]
    rbln_quant.quantize(source, out, weights="int8")
    words = ["evaluate", out, "--data", TEXT, "--samples", 2]
    assert "--reference" in cli(*words).stderr
    words += ["--reference", source]
    assert "--min-cosine" in cli(*words, "--max-kl", 1).stderr
    failed = cli(*words, "--min-cosine", 1)
    assert failed.exit_code == 1 and "below --min-cosine" in failed.stderr
    assert cli(*words, "--min-cosine", 0.99, "--save").exit_code == 0
    cosine = read_json(out / "rbln_quant_evaluation.json")["cosine"]
    assert (
        f"{cosine:.4g}" in (out / "README.md").read_text() and "feature-extraction" in (out / "README.md").read_text()
    )
    assert f"cosine {cosine:.4f}" in rbln_quant.report(out, out / "page.html")["verdict"]
    causal = ["evaluate", CORPUS / "ct-w8a8", "--reference", CORPUS / "base-llama", "--data", TEXT, "--min-cosine", 0.9]
    assert "--max-kl" in cli(*causal).stderr


def test_a_reranker_keeps_its_scores_and_files(source, out):
    random_model(source, "qwen3", tie_word_embeddings=True, initializer_range=0.02)
    modules = [
        {"path": "", "type": "sentence_transformers.Transformer"},
        {"path": "1_LogitScore", "type": "LogitScore"},
    ]
    (source / "modules.json").write_text(json.dumps(modules))
    (source / "1_LogitScore").mkdir()
    (source / "1_LogitScore" / "config.json").write_text('{"true_token_id": 89, "false_token_id": 78}')
    rbln_quant.quantize(source, out, weights="int4")
    assert read_json(out / "1_LogitScore" / "config.json")["true_token_id"] == 89
    ids = transformers.AutoTokenizer.from_pretrained(source)([f"{text} {text[-1]}" for text in SENTENCES]).input_ids
    load = transformers.Qwen3ForCausalLM.from_pretrained
    ours, theirs = (load(folder, dtype=torch.float32)(torch.tensor(ids)).logits.detach() for folder in (out, source))
    scores = torch.stack([(logits[..., 89] - logits[..., 78]).flatten() for logits in (ours, theirs)])
    assert torch.corrcoef(scores)[0, 1] > 0.98


def test_a_float_embedding_model_compiles_as_its_own_class():
    assert rbln_quant.compile(tiny("qwen3 embeddings")[0], npu=ATOM, dry_run=True)["logit_error"] < 1e-4
