"""A tiny random model of every family with experts, in each way that it is stored, and decoders of our outputs."""

import re
from functools import cache

import torch
import transformers
from compressed_tensors.compressors import unpack_from_int32
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from support import CORPUS, edited, random_model, read_json, saved, tensors
from tiny_vision import DEEP_STACK, QWEN3_VL_TEXT, QWEN_TOKENS

# The hidden size is two fp8 blocks, and the experts' width a short one.
SIZES = {"hidden_size": 256, "num_experts_per_tok": 2, "initializer_range": 0.05}
QWEN = {"num_experts": 4, "moe_intermediate_size": 48}
NUMBERED = {"num_local_experts": 4, "intermediate_size": 48}
GRANITE = {"embedding_multiplier": 6.0, "residual_multiplier": 0.4, "attention_multiplier": 0.1, "logits_scaling": 2.0}
MIXTURES = {
    "qwen3_moe": QWEN | {"mlp_only_layers": [0], "norm_topk_prob": True},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 96},
    "qwen3_vl_moe": QWEN,
    "mixtral": NUMBERED,
    "granitemoe": NUMBERED | GRANITE | {"tie_word_embeddings": True},
}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64}
LATENT |= {"num_key_value_heads": 4, "first_k_dense_replace": 1, "n_routed_experts": 4, "moe_intermediate_size": 128}
LATENT |= {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.5, "n_shared_experts": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0}
INDEXED = LATENT | {"index_n_heads": 16, "index_head_dim": 128, "index_topk": 32}
# Of sizes that vllm-rbln takes.
LARGE = {
    "deepseek_v2": LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "deepseek_v32": INDEXED,
    "axk2": INDEXED | {"qk_nope_head_dim": 128, "v_head_dim": 128},
    "minimax_m2": {"num_local_experts": 4, "partial_rotary_factor": 0.5},
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 64, "rope_parameters": YARN | {"truncate": False}},
}
BY_ROLE = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def auto_class(folder):
    has_tower = "vision_config" in read_json(folder / "config.json")
    return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM


def distance(a, b):
    """The median token's error, since a token whose routing flips is far off however small the cause."""
    return float(((a - b).norm(dim=-1) / b.norm(dim=-1)).median())


def loaded(folder, unexpected=()):
    """In transformers, which must take every tensor."""
    model, report = auto_class(folder).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    report["unexpected_keys"] = [key for key in report["unexpected_keys"] if not key.endswith(unexpected)]
    assert not any(report.values()), report
    return model.requires_grad_(False)


@cache
def published(family):
    """As `save_pretrained` writes it, which is as the family was published."""
    folder, settings = CORPUS / f"tiny {family}", SIZES | MIXTURES[family]
    if family != "qwen3_vl_moe":
        return random_model(folder, family, **settings)
    tower = DEEP_STACK | {"out_hidden_size": settings["hidden_size"]}
    parts = {"text_config": QWEN3_VL_TEXT | settings, "vision_config": tower}
    config = transformers.AutoConfig.for_model(family, **parts, **QWEN_TOKENS)
    torch.manual_seed(0)
    return saved(transformers.AutoModelForImageTextToText.from_config(config), folder)


@cache
def large(family, **changes):
    sizes = SIZES | {"head_dim": 64, "intermediate_size": 256, "max_position_embeddings": 2048}
    folder = random_model(CORPUS / f"large {family} {changes}", family, **sizes | LARGE[family] | changes)

    def change(stored):
        for key in [key for key in stored if key.endswith(("correction_bias", "_proj_bias"))]:
            stored[key] = (0.1 * torch.randn_like(stored[key])).bfloat16().float()  # as vLLM holds them

    return edited(folder, CORPUS / f"large {family} {changes} with biases", change)


def _unstack(stored):
    for key in [key for key in stored if key.endswith("experts.gate_up_proj")]:
        prefix = key.removesuffix("gate_up_proj")
        for expert, (entry, down) in enumerate(zip(stored.pop(key), stored.pop(f"{prefix}down_proj"), strict=True)):
            for name, values in zip(BY_ROLE.values(), (*entry.chunk(2), down), strict=True):
                stored[f"{prefix}{expert}.{name}.weight"] = values


@cache
def stored_as(family, storage):
    """`stacked` is transformers 5's state dict, and `linears` the one of llm-compressor, which unstacks it."""
    if storage == "published":
        return published(family)

    def change(stored):
        stored.clear()
        stored.update(loaded(published(family)).state_dict())
        if storage == "linears":
            _unstack(stored)
        if storage == "transposed":
            stored.update({key: values.mT for key, values in stored.items() if ".experts." in key})

    return edited(published(family), CORPUS / f"tiny {family} {storage}", change)


def _decode(stored, bits):
    for name in [key.removesuffix("_packed") for key in stored if key.endswith("_packed")]:
        codes = unpack_from_int32(stored.pop(f"{name}_packed"), bits, stored.pop(f"{name}_shape"))
        stored[name] = codes * stored.pop(f"{name}_scale")
    for name in [key.removesuffix("_scale_2") for key in stored if key.endswith("_scale_2")]:
        levels = unpack_fp4_from_uint8(stored[name], len(stored[name]), 2 * stored[name].shape[1], torch.float32)
        scale = stored.pop(f"{name}_scale").float() * stored.pop(f"{name}_scale_2")
        stored[name] = levels * scale.repeat_interleave(16, 1)
    for key in [key for key in stored if key.endswith("weight_scale") and stored[key].ndim == 4]:
        stored[f"{key}_inv"] = stored.pop(key)[:, 0, :, 0]
    for name in [key.removesuffix("_scale_inv") for key in stored if key.endswith("_scale_inv")]:
        rows, columns = stored[name].shape
        scale = torch.kron(stored.pop(f"{name}_scale_inv"), torch.ones(128, 128))
        stored[name] = stored[name].float() * scale[:rows, :columns]


def _stack(stored):
    for key in list(stored):
        stored[re.sub(r"\.(w\d)\.", lambda found: f".{BY_ROLE[found[1]]}.", key)] = stored.pop(key)
    for prefix in [key.removesuffix("0.up_proj.weight") for key in stored if key.endswith("experts.0.up_proj.weight")]:
        count = sum(key.startswith(prefix) for key in stored) // 3
        gate, up, down = (
            torch.stack([stored.pop(f"{prefix}{expert}.{name}.weight") for expert in range(count)])
            for name in BY_ROLE.values()
        )
        stored[f"{prefix}gate_up_proj"], stored[f"{prefix}down_proj"] = torch.cat([gate, up], 1), down


def _attention_with_fp8_cache(module, query, key, value, mask, scaling, **_):
    key, value = (
        (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
        for x, scale in zip((key, value), module.kv_scales, strict=True)
    )
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query, key, value, is_causal=True, scale=scaling, enable_gqa=True).transpose(1, 2), None


def decoded(output, folder, bits=8):
    """An output in the vllm layout as transformers' float model, with an fp8 cache if it has scales for one."""

    def change(stored):
        _decode(stored, bits)
        _stack(stored)

    if read_json(output / "config.json")["model_type"] == "gpt_oss":  # which transformers decodes itself
        return loaded(output).float()
    model = loaded(edited(output, folder, change, lambda config: config.pop("quantization_config")), ("_scale",))
    stored = tensors(output)
    transformers.AttentionInterface.register("fp8_cache", _attention_with_fp8_cache)
    for name, module in model.named_modules():
        if f"{name}.k_scale" in stored:
            module.kv_scales = [stored[f"{name}.{x}_scale"] for x in "kv"]
            module.config._attn_implementation = "fp8_cache"
    return model
