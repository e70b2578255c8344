"""Outputs in compressed-tensors, transformers and vllm-rbln's kernels."""

import pytest
import torch
import transformers
from compressed_tensors.compressors import unpack_from_int32
from compressed_tensors.quantization import QuantizationConfig
from fixtures.build import sketch
from support import (
    CORPUS,
    LAYER,
    MOE,
    SMALL,
    edited,
    family_model,
    oracle,
    random_model,
    read_json,
    relative,
    same_bytes,
    tensors,
    token_ids,
)

import rbln_quant
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.runtime.loading import ModelLoader
from rbln_quant.simulator.simulator import Simulator

UP = LAYER + "mlp.up_proj"


def declared(folder):
    return QuantizationConfig.model_validate(read_json(folder / "config.json")["quantization_config"])


def group(folder):
    return declared(folder).config_groups["group_0"].weights


@torch.no_grad()
def transformers_logits(folder, ids):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model(ids).logits


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        *(({"weights": weights}, 1e-5) for weights in ("int4", "int8", "fp8")),
        *(({"weights": weights, "layout": "vllm"}, 1e-5) for weights in ("int4", "int8")),
        ({"weights": "int4", "kv_cache": "fp8"}, 0.01),
        ({"weights": "int8", "activations": "int8", "static": True}, 0.005),
        ({"weights": "int8", "activations": "int8"}, 0.04),  # its per-token scale is peak / 127.5, the vendor's / 127
        ({"weights": "fp8", "activations": "fp8", "kv_cache": "fp8"}, 0.02),
    ],
)
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_transformers_matches_the_simulator(family, options, bound, out):
    rbln_quant.quantize(family_model(family), out, **options, **SMALL)
    assert group(out).num_bits == int(options["weights"][-1])
    assert bool(declared(out).kv_cache_scheme) == ("kv_cache" in options)
    simulator, errors = Simulator(ModelLoader.as_stored(open_checkpoint(out)), length=64, chunk=16), []
    prompts = token_ids(batch=3)
    for ids, theirs in zip(prompts, transformers_logits(out, prompts), strict=True):
        errors.append(relative(theirs, simulator.prefill(ids.tolist(), every_position=True)))
    assert sorted(errors)[1] < bound  # an activation that falls on a tie can round either way, and move a whole prompt


@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_the_vllm_layout_packs_the_same_codes(weights, tmp_path):
    for layout in ("optimum", "vllm"):
        rbln_quant.quantize(CORPUS / "base-llama", tmp_path / layout, weights=weights, layout=layout, **SMALL)
    plain, packed = tensors(tmp_path / "optimum"), tensors(tmp_path / "vllm")
    for module in read_json(tmp_path / "vllm" / "rbln_quant.json")["layers"]:
        codes = unpack_from_int32(packed[f"{module}.weight_packed"], int(weights[-1]), packed[f"{module}.weight_shape"])
        assert torch.equal(codes, plain[f"{module}.weight"])
        assert torch.equal(packed[f"{module}.weight_scale"], plain[f"{module}.weight_scale"])


def with_groups_of(size, source):
    """The grouped sample with coarser groups, and one projection left in float."""

    def change(stored):
        for key in [key for key in stored if key.endswith("weight_scale")]:
            stored[key] = stored[key][:, :: size // 32]
        for suffix in ("packed", "scale", "shape"):
            del stored[f"{LAYER}mlp.down_proj.weight_{suffix}"]
        stored[f"{LAYER}mlp.down_proj.weight"] = tensors(CORPUS / "base-llama")[f"{LAYER}mlp.down_proj.weight"]

    def config(settings):
        settings["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"] = size
        settings["quantization_config"]["ignore"].append(f"{LAYER}mlp.down_proj")

    return edited("ct-w4a16-group", source, change, config)


@pytest.mark.parametrize("size", [64, 128])
def test_groups_and_float_projections_are_kept(size, source, out):
    rbln_quant.convert(with_groups_of(size, source), out, layout="vllm")
    assert group(out).group_size == size
    ours, theirs = tensors(out), tensors(source)
    assert all(torch.equal(ours[key], value.to(ours[key].dtype)) for key, value in theirs.items())
    assert relative(transformers_logits(out, token_ids()), rbln_quant.load(out)(token_ids()).logits) < 1e-5


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("transformers-fp8-block", "fp8 per block of 128x128"),
        ("ct-fp8-kv", "fp8 per block of 128x128"),
        ("ct-fp8-ignore-sharded-qwen2", "fp8 per block of 128x128"),
        ("ct-w4a16-channel", "int4 per channel"),
        *(
            (name, "int8 per channel")
            for name in ("ct-fp8-block-ragged", "ct-w4a16-group", "autoawq-gemm", "fbgemm-fp8")
        ),
    ],
)
def test_what_the_native_path_cannot_run_becomes_int8(name, weights, out):
    assert rbln_quant.convert(CORPUS / name, out, layout="vllm")["weights"] == weights
    assert relative(transformers_logits(out, oracle(name)["input_ids"]), oracle(name)["logits"]) < 0.03
    if weights.startswith("fp8"):
        assert same_bytes(tensors(out)[f"{UP}.weight"], tensors(CORPUS / name)[f"{UP}.weight"])


def test_experts_are_converted(out):
    rbln_quant.convert(CORPUS / MOE, out, layout="vllm")
    stored, truth = tensors(out), oracle(MOE)
    modules = [key.removesuffix(".weight") for key in truth if key.endswith(".weight")]
    assert sum(".experts." in module for module in modules) == 24
    for module in modules:
        codes = unpack_from_int32(stored[f"{module}.weight_packed"], 8, stored[f"{module}.weight_shape"])
        assert relative(sketch(codes * stored[f"{module}.weight_scale"]), truth[f"{module}.weight"]) < 0.012
    assert LAYER + "mlp.gate" in declared(out).ignore
    assert same_bytes(stored[LAYER + "mlp.gate.weight"], tensors(CORPUS / MOE)[LAYER + "mlp.gate.weight"])


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_fp8_experts_keep_the_method_that_vllm_rbln_implements(family, source, out):
    sizes = {"hidden_size": 128, "head_dim": 32, "num_experts_per_tok": 1, "num_local_experts": 2}
    floats = random_model(
        source / "float", family, **sizes, **{"moe_intermediate_size": 128} if family != "mixtral" else {}
    )

    def change(stored):
        for key in [key for key in stored if "_proj" in key or ".experts." in key]:
            stored[key], stored[f"{key}_scale_inv"] = (
                (stored[key] * 64).to(torch.float8_e4m3fn),
                torch.tensor([[1 / 64]]),
            )

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    folder = edited(floats, source / "fp8", change, lambda config: config.update(quantization_config=settings))
    rbln_quant.convert(folder, out, layout="vllm")
    assert settings.items() <= read_json(out / "config.json")["quantization_config"].items()
    ours, theirs = tensors(out), tensors(folder)
    assert ours.keys() == theirs.keys() and all(same_bytes(ours[key], theirs[key]) for key in theirs)
