"""Each claim about the NPU that is only inferred, with a tiny model that shows whether it holds."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..formats.checkpoint import CONFIG, SINGLE_FILE, open_checkpoint
from ..formats.files import write_json
from ..options.commands import ConvertOptions, QuantizeOptions
from ..pipeline.job import write_model
from ..planning import CONVERT, QUANTIZE
from ..quant.formats import Grid
from ..quant.rounding import code_dtype
from ..runtime.loading import ModelLoader
from ..simulator.simulator import Simulator
from ..targets import DEFAULT_SDK, SDKS
from ..targets.base import compressed_tensors_config
from ..targets.compile_rules import resolve
from ..targets.graph import GraphOptions
from ..targets.scheme import QuantizationConfig
from .compile import export_for
from .interpreter import Interpreter

_WIDTH, _VOCABULARY = 256, 512
_SIZES = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "vocab_size": _VOCABULARY, "num_attention_heads": 4}
_SIZES |= {"num_hidden_layers": 1, "max_position_embeddings": 256, "tie_word_embeddings": False}


def random_model(folder: Path, *, family: str, weights: str) -> Path:
    """Every matrix keeps its input's size, so that each one shows in the logits."""
    config = transformers.AutoConfig.for_model(family, **_SIZES | {"ffn_dim": _WIDTH, "num_hidden_layers": 2})
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    chance, tensors = torch.Generator().manual_seed(0), {}
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    for name, empty in shapes.items():
        values = torch.randn(empty.shape, generator=chance)
        if empty.ndim == 1:
            tensors[name] = 0.1 * values + name.endswith("weight")
        else:
            tensors[name] = values if "embed" in name else values / empty.shape[1] ** 0.5
    config.save_pretrained(folder / "source")
    save_file(tensors, folder / "source" / SINGLE_FILE)
    write_model(QUANTIZE, QuantizeOptions(folder / "source", folder / "model", weights=weights))
    return folder / "model"


@dataclass(frozen=True, kw_only=True)
class Probe:
    """A Llama of one layer that carries two known numbers through the step in question, and subtracts them.

    Embeddings are pairs of equal signs, so the norm's output is its weight: `inputs`, in turn. `v_proj` multiplies them
    by `codes`. Attention averages a prompt of one repeated token, and `o_proj` adds the difference of each pair, over
    `expected`, to the next pair. So the claim shows as half of the hidden state, far above any 16-bit error.
    """

    scheme: QuantizationConfig
    inputs: tuple[float, float]
    expected: float  # the difference, if the claim holds
    codes: tuple[int, int] = (1, 1)
    cache_scale: float = 1.0

    def _linears(self) -> dict[str, tuple[Tensor, float]]:
        """Each projection's codes and scale."""
        values = torch.diag(torch.tensor(self.codes).repeat(_WIDTH // 2))
        subtract = torch.kron(torch.eye(_WIDTH // 2).roll(1, 0), torch.tensor([[1.0, -1.0], [1.0, -1.0]]))
        silent = ("self_attn.q_proj", "self_attn.k_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
        linears = dict.fromkeys(silent, (torch.zeros(_WIDTH, _WIDTH), 1.0))
        return linears | {"self_attn.v_proj": (values, 1.0), "self_attn.o_proj": (subtract, 1 / self.expected)}

    def __call__(self, folder: Path) -> Path:
        chance, layer, scheme = torch.Generator().manual_seed(0), "model.layers.0", self.scheme
        signs = torch.randn(_VOCABULARY, _WIDTH // 2, generator=chance).sign()
        tensors = {
            "model.embed_tokens.weight": signs.repeat_interleave(2, 1),
            "lm_head.weight": torch.randn(_VOCABULARY, _WIDTH, generator=chance) / _WIDTH**0.5,
            "model.norm.weight": torch.ones(_WIDTH),
            f"{layer}.input_layernorm.weight": torch.tensor(self.inputs).repeat(_WIDTH // 2).float(),
            f"{layer}.post_attention_layernorm.weight": torch.ones(_WIDTH),
        }
        for name, (codes, scale) in self._linears().items():
            tensors[f"{layer}.{name}.weight"] = codes.to(code_dtype(scheme.weight_format))
            tensors[f"{layer}.{name}.weight_scale"] = torch.full((_WIDTH, 1), scale)
            if scheme.static_activations:
                tensors[f"{layer}.{name}.input_scale"] = torch.ones(1)
        if scheme.quantizes_cache:
            tensors |= {f"{layer}.self_attn.{side}_scale": torch.tensor([self.cache_scale]) for side in "kv"}
        settings = compressed_tensors_config(scheme, Grid(scheme.weight_format), ["lm_head"])
        config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "quantization_config": settings}
        (folder / "source").mkdir()
        write_json(folder / "source" / CONFIG, config | _SIZES)
        save_file(tensors, folder / "source" / SINGLE_FILE)
        options = ConvertOptions(
            folder / "source", folder / "model", activations=scheme.activations, kv_cache=scheme.kv_caches
        )
        write_model(CONVERT, options)
        return folder / "model"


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
        model = ModelLoader.as_stored(open_checkpoint(write(Path(name))))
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
