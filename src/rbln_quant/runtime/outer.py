"""The tensors outside the blocks: towers, projectors, tables and the head."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import RblnQuantError, some
from ..formats.decode import tiles
from ..formats.describe import Source
from ..formats.stored import contradiction
from ..formats.towers import read_passed
from ..quant.linear import FloatLinear, frozen
from .modules import set_tensors
from .weights import table_reader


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
