"""Run transformers' own decoder layers one at a time, with no more than a layer's weights in memory."""

import copy
from functools import lru_cache
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..errors import RblnQuantError
from ..families import ATTENTION, EMBEDDING, FINAL_NORM, HEAD
from ..formats.decode import tiles
from ..formats.describe import Source
from ..formats.reader import read_floats
from ..planning.config import model_config
from ..planning.weights import FITTED, FLOAT
from ..quant.linear import LINEARS, FloatLinear, frozen
from .attention import IMPLEMENTATION
from .block import Layer, read_table


def empty_model(source: Source, attention: str = IMPLEMENTATION, layers: int | None = None) -> Any:
    """transformers' model for a source, with its parameters on the meta device and its computed buffers real."""
    if source.architecture.family.experts:
        raise RblnQuantError(f"{source.checkpoint.folder.name} has experts, which cannot be loaded or simulated here.")
    settings = copy.deepcopy(model_config(source))
    if layers is not None:
        settings["num_hidden_layers"] = layers
        settings |= {"layer_types": settings["layer_types"][:layers]} if settings.get("layer_types") else {}
    try:
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation=attention
            )
    except Exception as error:  # transformers validates with many exception types
        raise RblnQuantError(
            f"transformers rejects {source.checkpoint.folder.where('config.json')}: {error}. Restore that file."
        ) from error
    body = model.model
    body.rotary_emb = type(body.rotary_emb)(config)
    if hasattr(body.embed_tokens, "embed_scale"):
        body.embed_tokens.embed_scale = torch.tensor(body.embed_tokens.scalar_embed_scale)
    return model.eval().requires_grad_(False)


def linear_module(layer: Layer, name: str, dynamic: bool) -> nn.Module:
    """A projection as it stands: in float if it stays so, or has yet to be fitted."""
    projection, bias = layer.projections[name], layer.vectors.get(f"{name}.bias")
    if projection.grid and (projection.held or projection.treatment not in (FLOAT, FITTED)):
        return LINEARS[projection.grid.dtype](projection.hold(), bias, projection.input_scale, dynamic)
    return FloatLinear(projection.floats(), bias)


def fill_layer(module: nn.Module, layer: Layer, dynamic: bool = False) -> nn.Module:
    """Give an empty decoder layer its tensors: quantized linears and KV scales where the layer has them."""
    for name in layer.projections:
        module.set_submodule(name, linear_module(layer, name, dynamic))
    for name, vector in layer.vectors.items():
        if name.endswith(".weight"):
            module.get_submodule(name.removesuffix(".weight")).weight = frozen(vector)
    for name, scale in zip(("k_scale", "v_scale"), layer.kv_scales or (), strict=False):
        module.get_submodule(ATTENTION).register_buffer(name, torch.tensor(scale))
    return module


def final_norm(source: Source) -> Tensor:
    return read_floats(source.checkpoint.folder.path, source.vectors[f"{FINAL_NORM}.weight"])


class _Recorder(nn.Module):
    """Stands in for a decoder layer and keeps the arguments that were meant for it."""

    def forward(self, hidden: Tensor, **arguments: Any) -> Tensor:
        self.arguments = arguments
        return hidden


class Runner:
    """Sequences in a batch have equal lengths, so there is never any padding."""

    def __init__(self, source: Source, device: torch.device, attention: str = IMPLEMENTATION) -> None:
        self.source, self.device = source, device
        self._model = empty_model(source, attention)
        body = self._model.model
        self._empty_layers, self._norm = list(body.layers), body.norm
        body.layers, body.norm = nn.ModuleList(_Recorder() for _ in body.layers), nn.Identity()
        body.rotary_emb.to(device)
        self._recorded = lru_cache(maxsize=64)(self._record)

    def _record(self, length: int) -> list[dict[str, Any]]:
        body = self._model.model
        body(inputs_embeds=torch.zeros(1, length, 1, device=self.device), use_cache=False)
        return [recorder.arguments for recorder in body.layers]

    def arguments(self, index: int, hidden: Tensor) -> dict[str, Any]:
        """That layer's own mask and positions, which differ between layers in some families."""
        return self._recorded(hidden.shape[1])[index]

    def build(self, layer: Layer, dynamic: bool = False) -> nn.Module:
        empty = self._empty_layers[layer.index]
        shared = {id(self._model.config): self._model.config}
        return fill_layer(copy.deepcopy(empty, shared), layer, dynamic).to(self.device)

    def run(self, module: nn.Module, index: int, hidden: Tensor) -> Tensor:
        return module(hidden, **self.arguments(index, hidden))

    def embedder(self, batches: list[Tensor]) -> Any:
        """A function from these batches of token ids to hidden states. It holds only the rows that they use."""
        table, used = read_table(self.source, EMBEDDING), torch.cat([ids.flatten() for ids in batches]).unique()
        wanted = ((rows, used[(used >= rows.start) & (used < rows.stop)]) for rows in tiles(table.shape))
        module = copy.deepcopy(self._model.model.embed_tokens)
        module.weight = frozen(torch.cat([table.floats(rows)[ids - rows.start] for rows, ids in wanted if len(ids)]))
        module.padding_idx = None
        return lambda ids: module(torch.searchsorted(used, ids.contiguous())).to(self.device)

    def head(self) -> "Head":
        self._norm.weight = frozen(final_norm(self.source))
        cap = getattr(self._model.config, "final_logit_softcapping", None)
        return Head(self._norm, FloatLinear(read_table(self.source, HEAD).floats()), cap).to(self.device)


class Head(nn.Module):
    """From the last layer's hidden states to logits."""

    def __init__(self, norm: nn.Module, linear: nn.Module, cap: float | None) -> None:
        super().__init__()
        self.norm, self.linear, self.cap = norm, linear, cap

    def forward(self, hidden: Tensor) -> Tensor:
        logits = self.linear(self.norm(hidden))
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits
