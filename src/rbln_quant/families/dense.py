"""The dense text families that the runtimes have classes for. Defaults are those of transformers' classes."""

from dataclasses import replace
from typing import Any

from .blocks import (
    AFTER_ATTENTION,
    ATTENTION,
    BEFORE_ATTENTION,
    DOWN,
    KEY,
    OUTPUT,
    QUERY,
    VALUE,
    attention,
    gated_mlp,
    switched_biases,
    window_of,
)
from .config import DecoderConfig
from .spec import BlockSpec, Branch, InputGroup, LinearSpec, ModelSpec, Names, Role, Shape

SENTENCEPIECE_TOKENIZER = "LlamaTokenizer"  # a class with those rules built in, which many byte-level tokenizers name


def sizes(*, vocabulary: int, hidden: int, intermediate: int, layers: int, heads: int, context: int) -> dict[str, Any]:
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": context,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
    }


def _llama_block(config: DecoderConfig, index: int) -> BlockSpec:
    return attention(config, biased=switched_biases(config)) + gated_mlp(config, bias=bool(config.get("mlp_bias")))


LLAMA = ModelSpec(
    model_type="llama",
    class_name="LlamaForCausalLM",
    headless_class="LlamaModel",
    defaults=sizes(vocabulary=32000, hidden=4096, intermediate=11008, layers=32, heads=32, context=2048),
    block=_llama_block,
)


def _mistral_block(config: DecoderConfig, index: int) -> BlockSpec:
    return attention(config, window=window_of(config, index, slides=True)) + gated_mlp(config)


MISTRAL = ModelSpec(
    model_type="mistral",
    class_name="MistralForCausalLM",
    headless_class="MistralModel",
    defaults=sizes(vocabulary=32000, hidden=4096, intermediate=14336, layers=32, heads=32, context=131072)
    | {"num_key_value_heads": 8, "sliding_window": 4096},
    block=_mistral_block,
    type_with_layer_types="ministral",
)


def _qwen_window(config: DecoderConfig, index: int) -> int | None:
    if not config.get("use_sliding_window"):
        return None
    return window_of(config, index, slides=index >= config.whole_number("max_window_layers"))


def _qwen2_block(config: DecoderConfig, index: int) -> BlockSpec:
    return attention(config, window=_qwen_window(config, index), biased=(QUERY, KEY, VALUE)) + gated_mlp(config)


