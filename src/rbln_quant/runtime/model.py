"""transformers' modules for a model, built empty and then given our tensors."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..errors import RblnQuantError, some
from ..families import OPTIONAL_KERNELS
from ..formats.decode import read_passed, tiles
from ..formats.describe import Source
from ..formats.storage import contradiction
from ..output.layout import float_config
from ..quant.linear import FloatLinear, frozen, linear_class
from ..quant.weight import QuantizedWeight
from ..results import FITTED
from .attention import IMPLEMENTATION
from .block import Block
from .experts import Expert, Experts, StoredLinear, gating_of
from .indexer import index_in_chunks
from .weights import StoredWeight, table_reader


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
    return None if parameter is None else frozen(parameter.detach().to("meta"))


def _by_device(function: Callable[..., Any], first: Tensor, *args: Any, **kwargs: Any) -> Any:
    if first.is_cuda:
        return function(first, *args, **kwargs)
    plain = inspect.unwrap(function)
    taken = inspect.signature(plain).parameters
    return plain(first, *args, **{name: value for name, value in kwargs.items() if name in taken})


@cache
def _keep_kernels_off_the_cpu(modelling: str) -> None:
    functions = vars(sys.modules[modelling])
    for name in functions.keys() & OPTIONAL_KERNELS:
        functions[name] = partial(_by_device, functions[name])


def empty_model(source: Source, attention: Any = IMPLEMENTATION, layers: int | None = None) -> Any:
    """The model with its parameters on the meta device. Its buffers are real, since they are computed, not stored."""
    architecture = source.architecture
    settings = copy.deepcopy(float_config(source))
    del settings["model_type"]
    if layers is not None:
        decoder = settings[architecture.config_key] if architecture.config_key else settings
        decoder["num_hidden_layers"] = layers
        decoder |= {key: decoder[key][:layers] for key in ("layer_types", "mlp_layer_types") if decoder.get(key)}
        if decoder.get("per_layer_config"):
            decoder["per_layer_config"] = {k: v for k, v in decoder["per_layer_config"].items() if int(k) < layers}
    auto_class = getattr(transformers, "AutoModel" if architecture.headless else architecture.spec.auto_class)
    try:
        config = transformers.CONFIG_MAPPING[architecture.type_in_transformers].from_dict(settings)
        if key := architecture.spec.config_key:  # towers keep transformers' own attention
            attention = dict.fromkeys(config.sub_configs, "sdpa") | {"": "sdpa", key: attention}
        with nn.modules.module.register_module_parameter_registration_hook(_to_meta):
            model = auto_class.from_config(config, dtype=torch.float32, attn_implementation=attention)
    except Exception as error:  # transformers validates with many exception types
        raise RblnQuantError(
            f"transformers rejects {source.checkpoint.folder.where('config.json')}: {error}. Restore that file."
        ) from error
    for modelling in {type(module).__module__ for module in model.modules()}:
        _keep_kernels_off_the_cpu(modelling)
    return model.eval()


def set_weight(model: nn.Module, name: str, values: Tensor) -> None:
    model.get_submodule(name).weight = frozen(values)


def set_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Parameters or buffers, by their whole names."""
    for name, values in tensors.items():
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        setattr(module, attribute, frozen(values) if isinstance(getattr(module, attribute), nn.Parameter) else values)


def linear_module(block: Block, name: str, *, dynamic: bool = False) -> nn.Module:
    """A projection as it stands: quantized once its codes are in memory, and in float until then."""
    projection, bias = block.projections[name], block.vectors.get(f"{name}.bias")
    if projection.grid and isinstance(projection.weight, QuantizedWeight):
        return linear_class(projection.grid.format)(projection.weight, bias, projection.input_scale, dynamic)
    return FloatLinear(block.floats(name), bias)


def _expert_linear(block: Block, name: str) -> nn.Module:
    """In float until it is fitted, if it is to be."""
    projection = block.projections[name]
    if projection.grid and projection.treatment != FITTED:
        return linear_class(projection.grid.format)(block.codes(name), block.bias(name))
    assert isinstance(projection.weight, StoredWeight)
    return StoredLinear(projection.weight, block.bias(name))


