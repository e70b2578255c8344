"""The terms in which a family is described. Names inside a block are relative to it, as in `self_attn.q_proj`."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal

from .config import DecoderConfig
from .sample_image import SampleImage

Shape = tuple[int, ...]
Renames = tuple[tuple[str, str], ...]  # regular expressions and their replacements, from stored names to ours


class Role(Enum):
    """What a matrix does."""

    EMBEDDING = auto()
    QUERY = auto()
    KEY = auto()
    VALUE = auto()
    ATTENTION_OUTPUT = auto()
    LATENT = auto()  # into a narrow space, from which every head reads
    GATE = auto()
    UP = auto()
    DOWN = auto()
    ROUTER = auto()
    OTHER = auto()
    HEAD = auto()


@dataclass(frozen=True)
class LinearSpec:
    role: Role
    shape: Shape  # [out, in]
    bias: bool = False
    in_float: bool = False  # it is never quantized, being small and sensitive


@dataclass(frozen=True)
class InputGroup:
    """Linears that share an input, and the module in which a gain on that input can be stored."""

    source: str  # empty if `through` is "nothing"
    readers: tuple[str, ...]
    # norm: the source's weight. rows: the source's rows, one for each channel of the input.
    # values: likewise, but through the KV cache, and several query heads read each value head.
    # nothing: no stored tensor can take a gain, as after an activation function.
    through: Literal["norm", "rows", "values", "nothing"]
    float_readers: tuple[str, ...] = ()  # which read the same input, and are never quantized
    bystanders: tuple[
        str, ...
    ] = ()  # which read it too but take no part in its rounding, as routers and routed experts

    @classmethod
    def fixed(cls, *readers: str) -> "InputGroup":
        return cls("", readers, through="nothing")

    @property
    def takes_gains(self) -> bool:
        return self.through != "nothing"

    @property
    def all_readers(self) -> tuple[str, ...]:
        return self.readers + self.float_readers


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """Latent attention caches one vector for all heads, from which it makes their keys and values."""

    cached: int
    value_dim: int  # of a head, where the attention's head_dim is that of its keys
    index_keys: int = 0  # also cached, by an indexer that picks the tokens to attend to


@dataclass(frozen=True)
class AttentionSpec:
    """A module that keeps a KV cache."""

    module: str
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None  # None where it attends to everything
    gated: bool = False  # its output is multiplied channel by channel, so the values cannot be rotated
    # Nothing but RoPE lies between the linears and the scores, and it pairs each half of a head with the other.
    paired_halves: bool = False
    latent: LatentSpec | None = None

    def cached_values(self, devices: int) -> int:
        """What one token takes in the cache of each device."""
        if self.latent:
            return self.latent.cached + self.latent.index_keys
        return 2 * math.ceil(self.kv_heads / devices) * self.head_dim


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """Gated MLPs among which a router chooses for each token."""

    norm: str  # through which the router and the experts read the residual stream
    router: str
    routed: tuple[tuple[str, str, str], ...]  # each expert's gate, up and down projection
    stacks: tuple[str, str]  # the same as two tensors: every gate with its up projection, and every down projection
    may_be_transposed: bool = False  # the stacks
    interleaved: bool = False  # they are only ever stored in stacks, whose gate and up rows take turns
    biases: tuple[str, str] | None = None  # of the stacks: [experts, rows]
    module: str  # transformers' name for the module that holds the stacks
    router_module: str  # and for the router
    shared_gate: str | None = None  # the linear that weighs the output of an expert that every token passes

    @cached_property
    def linears(self) -> tuple[str, ...]:
        """Of all the routed experts."""
        return tuple(name for expert in self.routed for name in expert)

    @cached_property
    def numbers(self) -> dict[str, int]:
        """Of the expert that each of those belongs to."""
        return {name: number for number, expert in enumerate(self.routed) for name in expert}

    @property
    def gates(self) -> tuple[str, ...]:
        """The linears that weigh the experts. They stay in float."""
        return (self.router, self.shared_gate) if self.shared_gate else (self.router,)

    @property
    def readers(self) -> tuple[str, ...]:
        return (*self.gates, *(name for expert in self.routed for name in expert[:-1]))

    @property
    def stacks_in_transformers(self) -> tuple[str, ...]:
        return tuple(f"{self.module}.{name.rpartition('.')[2]}" for name in self.stacks)


@dataclass(frozen=True)
class Branch:
    """A module between two places on the residual stream. Its first linears read that, and its last writes to it."""

    module: str
    feeds: tuple[InputGroup, ...]  # in the order in which they run; beside routed experts, those of a shared one
    _: KW_ONLY
    beside: bool = False  # it runs beside the branch before it, whose first feed has its first linears too
    post_norm: str | None = None  # normalizes the output before it joins the stream
    multiplier: float = 1.0  # of the output, as it joins the stream
    experts: ExpertsSpec | None = None

    @property
    def entry(self) -> InputGroup | None:
        return self.feeds[0] if self.feeds and not self.beside else None

    @property
    def inner(self) -> tuple[InputGroup, ...]:
        return self.feeds[0 if self.beside else 1 : -1]

    @property
    def exit(self) -> InputGroup:
        return self.feeds[-1]

    @property
    def writer(self) -> str:
        return self.exit.readers[0]

    @property
    def norm(self) -> str:
        """Through which it reads the stream. Empty if there is none."""
        if self.experts:
            return self.experts.norm
        return self.entry.source if self.entry else ""

    @property
    def stream_readers(self) -> tuple[str, ...]:
        return (self.entry.all_readers if self.entry else ()) + (self.experts.readers if self.experts else ())

    @property
    def stream_writers(self) -> tuple[str, ...]:
        routed = (expert[-1] for expert in self.experts.routed) if self.experts else ()
        return (*(self.exit.readers if self.feeds else ()), *routed)


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """One decoder layer, or a part of one. Parts add up, in the order in which they run."""

    linears: Mapping[str, LinearSpec]
    norms: Mapping[str, int]  # and the length of each one's weight
    others: Mapping[str, Shape] = field(default_factory=dict)  # small float tensors, by their whole names
    branches: tuple[Branch, ...] = ()
    attention: AttentionSpec | None = None
    state: int = 0  # values that a recurrent block keeps for each sequence

    def __add__(self, later: "BlockSpec") -> "BlockSpec":
        return BlockSpec(
            linears={**self.linears, **later.linears},
            norms={**self.norms, **later.norms},
            others={**self.others, **later.others},
            branches=self.branches + later.branches,
            attention=self.attention or later.attention,
            state=self.state + later.state,
        )

    @property
    def experts(self) -> ExpertsSpec | None:
        return next((branch.experts for branch in self.branches if branch.experts), None)

    @cached_property
    def projections(self) -> dict[str, LinearSpec]:
        """The linears that get quantized."""
        return {name: linear for name, linear in self.linears.items() if not linear.in_float}

    @property
    def float_linears(self) -> list[str]:
        return [name for name, linear in self.linears.items() if linear.in_float and name not in self.routed]

    @property
    def attention_branch(self) -> Branch | None:
        return next((b for b in self.branches if self.attention and b.module == self.attention.module), None)

    @property
    def feeds(self) -> list[InputGroup]:
        return [feed for branch in self.branches for feed in branch.feeds]

    @cached_property
    def routed(self) -> frozenset[str]:
        """The routed experts' linears, which are too many to hold in float32 together."""
        return frozenset(self.experts.linears if self.experts else ())

    @cached_property
    def sizes(self) -> tuple[int, int, int]:
        """How many values the projections of routed experts hold, the other projections, and all the rest."""
        values = {name: math.prod(linear.shape) for name, linear in self.projections.items()}
        routed = sum(values.get(name, 0) for name in self.routed)
        rest = [*(linear.shape for linear in self.linears.values() if linear.in_float), *self.vectors.values()]
        return routed, sum(values.values()) - routed, sum(map(math.prod, rest))

    def with_float(self, names: Iterable[str]) -> "BlockSpec":
        in_float = {name: replace(self.linears[name], in_float=True) for name in names}
        return replace(self, linears={**self.linears, **in_float})

    def folded_groups(self, only_with_bias: bool) -> list[InputGroup]:
        return [f for f in self.feeds if not only_with_bias or any(self.linears[name].bias for name in f.readers)]

    @property
    def vectors(self) -> dict[str, Shape]:
        """The norm weights, the biases and the other small tensors."""
        weights = {f"{name}.weight": (length,) for name, length in self.norms.items()}
        biases = {f"{name}.bias": linear.shape[:1] for name, linear in self.linears.items() if linear.bias}
        return {**weights, **biases, **self.others}


