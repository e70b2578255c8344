"""A second device whose tensors live on the CPU, and which refuses what a GPU does: mixing devices, and NumPy.

It shows that tensors are put in the right place and that the plain torch paths work. It says nothing of CUDA's kernels.
Run as a script, it runs each argument as an rbln-quant command on that device.
"""

import shlex
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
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


def dispatch(operator, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    remote = {id(x.held): x for x in tensors if isinstance(x, Remote)}
    local = [x for x in tensors if not isinstance(x, Remote) and x.ndim]
    if operator.overloadpacket in (aten.index, aten.index_put_) and isinstance(args[0], Remote):
        local = [x for x in local if x.is_floating_point()]  # indices may come from the CPU
    written = operator._schema.is_mutable and not isinstance(kwargs.get("out", args[0]), Remote)
    if remote and (local or written) and operator is not aten.copy_.default:
        raise RuntimeError(f"{operator} got tensors on two devices")
    device = kwargs.get("device")
    wraps = device.type == NAME if device else bool(remote) and not written
    kwargs = kwargs | {"device": torch.device("cpu")} if device and wraps else kwargs
    args, kwargs = tree_map_only(Remote, lambda x: x.held, (args, kwargs))
    result = operator(*args, **kwargs)
    if not wraps:
        return result
    return tree_map_only(torch.Tensor, lambda x: remote[id(x)] if id(x) in remote else Remote(x), result)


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
