"""Phi 1 and 2, and OPT: LayerNorm, a bias on every linear, and an MLP without a gate."""

from dataclasses import replace

from .blocks import ATTENTION, BEFORE_ATTENTION, KEY, OUTPUT, QUERY, VALUE, attention
from .config import DecoderConfig
from .spec import BlockSpec, Branch, Feed, LinearSpec, ModelSpec, Names, Role, Shape


def _attention(
    config: DecoderConfig, *, output: str, norm: str, bias: bool, also_reading: tuple[str, ...] = ()
) -> BlockSpec:
    spec = attention(config, biased=(QUERY, KEY, VALUE, OUTPUT) if bias else (), norm=norm)
    linears = {output if name == OUTPUT else name: linear for name, linear in spec.linears.items()}
    entry = Feed(norm, (QUERY, KEY, VALUE, *also_reading), through="norm")
    branch = Branch(ATTENTION, (entry, Feed(VALUE, (output,), through="values")))
    assert spec.attention
    cache = replace(spec.attention, paired_halves=False)  # Phi's RoPE takes part of a head, and OPT has none
    return replace(spec, linears=linears, branches=(branch,), attention=cache)


def _mlp_linears(up: str, down: str, hidden: int, width: int, *, bias: bool) -> dict[str, LinearSpec]:
    return {up: LinearSpec(Role.UP, (width, hidden), bias), down: LinearSpec(Role.DOWN, (hidden, width), bias)}


def _with_norm_biases(spec: BlockSpec) -> BlockSpec:
    biases: dict[str, Shape] = {f"{name}.bias": (length,) for name, length in spec.norms.items()}
    return replace(spec, others=biases)


def _phi_block(config: DecoderConfig, index: int) -> BlockSpec:
    """Attention and the MLP run side by side, on one norm's output."""
    up, down = "mlp.fc1", "mlp.fc2"
    first = _attention(config, output=f"{ATTENTION}.dense", norm=BEFORE_ATTENTION, bias=True, also_reading=(up,))
    head_norms = [f"{ATTENTION}.{letter}_layernorm" for letter in "qk"] if config.get("qk_layernorm") else []
    mlp = BlockSpec(
        linears=_mlp_linears(up, down, config.hidden, config.count("intermediate_size"), bias=True),
        norms=dict.fromkeys(head_norms, config.hidden // config.heads),
        branches=(Branch("mlp", (Feed.fixed(down),), beside=True),),
    )
    return _with_norm_biases(first + mlp)


PHI = ModelSpec(
    model_type="phi",
    class_name="PhiForCausalLM",
    defaults={"vocab_size": 51200, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}
    | {"num_attention_heads": 32, "max_position_embeddings": 2048, "layer_norm_eps": 1e-5, "rope_theta": 1e4},
    block=_phi_block,
    centred_norms=True,
    names=Names(parts=("embed_tokens", "layers", "final_layernorm")),
    passes_through=("model.final_layernorm.bias", "lm_head.bias"),
)


def _opt_block(config: DecoderConfig, index: int) -> BlockSpec:
    up, down, norm, bias = "fc1", "fc2", "final_layer_norm", bool(config.get("enable_bias"))
    first = _attention(config, output=f"{ATTENTION}.out_proj", norm="self_attn_layer_norm", bias=bias)
    # A positive gain passes through ReLU. The MLP is no module of its own, so its last linear stands for it.
    last = Feed(up, (down,), through="rows") if config.get("activation_function") == "relu" else Feed.fixed(down)
    mlp = BlockSpec(
        linears=_mlp_linears(up, down, config.hidden, config.count("ffn_dim"), bias=bias),
        norms={norm: config.hidden},
        branches=(Branch(down, (Feed(norm, (up,), through="norm"), last)),),
    )
    return _with_norm_biases(first + mlp)


def _opt_obstacle(config: DecoderConfig) -> str | None:
    usual = config.get("do_layer_norm_before") and config.get("layer_norm_elementwise_affine")
    if (
        usual
        and not config.get("_remove_final_layer_norm")
        and config.get("word_embed_proj_dim") in (None, config.hidden)
    ):
        return None
    return "its norms or its embedding's width are not where other OPT models have them. Use any OPT but the 350M."


OPT = ModelSpec(
    model_type="opt",
    class_name="OPTForCausalLM",
    defaults={"vocab_size": 50272, "hidden_size": 768, "ffn_dim": 3072, "num_hidden_layers": 12}
    | {"num_attention_heads": 12, "max_position_embeddings": 2048, "activation_function": "relu"}
    | dict.fromkeys(
        ("do_layer_norm_before", "layer_norm_elementwise_affine", "enable_bias", "tie_word_embeddings"), True
    ),
    block=_opt_block,
    check=_opt_obstacle,
    centred_norms=True,
    names=Names(decoder="model.decoder", parts=("embed_tokens", "layers", "final_layer_norm")),
    renames=((r"^decoder\.", "model.decoder."),),
    aliases=((r"^model\.", ""),),
    passes_through=("model.decoder.embed_positions.weight", "model.decoder.final_layer_norm.bias"),
)
