"""DeepSeek V2, V3 and V3.2, and A.X K2: latent attention, then a dense MLP in the first layers and experts after."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from .blocks import (
    AFTER_ATTENTION,
    ATTENTION,
    BEFORE_ATTENTION,
    OUTPUT,
    QUERY,
    gated_mlp,
    mixture_of_experts,
    with_shared_expert,
)
from .config import MOST_REPEATS, DecoderConfig, bad_setting, contradicted, unstated, unused_drafts
from .dense import LLAMA, sizes
from .spec import AttentionSpec, BlockSpec, Branch, InputGroup, LatentSpec, LinearSpec, ModelSpec, Role

_QUERY_DOWN, _QUERY_UP, _QUERY_AND_GATE = (f"{ATTENTION}.{name}" for name in ("q_a_proj", "q_b_proj", "q_gate_proj"))
_LATENT_DOWN, _LATENT_UP = f"{ATTENTION}.kv_a_proj_with_mqa", f"{ATTENTION}.kv_b_proj"
_QUERY_NORM, _LATENT_NORM = f"{ATTENTION}.q_a_layernorm", f"{ATTENTION}.kv_a_layernorm"
_INDEX_QUERIES, _INDEX_KEYS, _INDEX_WEIGHTS, _INDEX_NORM = (
    f"{ATTENTION}.indexer.{name}" for name in ("wq_b", "wk", "weights_proj", "k_norm")
)


def _indexer(config: DecoderConfig) -> BlockSpec:
    """It picks the tokens that a query attends to. It is small and decides much, so it stays in float."""
    heads, size = config.count("index_n_heads"), config.count("index_head_dim")
    shapes = {
        _INDEX_QUERIES: (heads * size, config.count("q_lora_rank")),
        _INDEX_KEYS: (size, config.hidden),
        _INDEX_WEIGHTS: (heads, config.hidden),
    }
    linears = {name: LinearSpec(Role.OTHER, shape, in_float=True) for name, shape in shapes.items()}
    return BlockSpec(linears=linears, norms={_INDEX_NORM: size}, others={f"{_INDEX_NORM}.bias": (size,)})


def _latent_attention(config: DecoderConfig, *, indexed: bool = False, gated: bool = False) -> BlockSpec:
    """If `gated`, the queries' linear also gives a gate for the output, and reads its input before the norm too."""
    hidden, heads, bias = config.hidden, config.heads, bool(config.get("attention_bias"))
    rank, values = config.count("kv_lora_rank"), config.count("v_head_dim")
    plain, turned = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")  # without RoPE, and with it
    queries, norms = heads * (plain + turned), {BEFORE_ATTENTION: hidden, _LATENT_NORM: rank}
    if config.get("q_lora_rank") is None:
        first, inner, linears = QUERY, [], {QUERY: LinearSpec(Role.QUERY, (queries, hidden))}
    else:
        norms[_QUERY_NORM] = query_rank = config.count("q_lora_rank")
        first, linears = _QUERY_DOWN, {_QUERY_DOWN: LinearSpec(Role.LATENT, (query_rank, hidden), bias)}
        if gated:
            linears[_QUERY_AND_GATE] = LinearSpec(Role.OTHER, (queries + heads * values, 2 * query_rank))
            inner = [InputGroup.fixed(_QUERY_AND_GATE)]
        else:
            linears[_QUERY_UP] = LinearSpec(Role.QUERY, (queries, query_rank))
            also = (_INDEX_QUERIES,) if indexed else ()
            inner = [InputGroup(_QUERY_NORM, (_QUERY_UP,), through="norm", float_readers=also)]
    linears |= {
        _LATENT_DOWN: LinearSpec(Role.LATENT, (rank + turned, hidden), bias),
        _LATENT_UP: LinearSpec(Role.OTHER, (heads * (plain + values), rank)),
        OUTPUT: LinearSpec(Role.ATTENTION_OUTPUT, (hidden, heads * values), bias),
    }
    readers = (_INDEX_KEYS, _INDEX_WEIGHTS) if indexed else ()
    feeds = (
        InputGroup(BEFORE_ATTENTION, (first, _LATENT_DOWN), through="norm", float_readers=readers),
        *inner,
        InputGroup(_LATENT_NORM, (_LATENT_UP,), through="norm"),
        InputGroup.fixed(OUTPUT),
    )
    index_keys = config.count("index_head_dim") if indexed else 0
    latent = LatentSpec(cached=rank + turned, value_dim=values, index_keys=index_keys)
    cache = AttentionSpec(ATTENTION, heads, heads, head_dim=plain + turned, window=None, gated=gated, latent=latent)
    block = BlockSpec(linears=linears, norms=norms, branches=(Branch(ATTENTION, feeds),), attention=cache)
    return block + _indexer(config) if indexed else block


def _dense_layers(config: DecoderConfig) -> int:
    """transformers lists each layer's kind for some of these families, and vLLM only counts the dense ones."""
    kinds = config.get("mlp_layer_types")
    if kinds is None:
        return config.whole_number("first_k_dense_replace")
    dense = kinds.count("dense") if isinstance(kinds, list) else 0
    if kinds != ["dense"] * dense + ["sparse"] * (config.layers - dense):
        raise bad_setting("mlp_layer_types", f"a list of all {config.layers} layers, the dense ones first", kinds)
    return dense