@dataclass(frozen=True)
class Names:
    """Where a model's decoder and head are, as transformers names the modules."""

    decoder: str = "model"  # empty if the model is its decoder
    head: str | None = "lm_head"
    parts: tuple[str, str, str] = ("embed_tokens", "layers", "norm")  # the decoder's embedding, blocks and last norm

    def _inside(self, part: str) -> str:
        return f"{self.decoder}.{part}" if self.decoder else part

    @property
    def embedding(self) -> str:
        return self._inside(self.parts[0])

    @property
    def blocks(self) -> str:
        return self._inside(self.parts[1])

    @property
    def final_norm(self) -> str:
        return self._inside(self.parts[2])

    def block(self, index: int) -> str:
        return f"{self.blocks}.{index}"

    def in_block(self, index: int, name: str) -> str:
        return f"{self.blocks}.{index}.{name}"

    def without_head(self) -> "Names":
        """The names in the base class, which is the outermost module of the class with a head."""
        return replace(self, decoder=self.decoder.partition(".")[2], head=None)


@dataclass(frozen=True, kw_only=True)
class TowerSpec:
    """A vision family's tower, and what its processor has to be told that its own files do not say."""

    defaults: Mapping[str, Any]  # what transformers assumes for an absent key of its config
    absent: Mapping[str, Any] = field(default_factory=dict)  # the tower of a config that has none at all
    gated: bool = False  # its MLPs
    sample: Callable[[Any, int], SampleImage]  # from transformers' config, and the most tokens that an image may take
    placeholder: str = "{}"  # an image in text that has no chat template, around the processor's image token
    takes_suffix: bool = False  # with no template, the answer is an argument apart from the question
    cheap: Mapping[str, Any] = field(default_factory=dict)  # image settings that spare the tower most of its work


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A family that the runtime has a class for."""

    model_type: str
    class_name: str  # with a language-model head
    headless_class: str | None = None
    defaults: Mapping[str, Any]  # what transformers assumes for an absent key of the decoder's config
    block: Callable[[DecoderConfig, int], BlockSpec]
    norm_offset: float = 0.0  # a norm multiplies by offset + weight
    corrections: Mapping[str, tuple[object, object]] = field(
        default_factory=dict
    )  # a key's legacy value, and its meaning
    repairs: Callable[[DecoderConfig], dict[str, Any]] = lambda config: {}  # of settings that transformers rejects
    type_with_layer_types: str | None = None  # the model_type that transformers takes it for if it has layer_types
    centred_norms: bool = False  # LayerNorm, which no rotation commutes with
    bidirectional: object = None  # the value of use_bidirectional_attention that the runtime's class implements
    check: Callable[[DecoderConfig], str | None] = lambda config: None  # why this config cannot run, and the way out
    config_key: str | None = None  # where the decoder's config is nested
    may_be_flat: bool = False  # older configs have those settings at the top level instead
    # Where the nested config's model_type chooses the decoder: the families that it may name, the default first.
    decoders: tuple["ModelSpec", ...] = ()
    names: Names = field(default_factory=Names)
    renames: Renames = ()
    published_names: Renames = ()  # back from ours, where a module is stored under another name than transformers'
    # What a draft layer for speculative decoding has beside a block's tensors. Such layers follow the model's own.
    draft: Callable[[DecoderConfig], BlockSpec] | None = None
    aliases: Renames = ()  # each by itself turns our name for a module into one that other software has for it
    server_writes_chats: bool = False  # vLLM has its own code for that, and leaves the template unused
    unused_under: Callable[[Mapping[str, Any]], tuple[str, ...]] = lambda config: ()  # `unused`, by the whole config
    # The rest are patterns of tensor names.
    passes_through: tuple[str, ...] = ()  # outside the blocks, and copied
    stream_writers: tuple[str, ...] = ()  # those among them whose rows are the residual stream's channels
    token_tables: tuple[str, ...] = ()  # those with a row for each token, from which the blocks get their arguments
    unused: tuple[str, ...] = ()  # which transformers, too, leaves out
    extra_values: Callable[[DecoderConfig], int] = lambda config: 0  # in the decoder's tensors that pass through
    tower: TowerSpec | None = None
    auto_class: str = "AutoModelForCausalLM"
    forced_split: str | None = (
        None  # the pattern by which transformers splits this family's text, whatever its files say
    )

    def around(self, decoder: "ModelSpec") -> "ModelSpec":
        return replace(
            self,
            defaults=decoder.defaults,
            block=decoder.block,
            norm_offset=decoder.norm_offset,
            corrections=decoder.corrections,
            check=decoder.check,
            extra_values=decoder.extra_values,
        )


@dataclass(frozen=True)
class Adjustment:
    """What a relabelling does to a matrix's rows and to its bias."""

    gain: float = 1.0
    # If set, each run of this many rows holds RoPE's pairs side by side, and is sorted into two halves.
    interleaved_rows: int | None = None


