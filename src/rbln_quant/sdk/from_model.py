"""Build a quantized model from the vendor's own layers, for a class whose `from_pretrained` would load it wrongly."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from optimum.rbln.transformers.models.decoderonly.decoderonly_architecture import AttentionOp, SlidingWindowAttentionOp
from optimum.rbln.transformers.utils.qlinear import QFloatLinear, QIntLinear
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.initialization import no_init_weights

_LAYER_TENSORS = ("weight", "bias", "weight_scale", "input_scale")
_CACHE_SCALES = ("k_scale", "v_scale")
_TAG_WIDTH = 2

Layer = dict[str, Tensor]  # a quantized linear's tensors, by their last names


def _frozen(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=False)


def _read(folder: Path) -> dict[str, Tensor]:
    """Codes stay mapped from their files. Floats become float32, as the compiler takes no other beside codes."""
    tensors = {}
    for file in sorted(folder.glob("*.safetensors")):  # `compile` has refused a folder with any other than its shards
        for name, values in load_file(folder / file).items():
            tensors[name] = values.float() if values.is_floating_point() and values.element_size() > 1 else values
    return tensors


def _vendor_layer(layer: Layer, dynamic: bool) -> nn.Module:
    parameters = {name: _frozen(values) for name, values in layer.items()}
    kind = QIntLinear if layer["weight"].dtype == torch.int8 else QFloatLinear
    module = kind(**parameters, dynamic=dynamic)
    module.out_features, module.in_features = layer["weight"].shape  # some wrappers read these
    return module


def _tags(number: int, layer: Layer) -> nn.Linear:
    """Takes a layer's place while a wrapper splits it. Each row holds the layer's number and its own."""
    rows = torch.arange(len(layer["weight"]), dtype=torch.float32)
    module = nn.Linear(_TAG_WIDTH, len(rows), bias=False)
    module.weight = _frozen(torch.stack([torch.full_like(rows, number), rows], 1))
    return module


def _replace_tags(wrapped: nn.Module, layers: list[Layer], dynamic: bool) -> None:
    """Give each part of a split layer the codes and scales of the rows that the wrapper put in it."""
    placed: list[list[int]] = [[] for _ in layers]
    for name, module in list(wrapped.named_modules()):
        if isinstance(module, nn.Linear) and module.in_features == _TAG_WIDTH:
            number, rows = int(module.weight[0, 0]), module.weight[:, 1].long()
            part = {key: values if key == "input_scale" else values[rows] for key, values in layers[number].items()}
            wrapped.set_submodule(name, _vendor_layer(part, dynamic))
            placed[number] += rows.tolist()
    if any(sorted(rows) != list(range(len(layer["weight"]))) for rows, layer in zip(placed, layers, strict=True)):
        raise ValueError("this release's wrapper does not split fused layers by rows, as 0.12.0 does")


def keep_full_layers_causal() -> None:
    """The vendor's image phase lets every layer see a whole image. After this, only sliding layers enter it."""

    def set_phase(operator: nn.Module, phase: str) -> None:
        is_causal = phase == "image_prefill" and not isinstance(operator, SlidingWindowAttentionOp)
        vars(operator)["phase"] = "prefill" if is_causal else phase

    AttentionOp.phase = property(lambda operator: vars(operator)["phase"], set_phase)


def load(
    checkpoint: str, architecture: str, *, dynamic: bool, split: list[str], guard: str
) -> tuple[Any, Callable[[nn.Module], None]]:
    """The model, and what must be done to the vendor's wrapper of it. Every tensor must have a place, and the reverse.

    `split` holds the endings of the linears that the wrapper splits, and `guard` is a key to take out of the config.
    """
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    for settings in (config, config.get_text_config()):
        vars(settings).pop(guard, None)
    saved_dtype = config.dtype
    with no_init_weights():  # so the float weights are never touched, and take no memory
        model = getattr(transformers, architecture)._from_config(config, dtype=torch.float32)
    config.dtype = saved_dtype

    tensors, held_back = _read(Path(checkpoint)), list[Layer]()
    for name in [key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")]:
        layer = {key: tensors.pop(f"{name}.{key}") for key in _LAYER_TENSORS if f"{name}.{key}" in tensors}
        old = model.get_submodule(name)
        if old.weight.shape != layer["weight"].shape or (old.bias is not None) != ("bias" in layer):
            raise ValueError(f"the shape or the bias of {name} is not what the SDK's transformers expects")
        if name.endswith(tuple(split)):
            new: nn.Module = _tags(len(held_back), layer)
            held_back.append(layer)
        else:
            new = _vendor_layer(layer, dynamic)
        model.set_submodule(name, new)
        tensors |= new.state_dict(prefix=f"{name}.")
    for key in tensors:
        owner, _, last = key.rpartition(".")
        if last in _CACHE_SCALES:
            tensors[key] = tensors[key].reshape(())
            model.get_submodule(owner).register_parameter(last, _frozen(tensors[key]))

    missing, extra = model.requires_grad_(False).load_state_dict(tensors, strict=False, assign=True)
    unused = model._keys_to_ignore_on_load_unexpected or ()
    extra = [key for key in extra if not any(re.search(pattern, key) for pattern in unused)]
    if missing or extra:
        raise ValueError(f"the SDK's transformers misses the tensors {missing[:5]} and has no place for {extra[:5]}")
    return model.eval(), lambda wrapped: _replace_tags(wrapped, held_back, dynamic)
