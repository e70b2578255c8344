"""Mixtures of experts. Our names are those of the published checkpoints, with one linear for each expert's matrix."""

from dataclasses import replace

from .blocks import (
    AFTER_ATTENTION,
    KEY,
    QUERY,
    VALUE,
    attention,
    every_layers_window,
    gated_linears,
    gated_mlp,
    switched_biases,
    window_of,
)
from .config import MOST_REPEATS, DecoderConfig, bad_setting
from .dense import LLAMA, MISTRAL, sizes
from .spec import BlockSpec, Branch, ExpertsSpec, InputGroup, LinearSpec, ModelSpec, Renames, Role
from .vision import QWEN3_VL

_BY_ROLE, _BY_NUMBER = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
_SPARSE = "block_sparse_moe"
# llm-compressor names every family's experts by role.
_TO_NUMBERS: Renames = tuple(
    (rf"(\.experts\.\d+)\.{role}\.", rf"\1.{number}.") for role, number in zip(_BY_ROLE, _BY_NUMBER, strict=True)
)


def _mixture(
    config: DecoderConfig,
    *,
    count: int,
    width: int,
    stored_in: str = "mlp",
    names: tuple[str, str, str] = _BY_ROLE,
    router: str = "mlp.gate",
    module: str = "mlp",
    router_module: str = "mlp.gate",
) -> BlockSpec:
    """A router and `count` gated MLPs. The last two arguments are transformers' names for the block and the router."""
    config.count("num_experts_per_tok", most=count)
    gate, up, down = names
    prefixes = [f"{stored_in}.experts.{expert}" for expert in range(count)]
    routed = tuple((f"{prefix}.{gate}", f"{prefix}.{up}", f"{prefix}.{down}") for prefix in prefixes)
    linears: dict[str, LinearSpec] = {}
    for expert in routed:
        linears |= gated_linears(expert, config.hidden, width, bias=False)
    linears[router] = LinearSpec(Role.ROUTER, (count, config.hidden), in_float=True)
    spec = ExpertsSpec(
        norm=AFTER_ATTENTION,
        router=router,
        routed=routed,
        stacks=(f"{stored_in}.experts.gate_up_proj", f"{stored_in}.experts.down_proj"),
        module=f"{module}.experts",
        router_module=router_module,
    )
    return BlockSpec(linears=linears, norms={spec.norm: config.hidden}, branches=(Branch(module, (), experts=spec),))


def _numbered_mixture(config: DecoderConfig, *, router: str, module: str, router_module: str) -> BlockSpec:
    return _mixture(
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
    return _mixture(config, count=count, width=config.count("moe_intermediate_size"))


def _with_shared_expert(config: DecoderConfig, block: BlockSpec) -> BlockSpec:
    assert block.experts
    gate, up, down = (f"mlp.shared_expert.{name}" for name in _BY_ROLE)
    linears = gated_linears(
        (gate, up, down), config.hidden, config.count("shared_expert_intermediate_size"), bias=False
    )
    switch = "mlp.shared_expert_gate"
    linears[switch] = LinearSpec(Role.ROUTER, (1, config.hidden), in_float=True)
    experts = replace(block.experts, shared_gate=switch)
    entry = InputGroup(experts.norm, (gate, up), through="norm", bystanders=experts.readers)
    branch = replace(block.branches[0], feeds=(entry, InputGroup(up, (down,), through="rows")), experts=experts)
    return replace(block, linears={**block.linears, **linears}, branches=(branch,))


def _qwen2_window(config: DecoderConfig, index: int) -> int | None:
    if not config.get("use_sliding_window"):
        return None
    return window_of(config, index, slides=index < config.whole_number("max_window_layers") and index % 2 == 0)


def _qwen2_block(config: DecoderConfig, index: int) -> BlockSpec:
    biased = (QUERY, KEY, VALUE) if config.get("qkv_bias") else ()
    first = attention(config, window=_qwen2_window(config, index), biased=biased)
    if _is_dense(config, index):
        return first + gated_mlp(config)
    return first + _with_shared_expert(config, _qwen_mixture(config, "num_experts"))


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
    block = attention(config, biased=switched_biases(config), head_norms=True) + _qwen3_mlp(config, index)
    attending, mlp = block.branches
    mlp = replace(mlp, experts=mlp.experts and replace(mlp.experts, may_be_transposed=True))
    return replace(block, branches=(attending, mlp))


QWEN3_VL_MOE = replace(
    QWEN3_VL,
    model_type="qwen3_vl_moe",
    class_name="Qwen3VLMoeForConditionalGeneration",
    defaults=sizes(vocabulary=151936, hidden=2048, intermediate=5632, layers=24, heads=16, context=128000)
    | {"num_key_value_heads": 16, "rope_theta": 5e5}
    | {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408, "decoder_sparse_step": 1},
    block=_qwen3_vl_block,
)
