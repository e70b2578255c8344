"""A family's spec applied to one config.json."""

import copy
import re
from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from ..errors import RblnQuantError
from . import catalog
from .catalog import FAMILIES
from .config import (
    DecoderConfig,
    bad_setting,
    longrope_corrections,
    rope_contexts,
    rope_settings,
    scales_far_queries,
    tower_rope_settings,
)
from .spec import Adjustment, AttentionSpec, BlockSpec, Equivalent, ModelSpec, Relabelling, Role

# They would run a checkpoint's code, or describe the process that saved it.
_REMOVED_KEYS = ("auto_map", "_name_or_path", "_attn_implementation", "attn_implementation")
_MOST_LINEARS = 250_000  # Kimi K2 has 70,000
_TIED = "tie_word_embeddings"
_RECOMPUTED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")


class Architecture:
    """The model as it is run and written: a relabelled family appears here as its equivalent.

    `saved_headless` says that the weights are the base class's, whatever class the config names.
    `second_choice` asks for a relabelling's other equivalent, and `own_class` for none.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        *,
        saved_headless: bool = False,
        second_choice: bool = False,
        own_class: bool = False,
    ) -> None:
        family = FAMILIES.get(str(config.get("model_type")))
        if family is None:
            raise catalog.unknown_family(config)
        if own_class and isinstance(family, Relabelling):
            family = family.own_spec
        self.source_type = family.model_type
        self.source_config = config
        self.headless = _is_headless(config, family, saved_headless)
        self.relabelling = family if isinstance(family, Relabelling) else None

        if isinstance(family, Relabelling):
            self._equivalent, config = _relabelled(config, family, second_choice)
        else:
            self._equivalent = Equivalent(spec=family, change="")
        spec = self._equivalent.spec
        self.config_key = None if spec.may_be_flat and config.get(str(spec.config_key)) is None else spec.config_key
        settings = _decoder_settings(config, self.config_key)
        decoder = _decoder_family(config, settings, spec)
        self.decoder_type = decoder.model_type
        self.spec = spec = spec.around(decoder)
        self.change = self._equivalent.change
        self.zero_biases = [f"{name}.bias" for name in self._equivalent.zero_biases]
        self.outer = config
        self._repairs = spec.repairs(DecoderConfig(settings, spec.defaults))
        self.config = DecoderConfig({**settings, **self._repairs}, spec.defaults)
        self._rope = rope_settings(self.config)
        if self.config.get("use_bidirectional_attention") not in (None, False, spec.bidirectional):
            raise catalog.bidirectional(config, "use_bidirectional_attention")
        if self.config.get("is_causal") is False:
            raise catalog.bidirectional(config, "is_causal: false")
        if reason := spec.check(self.config):
            raise catalog.unsupported_settings(config, reason)

        self.model_type = spec.model_type
        self.class_name = spec.headless_class if self.headless and spec.headless_class else spec.class_name
        self.names = spec.names.without_head() if self.headless else spec.names
        self.layers = self.config.layers  # that are run; any further blocks are drafts, which are only written
        self.hidden = self.config.hidden
        self.vocabulary = self.config.vocabulary
        self.context, self.unscaled_context = rope_contexts(self.config)
        self.tied = bool(config.get(_TIED, spec.defaults.get(_TIED)) or settings.get(_TIED))
        self.blocks = _blocks(spec, self.config)

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [block.attention for block in self.blocks[: self.layers] if block.attention]

    @property
    def windows(self) -> list[int | None]:
        return [attention.window for attention in self.attentions]

    @property
    def has_experts(self) -> bool:
        return any(block.experts for block in self.blocks)

    @property
    def sees_images(self) -> bool:
        return self.spec.config_key is not None

    @property
    def has_biases(self) -> bool:
        return any(linear.bias for block in self.blocks for linear in block.projections.values())

    @property
    def has_post_norms(self) -> bool:
        return any(branch.post_norm for block in self.blocks for branch in block.branches)

    @property
    def caps_attention(self) -> bool:
        return bool(self.config.get("attn_logit_softcapping"))

    @property
    def fused(self) -> Mapping[str, tuple[str, ...]]:
        return self.relabelling.fused if self.relabelling else {}

    @property
    def corrections(self) -> dict[str, Any]:
        """Settings that are rewritten, as some runtime would take them for another model than transformers runs."""
        config = self.config
        found = {key: meant for key, (legacy, meant) in self.spec.corrections.items() if config.get(key) == legacy}
        return found | self.misread_settings | self._repairs

    @property
    def misread_settings(self) -> dict[str, Any]:
        """Those among the corrections without which the SDK computes another model."""
        found = longrope_corrections(self.config)
        if "sliding_window" not in self.spec.defaults and self.config.get("sliding_window") is not None:
            found["sliding_window"] = None  # this family has no window, but the SDK would apply it
        return found

    @property
    def type_in_transformers(self) -> str:
        if self.spec.type_with_layer_types and "layer_types" in self.config.given:
            return self.spec.type_with_layer_types
        return self.model_type

    def with_drafts(self, stored: Collection[str]) -> "Architecture":
        """With the draft layers that the config declares and the checkpoint has. Those may lack their two tables."""
        if self.spec.draft is None or not self.config.get("num_nextn_predict_layers"):
            return self
        changed, extras = copy.copy(self), self.spec.draft(self.config)
        for index in range(self.layers, self.layers + self.config.count("num_nextn_predict_layers", most=self.layers)):
            prefix = self.names.in_block(index, "")
            if not any(name.startswith(prefix) for name in stored):
                break
            linears = {
                name: linear
                for name, linear in extras.linears.items()
                if linear.role not in (Role.EMBEDDING, Role.HEAD) or f"{prefix}{name}.weight" in stored
            }
            changed.blocks = [*changed.blocks, self.spec.block(self.config, index) + replace(extras, linears=linears)]
        return changed

    @property
    def has_drafts(self) -> bool:
        return len(self.blocks) > self.layers

    @property
    def has_position_table(self) -> bool:
        return any("embed_positions" in name for name in self.spec.passes_through)

    @property
    def scales_far_queries(self) -> bool:
        """Beyond `context`, the source grows its queries, as no class that we write does."""
        return scales_far_queries(self.config)

    def with_float_experts(self) -> "Architecture":
        """The same model for a runtime that cannot quantize routed experts: they are not among its projections."""
        changed = copy.copy(self)
        changed.blocks = [block.with_float(block.routed) for block in self.blocks]
        return changed

    def with_float(self, names: Set[str]) -> "Architecture":
        """The same model, in which these linears are not among the projections."""
        changed = copy.copy(self)
        changed.blocks = [
            block.with_float([name for name in block.linears if self.names.in_block(index, name) in names])
            if names
            else block
            for index, block in enumerate(self.blocks)
        ]
        return changed

    def fused_projections(self) -> Iterator[list[str]]:
        """The sets, by full names, that a runtime may hold as one: they are all in float, or none is."""
        for index, block in enumerate(self.blocks):
            for fused in (*(feed.readers for feed in block.feeds), sorted(block.routed)):
                if names := [self.names.in_block(index, name) for name in fused if name in block.projections]:
                    yield names

    def with_own_class(self) -> "Architecture":
        """The same model, not relabelled. One that is stored fused is still run split, and only written fused."""
        if not self.relabelling or not self.relabelling.own_block:
            return self
        changed = Architecture(self.source_config, own_class=True)
        changed.blocks = changed.blocks[: len(self.blocks)]
        return changed

    def with_distinct_blocks(self) -> "Architecture":
        """One block of each kind, which is all that the choice of a scheme depends on."""
        changed = copy.copy(self)
        changed.blocks = []
        for block in self.blocks:
            if block not in changed.blocks:
                changed.blocks.append(block)
        return changed

    def adjustment(self, role: Role) -> Adjustment:
        return self._equivalent.adjustments.get(role, Adjustment())

    def check_equivalent(self) -> None:
        """Refuse to run or write a model that its relabelling would change."""
        if self.relabelling and self._equivalent.reason:
            raise catalog.UnsupportedModelError(
                f"The SDK cannot quantize {self.relabelling.class_name} itself, and {self._equivalent.reason}"
            )

    def our_name(self, stored: str) -> str:
        """A stored tensor's name in the output. As in transformers, the base class's prefix may be absent or extra."""
        for pattern, replacement in (self.relabelling or self.spec).renames:
            stored = re.sub(pattern, replacement, stored)
        base = self.spec.names.decoder.partition(".")[0]
        if self.headless:
            return stored.removeprefix(f"{base}.")
        if stored.partition(".")[0] in self.names.parts:
            return f"{self.names.decoder}.{stored}"
        return stored

    def published_name(self, ours: str) -> str:
        for pattern, replacement in self.spec.published_names:
            ours = re.sub(pattern, replacement, ours)
        return ours

    def aliases(self, module: str) -> list[str]:
        """The names that a producer's config may have for a module, however its tensors are spelled."""
        if not self.spec.aliases:
            return []
        return [module, *(re.sub(pattern, replacement, module) for pattern, replacement in self.spec.aliases)]

    def passes_through(self, name: str) -> bool:
        return _matches(name, self.spec.passes_through)

    def writes_to_stream(self, name: str) -> bool:
        return _matches(name, self.spec.stream_writers)

    def is_token_table(self, name: str) -> bool:
        return _matches(name, self.spec.token_tables)

    def is_in_tower(self, name: str) -> bool:
        """Whether a tensor that passes through is needed only for images or sound."""
        return self.sees_images and not name.startswith(f"{self.names.decoder}.")

    def is_unused(self, name: str) -> bool:
        """Whether transformers, too, would load the model without this tensor."""
        is_head = self.headless and name.startswith(f"{self.spec.names.head}.")
        unused = (*(self.relabelling or self.spec).unused, *self.spec.unused_under(self.outer))
        return is_head or name.endswith(_RECOMPUTED) or _matches(name, unused)

    def float_config(self) -> dict[str, Any]:
        """The config of this model with an untied head, which transformers 4 and 5 read alike."""
        self.check_equivalent()
        config = _without_removed_keys(self.outer)
        if isinstance(config.get("vision_config"), dict):
            config["vision_config"] |= tower_rope_settings(config["vision_config"])
        dtype = config.get("dtype") or config.get("torch_dtype")
        if dtype not in ("bfloat16", "float16", "float32"):
            dtype = "bfloat16"
        config |= {"architectures": [self.class_name], "tie_word_embeddings": False}
        config |= {"dtype": dtype, "torch_dtype": dtype}
        decoder = {"num_key_value_heads": self.config.kv_heads, "tie_word_embeddings": False, **self._rope}
        decoder |= self.corrections
        if self.type_in_transformers != self.model_type:  # whose class has no default for it
            decoder["head_dim"] = self.config.head_dim
        if key := self.config_key:
            return config | {key: config[key] | decoder}
        return config | decoder


