"""Mixtures of experts. Our names are those of the published checkpoints, with one linear for each expert's matrix."""

from dataclasses import replace
from functools import partial
from typing import Any

from .blocks import (
    ATTENTION,
    BY_ROLE,
    KEY,
    QUERY,
    VALUE,
    attention,
    every_layers_window,
    gated_mlp,
    mixture_of_experts,
    switched_biases,
    window_of,
    with_experts_changed,
    with_shared_expert,
)
from .config import MOST_REPEATS, DecoderConfig, bad_setting, contradicted, rope_settings, unstated, unused_drafts
from .dense import LLAMA, MISTRAL, sizes
from .spec import BlockSpec, LinearSpec, ModelSpec, Renames, Role
from .vision import QWEN3_VL

_BY_NUMBER = ("w1", "w3", "w2")
_SPARSE = "block_sparse_moe"
# llm-compressor names every family's experts by role.
_TO_NUMBERS: Renames = tuple(
    (rf"(\.experts\.\d+)\.{role}\.", rf"\1.{number}.") for role, number in zip(BY_ROLE, _BY_NUMBER, strict=True)
)


def _numbered_mixture(config: DecoderConfig, *, router: str, module: str, router_module: str) -> BlockSpec:
    return mixture_of_experts(
        config,
        count=config.count("num_local_experts", most=MOST_REPEATS),
        width=config.count("intermediate_size"),
        stored_in=_SPARSE,
        names=_BY_NUMBER,
        router=router,
        module=module,
        router_module=router_module,
    )


def _mixtral_block(config: DecoderConfig, index: int) -> BlockSpec:
    mixture = _numbered_mixture(config, router=f"{_SPARSE}.gate", module="mlp", router_module="mlp.gate")
    return attention(config, window=every_layers_window(config)) + mixture


