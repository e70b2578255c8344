"""A stand-in for the closed `rebel` package. It compiles nothing and saves nothing: it runs the vendor's graph."""

import contextlib
import importlib.machinery
import math
import mmap
import sys
import types
from collections import defaultdict
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Small pages that take no memory until they are touched, and most of a long cache never is."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel without huge pages
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8).view(dtype).view(shape)


class CompileContext:
    """Holds the tensors that stay on the device between calls: the caches."""

    def __init__(self, **_: Any) -> None:
        self.resident: dict[int, tuple[Tensor, Tensor]] = {}

    def mark_static_address(self, tensor: Tensor, name: str | None = None) -> None:
        self.resident.setdefault(id(tensor), (tensor, lazy_zeros(tensor.shape, tensor.dtype)))


class _Reads(TorchDispatchMode):
    """Notes every tensor that an operator is given."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


class CompiledModel:
    def __init__(self, model: Any, input_info: Any, example_inputs: Any = None, compile_context: Any = None, **_: Any):
        if not isinstance(input_info[0][0], str):  # a tower lists the inputs of each size that it is compiled for
            (input_info,) = input_info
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
        outputs = [x for x in tree_leaves(self._call(arguments)) if isinstance(x, Tensor)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _call(self, arguments: list[Tensor]) -> Any:
        if self.phase is not None:
            self.model.phase = self.phase
        with torch.inference_mode():
            return self.model(*arguments)

    def prune(self) -> None:
        """Drop the inputs that the graph never reads, as the compiler does. The trial run has caches of its own."""
        arguments = [x if i in self.fed else lazy_zeros(x.shape, x.dtype) for i, x in enumerate(self.examples)]
        with _Reads() as reads:
            self._call(arguments)
        self.fed = [i for i in self.fed if id(arguments[i]) in reads.ids]

    def save(self, path: Any) -> None:
        """There is nothing to save."""

    def get_alloc_per_node_by_key(self) -> dict:
        return defaultdict(list)


class Runtime:
    def __init__(self, compiled: CompiledModel, **_: Any) -> None:
        self.compiled = compiled

    @cached_property
    def _index_to_input_name(self) -> dict[int, str]:
        """Some of the vendor's classes order their inputs by this."""
        self.compiled.prune()
        return dict(enumerate(self.compiled.names[i] for i in self.compiled.fed))

    def __call__(self, *inputs: Tensor, out: Any = None, **named: Tensor) -> Any:
        result = self.compiled.run(*inputs, **named)
        buffers = [out] if isinstance(out, Tensor) else out or ()
        for buffer, value in zip(buffers, result if isinstance(result, tuple) else (result,), strict=False):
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