def _blocks(spec: ModelSpec, config: DecoderConfig) -> list[BlockSpec]:
    blocks, linears = [], 0
    for index in range(config.layers):
        blocks.append(spec.block(config, index))
        linears += len(blocks[-1].linears)
        if linears > _MOST_LINEARS:
            raise RblnQuantError(
                f"config.json describes more than {_MOST_LINEARS:,} linears, which is the limit. "
                "Check its numbers of layers and experts."
            )
    return blocks


def _without_removed_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _REMOVED_KEYS}
    return {key: _without_removed_keys(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _is_headless(config: Mapping[str, Any], family: ModelSpec | Relabelling, saved_headless: bool) -> bool:
    """transformers picks the class by model_type, so a fine-tune's own name for a causal model does no harm."""
    name = catalog.class_in(config)
    headless_class = family.headless_class if isinstance(family, ModelSpec) else None
    if name is None or name == family.class_name or name.endswith(("ForCausalLM", "LMHeadModel")):
        if saved_headless and not headless_class:
            raise catalog.unknown_head(config, family)
        return saved_headless
    if name != headless_class:
        raise catalog.unknown_head(config, family)
    return True


def _decoder_settings(config: Mapping[str, Any], key: str | None) -> Mapping[str, Any]:
    if key is None:
        return config
    nested = config.get(key)
    if not isinstance(nested, dict):
        raise bad_setting(key, "a JSON object", nested)
    return nested


def _decoder_family(config: Mapping[str, Any], settings: Mapping[str, Any], spec: ModelSpec) -> ModelSpec:
    if not spec.decoders:
        return spec
    known = {decoder.model_type: decoder for decoder in spec.decoders}
    named = str(settings.get("model_type", spec.decoders[0].model_type))
    if named not in known:
        raise catalog.unsupported_settings(
            config, f"its language model is a {named}. Use a model built on {', '.join(known)}."
        )
    return known[named]


def _relabelled(
    config: Mapping[str, Any], family: Relabelling, second_choice: bool
) -> tuple[Equivalent, dict[str, Any]]:
    """The equivalent, and its config, which spells out every default of the original class."""
    given = dict(_decoder_settings(config, family.config_key))
    if family.config_key:
        given = {key: config[key] for key in ("dtype", "torch_dtype") if key in config} | given
        given[_TIED] = bool(given.get(_TIED) or config.get(_TIED, _TIED not in given))
    for old, new in family.config_renames.items():
        if old in given and given.setdefault(new, given[old]) != given.pop(old):
            raise RblnQuantError(f"config.json gives {old} and {new} different values. Remove the wrong one.")
    original = DecoderConfig(given, family.defaults)
    choice = family.second_choice if second_choice and family.second_choice else family.equivalent
    equivalent = choice(original)
    settings = {**family.defaults, **given, **rope_settings(original)}
    settings |= {"num_key_value_heads": original.kv_heads, "head_dim": original.head_dim}
    settings |= {"model_type": equivalent.spec.model_type, **equivalent.settings}
    return equivalent, {key: value for key, value in settings.items() if key not in family.own_keys}
