"""A stand-in for the closed `rebel` package. It compiles nothing and saves nothing: it runs the vendor's graph."""

import contextlib
import importlib.machinery
import math
import mmap
import sys
import types
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Small pages that take no memory until they are touched, and most of a long cache never is."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel without huge pages
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8).view(dtype).view(shape)


class CompileContext:
    """Holds the tensors that stay on the device between calls: the caches."""

    def __init__(self, use_weight_sharing: bool = False) -> None:
        self.resident: dict[int, tuple[Tensor, Tensor]] = {}

    def mark_static_address(self, tensor: Tensor, name: str | None = None) -> None:
        self.resident.setdefault(id(tensor), (tensor, lazy_zeros(tensor.shape, tensor.dtype)))


class CompiledModel:
    def __init__(self, model: Any, input_info: Any, example_inputs: Any = None, compile_context: Any = None, **_: Any):
        self.model, self.phase, self.names = model, getattr(model, "phase", None), [info[0] for info in input_info]
        resident = compile_context.resident if compile_context else {}
        examples = example_inputs or [torch.zeros(shape, dtype=getattr(torch, dtype)) for _, shape, dtype in input_info]
        self.examples = [resident[id(x)][1] if id(x) in resident else x for x in examples]
        self.fed = [i for i, x in enumerate(examples) if id(x) not in resident]

    def run(self, *inputs: Tensor, **named: Tensor) -> Any:
        """Inputs that are not given keep their example values. A real graph is static, so shapes must match."""
        arguments = list(self.examples)
        given = dict(zip(self.fed, inputs, strict=False)) | {self.names.index(name): x for name, x in named.items()}
        for i, x in given.items():
            if x.shape != arguments[i].shape:
                raise ValueError(f"{self.names[i]} is {list(x.shape)}, not the compiled {list(arguments[i].shape)}")
            arguments[i] = x
        if self.phase is not None:
            self.model.phase = self.phase
        with torch.inference_mode():
            return self.model(*arguments)

    def save(self, path: Any) -> None:
        """There is nothing to save."""

    def get_alloc_per_node_by_key(self) -> dict:
        return defaultdict(list)


class Runtime:
    def __init__(self, compiled: CompiledModel, **_: Any) -> None:
        self.compiled = compiled

    def __call__(self, *inputs: Tensor, out: Any = None, **named: Tensor) -> Any:
        result = self.compiled.run(*inputs, **named)
        for buffer, value in zip(out or (), result if isinstance(result, tuple) else (result,), strict=False):
            buffer.copy_(value)
        return result


def install(npu: str, devices: int) -> None:
    """Take the place of `rebel`, even where the real one is installed."""
    rebel, context = types.ModuleType("rebel"), types.ModuleType("rebel.compile_context")
    vars(context).update(CompileContext=CompileContext)
    vars(rebel).update(
        __path__=[],
        compile_context=context,
        CompileContext=CompileContext,
        RBLNCompiledModel=CompiledModel,
        Runtime=Runtime,
        compile_from_torch=CompiledModel,
        compile=lambda num_devices=None: None,  # only its signature is read
        npu_is_available=lambda device=0: True,
        get_npu_name=lambda device=0: npu,
        device_count=lambda: devices,
    )
    for module in (rebel, context):
        module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None)
        sys.modules[module.__name__] = module
