"""Qwen3.5's decoder. Most layers have a gated delta rule, with a state of fixed size, in place of attention."""

from dataclasses import replace

from .blocks import BEFORE_ATTENTION, QUERY, attention, gated_mlp, switched_biases
from .config import DecoderConfig, bad_setting
from .dense import sizes
from .spec import BlockSpec, Branch, InputGroup, LinearSpec, ModelSpec, Role

_MIXER = "linear_attn"
# transformers hands these functions to flash-linear-attention and causal-conv1d if they are installed, even on a CPU.
OPTIONAL_KERNELS = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
)


def _gated_attention(config: DecoderConfig) -> BlockSpec:
    """The queries' projection also gives a gate for each channel of the output."""
    spec = attention(config, biased=switched_biases(config), head_norms=True)
    assert spec.attention
    queries = replace(spec.linears[QUERY], shape=(2 * config.heads * config.head_dim, config.hidden))
    return replace(spec, linears={**spec.linears, QUERY: queries}, attention=replace(spec.attention, gated=True))


def _delta_rule(config: DecoderConfig) -> BlockSpec:
    hidden, heads, head_dim = (
        config.hidden,
        config.count("linear_num_value_heads"),
        config.count("linear_value_head_dim"),
    )
    values = heads * head_dim
    mixed = 2 * config.count("linear_num_key_heads") * config.count("linear_key_head_dim") + values
    fused, gate, decay, rate = (f"{_MIXER}.in_proj_{name}" for name in ("qkv", "z", "a", "b"))
    output = f"{_MIXER}.out_proj"
    linears = {
        fused: LinearSpec(Role.OTHER, (mixed, hidden)),
        gate: LinearSpec(Role.GATE, (values, hidden)),
        decay: LinearSpec(Role.OTHER, (heads, hidden), in_float=True),
        rate: LinearSpec(Role.OTHER, (heads, hidden), in_float=True),
        output: LinearSpec(Role.ATTENTION_OUTPUT, (hidden, values)),
    }
    kernel = config.count("linear_conv_kernel_dim")
    others = {
        f"{_MIXER}.conv1d.weight": (mixed, 1, kernel),
        f"{_MIXER}.dt_bias": (heads,),
        f"{_MIXER}.A_log": (heads,),
    }
    entry = InputGroup(BEFORE_ATTENTION, (fused, gate), through="norm", float_readers=(decay, rate))
    return BlockSpec(
        linears=linears,
        norms={BEFORE_ATTENTION: hidden, f"{_MIXER}.norm": head_dim},
        others=others,
        branches=(Branch(_MIXER, (entry, InputGroup.fixed(output))),),
        state=(kernel - 1) * mixed + config.count("linear_key_head_dim") * values,
    )


def _attends(config: DecoderConfig, index: int) -> bool:
    kinds = config.get("layer_types")
    if kinds is None:
        return (index + 1) % config.count("full_attention_interval") == 0
    if not isinstance(kinds, list) or len(kinds) != config.layers:
        raise bad_setting("layer_types", f"a list of all {config.layers} layers", kinds)
    if kinds[index] not in ("full_attention", "linear_attention"):
        raise bad_setting("layer_types", "a list of full_attention and linear_attention", kinds[index])
    return kinds[index] == "full_attention"


def _block(config: DecoderConfig, index: int) -> BlockSpec:
    return (_gated_attention(config) if _attends(config, index) else _delta_rule(config)) + gated_mlp(config)


QWEN3_5_TEXT = ModelSpec(
    model_type="qwen3_5_text",
    class_name="Qwen3_5ForCausalLM",
    defaults=sizes(vocabulary=248320, hidden=4096, intermediate=12288, layers=32, heads=16, context=32768)
    | {"num_key_value_heads": 4, "head_dim": 256, "full_attention_interval": 4, "linear_conv_kernel_dim": 4}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32},
    block=_block,
    norm_offset=1,
    renames=((r"^model\.(language_model\.)+", "model."),),
    aliases=((r"^model\.", "model.language_model."), (r"^model\.", "language_model.model.")),
    unused=("mtp.*", "model.visual.*"),
)
