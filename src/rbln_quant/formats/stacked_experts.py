"""Experts that are stored in stacks: [experts, gate and up rows, hidden] and [experts, hidden, width].

Each expert's part of a stack is contiguous, so it is described as a tensor of its own and read like any other.
"""

from dataclasses import dataclass, replace

from ..errors import RblnQuantError
from ..families import Shape
from .header import TensorInfo
from .stored import Module, Storage, contradiction

Pool = dict[str, TensorInfo]


@dataclass(frozen=True)
class Stack:
    """One stacked matrix, with its scales if it has any."""

    name: str
    fields: Pool  # by the names that a linear would give them: weight, weight_scale and so on
    shape: Shape  # of one expert's part, as stored
    transposed: bool

    def part(self, expert: int) -> tuple[Module, Pool]:
        """One expert's tensors as a linear's, and the pool from which they are taken."""
        pool = {}
        for field, tensor in self.fields.items():
            offset = tensor.offset + expert * tensor.size // tensor.shape[0]
            pool[f"{self.name}.{field}"] = replace(tensor, shape=tensor.shape[1:], offset=offset)
        return Module(self.name, self.shape, pool), pool

    def upright(self, storage: Storage) -> Storage:
        """A part's storage as that of an [out, in] matrix."""
        if not self.transposed:
            return storage
        if storage.codes.packed_along or storage.zero or storage.group_index:
            raise RblnQuantError(
                f"{self.fields['weight']} is a transposed stack of {storage} experts, which cannot be read. "
                "Run `rbln-quant quantize` on the float model."
            )
        return replace(
            storage,
            shape=storage.shape[::-1],
            block_size=storage.block_size[::-1],
            codes=replace(storage.codes, transposed=True),
            scale=storage.scale and replace(storage.scale, transposed=True),
        )


def take_stacks(pool: Pool, shapes: dict[str, Shape], *, count: int, may_be_transposed: bool) -> list[Stack]:
    """A layer's stacks, or none if its experts are stored one by one. `shapes` are of one expert, as [out, in]."""
    if not any(name in pool for name in shapes):
        return []
    for name in shapes:
        if name not in pool:
            raise RblnQuantError(f"{name} is missing. The checkpoint is incomplete: download or export it again.")
    # A square matrix does not show which way it lies, but the two are never both square.
    transposed = may_be_transposed and all(pool[name].shape[1:] == shape[::-1] for name, shape in shapes.items())
    stacks = []
    for name, shape in shapes.items():
        stored = shape[::-1] if transposed else shape
        if pool[name].shape != (count, *stored):
            raise contradiction(pool[name], f"the shape {[count, *shape]}")
        fields = {"weight" + key.removeprefix(name): pool.pop(key) for key in list(pool) if key.startswith(name)}
        for tensor in fields.values():
            if tensor.shape[:1] != (count,):
                raise contradiction(tensor, f"a part for each of {count} experts")
        stacks.append(Stack(name, fields, stored, transposed))
    return stacks
