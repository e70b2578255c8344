"""The families that are exactly a Llama, a Mistral or a Qwen2 once their tensors are renamed, split or scaled."""

import math
from dataclasses import replace

from .blocks import ATTENTION, GATE, KEY, OUTPUT, QUERY, UP, VALUE, attention, every_layers_window, gated_mlp
from .config import DecoderConfig, rope_contexts, rope_settings
from .dense import LLAMA, MISTRAL, QWEN2, sizes
from .spec import Adjustment, BlockSpec, Equivalent, Relabelling, Role

_NO_BIASES = {"attention_bias": False, "mlp_bias": False}


def _phi3(config: DecoderConfig) -> Equivalent:
    rope, reason = rope_settings(config)["rope_parameters"], None
    share = rope.get("partial_rotary_factor", config.get("partial_rotary_factor"))
    way_out = "Use a variant with plain RoPE, such as a 4k-context one."
    if rope["rope_type"] != "default":
        reason = f"with {rope['rope_type']} RoPE scaling it is not exactly a Llama or a Mistral there. {way_out}"
    elif share not in (None, 1):
        reason = f"with a partial_rotary_factor below 1 it is not exactly a Llama or a Mistral there. {way_out}"

    window = every_layers_window(config)
    if window and window >= config.context:
        window = None
    return Equivalent(
        spec=MISTRAL if window else LLAMA,
        change="the fused projections are split",
        settings=_NO_BIASES | {"sliding_window": window},
        reason=reason,
    )


PHI3 = Relabelling(
    model_type="phi3",
    class_name="Phi3ForCausalLM",
    defaults=sizes(vocabulary=32064, hidden=3072, intermediate=8192, layers=32, heads=32, context=4096)
    | {"rms_norm_eps": 1e-5, "eos_token_id": 32000},
    equivalent=_phi3,
    own_keys=("layer_types",),
    fused={f"{ATTENTION}.qkv_proj": (QUERY, KEY, VALUE), "mlp.gate_up_proj": (GATE, UP)},
)


def _ministral(config: DecoderConfig) -> Equivalent:
    kind = "full_attention" if config.get("sliding_window") is None else "sliding_attention"
    settings = {"layer_types": config.get("layer_types") or [kind] * config.layers}
    return Equivalent(spec=MISTRAL, change="its layer_types say the same", settings=settings)


MINISTRAL = Relabelling(
    model_type="ministral", class_name="MinistralForCausalLM", defaults=MISTRAL.defaults, equivalent=_ministral
)


def _exaone(config: DecoderConfig) -> Equivalent:
    kind, reason = rope_settings(config)["rope_parameters"]["rope_type"], None
    if kind not in ("default", "llama3"):  # the releases use these two, and their code has its own form of others
        reason = f"its own code defines {kind} RoPE scaling. Use the rope_scaling that the model was released with."
    width = config.count("intermediate_size", if_null=4 * config.hidden)
    return Equivalent(
        spec=LLAMA,
        change="its tensors and settings are renamed",
        settings=_NO_BIASES | {"intermediate_size": width},
        reason=reason,
    )


# transformers has no class for EXAONE 3.x. Defaults and names are those of the code that is published with the models.
EXAONE = Relabelling(
    model_type="exaone",
    class_name="ExaoneForCausalLM",
    defaults=sizes(vocabulary=102400, hidden=2048, intermediate=0, layers=32, heads=32, context=2048)
    | {"intermediate_size": None, "rms_norm_eps": 1e-5, "bos_token_id": 0, "eos_token_id": 2}
    | {"tie_word_embeddings": True},
    equivalent=_exaone,
    config_renames={
        "num_layers": "num_hidden_layers",
        "activation_function": "hidden_act",
        "layer_norm_epsilon": "rms_norm_eps",
    },
    own_keys=("embed_dropout",),
    renames=(
        (r"^transformer\.wte\.", "model.embed_tokens."),
        (r"^transformer\.ln_f\.", "model.norm."),
        (r"^transformer\.h\.", "model.layers."),
        (r"\.ln_1\.", ".input_layernorm."),
        (r"\.ln_2\.", ".post_attention_layernorm."),
        (r"\.attn\.attention\.", ".self_attn."),
        (r"\.out_proj\.", ".o_proj."),
        (r"\.c_fc_0\.", ".gate_proj."),
        (r"\.c_fc_1\.", ".up_proj."),
        (r"\.c_proj\.", ".down_proj."),
    ),
)

_GRANITE_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


def _granite(config: DecoderConfig) -> Equivalent:
    residual = Adjustment(gain=config.positive("residual_multiplier"))
    adjustments = {
        Role.EMBEDDING: Adjustment(gain=config.positive("embedding_multiplier")),
        Role.QUERY: Adjustment(gain=config.positive("attention_multiplier") * math.sqrt(config.head_dim)),
        Role.ATTENTION_OUTPUT: residual,
        Role.DOWN: residual,
        Role.HEAD: Adjustment(gain=1 / config.positive("logits_scaling")),
    }
    return Equivalent(spec=LLAMA, change="its four multipliers are folded into the weights", adjustments=adjustments)


