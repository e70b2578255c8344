"""optimum-rbln's graphs, saved and loaded again. A .rbln file is empty, and its graph is a pickle beside it."""

import importlib
import sys
import types
from functools import cache
from pathlib import Path

import cloudpickle
import faults
import torch

if "rbln_quant_sdk" not in sys.modules:  # as launch.py loads it
    sys.modules["rbln_quant_sdk"] = types.ModuleType("rbln_quant_sdk")
    sys.modules["rbln_quant_sdk"].__path__ = [str(Path(__file__).parents[2] / "src/rbln_quant/sdk")]
stand_in = importlib.import_module("rbln_quant_sdk.stand_in")
operators = importlib.import_module("rbln_quant_sdk.operators")
float_operators = importlib.import_module("rbln_quant_sdk.float_operators")
operators.register(operators.VENDOR_NAMESPACE)

_CACHES = {}  # a model's graphs share them, by the folder and the input's name


@cache
def _prepare():
    float_operators.register()
    faults.install()


class Graph(stand_in.CompiledModel):
    def save(self, path):
        inputs = [x if i in self.fed else x.to("meta") for i, x in enumerate(self.examples)]
        Path(path).touch()
        torch.save(vars(self) | {"examples": inputs}, Path(path).with_suffix(".graph"), pickle_module=cloudpickle)

    # By these the SDK sizes a flash cache, and finds that every sequence has room.
    def get_alloc_per_chiplet_by_key(self):
        return {}

    def exp_get_dram_tensor_sizes(self):
        return {}

    def exp_multiply_buffer_size(self, multipliers):
        for i, name in enumerate(self.names):
            if name in multipliers:
                blocks, *rest = self.examples[i].shape
                shape = (blocks * multipliers[name], *rest)
                self.examples[i] = _cache(id(self.examples[i]), shape, self.examples[i].dtype)


def _cache(key, shape, dtype):
    if (key, shape) not in _CACHES:
        _CACHES[key, shape] = stand_in.lazy_zeros(shape, dtype)
    return _CACHES[key, shape]


def compile_graph(model, *args, **kwargs):
    _prepare()
    faults.while_compiling(model)
    return Graph(model, *args, **kwargs)


class LoadedGraph(Graph):
    def __init__(self, path):
        _prepare()
        vars(self).update(torch.load(Path(path).with_suffix(".graph"), weights_only=False))
        for i, x in enumerate(self.examples):
            if x.is_meta:
                self.examples[i] = _cache((Path(path).parent, self.names[i]), tuple(x.shape), x.dtype)
