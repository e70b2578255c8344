"""transformers' own config classes decide what a config means, and our torch-free reading is held to them."""

import itertools
import json

import pytest
import torch
import transformers
from support import ATOM, edited, float_logits, random_model, read_json, relative, token_ids

import rbln_quant
from rbln_quant.families import FAMILIES, Architecture

# Those that are nested, or have settings of their own, are in test_published_configs.py.
UNLIKE_LLAMA = ("gemma4_text", "qwen3_5_text", "phi", "opt", "ministral3")
FLAT = [name for name, family in FAMILIES.items() if not getattr(family, "config_key", None)]
IN_TRANSFORMERS = [name for name in FLAT if name not in ("exaone", *UNLIKE_LLAMA)]
SMALL = {"num_hidden_layers": 7, "num_attention_heads": 32, "hidden_size": 256, "num_local_experts": 8}
VARIANTS = {
    "defaults": {},
    "null heads": SMALL | {"num_key_value_heads": None, "head_dim": 8},
    "old RoPE": SMALL | {"rope_theta": 123456.0},
    "no window": SMALL | {"sliding_window": None},
    "window": SMALL
    | {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 3, "sliding_window_pattern": 3},
    "tied": SMALL | {"tie_word_embeddings": True},
}


def from_transformers(settings, folder):
    (folder / "config.json").write_text(json.dumps(settings))
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def meaning(model):
    """What decides the function that a model computes, whatever its class."""
    config, layers = model.config, model.model.layers
    rope = config.rope_parameters
    thetas = (
        [kind["rope_theta"] for _, kind in sorted(rope.items())] if "full_attention" in rope else rope["rope_theta"]
    )
    head_dim = getattr(layers[0].self_attn, "qk_head_dim", None) or layers[0].self_attn.head_dim
    return {
        "sizes": (config.vocab_size, config.hidden_size, len(layers), config.max_position_embeddings),
        "heads": (config.num_attention_heads, config.num_key_value_heads, head_dim),
        "numbers": (config.rms_norm_eps, thetas, getattr(config, "hidden_act", None)),
    }


def windows_of(model):
    config = model.config
    never_slide = ("llama", "gemma", "granite", "granitemoe", "seed_oss", "ernie4_5", "glm4", "minimax_m2")
    if config.model_type in never_slide or hasattr(config, "kv_lora_rank"):
        return [None] * config.num_hidden_layers
    if config.model_type in ("mistral", "mixtral", "phi3", "qwen3_moe"):
        return [config.sliding_window] * config.num_hidden_layers
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]


@pytest.mark.parametrize(("family", "variant"), list(itertools.product(IN_TRANSFORMERS, VARIANTS)))
def test_our_reading_is_transformers_own(family, variant, tmp_path):
    settings = {"model_type": family, **VARIANTS[variant]}
    if family == "ministral":  # whose class has no working default
        settings.setdefault("head_dim", 128)
    if "kv_lora_rank" in FAMILIES[family].defaults:  # latent attention has no grouped heads
        heads = settings.get("num_attention_heads")
        settings |= {"num_experts_per_tok": 2} | ({"num_key_value_heads": heads} if heads else {})
    try:
        theirs = from_transformers(settings, tmp_path)
    except Exception:
        assert variant in ("null heads", "no window")
        pytest.skip("transformers rejects this config for this family")
    ours = Architecture(settings)
    written = from_transformers(ours.float_config(), tmp_path)
    assert meaning(written) == meaning(theirs)
    assert ours.windows == windows_of(theirs) == windows_of(written)
    assert (ours.context, ours.tied) == (theirs.config.max_position_embeddings, theirs.config.tie_word_embeddings)
    if not ours.has_experts:
        names, blocks = ours.names, enumerate(ours.blocks)
        shapes = {
            names.in_block(index, name): shape
            for index, block in blocks
            for name, shape in ({f"{n}.weight": x.shape for n, x in block.linears.items()} | block.vectors).items()
        }
        assert shapes == {name: tuple(x.shape) for name, x in written.named_parameters() if ".layers." in name}


def test_mistral_with_mixed_layer_types(source, out):
    random_model(source / "plain", "mistral", sliding_window=8)
    kinds = {"layer_types": ["full_attention", "sliding_attention"]}
    mixed, ids = edited(source / "plain", source / "mixed", config=lambda c: c.update(kinds)), token_ids()
    assert relative(rbln_quant.load(mixed)(ids).logits, float_logits(mixed, ids)) < 1e-5
    rbln_quant.quantize(mixed, out, weights="int8", effort="balanced", samples=8, seq_len=64)
    assert (
        relative(float_logits(out, ids), float_logits(mixed, ids))
        < 0.03
        < relative(float_logits(source / "plain", ids), float_logits(mixed, ids))
    )


def test_gemmas_legacy_activation_becomes_the_tanh_form(source, out):
    legacy = edited(random_model(source / "new", "gemma"), source / "old", config=lambda c: c.update(hidden_act="gelu"))
    assert relative(rbln_quant.load(legacy)(token_ids()).logits, float_logits(source / "new", token_ids())) < 1e-5
    assert "hidden_act" in " ".join(rbln_quant.quantize(legacy, out, weights="int8")["notes"])
    assert read_json(out / "config.json")["hidden_act"] == "gelu_pytorch_tanh"


def test_a_leftover_window_does_not_reach_the_sdk(source, out):
    pytest.importorskip("optimum")
    rbln_quant.quantize(edited("base-llama", source, config=lambda c: c.update(sliding_window=8)), out, weights="int8")
    assert rbln_quant.compile(out, npu=ATOM, dry_run=True)["logit_error"] < 1e-4


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"rope_theta": 5.0}, "rope_theta"),
        ({"rope_theta": [1]}, "rope_theta"),
        ({"rope_parameters": {"rope_theta": float("nan")}}, "rope_theta"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "spiral"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"hidden_act": 3}, "hidden_act"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
    ],
)
def test_inspect_refuses_a_bad_setting(settings, key, source, cli):
    result = cli("inspect", edited("ct-fp8-kv", source, config=lambda config: config.update(settings)))
    assert result.exit_code == 1 and "config.json" in result.stderr and key in result.stderr


def test_a_card_with_an_impossible_date(source, out, cli):
    (edited("ct-fp8-kv", source) / "README.md").write_text("---\nlicense: mit\ndate: 2024-02-30\n---\n")
    assert cli("convert", source, "-o", out).exit_code == 0
    assert read_json(out / "rbln_quant.json")["source"]["licence"] == {"license": "mit"}
