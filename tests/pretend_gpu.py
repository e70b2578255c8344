"""A second device whose tensors live on the CPU, and which refuses what a GPU does: mixing devices, and NumPy.

It shows that tensors are put in the right place and that the plain torch paths work. It says nothing of CUDA's kernels.
Run as a script, it runs each argument as an rbln-quant command on that device.
"""

import shlex
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from rbln_quant.cli import main
from rbln_quant.runtime import device as devices

aten, NAME = torch.ops.aten, "pretend"


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=f"{NAME}:0", **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})

    def tolist(self):
        return self.held.tolist()


def each_tensor(function, value):
    """What torch's pytrees do, at a fraction of their cost for each operator."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        return type(value)([each_tensor(function, item) for item in value])
    if isinstance(value, dict):
        return {key: each_tensor(function, item) for key, item in value.items()}
    return value


def dispatch(operator, args, kwargs):
    remote, local = {}, []

    def unwrap(tensor):
        if isinstance(tensor, Remote):
            remote[id(tensor.held)] = tensor
            return tensor.held
        if tensor.ndim:
            local.append(tensor)
        return tensor

    held_args, held_kwargs = each_tensor(unwrap, args), each_tensor(unwrap, kwargs)
    if operator.overloadpacket in (aten.index, aten.index_put_) and isinstance(args[0], Remote):
        local = [x for x in local if x.is_floating_point()]  # indices may come from the CPU
    written = operator._schema.is_mutable and not isinstance(kwargs.get("out", args[0]), Remote)
    if remote and (local or written) and operator is not aten.copy_.default:
        raise RuntimeError(f"{operator} got tensors on two devices")
    device = kwargs.get("device")
    wraps = device.type == NAME if device else bool(remote) and not written
    if device and wraps:
        held_kwargs["device"] = torch.device("cpu")
    result = operator(*held_args, **held_kwargs)
    if not wraps:
        return result
    return each_tensor(lambda x: remote[id(x)] if id(x) in remote else Remote(x), result)


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})


if __name__ == "__main__":
    _setup_privateuseone_for_python_backend(NAME)
    torch._C._set_only_lift_cpu_tensors(True)
    devices.resolve_device = lambda _: torch.device(NAME, 0)
    with Factories():
        with pytest.raises(RuntimeError, match="two devices"):
            torch.ones(2, device=NAME) + torch.ones(2)
        sys.exit(any(main(shlex.split(line), standalone_mode=False) for line in sys.argv[1:]))
