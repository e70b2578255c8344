"""Each claim, and the test of it on an NPU."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from ..compiler.handoff import export_for
from ..compiler.interpreter import Interpreter
from ..compiler.rules import resolve
from ..compiler.simulator import Simulator
from ..formats.checkpoint import open_checkpoint
from ..options.groups import GraphOptions
from ..runtime.loading import Runnable
from ..targets import DEFAULT_SDK, SDKS
from ..targets.scheme import QuantizationConfig
from .models import Probe, random_model

TOLERANCE = 0.08  # of the relative error. Rounding to bfloat16 gives a quarter of it, and each fault twice it or more.
_LENGTH, _CHUNK, _PROMPT, _STEPS = 256, 128, 150, 3

Test = Callable[[Interpreter, str], float]  # the relative error, on the NPU of that name


@dataclass(frozen=True, kw_only=True)
class Check:
    name: str
    statement: str
    test: Test
    after: str | None = "int8"  # the claim without which this one's result would mean nothing
    uses_fp8: bool = False
    by_default: bool = True  # whether rbln-quant relies on it unasked


def _against_simulator(write: Callable[[Path], Path], interpreter: Interpreter, npu: str) -> float:
    """A probe gets one token over and over, and only decoding counts, which must read the cache."""
    is_probe, sdk = isinstance(write, Probe), SDKS[DEFAULT_SDK]
    prompt = [7] * _PROMPT if is_probe else list(range(7, 7 + _PROMPT))
    with tempfile.TemporaryDirectory(prefix="rbln-quant-") as name:
        model = Runnable.as_stored(open_checkpoint(write(Path(name))))
        architecture, asked = (
            model.source.architecture,
            GraphOptions(npu=npu, max_seq_len=_LENGTH, prefill_chunk_size=_CHUNK),
        )
        graph, _ = resolve(asked, architecture, scheme=None, sdk=sdk)  # no scheme, so that fp8 is tried on any NPU
        export = export_for(model.source.checkpoint, graph, sdk=sdk, architecture=architecture, scheme=model.scheme)
        inputs, outputs = Path(name, "inputs.safetensors"), Path(name, "outputs.safetensors")
        save_file({"input_ids": torch.tensor([prompt]), "attention_mask": torch.ones(1, _PROMPT).long()}, inputs)
        files = {"output": str(Path(name, "compiled")), "inputs": str(inputs), "outputs": str(outputs)}
        (tokens,) = interpreter.run("run_on_npu", {**export, **files, "steps": _STEPS})["tokens"]
        simulator = Simulator(model, length=_LENGTH, chunk=_CHUNK)
        ours = torch.cat([simulator.prefill(prompt), *(simulator.decode([token]) for token in tokens[:-1])])
        errors = (load_file(outputs)["outputs"][0] - ours).norm(dim=-1) / ours.norm(dim=-1)
    return float((errors[1:] if is_probe else errors).max())


def _groups(interpreter: Interpreter, npu: str) -> float:
    return interpreter.run("grouped_linear", {})["relative_error"]


def _random(family: str, weights: str) -> Test:
    return partial(_against_simulator, partial(random_model, family=family, weights=weights))


def _probe(scheme: QuantizationConfig, inputs: tuple[float, float], expected: float, **more: Any) -> Test:
    return partial(_against_simulator, Probe(scheme=scheme, inputs=inputs, expected=expected, **more))


_W8A8 = QuantizationConfig(weights="int8", activations="int8")
_FP8 = QuantizationConfig(weights="fp8", activations="fp8")
_CACHE = QuantizationConfig(weights="int8", kv_caches="fp8")
_BETWEEN_FP8_LEVELS = (1.1, 1.02)  # the nearest levels are 1.125 and 1, and both would be cut to 1
_PAST_FP8 = (1000, 224)

CHECKS = (
    Check(
        name="int8",
        statement="A Llama with int8 weights gives the simulator's logits.",
        test=_random("llama", "int8"),
        after=None,
    ),
    Check(
        name="int4_range",
        statement="int4 codes run from -8 to 7.",
        test=_probe(QuantizationConfig(weights="int4"), (1, -1), -1, codes=(-8, 7)),
    ),
    Check(
        name="int8_rounding",
        statement="int8 activations round to the nearest level.",
        test=_probe(_W8A8, (1.7, 0.4), 2),
    ),
    Check(name="int8_saturation", statement="int8 activations saturate at 127.", test=_probe(_W8A8, (300, 60), 67)),
    Check(
        name="from_model",
        statement="A model built from the SDK's own layers compiles rightly.",
        test=_random("opt", "int8"),
    ),
    Check(name="fp8", statement="This NPU computes with fp8 weights.", test=_random("llama", "fp8"), uses_fp8=True),
    Check(
        name="fp8_rounding",
        statement="fp8 activations round to the nearest level.",
        test=_probe(_FP8, _BETWEEN_FP8_LEVELS, 0.125),
        after="fp8",
        uses_fp8=True,
    ),
    Check(
        name="fp8_saturation",
        statement="fp8 activations saturate at 448.",
        test=_probe(_FP8, _PAST_FP8, 224),
        after="fp8",
        uses_fp8=True,
    ),
    Check(
        name="kv_scale_direction",
        statement="The fp8 cache holds each value divided by its scale.",
        test=_probe(_CACHE, (2**-3, 2**-4), 2**-4, cache_scale=2**-10),  # multiplied by it, both would round to 0
        uses_fp8=True,
    ),
    Check(
        name="kv_rounding",
        statement="The fp8 cache rounds to the nearest level.",
        test=_probe(_CACHE, _BETWEEN_FP8_LEVELS, 0.125),
        uses_fp8=True,
    ),
    Check(
        name="kv_saturation",
        statement="The fp8 cache saturates at 448.",
        test=_probe(_CACHE, _PAST_FP8, 224),
        uses_fp8=True,
    ),
    Check(
        name="groups",
        statement="Integers in groups compile, as vllm-rbln's kernel spells them.",
        test=_groups,
        by_default=False,
    ),
)
