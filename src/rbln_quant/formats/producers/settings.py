"""Hold a producer's settings against the ones that we know, so that none is ignored without a word."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...errors import RblnQuantError

WAY_OUT = "Export it in a format from docs/formats.md, or run `rbln-quant quantize` on the float model."

# Parts of a name that speak of how codes are stored or transformed.
_STORAGE_WORDS = re.compile(
    "scal|zero|zp|pack|order|sign|rotat|hadamard|transform(?!ers)|format|fmt|layout|offset|perm|shift|bit|group|block"
    "|sym|inv|codebook|lut|lora|adapter|rank|svd|transpos|interleav|swizzl|shuffl|endian|encod|dtype|axis|spars"
    "|smooth|outlier|residual|multipl|divi|exponent|bias|online|quarot|spinquant|double_quant"
)


@dataclass(frozen=True, kw_only=True)
class Keys:
    """What one JSON object of a producer's settings may hold. A list of such objects is judged item by item."""

    read: tuple[str, ...] = ()  # implemented
    inert: tuple[str, ...] = ()  # cannot change a value, or repeat what the tensors show
    # In these two, each key comes with its plain values; null, false and empty are always plain.
    only: Mapping[str, tuple[object, ...]] = field(default_factory=dict)  # any other value is refused
    dropped: Mapping[str, tuple[object, ...]] = field(default_factory=dict)  # about activations: any other is noted
    reasons: Mapping[str, str] = field(default_factory=dict)  # what a refused key asks for
    nested: Mapping[str, "Keys"] = field(default_factory=dict)
    each: "Keys | None" = None  # for an object whose keys are the user's: names of groups, modules or patterns
    choose: "Callable[[str, dict[str, Any]], Keys] | None" = None  # where its name or content decides what it holds
    weights: bool = False  # it describes stored weights, so nothing unknown in it can be taken as harmless

    def __or__(self, other: "Keys") -> "Keys":
        """Both sets of keys. One that both have is treated as `other` says."""
        theirs = {*other.read, *other.inert, *other.only, *other.dropped, *other.nested}

        def ours(entries: Mapping[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in entries.items() if key not in theirs}

        return Keys(
            read=(*(key for key in self.read if key not in theirs), *other.read),
            inert=(*(key for key in self.inert if key not in theirs), *other.inert),
            only={**ours(self.only), **other.only},
            dropped={**ours(self.dropped), **other.dropped},
            reasons={**self.reasons, **other.reasons},
            nested={**ours(self.nested), **other.nested},
            weights=self.weights or other.weights,
        )


def lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def stated(file: str, path: str, value: object) -> str:
    shown = json.dumps(value)
    if len(shown) > 100:
        shown = shown[:97] + "..."
    return f"{file} sets {path} to {shown}"


def refusal(setting: str, reason: str | None = None) -> RblnQuantError:
    reason = reason or "which changes what the tensors mean and cannot be read"
    return RblnQuantError(f"{setting}, {reason}. {WAY_OUT}")


def review(files: Mapping[str, dict[str, Any]], keys: Keys) -> list[str]:
    """A note for each setting that is left out. Raises for one that could change what the tensors mean."""
    notes: dict[str, str] = {}
    for file, settings in files.items():
        for key, note in _review(settings, keys, file=file, path=()):
            notes.setdefault(key, note)  # side files and per-module rules repeat their keys
    return list(notes.values())


def _is_empty(value: object) -> bool:
    return value is None or value is False or value in ("", [], {})


def _speaks_of_storage(key: str, value: object) -> bool:
    if _is_empty(value) or key.lower().startswith("calib"):
        return False
    if _STORAGE_WORDS.search(key.lower()):
        return True
    if isinstance(value, list):
        return any(_speaks_of_storage("", item) for item in value)
    return isinstance(value, dict) and any(_speaks_of_storage(*entry) for entry in value.items())


def _review(settings: object, keys: Keys, *, file: str, path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    if isinstance(settings, list):
        for item in settings:
            yield from _review(item, keys, file=file, path=path)
    if not isinstance(settings, dict):
        return
    if keys.choose:
        keys = keys.choose(path[-1], settings)
    for key, value in settings.items():
        if inner := keys.each or keys.nested.get(key):
            yield from _review(value, inner, file=file, path=(*path, key))
        elif key not in keys.read and key not in keys.inert:
            setting = stated(file, ".".join((*path, key)), value)
            if note := _judge(key, value, keys=keys, setting=setting):
                yield key, note


def _judge(key: str, value: object, *, keys: Keys, setting: str) -> str | None:
    if key in keys.only:
        if _is_empty(value) or lower(value) in keys.only[key]:
            return None
        raise refusal(setting, keys.reasons.get(key))
    if key in keys.dropped:
        if _is_empty(value) or lower(value) in keys.dropped[key]:
            return None
        return f"{setting}. That concerns activations and not the weights, and is not carried over."
    if not _is_empty(value) and (keys.weights or _speaks_of_storage(key, value)):
        raise RblnQuantError(
            f"{setting}. That setting is unknown and could change what the tensors mean. Remove it if you know that "
            "it does not; otherwise run `rbln-quant quantize` on the float model."
        )
    return f"{setting}. That setting is unknown and is ignored; check the result if it affects the weights."


RUN_TIME_TRANSFORM = "which asks for a run-time transform, and the NPU has none"

# auto-round 0.4 to 0.16. A module's entry in extra_config holds these, and so does the top level.
_AUTOROUND_SCHEME = Keys(
    read=("bits", "group_size", "sym", "data_type"),
    inert=("act_data_type", "act_group_size", "act_sym", "act_dynamic", "scale_dtype"),
    only={"super_bits": (), "super_group_size": (), "rotation_config": (), "spinquant_config": ()},
    dropped={"act_bits": (16, 32)},
    reasons={"rotation_config": RUN_TIME_TRANSFORM, "spinquant_config": RUN_TIME_TRANSFORM},
)
AUTOROUND = _AUTOROUND_SCHEME | Keys(
    inert=(
        *("autoround_version", "provider", "model_free", "amp", "batch_size", "dataset", "iters", "lr", "minmax_lr"),
        *("enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "gradient_accumulate_steps"),
        *("low_gpu_mem_usage", "nsamples", "n_samples", "train_bs", "seqlen", "supported_types"),
        *("static_kv_granularity", "static_attention_granularity"),
        # Lists of what was, or was not, quantized.
        *("block_name_to_quantize", "to_quant_block_names", "quant_block_list", "modules_to_not_convert"),
        *("modules_in_block_to_quantize", "ignored_layers"),
    ),
    dropped={"static_kv_dtype": (), "static_attention_dtype": ()},
    nested={"extra_config": Keys(each=_AUTOROUND_SCHEME | Keys(weights=True))},
)

# GPTQModel 2.2 to 7.7. A `dynamic` rule may override any of these.
GPTQMODEL_RULE = Keys(
    read=("bits", "group_size", "sym", "desc_act"),
    inert=(
        *("damp_percent", "damp_auto_increment", "static_groups", "act_group_aware", "mse", "true_sequential"),
        *("fallback", "gptaq", "foem", "hessian", "smooth", "smoother"),
    ),
    only={"pack_dtype": ("int32", "torch.int32"), "rotation": (), "adapter": ()},
    dropped={"activation": ()},
    reasons={"rotation": RUN_TIME_TRANSFORM, "adapter": "which adds a low-rank branch that is not in these weights"},
)
GPTQMODEL = GPTQMODEL_RULE | Keys(
    read=("quant_method", "method", "format", "checkpoint_format"),
    inert=("meta", "lm_head", "pack_impl"),
    nested={"dynamic": Keys(each=GPTQMODEL_RULE | Keys(weights=True))},
)

# What GPTQ and AWQ checkpoints share: the above, AutoGPTQ's keys, and those of transformers' and optimum's GPTQConfig.
PACKED_INTEGERS = (
    AUTOROUND
    | GPTQMODEL
    | Keys(
        read=("w_bit", "wbits", "q_group_size"),
        inert=(
            *("model_name_or_path", "model_file_base_name", "tokenizer", "model_seqlen", "pad_token_id", "backend"),
            *("module_name_preceding_first_block", "max_input_length", "cache_block_outputs"),
            *("use_exllama", "exllama_config", "use_cuda_fp16", "disable_exllama"),
        ),
        only={"is_marlin_format": (), "data_type": ("int", "int_sym", "int_asym")},
    )
)