def _granite_block(config: DecoderConfig, index: int) -> BlockSpec:
    block, multiplier = LLAMA.block(config, index), config.positive("residual_multiplier")
    return replace(block, branches=tuple(replace(branch, multiplier=multiplier) for branch in block.branches))


GRANITE = Relabelling(
    model_type="granite",
    class_name="GraniteForCausalLM",
    defaults={**LLAMA.defaults, **dict.fromkeys(_GRANITE_MULTIPLIERS, 1.0)},
    equivalent=_granite,
    own_block=_granite_block,
    own_keys=_GRANITE_MULTIPLIERS,
)


def _seed_oss_as_llama(config: DecoderConfig) -> Equivalent:
    """Llama has one switch for all four of attention's biases, where Seed-OSS has two."""
    inputs, output = bool(config.get("attention_bias")), bool(config.get("attention_out_bias"))
    if inputs == output:
        return Equivalent(spec=LLAMA, change="no tensor changes")
    return Equivalent(
        spec=LLAMA,
        change="biases of zero are added, since as a qwen2 its tokenizer or its biases would change",
        settings={"attention_bias": True},
        zero_biases=(OUTPUT,) if inputs else (QUERY, KEY, VALUE),
    )


def _seed_oss(config: DecoderConfig) -> Equivalent:
    if not config.get("attention_bias") or config.get("attention_out_bias") or config.get("mlp_bias"):
        return _seed_oss_as_llama(config)
    settings = {"use_sliding_window": False, "sliding_window": None}
    return Equivalent(spec=QWEN2, change="no tensor changes", settings=settings)


def _seed_oss_block(config: DecoderConfig, index: int) -> BlockSpec:
    biased = [QUERY, KEY, VALUE] if config.get("attention_bias") else []
    if config.get("attention_out_bias"):
        biased.append(OUTPUT)
    return attention(config, biased=biased) + gated_mlp(config, bias=bool(config.get("mlp_bias")))


SEED_OSS = Relabelling(
    model_type="seed_oss",
    class_name="SeedOssForCausalLM",
    defaults=sizes(vocabulary=155136, hidden=4096, intermediate=27648, layers=64, heads=80, context=524288)
    | {"num_key_value_heads": 8, "head_dim": 128, "attention_bias": True}
    | {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2},
    equivalent=_seed_oss,
    second_choice=_seed_oss_as_llama,
    own_block=_seed_oss_block,
    own_keys=("attention_out_bias", "residual_dropout"),
)


def _ernie(config: DecoderConfig) -> Equivalent:
    bias = bool(config.get("use_bias"))
    halves = Adjustment(interleaved_rows=config.head_dim)
    return Equivalent(
        spec=LLAMA,
        change="the rows of its queries and keys are reordered for RoPE",
        settings={"attention_bias": bias, "mlp_bias": bias},
        adjustments={Role.QUERY: halves, Role.KEY: halves},
    )


ERNIE = Relabelling(
    model_type="ernie4_5",
    class_name="Ernie4_5ForCausalLM",
    defaults=sizes(vocabulary=103424, hidden=1024, intermediate=3072, layers=18, heads=16, context=131072)
    | {"num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 5e5}
    | {"tie_word_embeddings": True, "pad_token_id": 0},
    equivalent=_ernie,
    own_keys=("use_bias",),
)


def _ministral3(config: DecoderConfig) -> Equivalent:
    context, reason = rope_contexts(config)[0], None
    if (kind := config.get("model_type")) not in (None, "ministral3"):
        reason = f"its language model is a {kind}. Save that by itself, with its tokenizer, and give that folder."
    return Equivalent(
        spec=MISTRAL,
        change=f"it reads text alone, up to {context} positions, beyond which it would scale its queries",
        settings={"max_position_embeddings": context},
        reason=reason,
    )


_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
MINISTRAL3 = Relabelling(
    model_type="ministral3",
    class_name="Ministral3ForCausalLM",
    defaults=sizes(vocabulary=131072, hidden=4096, intermediate=14336, layers=34, heads=32, context=262144)
    | {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": None, "pad_token_id": 11}
    | {"rope_theta": 1e6, "rope_parameters": _MINISTRAL3_ROPE},
    equivalent=_ministral3,
)
# As Ministral 3 is published: behind a tower that no RBLN runtime has.
MISTRAL3 = replace(
    MINISTRAL3,
    model_type="mistral3",
    class_name="Mistral3ForConditionalGeneration",
    config_key="text_config",
    renames=((r"^language_model\.lm_head\.", "lm_head."), (r"^(model\.)?language_model\.(model\.)?", "model.")),
    unused=("*vision_tower.*", "*multi_modal_projector.*"),
)
