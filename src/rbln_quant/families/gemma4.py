"""Gemma 4's decoder. Its full layers have heads of their own size, and its values are normalized."""

from dataclasses import replace
from typing import Any

from .blocks import (
    AFTER_ATTENTION,
    OUTPUT,
    VALUE,
    attention,
    gated_mlp,
    mixture_of_experts,
    switched_biases,
    window_of,
    with_experts_changed,
)
from .config import MOST_REPEATS, DecoderConfig
from .spec import BlockSpec, InputGroup, LinearSpec, ModelSpec, Role

_PERIOD = 6


def _layer_settings(config: DecoderConfig, index: int, *, full: bool) -> dict[str, Any]:
    """transformers saves these layer by layer; the published configs give them once for all full layers."""
    if "per_layer_config" in config.given:
        return {int(key): value for key, value in (config.get("per_layer_config") or {}).items()}.get(index, {})
    if not full:
        return {}
    settings = {"head_dim": config.get("global_head_dim")}
    if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads") is not None:
        settings["num_key_value_heads"] = config.get("num_global_key_value_heads")
    return settings


def _attention(config: DecoderConfig, index: int) -> BlockSpec:
    is_last = index == config.layers - 1  # which transformers makes full, whatever layer_types says
    window = None if is_last else window_of(config, index, slides=(index + 1) % _PERIOD != 0)
    layer = config.changed(_layer_settings(config, index, full=window is None))
    spec = attention(layer, window=window, biased=switched_biases(config), head_norms=True, post_norm=AFTER_ATTENTION)
    keys_are_values = config.get("attention_k_eq_v") and window is None
    linears = {name: linear for name, linear in spec.linears.items() if name != VALUE or not keys_are_values}
    (branch,) = spec.branches
    assert branch.entry
    entry = replace(branch.entry, readers=tuple(name for name in branch.entry.readers if name in linears))
    return replace(spec, linears=linears, branches=(replace(branch, feeds=(entry, InputGroup.fixed(OUTPUT))),))


def _last_part(config: DecoderConfig) -> BlockSpec:
    """The block's own gain, after its share of the per-layer embeddings if the model has those."""
    spec = BlockSpec(linears={}, norms={}, others={"layer_scalar": (1,)})
    if not config.get("hidden_size_per_layer_input"):
        return spec
    width = config.count("hidden_size_per_layer_input")
    linears = {
        "per_layer_input_gate": LinearSpec(Role.OTHER, (width, config.hidden), in_float=True),
        "per_layer_projection": LinearSpec(Role.OTHER, (config.hidden, width), in_float=True),
    }
    return replace(spec, linears=linears, norms={"post_per_layer_input_norm": config.hidden})


def _experts(config: DecoderConfig) -> BlockSpec:
    """They run beside the MLP, between norms of their own. The router has its own norm too."""
    count, router = config.count("num_experts", most=MOST_REPEATS), "router.proj"
    names: dict[str, Any] = {
        "stored_in": "",
        "module": "",
        "router": router,
        "router_module": router,
        "chosen_key": "top_k_experts",
    }
    mixture = mixture_of_experts(config, count=count, width=config.count("moe_intermediate_size"), **names)
    norms = ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
    return replace(
        with_experts_changed(mixture, norm=norms[0]),
        norms=dict.fromkeys(norms, config.hidden),
        others={"router.scale": (config.hidden,), "router.per_expert_scale": (count,)},
    )


def _block(config: DecoderConfig, index: int) -> BlockSpec:
    mlp = gated_mlp(config, norm="pre_feedforward_layernorm", post_norm="post_feedforward_layernorm")
    if config.get("enable_moe_block"):
        mlp += _experts(config)
    return _attention(config, index) + mlp + _last_part(config)


def _unsupported_reason(config: DecoderConfig) -> str | None:
    way_out = "Use a model without shared layers, such as Gemma 4 31B or 26B-A4B."
    if config.get("num_kv_shared_layers"):
        return f"the SDK cannot run layers that share a KV cache (num_kv_shared_layers), even in float. {way_out}"
    return None


def _per_layer_values(config: DecoderConfig) -> int:
    """In the per-layer embeddings' table, and in the projection that is added to them."""
    if not config.get("hidden_size_per_layer_input"):
        return 0
    rows = config.count("vocab_size_per_layer_input", if_null=262144) + config.hidden
    return rows * config.layers * config.count("hidden_size_per_layer_input")


def per_layer_tensors(decoder: str) -> tuple[str, ...]:
    return (f"{decoder}.embed_tokens_per_layer.*", f"{decoder}.per_layer_*")


GEMMA4_TEXT = ModelSpec(
    model_type="gemma4_text",
    class_name="Gemma4ForCausalLM",
    defaults={"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512}
    | {"max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "sliding_window": 512}
    | {"hidden_size_per_layer_input": 256, "tie_word_embeddings": True},
    block=_block,
    check=_unsupported_reason,
    extra_values=_per_layer_values,
    bidirectional="vision",
    passes_through=per_layer_tensors("model"),
    token_tables=("*.embed_tokens_per_layer.weight",),
)