def fill_experts(module: nn.Module, block: Block) -> None:
    """Give a decoder layer its gates, and a way to read its routed experts."""
    spec = block.spec.experts
    if spec is None:
        return
    set_weight(module, spec.router_module, block.floats(spec.router))
    if spec.shared_gate:
        set_weight(module, spec.shared_gate, block.floats(spec.shared_gate))
    gating = gating_of(module.get_submodule(spec.module), spec)

    def read(number: int) -> Expert:
        gate, up, down = (_expert_linear(block, name) for name in spec.routed[number])
        return Expert(gate, up, down, gating)

    gate, _, down = (block.projections[name].weight for name in spec.routed[0])
    input_map = gate.input_map if isinstance(gate, StoredWeight) else None
    output_map = down.output_map if isinstance(down, StoredWeight) else None
    module.set_submodule(
        spec.module, Experts(read, len(spec.routed), gating, input_map=input_map, output_map=output_map)
    )


def fill_block(module: nn.Module, block: Block, *, dynamic: bool = False) -> nn.Module:
    """Give an empty decoder layer the block's linears, norms and KV scales."""
    experts = block.spec.experts
    linears = block.projections.keys() - block.spec.routed - set(experts.gates if experts else ())
    for name in linears:
        module.set_submodule(name, linear_module(block, name, dynamic=dynamic))
    fill_experts(module, block)
    replaced = linears | {experts.module} if experts else linears
    set_tensors(module, {name: v for name, v in block.vectors.items() if name.rpartition(".")[0] not in replaced})
    if (spec := block.spec.attention) and spec.latent and spec.latent.index_keys:
        index_in_chunks(module.get_submodule(spec.module))
    if block.kv_scales and block.spec.attention:
        attention = module.get_submodule(block.spec.attention.module)
        attention.register_buffer("k_scale", torch.tensor(block.kv_scales[0]))
        attention.register_buffer("v_scale", torch.tensor(block.kv_scales[1]))
    return module


def check_outer_tensors(source: Source, model: nn.Module) -> None:
    """A spec knows a tower only by its prefix, so transformers' own model says which tensors it needs."""
    architecture, stored = source.architecture, source.passed_through
    needed = {name: values.shape for name, values in model.state_dict().items() if architecture.passes_through(name)}
    if missing := needed.keys() - stored.keys():
        raise RblnQuantError(
            f"{some(sorted(missing))} missing: transformers and the SDK would fill that with random values. The "
            "checkpoint is incomplete, or its config describes another model: download or export it again."
        )
    if extra := stored.keys() - needed.keys():
        raise RblnQuantError(
            f"{some(sorted(stored[name].name for name in extra))}: no such tensor belongs to the "
            f"{architecture.class_name} that config.json describes. Check that it belongs to these weights, or remove "
            "the tensor if it is not needed."
        )
    for name, shape in needed.items():
        if stored[name].shape != shape and not architecture.is_token_table(name):
            raise contradiction(stored[name], f"the shape {list(shape)}")


def _read(source: Source, name: str, rows: range | None = None) -> Tensor:
    values = read_passed(source, name, rows)
    return values.float() if values.is_floating_point() else values


def fill_outer(model: nn.Module, source: Source, names: Iterable[str], device: torch.device | None = None) -> None:
    for name in names:
        set_tensors(model, {name: _read(source, name).to(device)})


def empty_outer(model: nn.Module, names: Iterable[str], device: torch.device) -> None:
    """Not on the meta device, since some models take their first parameter's device for their own."""
    set_tensors(model, {name: torch.empty(0, device=device) for name in names})


def set_head(model: Any, name: str, weight: Tensor) -> None:
    model.set_submodule(name, FloatLinear(weight, model.get_submodule(name).bias))


@contextmanager
def holding_rows(model: Any, source: Source, name: str, used: Tensor, device: torch.device) -> Iterator[None]:
    """Give an embedding module only the rows for the sorted token ids in `used`."""
    reader = table_reader(source, name) if name in source.tables else None
    parts = []
    for rows in tiles(reader.shape if reader else source.passed_through[f"{name}.weight"].shape):
        wanted = used[(used >= rows.start) & (used < rows.stop)]
        if len(wanted):
            tile = reader.floats(rows) if reader else _read(source, f"{name}.weight", rows)
            parts.append(tile[wanted - rows.start])
    used = used.to(device)

    def to_positions(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        assert torch.isin(inputs[0], used).all(), f"{name} was asked for a row that it does not hold"
        return torch.searchsorted(used, inputs[0].contiguous())

    module = model.get_submodule(name)
    empty, module.weight, module.padding_idx = module.weight, frozen(torch.cat(parts).to(device)), None
    try:
        with module.register_forward_pre_hook(to_positions):
            yield
    finally:
        module.weight = empty
