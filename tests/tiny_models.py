"""A tiny random model of every family, as `save_pretrained` writes it, and transformers' outputs for it."""

import json
from functools import cache

import torch
import transformers
from support import CORPUS, edited, random_model
from tiny_vision import GEMMA4, QWEN3_5_TEXT

HEADLESS = {"auto": transformers.AutoModel}
GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.05,
    "logits_scaling": 8.0,
}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 32, "rope_theta": 1e6}
MINISTRAL3_ROPE = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048, "rope_theta": 1e4}
MINISTRAL3_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
ONLY_NATIVE = ("exaone4", "glm4")

# Each model's type, the class that it is written as, and its settings.
MODELS = {
    "llama": ("llama", "LlamaForCausalLM", {}),
    "mistral": ("mistral", "MistralForCausalLM", {}),
    "ministral": (
        "ministral",
        "MistralForCausalLM",
        {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen2": ("qwen2", "Qwen2ForCausalLM", {}),
    "qwen3": ("qwen3", "Qwen3ForCausalLM", {}),
    "qwen3 reranker": ("qwen3", "Qwen3ForCausalLM", {"tie_word_embeddings": True}),
    "gemma": ("gemma", "GemmaForCausalLM", {}),
    "gemma2": ("gemma2", "Gemma2ForCausalLM", {}),
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM", {}),
    "gemma4": ("gemma4_text", "Gemma4ForCausalLM", GEMMA4 | {"sliding_window": 24, "final_logit_softcapping": 3.0}),
    "gemma4 with per-layer embeddings and keys as values": (
        "gemma4_text",
        "Gemma4ForCausalLM",
        GEMMA4 | {"hidden_size_per_layer_input": 8, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gemma4 with experts": (
        "gemma4_text",
        "Gemma4ForCausalLM",
        GEMMA4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 4, "moe_intermediate_size": 32},
    ),
    "exaone4": (
        "exaone4",
        "Exaone4ForCausalLM",
        {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "glm4": ("glm4", "Glm4ForCausalLM", {}),
    "ministral3": ("ministral3", "MistralForCausalLM", {"rope_parameters": MINISTRAL3_ROPE}),
    "qwen3_5": ("qwen3_5_text", "Qwen3_5ForCausalLM", QWEN3_5_TEXT),
    "phi": ("phi", "PhiForCausalLM", {"num_key_value_heads": 4}),
    "opt": ("opt", "OPTForCausalLM", {"num_key_value_heads": 4, "ffn_dim": 128, "init_std": 0.1}),
    "phi3": ("phi3", "LlamaForCausalLM", {}),
    "phi3 with a window": ("phi3", "MistralForCausalLM", {"sliding_window": 24}),
    "exaone": ("exaone", "LlamaForCausalLM", {"rope_parameters": LLAMA3_ROPE, "rms_norm_eps": 1e-3}),
    "granite": ("granite", "LlamaForCausalLM", GRANITE | {"tie_word_embeddings": True}),
    "granite with biases": ("granite", "LlamaForCausalLM", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "seed_oss": ("seed_oss", "Qwen2ForCausalLM", {"head_dim": 32}),
    "seed_oss with other biases": (
        "seed_oss",
        "LlamaForCausalLM",
        {"attention_bias": False, "attention_out_bias": True},
    ),
    "ernie": ("ernie4_5", "LlamaForCausalLM", {"head_dim": 32, "use_bias": True}),
    "llama embeddings": ("llama", "LlamaModel", HEADLESS),
    "mistral embeddings": ("mistral", "MistralModel", HEADLESS),
    "qwen2 embeddings": ("qwen2", "Qwen2Model", HEADLESS),
    "qwen3 embeddings": ("qwen3", "Qwen3Model", HEADLESS),
    "gemma embeddings": ("gemma", "GemmaModel", HEADLESS),
    "gemma2 embeddings": ("gemma2", "Gemma2Model", HEADLESS),
}


def scales_for(model_type):
    """The activation options that fold the most into this family's tensors."""
    if model_type in ONLY_NATIVE:
        return {"kv_cache": "fp16" if model_type == "exaone4" else "fp8"}
    if model_type == "phi":  # it has biases, and nothing before its last linear can take a scale
        return {"activations": "fp16"}
    return {"activations": "int8", "static": not model_type.startswith(("gemma4", "qwen3_5", "exaone4_5"))}


_EXAONE_NAMES = {"model.embed_tokens": "transformer.wte", "model.norm": "transformer.ln_f"}
_EXAONE_NAMES |= {"model.layers": "transformer.h", "input_layernorm": "ln_1", "post_attention_layernorm": "ln_2"}
_EXAONE_NAMES |= {"self_attn": "attn.attention", "o_proj": "out_proj"}
_EXAONE_NAMES |= {"gate_proj": "c_fc_0", "up_proj": "c_fc_1", "down_proj": "c_proj"}


def exaone_name(name):
    for llama, exaone in _EXAONE_NAMES.items():
        name = name.replace(llama, exaone)
    return name


def as_exaone(llama, folder):
    """transformers has no EXAONE 3, so this is a Llama under the names and settings of the published checkpoints."""

    def change(stored):
        for name in list(stored):
            stored[exaone_name(name)] = stored.pop(name)

    def config(settings):
        rope = settings.pop("rope_parameters", None) or {"rope_theta": settings["rope_theta"]}
        settings.update(model_type="exaone", architectures=["ExaoneForCausalLM"], embed_dropout=0.0)
        settings.update(rope_theta=rope.pop("rope_theta"), rope_scaling=rope if "factor" in rope else None)
        settings.update(num_layers=settings.pop("num_hidden_layers"), activation_function=settings.pop("hidden_act"))
        settings.update(layer_norm_epsilon=settings.pop("rms_norm_eps"))
        settings["auto_map"] = {"AutoConfig": "configuration_exaone.ExaoneConfig"}
        del settings["attention_bias"], settings["mlp_bias"]

    edited(llama, folder, change, config)
    (folder / "configuration_exaone.py").write_text("raise SystemExit('a checkpoint had its code run')")
    return folder


@cache
def tiny(name):
    """The model's folder, and one that transformers loads as the same model."""
    model_type, _, settings = MODELS[name]
    folder = CORPUS / f"tiny {name}"
    if model_type == "exaone":
        llama = random_model(CORPUS / "tiny exaone as llama", "llama", **settings)
        return as_exaone(llama, folder), llama
    return random_model(folder, model_type, **settings), folder


@torch.no_grad()
def outputs(folder, ids):
    """Logits, or the last hidden states, from the kind of class that the config names, which must take every tensor."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    auto = transformers.AutoModelForCausalLM if name.endswith("ForCausalLM") else transformers.AutoModel
    model, report = auto.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model(ids)[0]


def with_sentence_modules(folder, pooling=None):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(kinds.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "Query: "}}))
    (folder / "1_Pooling").mkdir()
    settings = pooling or {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({"word_embedding_dimension": 64} | settings))
    return folder
