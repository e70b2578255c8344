"""A model run as the compiled one is: prefill in padded chunks, decode in batches, all through a paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ..errors import RblnQuantError
from ..quant.linear import QuantizedLinear
from ..runtime.loading import Runnable
from .sdk.operators import paged_name, register
from .sdk.stand_in import lazy_zeros

_IMPLEMENTATION = "rbln_quant_paged"


@dataclass(frozen=True)
class _Step:
    """One call of the model. The operators do all the masking, windows included, so transformers makes no mask."""

    simulator: "Simulator"
    phase: str
    slots: list[int]
    starts: Tensor  # [B, 1]; tokens already cached
    valid: int  # new tokens that are not padding


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, _: None, *, step: _Step, scaling: float, **__: Any
) -> Any:
    grouped = q.unflatten(1, (k.shape[1], -1))
    output = step.simulator.attend(step, module, grouped.cpu(), k[:, :, None].cpu(), v[:, :, None].cpu(), scaling)
    return output.flatten(1, 2).transpose(1, 2).to(q.device), None


AttentionInterface.register(_IMPLEMENTATION, _attention)


class Simulator:
    """`batch` sequences of up to `length` positions. A `partition` selects the flash operators."""

    def __init__(
        self,
        runnable: Runnable,
        *,
        length: int,
        chunk: int,
        batch: int = 1,
        partition: int | None = None,
        masked: bool = False,
        device: torch.device | None = None,
    ) -> None:
        architecture = runnable.source.architecture
        self.model = runnable.load(attention=_IMPLEMENTATION).to(device)
        self.headless = architecture.headless  # then the last hidden states take the place of logits
        self._length = length
        self._chunk = chunk
        self._partition = partition
        self._masked = masked
        self._operators = register()
        self._fp8 = runnable.kv_cache == "fp8"
        self._cached = [0] * batch
        size = partition or length
        self._tables = torch.arange(batch * (length // size), dtype=torch.int16).view(-1, batch).T
        dtype = torch.float8_e4m3fn if self._fp8 else torch.float32
        self._caches: dict[int, tuple[Tensor, Tensor, int | None]] = {}  # by block: keys, values and the window
        for index, block in enumerate(architecture.blocks):
            if attention := block.attention:
                pages = batch if attention.window else self._tables.numel()
                shape = (pages, attention.kv_heads, 1, attention.window or size, attention.head_dim)
                self._caches[index] = (lazy_zeros(shape, dtype), lazy_zeros(shape, dtype), attention.window)

    def round_inputs(self, on: bool) -> None:
        for module in self.model.modules():
            if isinstance(module, QuantizedLinear):
                module.rounds_input = on

    def attend(self, step: _Step, module: Any, q: Tensor, k: Tensor, v: Tensor, scaling: float) -> Tensor:
        kcache, vcache, window = self._caches[module.layer_idx]
        prefill = step.phase == "prefill"
        tables = torch.tensor(step.slots, dtype=torch.int16)[:, None] if window else self._tables[step.slots]
        arguments = {"q": q, "k": k, "v": v, "kcache": kcache, "vcache": vcache, "scale": torch.tensor(scaling)}
        arguments |= {"block_table": tables[0] if prefill else tables}
        more: dict[str, Any] = {"block_size": kcache.shape[-2]}
        if prefill and (window or not self._masked):
            more["is_bidirectional"] = False
        if window:
            held = step.starts.clamp(max=window)
            operator = getattr(self._operators, f"paged_sliding_window_attn_{step.phase}")
            return operator(**arguments, **more, cache_seq_len=held, cache_offset=held + step.valid)
        if self._masked:
            positions = step.starts + torch.arange(q.shape[-2])
            more["mask"] = (torch.arange(self._length) <= positions[:, None, None, :, None]).float()
        if self._partition:
            more["partition"] = self._partition
        if self._fp8:
            more |= {"k_scale": module.k_scale.cpu(), "v_scale": module.v_scale.cpu()}
        name = paged_name(bool(self._partition), not self._masked, step.phase, self._fp8)
        return getattr(self._operators, name)(**arguments, **more, seq=step.starts)

    @torch.no_grad()
    def _run(self, phase: str, slots: list[int], *, ids: Tensor, valid: int, keep: Tensor) -> Tensor:
        starts = torch.tensor([[self._cached[slot]] for slot in slots], dtype=torch.int32)
        if int(starts.max()) + ids.shape[1] > self._length:
            raise RblnQuantError(f"The sequence is longer than the simulated cache's {self._length} positions.")
        device, step = self.model.device, _Step(self, phase=phase, slots=slots, starts=starts, valid=valid)
        positions = (starts + torch.arange(ids.shape[1]).clamp(max=valid - 1)).to(device)
        arguments = {"position_ids": positions, "use_cache": False, "step": step}
        if self.headless:
            output = self.model(ids.to(device), **arguments).last_hidden_state[:, keep]
        else:
            output = self.model(ids.to(device), **arguments, logits_to_keep=keep).logits
        for slot in slots:
            self._cached[slot] += valid
        return output.cpu()

    def prefill(self, ids: Sequence[int], slot: int = 0, every_position: bool = False) -> Tensor:
        """Start a sequence. Returns logits [positions, vocabulary]: the last position's, or all."""
        self._cached[slot], logits = 0, []
        for start in range(0, len(ids), self._chunk):
            part = list(ids[start : start + self._chunk])
            padded = torch.tensor([part + [0] * (self._chunk - len(part))])
            keep = torch.arange(0 if every_position else len(part) - 1, len(part))
            logits.append(self._run("prefill", [slot], ids=padded, valid=len(part), keep=keep)[0])
        return torch.cat(logits) if every_position else logits[-1]

    def decode(self, tokens: Sequence[int]) -> Tensor:
        """Add one token to every sequence. Returns logits [batch, vocabulary]."""
        slots, ids = list(range(len(tokens))), torch.tensor(tokens)[:, None]
        return self._run("decode", slots, ids=ids, valid=1, keep=torch.arange(1))[:, 0]
