"""How each model family is wired: its tensors, their shapes, and what feeds which linears.

Names inside a decoder layer are relative to it: `self_attn.q_proj`, `input_layernorm.weight`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .errors import RblnQuantError

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens", "model.norm", "lm_head"
ATTENTION = "self_attn"
Q, K, V, O = (f"{ATTENTION}.{x}_proj" for x in "qkvo")  # noqa: E741
GATE, UP, DOWN = (f"mlp.{x}_proj" for x in ("gate", "up", "down"))

Shape = tuple[int, ...]


def layer_prefix(index: int) -> str:
    return f"model.layers.{index}."


@dataclass(frozen=True)
class Feed:
    """Linears that share an input, and the module in which a factor on that input can be stored."""

    source: str  # a norm, or the linear whose rows become the input's channels
    readers: tuple[str, ...]

    @property
    def from_norm(self) -> bool:
        return self.source not in (V, UP)


@dataclass(frozen=True)
class Branch:
    """One residual branch: h + post_norm(module(norm(h))), where `module` ends in the linear `writer`."""

    module: str
    entry: Feed
    exit: Feed
    post_norm: str | None

    @property
    def writer(self) -> str:
        return self.exit.readers[0]


@dataclass(frozen=True)
class Experts:
    module: str
    names: tuple[str, str, str]  # gate, up, down
    count_keys: tuple[str, ...]
    width_key: str


@dataclass(frozen=True)
class Family:
    architecture: str
    defaults: Mapping[str, Any] = field(default_factory=dict)  # what transformers assumes for an absent config key
    biases: tuple[str, ...] = ()  # always there
    bias_switches: tuple[str, ...] = ()  # config keys that add more
    head_norms: bool = False  # q and k are normalized per head
    post_norms: bool = False  # each branch's output is normalized, which rules out rotating the residual stream
    norm_offset: float = 0.0  # a norm multiplies by offset + weight
    rope_theta: float = 1e4  # where the config has none
    local_rope: bool = False  # sliding layers have RoPE settings of their own
    fused: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    experts: Experts | None = None


_BIAS_SWITCHES = {"attention_bias": (Q, K, V, O), "mlp_bias": (GATE, UP, DOWN)}
_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {"tie_word_embeddings": True, "head_dim": 256}
_ATTENTION_BIAS = ("attention_bias",)

FAMILIES = {
    "llama": Family("LlamaForCausalLM", bias_switches=("attention_bias", "mlp_bias")),
    "mistral": Family("MistralForCausalLM", {"sliding_window": 4096}),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, biases=(Q, K, V)),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, bias_switches=_ATTENTION_BIAS, head_norms=True),
    "gemma": Family("GemmaForCausalLM", _GEMMA, bias_switches=_ATTENTION_BIAS, norm_offset=1),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2, "attn_logit_softcapping": 50.0},
        bias_switches=_ATTENTION_BIAS,
        post_norms=True,
        norm_offset=1,
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 6},
        bias_switches=_ATTENTION_BIAS,
        head_norms=True,
        post_norms=True,
        norm_offset=1,
        rope_theta=1e6,
        local_rope=True,
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        {"sliding_window": None, "rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "eos_token_id": 32000},
        fused={f"{ATTENTION}.qkv_proj": (Q, K, V), "mlp.gate_up_proj": (GATE, UP)},
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _QWEN,
        bias_switches=_ATTENTION_BIAS,
        head_norms=True,
        experts=Experts(
            "mlp", ("gate_proj", "up_proj", "down_proj"), ("num_experts", "num_local_experts"), "moe_intermediate_size"
        ),
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        {"sliding_window": None},
        rope_theta=1e6,
        experts=Experts("block_sparse_moe", ("w1", "w3", "w2"), ("num_local_experts",), "intermediate_size"),
    ),
}


class Architecture:
    """A family with the sizes of one config.json."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.model_type = str(config.get("model_type"))
        if self.model_type not in FAMILIES:
            experts = any("expert" in key for key in config)
            why = "The SDK would leave its experts uninitialised. " if experts else ""
            raise RblnQuantError(
                f"config.json has model_type {config.get('model_type')!r}, whose wiring is not known. {why}"
                f"Supported: {', '.join(FAMILIES)}. A float model can still be given to `rbln-quant compile`."
            )
        self.family = FAMILIES[self.model_type]
        self.config = {**self.family.defaults, **config}
        self.layers = self._count("num_hidden_layers")
        self.hidden = self._count("hidden_size")
        self.vocabulary = self._count("vocab_size")
        self.intermediate = self._count("intermediate_size")
        self.heads = self._count("num_attention_heads")
        self.kv_heads = self._count("num_key_value_heads", self.heads)
        self.head_dim = self._count("head_dim", self.hidden // self.heads)
        self.context = self._count("max_position_embeddings", 2048)
        self.tied = bool(self.config.get("tie_word_embeddings"))
        if self.heads % self.kv_heads:
            raise RblnQuantError(
                f"config.json: num_attention_heads ({self.heads}) is not a multiple of "
                f"num_key_value_heads ({self.kv_heads}). Restore the model's own config."
            )
        if self.config.get("use_bidirectional_attention"):
            raise RblnQuantError("config.json sets use_bidirectional_attention; only causal models are supported.")

    def _count(self, key: str, default: int | None = None) -> int:
        value = default if self.config.get(key) is None else self.config[key]
        if type(value) is not int or value < 1:
            raise RblnQuantError(
                f"config.json: {key} must be a positive whole number, not {value!r}. Restore the model's own config."
            )
        return value

    @cached_property
    def windows(self) -> list[int | None]:
        """Each layer's sliding window, or None where it attends to everything."""
        config, layers = self.config, range(self.layers)
        switchable = "use_sliding_window" in self.family.defaults
        slides = "sliding_window" in self.family.defaults and (config["use_sliding_window"] if switchable else True)
        if not slides or config["sliding_window"] is None:
            return [None] * self.layers
        if types := config.get("layer_types"):
            if not isinstance(types, list) or len(types) != self.layers:
                raise RblnQuantError(f"config.json: layer_types must list all {self.layers} layers.")
            sliding = [kind == "sliding_attention" for kind in types]
        elif "sliding_window_pattern" in self.family.defaults:
            sliding = [(index + 1) % self._count("sliding_window_pattern") != 0 for index in layers]
        else:
            sliding = [not switchable or index >= config["max_window_layers"] for index in layers]
        return [self._count("sliding_window") if flag else None for flag in sliding]

    @cached_property
    def branches(self) -> tuple[Branch, ...]:
        post = self.family.post_norms
        after_attention = "post_attention_layernorm"
        attention = Branch(
            ATTENTION, Feed("input_layernorm", (Q, K, V)), Feed(V, (O,)), after_attention if post else None
        )
        mlp = Branch(
            "mlp",
            Feed("pre_feedforward_layernorm" if post else after_attention, (GATE, UP)),
            Feed(UP, (DOWN,)),
            "post_feedforward_layernorm" if post else None,
        )
        return (attention,) if self.family.experts else (attention, mlp)

    @cached_property
    def feeds(self) -> tuple[Feed, ...]:
        return tuple(feed for branch in self.branches for feed in (branch.entry, branch.exit))

    @cached_property
    def biased(self) -> tuple[str, ...]:
        switched = (name for key in self.family.bias_switches if self.config.get(key) for name in _BIAS_SWITCHES[key])
        return (*self.family.biases, *switched)

    def projections(self, index: int) -> dict[str, Shape]:
        """The [out, in] of each linear that gets quantized in a layer."""
        hidden, queries, keys = self.hidden, self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes: dict[str, Shape] = {Q: (queries, hidden), K: (keys, hidden), V: (keys, hidden), O: (hidden, queries)}
        mlps, width = [(GATE, UP, DOWN)], self.intermediate
        if experts := self._experts(index):
            width = self._count(experts.width_key)
            prefixes = [f"{experts.module}.experts.{n}." for n in range(self._expert_count(experts))]
            mlps = [(p + experts.names[0], p + experts.names[1], p + experts.names[2]) for p in prefixes]
        for gate, up, down in mlps:
            shapes |= {gate: (width, hidden), up: (width, hidden), down: (hidden, width)}
        return shapes

    def routers(self, index: int) -> dict[str, Shape]:
        experts = self._experts(index)
        return {f"{experts.module}.gate": (self._expert_count(experts), self.hidden)} if experts else {}

    def vectors(self, index: int) -> dict[str, Shape]:
        """A layer's norm weights and biases."""
        norms = ["input_layernorm", "post_attention_layernorm"]
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"] * self.family.post_norms
        shapes: dict[str, Shape] = {f"{name}.weight": (self.hidden,) for name in norms}
        if self.family.head_norms:
            shapes |= {f"{ATTENTION}.{x}_norm.weight": (self.head_dim,) for x in "qk"}
        projections = self.projections(index)
        return shapes | {f"{name}.bias": projections[name][:1] for name in self.biased}

    def _experts(self, index: int) -> Experts | None:
        dense = index in (self.config.get("mlp_only_layers") or ())
        return None if dense or (index + 1) % self._count("decoder_sparse_step", 1) else self.family.experts

    def _expert_count(self, experts: Experts) -> int:
        return self._count(next((key for key in experts.count_keys if key in self.config), experts.count_keys[0]))

    def unfused_labels(self) -> dict[str, Any]:
        """The config entries that make a fused model, once split, the same function under a class the SDK has."""
        if not self.family.fused:
            return {}
        rope = {**self.config, **(self.config.get("rope_parameters") or {}), **(self.config.get("rope_scaling") or {})}
        kind = rope.get("rope_type") or rope.get("type") or "default"
        if kind != "default" or rope.get("partial_rotary_factor", 1) != 1:
            found = f"{kind} RoPE scaling" if kind != "default" else "a partial_rotary_factor below 1"
            raise RblnQuantError(
                f"The SDK has no {self.model_type} class, and with {found} this model is not exactly a Llama or a "
                "Mistral there. Use a variant with plain RoPE, such as a 4k-context one."
            )
        window = self.windows[0] if (self.windows[0] or self.context) < self.context else None
        name = "mistral" if window else "llama"
        kept = {key: self.config[key] for key in self.family.defaults}
        labels = {"model_type": name, "architectures": [FAMILIES[name].architecture], "sliding_window": window}
        sizes = {"num_key_value_heads": self.kv_heads, "head_dim": self.head_dim}
        return kept | labels | sizes | {"attention_bias": False, "mlp_bias": False}
