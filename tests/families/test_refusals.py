"""A class that cannot be taken is refused by its name, with the reason and the nearest thing that works."""

import json

import pytest
import transformers
from support import REBEL, edited, random_model

import rbln_quant


@pytest.mark.parametrize(
    ("family", "auto", "phrases"),
    [
        ("qwen2", "AutoModelForSequenceClassification", ["Qwen2ForSequenceClassification", "Qwen2Model", "reranker"]),
        ("llama", "AutoModelForTokenClassification", ["LlamaForTokenClassification", "LlamaForCausalLM"]),
        ("granite", "AutoModel", ["GraniteModel", "Use a GraniteForCausalLM."]),
        ("gemma3_text", "AutoModel", ["Gemma3TextModel", "Gemma3ForCausalLM"]),
        ("glm", "AutoModelForCausalLM", ["GlmForCausalLM", "GLM-4-0414"]),
        ("gpt2", "AutoModelForCausalLM", ["GPT2LMHeadModel", "in float", "rbln-quant compile"]),
        ("olmo2", "AutoModelForCausalLM", ["Olmo2ForCausalLM", "not known", "Supported: llama"]),
    ],
)
def test_classes(family, auto, phrases, source, refused):
    random_model(source, family, auto=getattr(transformers, auto))
    refused(["quantize", source, "--weights", "int8"], *phrases)
    assert phrases[0] in rbln_quant.inspect(source)["refused"]


@pytest.mark.parametrize("model_type", ["kimi_k2", "glm4_moe", "qwen3_5_moe", "llama4", "llama4_text"])
def test_a_model_that_no_runtime_has(model_type, source, cli):
    edited("base-llama", source, config=lambda config: config.update(model_type=model_type))
    for words in (["plan", source, "--npu", REBEL], ["quantize", source, "-o", source / "../out", "--weights", "fp8"]):
        result = cli(*words)
        assert result.exit_code == 1 and "no RBLN runtime has" in result.stderr


def test_a_bidirectional_embedding_model(source, refused):
    random_model(source, "qwen2", auto=transformers.AutoModel, is_causal=False)
    refused(["quantize", source, "--weights", "int8"], "Qwen2Model", "is_causal", "Qwen3-Embedding")


@pytest.mark.parametrize("names", [["LLaMAForCausalLM"], [], None])
def test_another_name_for_the_causal_class(names, source, out):
    edited("base-llama", source, config=lambda config: config.update(architectures=names))
    rbln_quant.quantize(source, out, weights="int8")
    assert json.loads((out / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