MIXTRAL = ModelSpec(
    model_type="mixtral",
    class_name="MixtralForCausalLM",
    defaults={**MISTRAL.defaults, "sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    block=_mixtral_block,
    renames=((r"\.mlp\.", f".{_SPARSE}."), *_TO_NUMBERS),
)


def _granite_block(config: DecoderConfig, index: int) -> BlockSpec:
    router = f"{_SPARSE}.router"
    mixture = _numbered_mixture(config, router=f"{router}.layer", module=_SPARSE, router_module=router)
    block = attention(config, biased=switched_biases(config)) + mixture
    multiplier = config.positive("residual_multiplier")
    return replace(block, branches=tuple(replace(branch, multiplier=multiplier) for branch in block.branches))


GRANITE_MOE = ModelSpec(
    model_type="granitemoe",
    class_name="GraniteMoeForCausalLM",
    defaults={**LLAMA.defaults, "num_local_experts": 8, "num_experts_per_tok": 2, "residual_multiplier": 1.0},
    block=_granite_block,
    renames=(
        (r"\.input_linear\.weight", ".experts.gate_up_proj"),
        (r"\.output_linear\.weight", ".experts.down_proj"),
        (r"\.router\.weight", ".router.layer.weight"),
        *_TO_NUMBERS,
    ),
)


def _is_dense(config: DecoderConfig, index: int) -> bool:
    dense_layers = config.get("mlp_only_layers") or []
    if not isinstance(dense_layers, list):
        raise bad_setting("mlp_only_layers", "a list of layers", dense_layers)
    return index in dense_layers or (index + 1) % config.count("decoder_sparse_step") != 0


def _qwen_mixture(config: DecoderConfig, count_key: str) -> BlockSpec:
    count = config.count(count_key, most=MOST_REPEATS)
    return mixture_of_experts(config, count=count, width=config.count("moe_intermediate_size"))


def _qwen2_window(config: DecoderConfig, index: int) -> int | None:
    if not config.get("use_sliding_window"):
        return None
    return window_of(config, index, slides=index < config.whole_number("max_window_layers") and index % 2 == 0)


def _qwen2_block(config: DecoderConfig, index: int) -> BlockSpec:
    biased = (QUERY, KEY, VALUE) if config.get("qkv_bias") else ()
    first = attention(config, window=_qwen2_window(config, index), biased=biased)
    if _is_dense(config, index):
        return first + gated_mlp(config)
    switch, width = "mlp.shared_expert_gate", config.count("shared_expert_intermediate_size")
    mixture = with_experts_changed(_qwen_mixture(config, "num_experts"), shared_gate=switch)
    gate = BlockSpec(linears={switch: LinearSpec(Role.ROUTER, (1, config.hidden), in_float=True)}, norms={})
    return first + with_shared_expert(mixture, "mlp.shared_expert", hidden=config.hidden, width=width) + gate


QWEN2_MOE = ModelSpec(
    model_type="qwen2_moe",
    class_name="Qwen2MoeForCausalLM",
    defaults=sizes(vocabulary=151936, hidden=2048, intermediate=5632, layers=24, heads=16, context=32768)
    | {"num_key_value_heads": 16, "sliding_window": 4096, "max_window_layers": 28, "qkv_bias": True}
    | {"num_experts": 60, "num_experts_per_tok": 4, "decoder_sparse_step": 1}
    | {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
    block=_qwen2_block,
)


def _qwen3_mlp(config: DecoderConfig, index: int) -> BlockSpec:
    if _is_dense(config, index):
        return gated_mlp(config)
    return _qwen_mixture(config, "num_local_experts" if "num_local_experts" in config.given else "num_experts")


def _qwen3_block(config: DecoderConfig, index: int) -> BlockSpec:
    window = every_layers_window(config) if config.get("use_sliding_window") else None
    return attention(config, window=window, biased=switched_biases(config), head_norms=True) + _qwen3_mlp(config, index)


QWEN3_MOE = ModelSpec(
    model_type="qwen3_moe",
    class_name="Qwen3MoeForCausalLM",
    defaults=sizes(vocabulary=151936, hidden=2048, intermediate=6144, layers=24, heads=32, context=32768)
    | {"num_key_value_heads": 4, "sliding_window": 4096}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "decoder_sparse_step": 1},
    block=_qwen3_block,
)


def _qwen3_vl_block(config: DecoderConfig, index: int) -> BlockSpec:
    first, mlp = attention(config, biased=switched_biases(config), head_norms=True), _qwen3_mlp(config, index)
    return first + (with_experts_changed(mlp, may_be_transposed=True) if mlp.experts else mlp)


QWEN3_VL_MOE = replace(
    QWEN3_VL,
    model_type="qwen3_vl_moe",
    class_name="Qwen3VLMoeForConditionalGeneration",
    defaults=sizes(vocabulary=151936, hidden=2048, intermediate=5632, layers=24, heads=16, context=128000)
    | {"num_key_value_heads": 16, "rope_theta": 5e5}
    | {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408, "decoder_sparse_step": 1},
    block=_qwen3_vl_block,
)


_ROUTING_BIAS = "e_score_correction_bias"


def _minimax_block(config: DecoderConfig, index: int) -> BlockSpec:
    """Queries and keys are normalized over all heads at once."""
    first, count = attention(config, head_norms=True), config.count("num_local_experts")
    norms = {f"{ATTENTION}.{x}_norm": first.linears[name].shape[0] for x, name in (("q", QUERY), ("k", KEY))}
    mixture = _numbered_mixture(config, router=f"{_SPARSE}.gate", module="mlp", router_module="mlp.gate")
    return first + mixture + BlockSpec(linears={}, norms=norms, others={f"mlp.{_ROUTING_BIAS}": (count,)})


def _minimax_repairs(config: DecoderConfig) -> dict[str, Any]:
    """vLLM takes RoPE's part of a head from rotary_dim, and transformers 5.15 only from partial_rotary_factor."""
    share = rope_settings(config)["rope_parameters"].get("partial_rotary_factor") or config.get("partial_rotary_factor")
    width = config.count("rotary_dim", if_null=int(config.head_dim * (share or 1)))
    if share and int(config.head_dim * share) != width:
        raise bad_setting("partial_rotary_factor", f"rotary_dim over head_dim, {width / config.head_dim}", share)
    return unstated(config, {"rotary_dim": width, "partial_rotary_factor": width / config.head_dim, **_MINIMAX_FACTS})


_MINIMAX_FACTS = {"scoring_func": "sigmoid", "use_routing_bias": True}
MINIMAX_M2 = ModelSpec(
    model_type="minimax_m2",
    class_name="MiniMaxM2ForCausalLM",
    defaults=sizes(vocabulary=200064, hidden=3072, intermediate=1536, layers=62, heads=48, context=196608)
    | {"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6}
    | {"num_local_experts": 256, "num_experts_per_tok": 8},
    block=_minimax_block,
    repairs=_minimax_repairs,
    unused_under=partial(unused_drafts, key="num_mtp_modules"),
    check=lambda config: contradicted(config, _MINIMAX_FACTS),
    renames=(*MIXTRAL.renames, (f"{_SPARSE}.{_ROUTING_BIAS}", f"mlp.{_ROUTING_BIAS}")),
    published_names=((f"mlp.{_ROUTING_BIAS}", f"{_SPARSE}.{_ROUTING_BIAS}"),),
)


def _gpt_oss_block(config: DecoderConfig, index: int) -> BlockSpec:
    """Each head has a sink: a logit that takes a share of its attention and adds nothing."""
    first = attention(config, window=window_of(config, index, slides=index % 2 == 0), biased=switched_biases(config))
    count, width = config.count("num_local_experts", most=MOST_REPEATS), config.count("intermediate_size")
    router, biases = "mlp.router", ("mlp.experts.gate_up_proj_bias", "mlp.experts.down_proj_bias")
    mixture = mixture_of_experts(config, count=count, width=width, router=router, router_module=router)
    mixture = with_experts_changed(mixture, may_be_transposed=True, interleaved=True, biases=biases)
    rest = BlockSpec(
        linears={router: replace(mixture.linears[router], bias=True)},
        norms={},
        others={
            f"{ATTENTION}.sinks": (config.heads,),
            biases[0]: (count, 2 * width),
            biases[1]: (count, config.hidden),
        },
    )
    return first + mixture + rest


_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
GPT_OSS = ModelSpec(
    model_type="gpt_oss",
    class_name="GptOssForCausalLM",
    defaults=sizes(vocabulary=201088, hidden=2880, intermediate=2880, layers=36, heads=64, context=131072)
    | {"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "attention_bias": True, "rms_norm_eps": 1e-5}
    | {"num_local_experts": 128, "num_experts_per_tok": 4, "rope_theta": 1.5e5, "rope_parameters": _GPT_OSS_ROPE},
    block=_gpt_oss_block,
    server_writes_chats=True,
    check=lambda config: contradicted(config, {"swiglu_limit": 7.0}),
)
