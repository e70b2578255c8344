"""A model run as the compiled one is: prefill in padded chunks, decode in batches, all through a paged cache.

transformers' own model does everything around the blocks, for the whole prompt at once. Each block then takes its
arguments a chunk at a time. A block has a cache of its own, so this equals taking each chunk through all the blocks.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.masking_utils import sdpa_mask

from ..errors import RblnQuantError
from ..quant.linear import QuantizedLinear
from ..runtime.attention import allowed_keys, check_arguments
from ..runtime.device import float32_arithmetic
from ..runtime.loading import ModelLoader
from ..sdk.operators import paged_name, register
from ..sdk.stand_in import lazy_zeros


@dataclass(frozen=True)
class Chunk:
    start: int
    valid: int  # tokens that are not padding
    width: int  # with the padding
    bidirectional: bool = False

    def cut(self, value: Any) -> Any:
        """This chunk of a block's argument, padded with its last token: features [..., T, D], or positions [..., T]."""
        if isinstance(value, tuple):
            return tuple(self.cut(part) for part in value)
        if not isinstance(value, Tensor):
            return value
        tokens = self.start + torch.arange(self.width, device=value.device).clamp(max=self.valid - 1)
        return value.index_select(-2 if value.is_floating_point() or value.is_complex() else -1, tokens)


def bidirectional_spans(mask: Tensor, window: int | None) -> list[range]:
    """From transformers' mask [queries, keys], which must be one that the operators can apply."""
    at = torch.arange(len(mask), device=mask.device)
    last_seen = len(mask) - 1 - mask.flip(1).byte().argmax(1)
    spans: list[range] = []
    reach = at.clone()
    for token, last in enumerate(last_seen.tolist()):
        if last > token and not (spans and token in spans[-1]):
            spans.append(range(token, last + 1))
            reach[token : last + 1] = last
    applied = at <= reach[:, None]
    if window:
        applied &= at > at[:, None] - window
    if not torch.equal(applied, mask):
        raise RblnQuantError(
            "The NPU's attention cannot mask this prompt as transformers does, as when a prefix that sees itself "
            "whole is longer than the sliding window. Use a shorter prompt, or fewer images."
        )
    return spans


def plan_chunks(tokens: int, spans: list[range], *, size: int, room: int) -> list[Chunk]:
    """Chunks are padded to a multiple of `size`, as far as the cache's `room` allows."""
    parts, done = [], 0
    for span in [*spans, range(tokens, tokens)]:
        parts += [(start, min(size, span.start - start), False) for start in range(done, span.start, size)]
        if span:
            parts.append((span.start, len(span), True))
        done = span.stop
    return [
        Chunk(start, valid, width=min(math.ceil(valid / size) * size, room - start), bidirectional=bidirectional)
        for start, valid, bidirectional in parts
    ]


_IMPLEMENTATION = "rbln_quant_paged"

_Forward = Callable[..., Tensor]


@dataclass(frozen=True)
class _Step:
    """One call of a block. The operators do all the masking, windows included."""

    simulator: "Simulator"
    phase: str
    slots: list[int]
    starts: Tensor  # [B, 1]; tokens already cached
    valid: int  # new tokens that are not padding
    bidirectional: bool


@dataclass(frozen=True)
class _IndexerCache:
    """Takes the place of transformers' cache in a block with an indexer, and holds only the indexer's keys."""

    keys: Tensor  # [slots, positions, channels]
    step: _Step

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        return keys, values

    def causal_mask(self, queries: int) -> Tensor:
        """[B, 1, queries, keys], to be added to the indexer's scores."""
        positions = self.step.starts + torch.arange(queries)
        future = torch.arange(int(positions.max()) + 1) > positions[:, None, :, None]
        return torch.zeros(future.shape).masked_fill(future, -torch.inf)

    def update_indexer(self, keys: Tensor, *_: object) -> Tensor:
        starts, length = self.step.starts[:, 0].tolist(), keys.shape[1]
        for slot, start, new in zip(self.step.slots, starts, keys, strict=True):
            self.keys[slot, start : start + length] = new.cpu()
        return self.keys[self.step.slots, : max(starts) + length].to(keys.device)


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, _: None, *, step: _Step, scaling: float, **others: Any
) -> Any:
    check_arguments(module, others)
    grouped = q.unflatten(1, (k.shape[1], -1))
    extras = {name: others[name].cpu() for name in ("s_aux", "indices") if others.get(name) is not None}
    k, v = k[:, :, None].cpu(), v[:, :, None].cpu()
    output = step.simulator.attend(step, module, grouped.cpu(), k, v, scaling, **extras)
    return output.flatten(1, 2).transpose(1, 2).to(q.device), None