QWEN2 = ModelSpec(
    model_type="qwen2",
    class_name="Qwen2ForCausalLM",
    headless_class="Qwen2Model",
    defaults=sizes(vocabulary=151936, hidden=4096, intermediate=22016, layers=32, heads=32, context=32768)
    | {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
    block=_qwen2_block,
    forced_split=(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
        r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
)


def _qwen3_block(config: DecoderConfig, index: int) -> BlockSpec:
    window = _qwen_window(config, index)
    return attention(config, window=window, biased=switched_biases(config), head_norms=True) + gated_mlp(config)


QWEN3 = ModelSpec(
    model_type="qwen3",
    class_name="Qwen3ForCausalLM",
    headless_class="Qwen3Model",
    defaults={**QWEN2.defaults, "head_dim": 128},
    block=_qwen3_block,
)


_GEMMA_DEFAULTS = {"tie_word_embeddings": True, "head_dim": 256}


def _gemma_block(config: DecoderConfig, index: int) -> BlockSpec:
    return attention(config, biased=switched_biases(config)) + gated_mlp(config)


GEMMA = ModelSpec(
    model_type="gemma",
    class_name="GemmaForCausalLM",
    headless_class="GemmaModel",
    defaults=sizes(vocabulary=256000, hidden=3072, intermediate=24576, layers=28, heads=16, context=8192)
    | _GEMMA_DEFAULTS
    | {"num_key_value_heads": 16},
    block=_gemma_block,
    corrections={"hidden_act": ("gelu", "gelu_pytorch_tanh")},  # the first releases mean the tanh form
    norm_offset=1,
)


def _post_norm_block(config: DecoderConfig, index: int, *, period: int, head_norms: bool) -> BlockSpec:
    """The last of every `period` layers attends to everything, and each branch's output is normalized."""
    window = window_of(config, index, slides=(index + 1) % period != 0)
    biased = switched_biases(config)
    first = attention(config, window=window, biased=biased, head_norms=head_norms, post_norm=AFTER_ATTENTION)
    return first + gated_mlp(config, norm="pre_feedforward_layernorm", post_norm="post_feedforward_layernorm")


def _gemma2_block(config: DecoderConfig, index: int) -> BlockSpec:
    return _post_norm_block(config, index, period=2, head_norms=False)


GEMMA2 = ModelSpec(
    model_type="gemma2",
    class_name="Gemma2ForCausalLM",
    headless_class="Gemma2Model",
    defaults=sizes(vocabulary=256000, hidden=2304, intermediate=9216, layers=26, heads=8, context=8192)
    | _GEMMA_DEFAULTS
    | {"num_key_value_heads": 4, "sliding_window": 4096, "attn_logit_softcapping": 50.0},
    block=_gemma2_block,
    norm_offset=1,
)


def _gemma3_block(config: DecoderConfig, index: int) -> BlockSpec:
    return _post_norm_block(config, index, period=config.count("sliding_window_pattern"), head_norms=True)


GEMMA3_TEXT = ModelSpec(
    model_type="gemma3_text",
    class_name="Gemma3ForCausalLM",
    defaults=sizes(vocabulary=262208, hidden=2304, intermediate=9216, layers=26, heads=8, context=131072)
    | _GEMMA_DEFAULTS
    | {"num_key_value_heads": 4, "sliding_window": 4096, "sliding_window_pattern": 6}
    | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
    block=_gemma3_block,
    norm_offset=1,
)


def _attention(
    config: DecoderConfig, *, output: str, norm: str, bias: bool, also_reading: tuple[str, ...] = ()
) -> BlockSpec:
    spec = attention(config, biased=(QUERY, KEY, VALUE, OUTPUT) if bias else (), norm=norm)
    linears = {output if name == OUTPUT else name: linear for name, linear in spec.linears.items()}
    entry = InputGroup(norm, (QUERY, KEY, VALUE, *also_reading), through="norm")
    branch = Branch(ATTENTION, (entry, InputGroup(VALUE, (output,), through="values")))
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
        branches=(Branch("mlp", (InputGroup.fixed(down),), beside=True),),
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
    last = (
        InputGroup(up, (down,), through="rows")
        if config.get("activation_function") == "relu"
        else InputGroup.fixed(down)
    )
    mlp = BlockSpec(
        linears=_mlp_linears(up, down, config.hidden, config.count("ffn_dim"), bias=bias),
        norms={norm: config.hidden},
        branches=(Branch(down, (InputGroup(norm, (up,), through="norm"), last)),),
    )
    return _with_norm_biases(first + mlp)


def _unsupported_opt(config: DecoderConfig) -> str | None:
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
    check=_unsupported_opt,
    centred_norms=True,
    names=Names(decoder="model.decoder", parts=("embed_tokens", "layers", "final_layer_norm")),
    renames=((r"^decoder\.", "model.decoder."),),
    aliases=((r"^model\.", ""),),
    passes_through=("model.decoder.embed_positions.weight", "model.decoder.final_layer_norm.bias"),
)


def _exaone4_block(config: DecoderConfig, index: int) -> BlockSpec:
    """Its norms come after the branches, and none before."""
    by_pattern = not config.get("layer_types") and config.get("sliding_window") is not None
    slides = by_pattern and (index + 1) % config.count("sliding_window_pattern") != 0
    window = window_of(config, index, slides=slides)
    first = attention(config, window=window, head_norms=True, norm=None, post_norm=AFTER_ATTENTION)
    return first + gated_mlp(config, norm=None, post_norm="post_feedforward_layernorm")


EXAONE4 = ModelSpec(
    model_type="exaone4",
    class_name="Exaone4ForCausalLM",
    defaults=sizes(vocabulary=102400, hidden=4096, intermediate=16384, layers=32, heads=32, context=2048)
    | {"num_key_value_heads": 32, "rms_norm_eps": 1e-5, "sliding_window": 4096, "sliding_window_pattern": 4},
    block=_exaone4_block,
)


def _glm4_block(config: DecoderConfig, index: int) -> BlockSpec:
    """One linear gives the gates and what they weigh, and RoPE pairs neighbouring channels in a part of each head."""
    biased = (QUERY, KEY, VALUE) if config.get("attention_bias") else ()
    first = attention(config, biased=biased, post_norm="post_self_attn_layernorm")
    assert first.attention
    both, post_norm = "mlp.gate_up_proj", "post_mlp_layernorm"
    hidden, width = config.hidden, config.count("intermediate_size")
    feeds = (InputGroup(AFTER_ATTENTION, (both,), through="norm"), InputGroup.fixed(DOWN))
    mlp = BlockSpec(
        linears={both: LinearSpec(Role.GATE, (2 * width, hidden)), DOWN: LinearSpec(Role.DOWN, (hidden, width))},
        norms=dict.fromkeys((AFTER_ATTENTION, post_norm), hidden),
        branches=(Branch("mlp", feeds, post_norm=post_norm),),
    )
    return replace(first, attention=replace(first.attention, paired_halves=False)) + mlp


GLM4 = ModelSpec(
    model_type="glm4",
    class_name="Glm4ForCausalLM",
    defaults=sizes(vocabulary=151552, hidden=4096, intermediate=13696, layers=40, heads=32, context=131072)
    | {"num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1.5625e-07, "attention_bias": True},
    block=_glm4_block,
)
