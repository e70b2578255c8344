"""What calibrating asks of a GPU, traced on one layer without one: operations, waits for results, and memory.

The stand-in is torch's meta device, which has shapes and no values. Every value read back from it is 1. The sweep
counts as the one kernel that Triton makes of it, and attention takes the kernel that it would on CUDA.
"""

import argparse
import json
import tempfile
import weakref
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rbln_quant.calibrate.calibration import Calibration
from rbln_quant.data.windows import Samples
from rbln_quant.families import Architecture
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.formats.header import lay_out
from rbln_quant.options.groups import JobOptions
from rbln_quant.pipeline.estimate import estimate
from rbln_quant.planning import QUANTIZE, make_plan
from rbln_quant.quant import solver
from rbln_quant.runtime.ranks import Ranks
from rbln_quant.runtime.states import Store

aten, DEVICE, BUDGET = torch.ops.aten, torch.device("meta"), 72 * 10**9  # nine tenths of 80 GB
LLAMA = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 32000, "max_position_embeddings": 131072}
MODELS = {
    "8B": LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32},
    "70B": LLAMA | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64},
}
JOBS = {
    "int4": {"weights": "int4"},
    "int4 best": {"weights": "int4", "effort": "best"},
    "fp8": {"weights": "fp8", "activations": "fp8", "kv_cache": "fp8"},
    "fp8 balanced": {"weights": "fp8", "activations": "fp8", "kv_cache": "fp8", "effort": "balanced"},
}
# The model, the job, and the samples with their length.
CASES = [
    ("8B", "int4", 128, 512),
    ("8B", "int4", 4, 8192),
    ("8B", "int4", 2, 32768),
    ("8B", "int4 best", 4, 8192),
    ("8B", "fp8", 4, 8192),
    ("8B", "fp8 balanced", 4, 8192),
    ("70B", "int4", 128, 2048),
    ("70B", "int4", 4, 8192),
    ("70B", "int4 best", 32, 512),
    ("70B", "fp8", 2, 32768),
]


class Tracer(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = self.waits = self.held = self.peak = 0
        self.alive = weakref.WeakSet()

    def release(self, size):
        self.held -= size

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
        for storage in (each.untyped_storage() for each in made):
            if storage not in self.alive:
                self.alive.add(storage)
                self.held += storage.nbytes()
                weakref.finalize(storage, self.release, storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result


def as_on_cuda(query, key, value, attn_mask=None, *, is_causal=False, plain=F.scaled_dot_product_attention, **settings):
    """In float32, only the memory-efficient kernel avoids the whole matrix of scores, and it takes no grouped heads."""
    if key.shape[1] != query.shape[1]:
        return plain(query, key, value, attn_mask, is_causal=is_causal, **settings)
    bias = None if attn_mask is None else attn_mask.float().expand(*query.shape[:3], -1)
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, is_causal=is_causal)[0]


def write_zeros(folder, config):
    """One layer, in a file with no blocks on the disk."""
    architecture = Architecture(config := config | {"num_hidden_layers": 1})
    block, table = architecture.blocks[0], (architecture.vocabulary, architecture.hidden)
    shapes = {f"{name}.weight": linear.shape for name, linear in block.linears.items()} | block.vectors
    shapes = {architecture.names.in_block(0, name): shape for name, shape in shapes.items()}
    shapes |= {"model.embed_tokens.weight": table, "lm_head.weight": table, "model.norm.weight": table[1:]}
    header, laid_out = lay_out("model.safetensors", {name: ("BF16", shape) for name, shape in shapes.items()})
    with (folder / "model.safetensors").open("wb") as file:
        file.write(header)
        file.truncate(len(header) + sum(tensor.size for tensor in laid_out.values()))
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [architecture.class_name]}))


@torch.no_grad()
def trace(config, options, samples, length):
    """The tracer after one block, and the bytes that the command would announce."""
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(mock.patch.object(solver, "sweep", lambda values, *_: values.neg_()))
        stack.enter_context(mock.patch.object(F, "scaled_dot_product_attention", as_on_cuda))
        write_zeros(work, config)
        plan = make_plan(describe(open_checkpoint(work)), QUANTIZE, JobOptions(seq_len=length, **options))
        loaded = Samples("zeros", [[0] * length] * samples)
        needs = estimate(plan, tokens=loaded.tokens, ranks=1, threads=1, max_memory=1 << 40, device_memory=BUDGET)
        store = Store(work, needs.states, DEVICE, device_budget=needs.device_states)
        calibration = Calibration(plan, loaded, ranks=Ranks(), store=store, folder=work)
        with Tracer() as tracer:
            calibration.embed(done=0)
            tracer.operations = tracer.waits = 0
            calibration.process(next(calibration.blocks(range(1))))
    return tracer, needs.device_working + needs.device_states


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(
        "| Layer | Job | Tokens | Operations | Waits | Tensors at their peak | Of the estimate |\n" + "|---" * 7 + "|"
    )
    for model, job, samples, length in CASES:
        tracer, announced = trace(MODELS[model], JOBS[job], samples, length)
        counts = f"{samples} x {length:,} | {tracer.operations:,} | {tracer.waits}"
        print(
            f"| {model} | {job} | {counts} | {tracer.peak / 1e9:.1f} GB | {tracer.peak / announced:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
