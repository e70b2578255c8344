"""What calibrating asks of a GPU, counted on one layer without one: operations, waits for results, and memory.

The stand-in is torch's meta device, which has shapes and no values. Every value read back from it is 1. The sweep
counts as the one kernel that Triton makes of it.
"""

import argparse
import json
import random
import tempfile
import weakref
from pathlib import Path

import torch
from models import VOCABULARY, write_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rbln_quant.calibrate.calibration import Calibration
from rbln_quant.data.calibration_set import load_samples
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.options.groups import JobOptions
from rbln_quant.pipeline.estimate import estimate
from rbln_quant.planning import QUANTIZE, make_plan
from rbln_quant.quant import solver
from rbln_quant.runtime.ranks import Ranks
from rbln_quant.runtime.states import Store

aten, DEVICE, AMPLE, LAYERS = torch.ops.aten, torch.device("meta"), 1 << 40, 32


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = self.waits = self.peak = 0
        self.alive = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, torch.Tensor) and first.is_meta:
            if operator is aten._local_scalar_dense.default:
                self.waits += 1
                return torch.ones((), dtype=first.dtype).item()
            if operator is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
                self.waits += 1
                return torch.ones(first.shape, dtype=kwargs.get("dtype") or first.dtype)
        result = operator(*args, **kwargs)
        made = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.is_meta]
        self.operations += bool(made)
        self.alive.update(each.untyped_storage() for each in made)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


@torch.no_grad()
def count(source, samples, work):
    data, chance = work / "ids.jsonl", random.Random(0)
    data.write_text("".join(json.dumps(chance.choices(range(VOCABULARY), k=512)) + "\n" for _ in range(samples)))
    plan = make_plan(
        describe(open_checkpoint(source)), QUANTIZE, JobOptions(weights="int4", data=data, samples=samples)
    )
    loaded = load_samples(plan.source, plan.options, plan.effort)
    needs = estimate(plan, tokens=loaded.tokens, ranks=1, threads=1, max_memory=AMPLE, device_memory=AMPLE)
    calibration = Calibration(plan, loaded, ranks=Ranks(), store=Store(work, 0, DEVICE, device_budget=AMPLE))
    with Counter() as counter:
        calibration.embed(done=0)
        counter.operations = counter.waits = 0
        calibration.process(next(calibration.blocks(range(1))))
    memory = f"{counter.peak / 1e9:.1f} GB | {(needs.device_working + needs.device_states) / 1e9:.1f} GB"
    print(f"| {samples} | {counter.operations:,} | {counter.operations * LAYERS:,} | {counter.waits} | {memory} |")


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    solver.sweep = lambda values, *_: values.neg_()
    print(f"| Samples | Operations | For {LAYERS} layers | Waits | Tensors at their peak | Estimate printed |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        source = write_model(Path(name) / "model", "bf16", 1)
        for samples in (32, 128):
            count(source, samples, Path(name))


if __name__ == "__main__":
    main()
