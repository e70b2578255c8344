"""One module per producer, and the choice between them."""

from dataclasses import replace
from typing import Any

from ...errors import RblnQuantError
from ..checkpoint import Checkpoint
from ..header import FLOAT_DTYPES, FP8_DTYPES
from ..storage import WEIGHT_SCALES
from .autoround import AutoRound
from .awq import Awq
from .base import Producer
from .compressed_tensors import CompressedTensors
from .fp8 import Fbgemm, Fp8
from .gptq import Gptq
from .modelopt import ModelOpt
from .mxfp4 import Mxfp4
from .quark import Quark
from .rbln import Rbln

# Quark comes before Fp8, whose quant_method it sometimes borrows.
PRODUCERS: tuple[type[Producer], ...] = (
    ModelOpt,
    Quark,
    CompressedTensors,
    Fp8,
    Fbgemm,
    Gptq,
    Awq,
    AutoRound,
    Mxfp4,
    Rbln,
)
SETTINGS_FILES = tuple(dict.fromkeys(file for producer in PRODUCERS for file in producer.settings_files))
CONFIG_KEYS = ("quantization_config", "compression_config")


def _kv_spellings() -> dict[str, str]:
    """The names of KV scales below an attention module, and whether each is for "k", "v" or "kv"."""
    spellings: dict[str, str] = {}
    for cached in ("k", "v", "kv"):
        owners = ["", "attn.", "qkv_proj."]
        if cached != "kv":
            owners.append(f"{cached}_proj.")
        spellings |= {f"{owner}{cached}_{name}": cached for owner in owners for name in ("scale", "scales")}
    for producer in PRODUCERS:
        spellings |= producer.kv_spellings
    return spellings


KV_SPELLINGS = _kv_spellings()


class Unlabelled(CompressedTensors):
    """Scales without a quantization config: each tensor must speak for itself."""

    name = "unlabelled"


class Unquantized(CompressedTensors):
    format = "float"
    name = "float"


def declared_settings(config: dict[str, Any]) -> list[Any]:
    """The quantization configs, first the one that counts. As in transformers, the decoder's config may hold it."""
    places = [config, config.get("text_config")]
    return [place[key] for place in places if isinstance(place, dict) for key in CONFIG_KEYS if place.get(key)]


def without_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The config with no quantization config, at any depth."""
    kept = {key: value for key, value in config.items() if key not in CONFIG_KEYS}
    return {key: without_settings(value) if isinstance(value, dict) else value for key, value in kept.items()}


def detect(checkpoint: Checkpoint) -> Producer:
    """The producer that the configs name or, failing that, the one that the tensors give away."""
    settings, *others = declared_settings(checkpoint.config) or [{}]
    if not isinstance(settings, dict):
        raise RblnQuantError("config.json: quantization_config must be a JSON object. Restore the model's own config.")
    for producer in PRODUCERS:
        if found := producer.from_config(settings, checkpoint):
            found.notes()  # refuses settings that could change what the tensors mean
            if any(other != settings for other in others):
                remark = "config.json has quantization configs that differ. As in transformers, the outermost is read."
                return replace(found, remarks=(*found.remarks, remark))
            return found
    if settings:
        known = ", ".join(producer.methods[0] for producer in PRODUCERS)
        keeping = f", with --adapter {checkpoint.adapter.folder.name}" if checkpoint.adapter else ""
        raise RblnQuantError(
            f"config.json has quant_method {settings.get('quant_method')!r}, which cannot be read. Known: {known}. "
            f"Run `rbln-quant quantize` on the float model instead{keeping}."
        )
    for producer in PRODUCERS:
        if any(producer.claims(name) for name in checkpoint.tensors):
            return producer({})
    quantized = any(
        name.rpartition(".")[2] in (*WEIGHT_SCALES[:3], "qweight", "weight_packed")
        or tensor.dtype in FP8_DTYPES
        or (name.endswith(".weight") and tensor.dtype not in FLOAT_DTYPES)
        for name, tensor in checkpoint.tensors.items()
    )
    return Unlabelled({}) if quantized else Unquantized({})
