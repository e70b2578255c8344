"""The output's config.json."""

from typing import Any

from ..errors import RblnQuantError
from ..families import HEAD, Family, layer_prefix
from ..formats.describe import Source
from ..formats.producers import CONFIG_KEYS
from ..formats.producers.rbln import METHOD
from ..scheme import BITS
from .layout import Layout
from .weights import FLOAT

_REMOVED = (*CONFIG_KEYS, "auto_map", "_name_or_path", "_attn_implementation", "attn_implementation")


def model_config(source: Source) -> dict[str, Any]:
    """The float model that the output describes: untied, unfused, and read alike by transformers 4 and 5."""
    architecture = source.architecture
    config = {key: value for key, value in source.checkpoint.config.items() if key not in _REMOVED}
    config |= {"architectures": [architecture.family.architecture], "tie_word_embeddings": False}
    config |= {"num_key_value_heads": architecture.kv_heads} | architecture.unfused_labels()
    dtype = config.get("dtype") or config.get("torch_dtype")
    dtype = dtype if dtype in ("bfloat16", "float16", "float32") else "bfloat16"
    return config | {"dtype": dtype, "torch_dtype": dtype} | _rope(config, architecture.family)


def _rope(config: dict[str, Any], family: Family) -> dict[str, Any]:
    """Both spellings. transformers 4 ignores rope_parameters and would assume a theta of 10000."""
    new = config.get("rope_parameters") or {}
    old = config.get("rope_scaling") or {}
    if not isinstance(new, dict) or not isinstance(old, dict):
        raise RblnQuantError("config.json: rope_parameters and rope_scaling must be JSON objects.")
    by_layer = family.local_rope
    main = dict(new.get("full_attention") or {} if by_layer else new)
    if len({source["rope_theta"] for source in (main, old, config) if source.get("rope_theta")}) > 1:
        raise RblnQuantError(
            "config.json gives two different values of rope_theta, so transformers 4 and 5 would run different "
            "models. Remove the wrong one."
        )
    main = (main if by_layer or not old else {"rope_theta": main.get("rope_theta")}) | old
    main["rope_theta"] = main.get("rope_theta") or config.get("rope_theta") or family.rope_theta
    main["rope_type"] = main.get("rope_type") or main.get("type") or "default"
    scaling = None if main["rope_type"] == "default" else {k: v for k, v in main.items() if k != "rope_theta"}
    both = {"rope_theta": main["rope_theta"], "rope_scaling": scaling, "rope_parameters": main}
    if by_layer:
        local = {"rope_type": "default", "rope_theta": config.get("rope_local_base_freq", 1e4)}
        local |= new.get("sliding_attention") or {}
        both["rope_parameters"] = {"full_attention": main, "sliding_attention": local}
        both["rope_local_base_freq"] = local["rope_theta"]
    return both


def output_config(layout: Layout) -> dict[str, Any]:
    plan = layout.plan
    config = model_config(plan.source)
    if plan.sdk.legacy:
        settings = {"quant_method": METHOD, **plan.scheme.to_dict()}
        return config | {"dtype": "float32", "torch_dtype": "float32", "quantization_config": settings}

    ignored = [HEAD, *(name for name, how in plan.treatments.items() if how == FLOAT)]
    ignored += [layer_prefix(i) + name for i, layer in enumerate(plan.source.layers) for name in layer.routers]
    if layout.native_fp8:
        settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": plan.grid.block_size}
        settings |= {"ignored_layers": ignored, "modules_to_not_convert": ignored}
        return config | {"quantization_config": settings}
    return config | {"quantization_config": _compressed_tensors(layout, ignored)}


def _arguments(dtype: str, strategy: str, dynamic: bool = False, **more: Any) -> dict[str, Any]:
    kind = "float" if dtype == "fp8" else "int"
    return {"num_bits": BITS[dtype], "type": kind, "symmetric": True, "strategy": strategy, "dynamic": dynamic, **more}


def _compressed_tensors(layout: Layout, ignored: list[str]) -> dict[str, Any]:
    scheme, grid = layout.plan.scheme, layout.plan.grid
    weights, inputs = _arguments(grid.dtype, "channel"), None
    if grid.block_size and grid.dtype == "fp8":
        weights = _arguments("fp8", "block", block_structure=list(grid.block_size))
        inputs = _arguments(
            "fp8", "group", True, group_size=grid.block_size[1]
        )  # how vLLM recognises its block kernels
    elif grid.block_size:
        weights = _arguments(grid.dtype, "group", group_size=grid.block_size[1])
    if scheme.activations != "fp16":
        inputs = _arguments(scheme.activations, "token" if scheme.dynamic else "tensor", scheme.dynamic)
    kind = "pack-quantized" if layout.packed else "float-quantized" if grid.dtype == "fp8" else "int-quantized"
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs, "format": kind}
    return {
        "quant_method": "compressed-tensors",
        "format": kind,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignored,
        "kv_cache_scheme": _arguments("fp8", "tensor") if scheme.kv_caches == "fp8" else None,
    }