@dataclass(frozen=True, kw_only=True)
class Equivalent:
    """The same function as a model of another family."""

    spec: ModelSpec
    change: str  # in words, for a note
    settings: Mapping[str, Any] = field(default_factory=dict)  # that the new config needs
    adjustments: Mapping[Role, Adjustment] = field(default_factory=dict)
    zero_biases: tuple[str, ...] = ()  # linears that have a bias only in the equivalent
    reason: str | None = None  # why this config has no equivalent after all, and the way out


@dataclass(frozen=True, kw_only=True)
class Relabelling:
    """A family that is read, run and written as another one, where the runtime has no sound class for it."""

    model_type: str
    class_name: str
    defaults: Mapping[str, Any]
    equivalent: Callable[[DecoderConfig], Equivalent]
    # For a model whose tokenizer the first equivalent's `forced_split` would change.
    second_choice: Callable[[DecoderConfig], Equivalent] | None = None
    own_block: Callable[[DecoderConfig, int], BlockSpec] | None = None  # for a runtime that has the family's own class
    config_key: str | None = None  # where the decoder's config is nested, in a model whose other parts are `unused`
    unused: tuple[str, ...] = ()
    config_renames: Mapping[str, str] = field(default_factory=dict)
    own_keys: tuple[str, ...] = ()  # of the config, which the equivalent has no use for
    renames: Renames = ()
    fused: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # stored linears, and the ones they stack

    @property
    def own_spec(self) -> ModelSpec:
        assert self.own_block
        return ModelSpec(
            model_type=self.model_type, class_name=self.class_name, defaults=self.defaults, block=self.own_block
        )
