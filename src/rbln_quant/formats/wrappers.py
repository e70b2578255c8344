"""The parts that training wrappers add to tensor names."""

from dataclasses import replace

from ..errors import RblnQuantError
from .header import TensorInfo

# From torch.compile, DistributedDataParallel, FSDP, activation checkpointing and peft. They can be at any depth.
_WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "base_layer", "token_adapter")
_PEFT_PREFIX = "base_model.model."


def unwrapped(name: str) -> str:
    *path, last = name.split(".")
    name = ".".join([*(part for part in path if part not in _WRAPPERS), last])
    while name.startswith(_PEFT_PREFIX):
        name = name.removeprefix(_PEFT_PREFIX)
    return name


def two_names(first: str, second: str) -> RblnQuantError:
    return RblnQuantError(
        f"{first} and {second} are two names for the same tensor, so it is unclear which one counts. "
        "Remove one, or save the model again."
    )


def without_wrappers(tensors: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
    stored_as: dict[str, str] = {}
    for stored in tensors:
        name = unwrapped(stored)
        if name in stored_as:
            raise two_names(stored_as[name], stored)
        stored_as[name] = stored
    return {name: replace(tensors[stored], name=name) for name, stored in stored_as.items()}
