"""The simulator, `generate` and `evaluate`, against transformers and the independent scorer."""

import json

import pytest
import score
import torch
import transformers
from support import FAMILIES, SMALL, TEXT, edited, family_model, float_logits, relative, token_ids

import rbln_quant
from rbln_quant.compiler.simulator import Simulator
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.runtime.loading import Runnable

SCHEMES = {
    "int4": {"weights": "int4"},
    "dynamic": {"weights": "int8", "activations": "int8"},
    "static": {"weights": "int8", "activations": "int8", "static": True},
    "fp8": {"weights": "fp8", "activations": "fp8", "kv_cache": "fp8"},
}


def simulated(folder, ids, **options):
    """Two sequences that stand at different positions: their logits from prefill, then from ten batched steps."""
    simulator = Simulator(Runnable.as_stored(open_checkpoint(folder)), length=96, chunk=16, batch=2, **options)
    prompts = (37, 16)
    logits = [simulator.prefill(ids[b, :n].tolist(), b, every_position=True) for b, n in enumerate(prompts)]
    steps = torch.stack([simulator.decode([ids[b, n + t] for b, n in enumerate(prompts)]) for t in range(10)], 1)
    return [torch.cat(parts) for parts in zip(logits, steps, strict=True)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"partition": 32}, {"masked": True}, {"partition": 32, "masked": True}])
def test_a_float_model_matches_transformers(family, options):
    ids = token_ids(batch=2)
    as_in_the_sdk = {"attn_logit_softcapping": None} if family == "gemma2" else {}
    expected = float_logits(family_model(family), ids, **as_in_the_sdk)
    for ours, theirs in zip(simulated(family_model(family), ids, **options), expected, strict=True):
        assert relative(ours, theirs[: len(ours)]) < 1e-5


@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_simulator_and_evaluate_match_the_independent_scorer(scheme, out):
    folder, ids = family_model("qwen3"), token_ids(batch=2)
    quantization = rbln_quant.quantize(folder, out, **SCHEMES[scheme], **SMALL)["quantization"]
    model, plain = score.load(out, quantization), score.load(out, {"weights": quantization["weights"]})
    ours, theirs = simulated(out, ids, partition=32)[0], model(ids).logits[0, :47]
    # A last-bit difference can flip one rounding, but leaving rounding out would be far worse.
    assert relative(ours, theirs) < max(1e-5, 0.5 * relative(plain(ids).logits[0, :47], theirs))

    rows = score.windows(transformers.AutoTokenizer.from_pretrained(folder), TEXT.read_text("utf-8"), 4)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    result = rbln_quant.evaluate(out, reference=folder, data=TEXT, samples=4)
    for key, value in score.score(model, reference, rows).items():
        assert result[key] == pytest.approx(value, rel=0.02)
    assert result["kl_by_source"]["weights"] == pytest.approx(score.score(plain, reference, rows)["kl"], rel=0.02)
    assert sum(result["kl_by_source"].values()) == pytest.approx(result["kl"], rel=0.01)
    assert [0 < layer["error"] < 0.5 for layer in result["layers"]] == [True, True]  # despite any rotation


@pytest.mark.parametrize("chat", [False, True])
def test_generate_is_transformers_greedy_search(chat, source):
    edited(family_model("llama"), source)
    (source / "chat_template.jinja").write_text("Q: {{ messages[0].content }}{{ ' A:' if add_generation_prompt }}")
    tokenizer, pieces = transformers.AutoTokenizer.from_pretrained(source), []
    ids = tokenizer("Q: 안녕 A:" if chat else "안녕", add_special_tokens=not chat, return_tensors="pt").input_ids
    expected = transformers.AutoModelForCausalLM.from_pretrained(source).generate(
        ids, max_new_tokens=70, do_sample=False
    )
    result = rbln_quant.generate(source, "안녕", max_new_tokens=70, chat=chat, stream=pieces.append)
    assert result["tokens"] == expected[0, ids.shape[1] :].tolist()
    assert len(pieces) > 1 and "".join(pieces) == result["text"]
    assert result["text"] == tokenizer.decode(
        result["tokens"], skip_special_tokens=True, clean_up_tokenization_spaces=False
    )


def test_generate_stops_at_the_generation_configs_eos(source):
    edited("ct-fp8-kv", source)
    first = rbln_quant.generate(source, "The", max_new_tokens=3)["tokens"][0]
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [257, first]}))
    assert rbln_quant.generate(source, "The")["tokens"] == [first]
