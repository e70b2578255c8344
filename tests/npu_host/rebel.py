"""With this folder on PYTHONPATH, a machine seems to have the closed compiler and an NPU. Only tests may use it.

The NPU is the one that RBLN_FORCE_NPU_NAME names. Nothing is compiled: optimum-rbln's graphs and vllm-rbln's models run
as Python, over our operators. So this says nothing about the compiler or an NPU.
"""

import importlib.machinery
import os
import sys
import types

import faults
import saved_graphs
import torch

DEVICES = 16


def _module(name, **contents):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(contents, __path__=[], __spec__=importlib.machinery.ModuleSpec(name, None))
    parent, _, child = name.rpartition(".")
    setattr(sys.modules.get(parent) or _module(parent), child, module)
    return module


def get_npu_name(device=0):
    return os.environ.get("RBLN_FORCE_NPU_NAME")


saved_graphs.stand_in.install(npu="", devices=DEVICES)
vars(sys.modules["rebel"]).update(
    get_npu_name=get_npu_name,
    npu_is_available=lambda device=0: bool(get_npu_name()),
    manual_seed=lambda seed: None,
    compile_from_torch=saved_graphs.compile_graph,
    RBLNCompiledModel=saved_graphs.LoadedGraph,
)
_module("rebel.core.torch_compile", rbln_backend=faults.dynamo_backend)
_module("rebel.flags", RBLN_PROFILER=False)
_module("rebel.profiler")
_module("rebel.ops.torch_custom_ops.attn")
_module("rebel.triton", jit=lambda function: function)
_module("rebel.triton.language", constexpr=int)
_module("rebel.triton.language.extra.rbln.libdevice")
_module(
    "torch.rbln",
    is_available=lambda: False,
    is_dummy_device=lambda: True,
    device_count=lambda: 0,
    release_offload_temp_storage=lambda: 0,
)

# PyPI's torchvision is built for CUDA. Its Python, which vLLM imports, needs only that these two operators be declared.
for _name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{_name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")

# The two paths define the operator for experts differently, and a process takes only one of them.
if os.environ.get("NPU_HOST_PATH") == "native":
    import native_operators

    native_operators.define()