def _cache_argument(kwargs: Mapping[str, Any]) -> str:
    """transformers has renamed it."""
    return "cache" if "cache" in kwargs else "past_key_values"


def _mask_unless_causal(**settings: Any) -> Tensor | None:
    return None if settings.get("allow_is_causal_skip", True) else sdpa_mask(**settings)


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask_unless_causal)


class Simulator:
    """`batch` sequences of up to `length` positions. A `partition` selects the flash operators."""

    def __init__(
        self,
        runnable: ModelLoader,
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
        self._architecture = architecture
        self._decoder = self.model.get_submodule(architecture.names.decoder)
        self._length = length
        self._chunk = chunk
        self._partition = partition
        self._masked = masked
        self._operators = register()
        self._fp8 = runnable.quantizes_cache
        self._cached = [0] * batch
        self._next_position = [0] * batch  # an image may take fewer positions than tokens
        self._states: dict[int, DynamicCache] = {}  # by slot, for the blocks that are recurrent
        size = partition or length
        self._tables = torch.arange(batch * (length // size), dtype=torch.int16).view(-1, batch).T
        dtype = torch.float8_e4m3fn if self._fp8 else torch.float32
        self._caches: dict[int, tuple[Tensor, Tensor, int | None]] = {}  # by block: keys, values and the window
        self._index_keys: dict[int, Tensor] = {}
        for index, block in enumerate(architecture.blocks[: architecture.layers]):
            if attention := block.attention:
                pages = batch if attention.window else self._tables.numel()
                shape, latent = (pages, attention.kv_heads, 1, attention.window or size), attention.latent
                widths = (attention.head_dim, latent.value_dim if latent else attention.head_dim)
                keys, values = (lazy_zeros((*shape, width), dtype) for width in widths)
                self._caches[index] = (keys, values, attention.window)
                if latent and latent.index_keys:
                    self._index_keys[index] = lazy_zeros((batch, length, latent.index_keys), torch.float32)

    def round_inputs(self, on: bool) -> None:
        for module in self.model.modules():
            if isinstance(module, QuantizedLinear):
                module.rounds_input = on

    def attend(
        self,
        step: _Step,
        module: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scaling: float,
        *,
        s_aux: Tensor | None = None,
        indices: Tensor | None = None,
    ) -> Tensor:
        """Latent attention is run on every head's own keys and values, which gives what the NPU's shared ones do."""
        masked = self._masked or indices is not None
        kcache, vcache, window = self._caches[module.layer_idx]
        prefill = step.phase == "prefill"
        tables = torch.tensor(step.slots, dtype=torch.int16)[:, None] if window else self._tables[step.slots]
        arguments = {"q": q, "k": k, "v": v, "kcache": kcache, "vcache": vcache, "scale": torch.tensor(scaling)}
        arguments |= {"block_table": tables[0] if prefill else tables}
        more: dict[str, Any] = {"block_size": kcache.shape[-2]}
        if s_aux is not None:
            more["s_aux"] = s_aux
        if prefill and (window or not masked):
            more["is_bidirectional"] = step.bidirectional
        if window:
            held = step.starts.clamp(max=window)
            operator = getattr(self._operators, f"paged_sliding_window_attn_{step.phase}")
            return operator(**arguments, **more, cache_seq_len=held, cache_offset=held + step.valid)
        if masked:
            positions = step.starts + torch.arange(q.shape[-2])
            if step.bidirectional:
                positions = (step.starts + step.valid - 1).expand_as(positions)
            more["mask"] = (torch.arange(self._length) <= positions[:, None, None, :, None]).float()
            if indices is not None:
                more["mask"] *= allowed_keys(indices, self._length)[:, None]
        elif step.bidirectional:  # hides the padding
            more["mask"] = (torch.arange(self._length) < step.starts + step.valid).float()
        if self._partition:
            more["partition"] = self._partition
        if self._fp8:
            more |= {"k_scale": module.k_scale.cpu(), "v_scale": module.v_scale.cpu()}
        name = paged_name(bool(self._partition), not masked, step.phase, self._fp8)
        return getattr(self._operators, name)(**arguments, **more, seq=step.starts)

    def _chunks(self, phase: str, tokens: int, mask: Tensor | None, window: int | None) -> list[Chunk]:
        if phase == "decode":
            return [Chunk(0, valid=1, width=1)]
        spans = [] if mask is None else bidirectional_spans(mask[0, 0], window)
        return plan_chunks(tokens, spans, size=self._chunk, room=self._length)

    def _attention_block(
        self, forward: _Forward, index: int, phase: str, slots: list[int], /, *args: Any, **kwargs: Any
    ) -> Tensor:
        cached = torch.tensor([[self._cached[slot]] for slot in slots], dtype=torch.int32)
        outputs, window = [], self._caches[index][2]
        for chunk in self._chunks(phase, args[0].shape[1], kwargs.pop("attention_mask"), window):
            starts = cached + chunk.start
            step = _Step(self, phase, slots, starts=starts, valid=chunk.valid, bidirectional=chunk.bidirectional)
            named = {name: chunk.cut(value) for name, value in kwargs.items()}
            mask = None
            if index in self._index_keys:
                named[_cache_argument(kwargs)] = cache = _IndexerCache(self._index_keys[index], step)
                mask = cache.causal_mask(chunk.width).to(args[0].device)
            outputs.append(forward(*chunk.cut(args), **named, attention_mask=mask, step=step)[:, : chunk.valid])
        return torch.cat(outputs, 1)

    def _recurrent_block(self, forward: _Forward, slots: list[int], hidden: Tensor, /, **kwargs: Any) -> Tensor:
        """It reads no positions, and padding must not reach its state."""
        outputs = []
        for slot, row in zip(slots, hidden.split(1), strict=True):
            if slot not in self._states:
                self._states[slot] = DynamicCache(config=self._decoder.config)
            named = kwargs | {"attention_mask": None, _cache_argument(kwargs): self._states[slot]}
            outputs.append(torch.cat([forward(part, **named) for part in row.split(self._chunk, 1)], 1))
        return torch.cat(outputs)

    @contextmanager
    def _in_chunks(self, phase: str, slots: list[int]) -> Iterator[None]:
        modules = self.model.get_submodule(self._architecture.names.blocks)
        for index, module in enumerate(modules):
            if index in self._caches:
                module.forward = partial(self._attention_block, module.forward, index, phase, slots)
            else:
                module.forward = partial(self._recurrent_block, module.forward, slots)
        try:
            yield
        finally:
            for module in modules:
                del module.forward

    @float32_arithmetic()
    def _run(self, phase: str, slots: list[int], inputs: Mapping[str, Tensor], *, keep: int) -> Tensor:
        """The outputs at the last `keep` positions."""
        tokens = inputs["input_ids"].shape[1]
        if max(self._cached[slot] for slot in slots) + tokens > self._length:
            raise RblnQuantError(f"The sequence is longer than the simulated cache's {self._length} positions.")
        inputs = {name: values.to(self.model.device) for name, values in inputs.items()}
        with self._in_chunks(phase, slots):
            if self.headless:
                output = self.model(**inputs, use_cache=False).last_hidden_state[:, -keep:]
            else:
                output = self.model(**inputs, use_cache=False, logits_to_keep=keep).logits
        for slot in slots:
            self._cached[slot] += tokens
        return output.cpu()

    def prefill(
        self,
        ids: Sequence[int],
        slot: int = 0,
        every_position: bool = False,
        image: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """Start a sequence. Returns logits [positions, vocabulary]: the last position's, or all.

        `image` is whatever else the model's processor gives for this one sequence.
        """

        def note_positions(_: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
            positions = kwargs.get("position_ids")
            self._next_position[slot] = len(ids) if positions is None else int(positions[..., -1].max()) + 1

        self._cached[slot] = 0
        self._states.pop(slot, None)
        inputs = {**(image or {}), "input_ids": torch.tensor([list(ids)])}
        inputs.pop("attention_mask", None)  # one sequence has no padding
        with self._decoder.register_forward_pre_hook(note_positions, with_kwargs=True):
            return self._run("prefill", [slot], inputs, keep=len(ids) if every_position else 1)[0]

    def decode(self, tokens: Sequence[int]) -> Tensor:
        """Add one token to every sequence. Returns logits [batch, vocabulary]."""
        slots = list(range(len(tokens)))
        positions = torch.tensor([[self._next_position[slot]] for slot in slots])
        inputs = {"input_ids": torch.tensor(tokens)[:, None], "position_ids": positions}
        logits = self._run("decode", slots, inputs, keep=1)[:, 0]
        for slot in slots:
            self._next_position[slot] += 1
        return logits
