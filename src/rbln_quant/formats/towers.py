"""The values of the tensors that pass through, such as a tower's. Some are decoded, or have a LoRA merged in."""

from torch import Tensor

from .describe import Source
from .merging import decoder_for, merged_bias
from .reader import read_floats, read_tensor


def read_passed(source: Source, name: str, rows: range | None = None) -> Tensor:
    """In the dtype that `source.passed_through` gives."""
    folder, tensor = source.checkpoint.folder.path, source.passed_through[name]
    module, _, part = name.rpartition(".")
    linear = source.recomputed.get(module)
    if linear and part == "weight":
        values = decoder_for(folder, linear).floats(rows)
        return values * read_floats(folder, linear.pre_scale) if linear.pre_scale else values
    if linear and part == "bias" and (bias := source.stored_biases.get(module)):
        return merged_bias(folder, linear, read_floats(folder, bias))
    return read_tensor(folder, tensor, rows)
