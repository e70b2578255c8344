"""A decoder's settings from config.json, with its class's defaults, and its RoPE in either spelling."""

import math
from collections.abc import Mapping
from typing import Any

from ..errors import RblnQuantError

MOST_REPEATS = 10_000  # of layers, or of experts in a layer


def bad_setting(key: str, expected: str, found: object) -> RblnQuantError:
    return RblnQuantError(f"config.json: {key} must be {expected}, not {found!r}. Restore the model's own config.")


def positive_number(key: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise bad_setting(key, "a number above zero", value)
    return value


class DecoderConfig:
    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.given = given
        self.defaults = defaults
        self.layers = self.count("num_hidden_layers", most=MOST_REPEATS)
        self.hidden = self.count("hidden_size")
        self.vocabulary = self.count("vocab_size")
        self.context = self.count("max_position_embeddings")
        self.heads = self.count("num_attention_heads")
        self.kv_heads = self.count("num_key_value_heads", if_null=self.heads)
        self.head_dim = self.count("head_dim", if_null=self.hidden // self.heads)
        for key in ("rms_norm_eps", "layer_norm_eps"):
            if key in defaults:
                self.positive(key)
        for key in ("hidden_act", "hidden_activation"):
            if not isinstance(self.get(key) or "", str):
                raise bad_setting(key, "the name of an activation function", self.get(key))
        if self.heads % self.kv_heads:
            raise RblnQuantError(
                f"config.json: num_attention_heads ({self.heads}) is not a multiple of "
                f"num_key_value_heads ({self.kv_heads}). Restore the model's own config."
            )

    def get(self, key: str) -> Any:
        return self.given.get(key, self.defaults.get(key))

    def changed(self, settings: Mapping[str, Any]) -> "DecoderConfig":
        return DecoderConfig({**self.given, **settings}, self.defaults)

    def count(self, key: str, *, if_null: int | None = None, most: int = 2**31) -> int:
        value = self.get(key)
        if value is None:
            value = if_null
        if type(value) is not int or not 1 <= value <= most:
            raise bad_setting(key, f"a positive whole number, at most {most}", value)
        return value

    def whole_number(self, key: str) -> int:
        value = self.get(key)
        if type(value) is not int:
            raise bad_setting(key, "a whole number", value)
        return value

    def positive(self, key: str) -> float:
        return positive_number(key, self.get(key))


def unstated(config: DecoderConfig, facts: Mapping[str, Any]) -> dict[str, Any]:
    """What transformers' class takes for granted, and vLLM's has to be told."""
    return {key: value for key, value in facts.items() if config.given.get(key) is None}


def contradicted(config: DecoderConfig, facts: Mapping[str, Any]) -> str | None:
    """Why a config that says otherwise cannot be run."""
    for key, value in facts.items():
        if config.given.get(key) not in (None, value):
            return (
                f"transformers' class computes it with {key} {value!r}, not {config.get(key)!r}. Use the "
                "published config."
            )
    return None


# Each kind of RoPE that transformers has, and the numbers that it cannot do without.
_NEEDED = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": (),
    "longrope": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "proportional": (),
}


_ORIGINAL = "original_max_position_embeddings"


def _check_scaling(parameters: dict[str, Any]) -> None:
    kind = parameters["rope_type"]
    if not isinstance(kind, str) or kind not in _NEEDED:
        raise bad_setting("the RoPE type", f"one of {', '.join(_NEEDED)}", kind)
    for key in ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"):
        if key in _NEEDED[kind] or parameters.get(key) is not None:
            positive_number(f"{kind} RoPE's {key}", parameters.get(key))


def _table(key: str, value: object) -> dict[str, Any]:
    if value and not isinstance(value, dict):
        raise bad_setting(key, "a JSON object", value)
    return dict(value) if isinstance(value, dict) else {}


def tower_rope_settings(tower: dict[str, Any]) -> dict[str, Any]:
    """transformers 5.17 saves a tower's RoPE as "axial", which 5.15 rejects. Both read "default" as that same RoPE."""
    parameters = _table("rope_parameters", tower.get("rope_parameters"))
    return {"rope_parameters": parameters | {"rope_type": "default"}} if parameters.get("rope_type") == "axial" else {}


def rope_settings(config: DecoderConfig) -> dict[str, Any]:
    """The config entries that transformers 4 and 5 read alike."""
    if "rope_theta" not in config.defaults:  # the family has no RoPE, or only transformers 5 has the family
        return {}
    new = _table("rope_parameters", config.get("rope_parameters"))
    old = _table("rope_scaling", config.get("rope_scaling"))
    by_layer_type = "rope_local_base_freq" in config.defaults
    main = _table("rope_parameters", new.get("full_attention")) if by_layer_type else new

    given = [place["rope_theta"] for place in (main, old, config.given) if place.get("rope_theta") is not None]
    thetas = [positive_number("rope_theta", theta) for theta in given]
    if len(set(thetas)) > 1:
        raise RblnQuantError(
            "config.json gives two different values of rope_theta, so transformers 4 and 5 would run different "
            "models. Remove the wrong one."
        )
    theta = thetas[0] if thetas else config.defaults["rope_theta"]

    if by_layer_type:
        main = main | old
    elif old:  # transformers lets the old spelling replace the new one
        main = old
    main["rope_type"] = main.get("rope_type") or main.get("type") or "default"
    main.pop("rope_theta", None)
    if main["rope_type"] == "su":  # as Phi-3 first called it
        main["rope_type"] = "longrope"
    if main["rope_type"] == "mrope":  # plain RoPE, whose mrope_section shares it out between an image's axes
        main["rope_type"] = main["type"] = "default"
    _check_scaling(main)
    scaling = None if main["rope_type"] == "default" and "mrope_section" not in main else main
    parameters = main | {"rope_theta": theta}
    settings = {"rope_theta": theta, "rope_scaling": scaling, "rope_parameters": parameters}
    if by_layer_type:
        local = {"rope_type": "default", "rope_theta": config.get("rope_local_base_freq")}
        local |= _table("rope_parameters", new.get("sliding_attention"))
        settings["rope_parameters"] = {"full_attention": parameters, "sliding_attention": local}
        settings["rope_local_base_freq"] = positive_number("rope_local_base_freq", local["rope_theta"])
    return settings


def longrope_corrections(config: DecoderConfig) -> dict[str, Any]:
    """The SDK reads the original length only at the top level, and takes the factor from that and not from `factor`."""
    settings, (context, original) = rope_settings(config), rope_contexts(config)
    scaling = settings.get("rope_scaling") or {}
    if scaling.get("rope_type") != "longrope":
        return {}
    found: dict[str, Any] = {} if config.get(_ORIGINAL) else {_ORIGINAL: original}
    factor = scaling.get("factor") or context / original
    if factor != context / original and scaling.get("attention_factor") is None:
        gain = {"attention_factor": math.sqrt(1 + math.log(max(1, factor)) / math.log(original))}
        found |= {"rope_scaling": scaling | gain, "rope_parameters": settings["rope_parameters"] | gain}
    return found


def scales_far_queries(config: DecoderConfig) -> bool:
    return bool((rope_settings(config).get("rope_scaling") or {}).get("llama_4_scaling_beta"))


def rope_contexts(config: DecoderConfig) -> tuple[int, int]:
    """The model's positions, and how many of them take the frequencies that a short sequence does."""
    scaling = rope_settings(config).get("rope_scaling") or {}
    original = int(positive_number(_ORIGINAL, config.get(_ORIGINAL) or scaling.get(_ORIGINAL) or config.context))
    if scales_far_queries(config):
        return min(original, config.context), min(original, config.context)
    match scaling.get("rope_type"):
        case "yarn":  # Qwen tells users to add it and leave max_position_embeddings as it is
            context = max(config.context, int(original * (scaling.get("factor") or 1)))
            return context, context
        case "longrope":
            return config.context, min(original, config.context)
    return config.context, config.context


def unused_drafts(config: Mapping[str, Any], *, key: str) -> tuple[str, ...]:
    """Patterns for draft layers that vllm-rbln has no class for. They follow the others, and `key` counts them."""
    first, count = config.get("num_hidden_layers"), config.get(key)
    if not (isinstance(first, int) and isinstance(count, int)):
        return ()
    return tuple(f"model.layers.{first + number}.*" for number in range(min(count, first)))
