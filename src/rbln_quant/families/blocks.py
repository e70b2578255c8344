"""The parts that decoder blocks are made of, under the names that most of transformers' models give them."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from .config import DecoderConfig, bad_setting
from .spec import AttentionSpec, BlockSpec, Branch, ExpertsSpec, InputGroup, LinearSpec, Role

ATTENTION = "self_attn"
QUERY, KEY, VALUE, OUTPUT = (f"{ATTENTION}.{letter}_proj" for letter in "qkvo")
GATE, UP, DOWN = "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
BY_ROLE = ("gate_proj", "up_proj", "down_proj")  # an expert's linears
BEFORE_ATTENTION, AFTER_ATTENTION = "input_layernorm", "post_attention_layernorm"


def window_of(config: DecoderConfig, index: int, *, slides: bool) -> int | None:
    """A layer's sliding window. `slides` is the family's rule, for a config that has no layer_types."""
    if config.get("sliding_window") is None:
        return None
    if kinds := config.get("layer_types"):
        if not isinstance(kinds, list) or len(kinds) != config.layers:
            raise bad_setting("layer_types", f"a list of all {config.layers} layers", kinds)
        if kinds[index] not in ("full_attention", "sliding_attention"):
            raise bad_setting("layer_types", "a list of full_attention and sliding_attention", kinds[index])
        slides = kinds[index] == "sliding_attention"
    return config.count("sliding_window") if slides else None


def every_layers_window(config: DecoderConfig) -> int | None:
    return None if config.get("sliding_window") is None else config.count("sliding_window")


def switched_biases(config: DecoderConfig) -> tuple[str, ...]:
    return (QUERY, KEY, VALUE, OUTPUT) if config.get("attention_bias") else ()


def _entry(norm: str | None, *readers: str) -> InputGroup:
    return InputGroup(norm, readers, through="norm") if norm else InputGroup.fixed(*readers)


def attention(
    config: DecoderConfig,
    *,
    window: int | None = None,
    biased: Collection[str] = (),
    head_norms: bool = False,
    norm: str | None = BEFORE_ATTENTION,
    post_norm: str | None = None,
) -> BlockSpec:
    """Grouped-query attention. With `head_norms`, queries and keys are normalized head by head."""
    hidden, queries, keys = config.hidden, config.heads * config.head_dim, config.kv_heads * config.head_dim
    linears = {
        QUERY: LinearSpec(Role.QUERY, (queries, hidden), QUERY in biased),
        KEY: LinearSpec(Role.KEY, (keys, hidden), KEY in biased),
        VALUE: LinearSpec(Role.VALUE, (keys, hidden), VALUE in biased),
        OUTPUT: LinearSpec(Role.ATTENTION_OUTPUT, (hidden, queries), OUTPUT in biased),
    }
    norms = {name: hidden for name in (norm, post_norm) if name}
    if head_norms:
        norms |= {f"{ATTENTION}.q_norm": config.head_dim, f"{ATTENTION}.k_norm": config.head_dim}
    entry = _entry(norm, QUERY, KEY, VALUE)
    branch = Branch(ATTENTION, (entry, InputGroup(VALUE, (OUTPUT,), through="values")), post_norm=post_norm)
    cache = AttentionSpec(
        module=ATTENTION,
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        window=window,
        paired_halves=not head_norms,
    )
    return BlockSpec(linears=linears, norms=norms, branches=(branch,), attention=cache)


def gated_linears(names: tuple[str, ...], hidden: int, width: int, *, bias: bool) -> dict[str, LinearSpec]:
    gate, up, down = names
    return {
        gate: LinearSpec(Role.GATE, (width, hidden), bias),
        up: LinearSpec(Role.UP, (width, hidden), bias),
        down: LinearSpec(Role.DOWN, (hidden, width), bias),
    }


def gated_mlp(
    config: DecoderConfig, *, bias: bool = False, norm: str | None = AFTER_ATTENTION, post_norm: str | None = None
) -> BlockSpec:
    linears = gated_linears((GATE, UP, DOWN), config.hidden, config.count("intermediate_size"), bias=bias)
    norms = {name: config.hidden for name in (norm, post_norm) if name}
    branch = Branch("mlp", (_entry(norm, GATE, UP), InputGroup(UP, (DOWN,), through="rows")), post_norm=post_norm)
    return BlockSpec(linears=linears, norms=norms, branches=(branch,))


def mixture_of_experts(
    config: DecoderConfig,
    *,
    count: int,
    width: int,
    stored_in: str = "mlp",
    names: tuple[str, str, str] = BY_ROLE,
    router: str = "mlp.gate",
    module: str = "mlp",
    router_module: str = "mlp.gate",
    chosen_key: str = "num_experts_per_tok",
) -> BlockSpec:
    """A router and `count` gated MLPs. `module` and `router_module` are as transformers names them."""
    config.count(chosen_key, most=count)
    gate, up, down = names
    stored, held = (f"{owner}.experts".removeprefix(".") for owner in (stored_in, module))
    prefixes = [f"{stored}.{expert}" for expert in range(count)]
    routed = tuple((f"{prefix}.{gate}", f"{prefix}.{up}", f"{prefix}.{down}") for prefix in prefixes)
    linears: dict[str, LinearSpec] = {}
    for expert in routed:
        linears |= gated_linears(expert, config.hidden, width, bias=False)
    linears[router] = LinearSpec(Role.ROUTER, (count, config.hidden), in_float=True)
    spec = ExpertsSpec(
        norm=AFTER_ATTENTION,
        router=router,
        routed=routed,
        stacks=(f"{stored}.gate_up_proj", f"{stored}.down_proj"),
        module=held,
        router_module=router_module,
    )
    return BlockSpec(
        linears=linears, norms={spec.norm: config.hidden}, branches=(Branch(module or held, (), experts=spec),)
    )


def with_experts_changed(block: BlockSpec, **changes: Any) -> BlockSpec:
    """`block` is what `mixture_of_experts` gives."""
    (branch,) = block.branches
    assert branch.experts
    return replace(block, branches=(replace(branch, experts=replace(branch.experts, **changes)),))


def with_shared_expert(block: BlockSpec, name: str, *, hidden: int, width: int) -> BlockSpec:
    """A gated MLP that every token passes."""
    assert block.experts
    gate, up, down = (f"{name}.{role}" for role in BY_ROLE)
    entry = InputGroup(block.experts.norm, (gate, up), through="norm", bystanders=block.experts.readers)
    branch = replace(block.branches[0], feeds=(entry, InputGroup(up, (down,), through="rows")))
    linears = gated_linears((gate, up, down), hidden, width, bias=False)
    return replace(block, linears={**block.linears, **linears}, branches=(branch,))