def _mlp(config: DecoderConfig, index: int, *, routing_bias: bool = True) -> BlockSpec:
    if index < _dense_layers(config):
        return gated_mlp(config)
    count, width = config.count("n_routed_experts", most=MOST_REPEATS), config.count("moe_intermediate_size")
    mixture, shared = mixture_of_experts(config, count=count, width=width), width * config.count("n_shared_experts")
    block = with_shared_expert(mixture, "mlp.shared_experts", hidden=config.hidden, width=shared)
    return replace(block, others={"mlp.gate.e_score_correction_bias": (count,)}) if routing_bias else block


def _draft(config: DecoderConfig) -> BlockSpec:
    table = (config.vocabulary, config.hidden)
    linears = {
        "embed_tokens": LinearSpec(Role.EMBEDDING, table, in_float=True),
        "eh_proj": LinearSpec(Role.OTHER, (config.hidden, 2 * config.hidden), in_float=True),
        "shared_head.head": LinearSpec(Role.HEAD, table, in_float=True),
    }
    return BlockSpec(linears=linears, norms=dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), config.hidden))


def _repairs(facts: Mapping[str, Any], config: DecoderConfig) -> dict[str, Any]:
    found, dense = unstated(config, facts), _dense_layers(config)
    return found if config.given.get("first_k_dense_replace") == dense else found | {"first_k_dense_replace": dense}


def _family(facts: Mapping[str, Any], **settings: Any) -> ModelSpec:
    """`facts` are the settings that transformers' class does not read, at the values that it implements."""
    assumed = {**facts, "moe_layer_freq": 1, "mlp_bias": False, "rope_interleave": True}
    return ModelSpec(repairs=partial(_repairs, facts), check=lambda config: contradicted(config, assumed), **settings)


_HEADS = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_BIASED_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}

DEEPSEEK_V2 = _family(
    {"scoring_func": "softmax", "norm_topk_prob": False},
    model_type="deepseek_v2",
    class_name="DeepseekV2ForCausalLM",
    defaults={**LLAMA.defaults, **_HEADS, "first_k_dense_replace": 0}
    | {"n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1407},
    block=lambda config, index: _latent_attention(config) + _mlp(config, index, routing_bias=False),
)
DEEPSEEK_V3 = _family(
    _BIASED_ROUTING,
    model_type="deepseek_v3",
    class_name="DeepseekV3ForCausalLM",
    defaults=sizes(vocabulary=129280, hidden=7168, intermediate=18432, layers=61, heads=128, context=4096)
    | {**_HEADS, "num_key_value_heads": 128, "first_k_dense_replace": 3, "num_experts_per_tok": 8}
    | {"n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048},
    block=lambda config, index: _latent_attention(config) + _mlp(config, index),
    draft=_draft,
)
DEEPSEEK_V32 = replace(
    DEEPSEEK_V3,
    model_type="deepseek_v32",
    class_name="DeepseekV32ForCausalLM",
    defaults={**DEEPSEEK_V3.defaults, "max_position_embeddings": 163840, "index_n_heads": 64, "index_head_dim": 128},
    block=lambda config, index: _latent_attention(config, indexed=True) + _mlp(config, index),
)


def _with_gated_norm(config: DecoderConfig, block: BlockSpec, norm: str) -> BlockSpec:
    """A small MLP reads the norm's output and gates it, so the norm's weight can take no gain."""
    rank, (branch,) = config.count("gated_norm_rank"), block.branches
    shapes = {f"{norm}.mlp.fc1": (rank, config.hidden), f"{norm}.mlp.fc2": (config.hidden, rank)}
    entry, *later = branch.feeds
    return replace(
        block,
        linears={
            **block.linears,
            **{name: LinearSpec(Role.OTHER, shape, in_float=True) for name, shape in shapes.items()},
        },
        norms={f"{name}.norm" if name == norm else name: length for name, length in block.norms.items()},
        branches=(replace(branch, feeds=(replace(entry, through="nothing"), *later)),),
    )


def _axk2_block(config: DecoderConfig, index: int) -> BlockSpec:
    first = _with_gated_norm(config, _latent_attention(config, indexed=True, gated=True), BEFORE_ATTENTION)
    mlp = _mlp(config, index)
    return first + (_with_gated_norm(config, mlp, AFTER_ATTENTION) if mlp.experts else mlp)


AXK2 = _family(
    _BIASED_ROUTING | dict.fromkeys(("attention_output_gate", "attn_gate_fused", "gated_norm"), True),
    model_type="axk2",
    class_name="AXK2ForCausalLM",
    defaults=sizes(vocabulary=163840, hidden=2048, intermediate=5120, layers=48, heads=32, context=131072)
    | {"kv_lora_rank": 128, "q_lora_rank": 384, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64}
    | {"num_key_value_heads": 32, "index_n_heads": 16, "index_head_dim": 128, "gated_norm_rank": 16}
    | {"n_routed_experts": 128, "n_shared_experts": 1, "moe_intermediate_size": 512, "num_experts_per_tok": 8}
    | {"first_k_dense_replace": 1},
    block=_axk2_block,
    renames=((r"\.W_down\b", ".mlp.fc1"), (r"\.W_up\b", ".mlp.fc2"), (r"\.q_b_proj\b", ".q_gate_proj")),
    published_names=((r"\.mlp\.fc1\b", ".W_down"), (r"\.mlp\.fc2\b", ".W_up"), (r"\.q_gate_proj\b", ".q_b_proj")),
    unused_under=partial(unused_drafts, key="num_nextn_predict_layers"),
)
