"""The parts that decoder blocks are made of, under the names that most of transformers' models give them."""

from collections.abc import Collection

from .config import DecoderConfig, bad_setting
from .spec import AttentionSpec, BlockSpec, Branch, InputGroup, LinearSpec, Role

ATTENTION = "self_attn"
QUERY, KEY, VALUE, OUTPUT = (f"{ATTENTION}.{letter}_proj" for letter in "qkvo")
GATE, UP, DOWN = "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"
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
