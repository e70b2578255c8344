"""NVFP4 and MXFP4, against compressed-tensors' own code."""

from dataclasses import replace

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8, unpack_fp4_from_uint8
from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA
from support import REBEL, edited, same_bytes, tensors, token_ids
from tiny_experts import decoded, distance, large

import rbln_quant
from rbln_quant.quant.formats import MXFP4, NVFP4
from rbln_quant.quant.rounding import outer_scale_for, round_groups_searched, round_groups_searched_plain, to_codes
from rbln_quant.quant.weight import pack_e2m1, unpack_e2m1


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    values = (
        torch.randn(40, 256, generator=generator) * torch.rand(40, 1, generator=generator) ** 4 * 10.0 ** (seed - 3)
    )
    values[3], values[5, :32] = 0, 0
    return values


def test_every_byte_means_what_the_library_says():
    packed = torch.arange(256, dtype=torch.uint8).view(2, 128)
    assert torch.equal(unpack_e2m1(packed).float(), unpack_fp4_from_uint8(packed, 2, 256, torch.float32))
    assert torch.equal(pack_e2m1(unpack_e2m1(packed)), packed)
    values = torch.arange(-56, 57) / 8
    assert torch.equal(to_codes(values, NVFP4).float(), FP4_E2M1_DATA.cast_to_fp4(values.clone()))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("format", [NVFP4, MXFP4], ids=str)
def test_the_kernel_is_its_twin_and_beats_plain_rounding(format, seed):
    values, importance = weights(seed), torch.rand(256, generator=torch.Generator().manual_seed(seed))
    outer = outer_scale_for(float(values.abs().max()), format)
    (ours, sums), (twin, _) = (
        f(values, format, outer, importance) for f in (round_groups_searched, round_groups_searched_plain)
    )
    assert same_bytes(ours.codes, twin.codes) and torch.equal(ours.scale, twin.scale)
    assert float(sums[:, 0].sum()) == pytest.approx(float((ours.dequantize() - values).square().sum()), rel=1e-4)
    stored = ours.stored_scales(format)
    assert torch.equal(stored.float() * outer if format == NVFP4 else torch.exp2(stored.float() - 127), ours.scale)

    plain = replace(format, group_scales=replace(format.group_scales, steps=range(1)))
    searched, nearest = (round_groups_searched(values, each, outer)[1][:, 0] for each in (format, plain))
    assert (searched <= nearest * 1.0001).all() and searched.sum() < 0.85 * nearest.sum()


def as_nvfp4(producer, folder):
    """Every linear, rounded plainly and packed by the library, under either producer's names."""

    def change(stored):
        for key in [key for key in stored if key.endswith((".w1.weight", ".w2.weight", ".w3.weight", "_proj.weight"))]:
            groups, name = stored.pop(key).unflatten(1, (-1, 16)), key.removesuffix(".weight")
            outer = groups.abs().max() / (6 * 448)
            scale = (groups.abs().amax(2) / 6 / outer).to(torch.float8_e4m3fn)
            levels = FP4_E2M1_DATA.cast_to_fp4(groups / (scale.float() * outer)[..., None]).flatten(1)
            stored[f"{name}.weight_scale"] = scale
            if producer == "modelopt":
                stored.update({key: pack_fp4_to_uint8(levels), f"{key}_scale_2": outer, f"{name}.input_scale": outer})
            else:
                stored.update({f"{key}_packed": pack_fp4_to_uint8(levels), f"{key}_global_scale": 1 / outer[None]})

    arguments = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    settings = {
        "modelopt": {"quant_algo": "NVFP4"},
        "compressed-tensors": {"config_groups": {"group_0": {"targets": ["Linear"], "weights": arguments}}},
    }[producer] | {"quant_method": producer}
    return edited(large("minimax_m2"), folder, change, lambda config: config.update(quantization_config=settings))


@pytest.mark.parametrize("producer", ["modelopt", "compressed-tensors"])
def test_convert_carries_experts_code_for_code(producer, source, out, tmp_path):
    before = tensors(as_nvfp4(producer, source))
    result = rbln_quant.convert(source, out, npu=REBEL)
    after, names = tensors(out), [name for name in result["layers"] if ".experts." in name]
    assert len(names) == 24 and {result["layers"][name]["treatment"] for name in names} == {"carried"}
    for name in names:
        assert same_bytes(after[f"{name}.weight"], before.get(f"{name}.weight", before.get(f"{name}.weight_packed")))
        assert same_bytes(after[f"{name}.weight_scale"], before[f"{name}.weight_scale"])
        outer = before.get(f"{name}.weight_scale_2") or 1 / before[f"{name}.weight_global_scale"][0]
        assert after[f"{name}.weight_scale_2"] == outer
    assert after["model.layers.0.self_attn.q_proj.weight"].dtype == torch.float8_e4m3fn
    ids = token_ids()
    assert distance(rbln_quant.load(out)(ids).logits, decoded(out, tmp_path / "decoded")(ids).logits) < 1e-4


@pytest.mark.parametrize(("stored_as", "becomes"), [("int4", "nvfp4"), ("int8", "fp8")])
def test_integer_experts_are_requantized_with_their_error(stored_as, becomes, source, out):
    rbln_quant.quantize(large("minimax_m2"), source, weights=stored_as, layout="vllm", effort="fast")
    result = rbln_quant.convert(source, out, npu=REBEL)
    assert result["quantization"]["weights"] == becomes
    assert all(0.01 < record["error"] < 0.12 for record in result["layers"].values())
    assert any(f"are rounded to {becomes}" in note and "weight error" in note for note in result["notes"])


def test_a_gate_and_its_up_projection_share_their_outer_scale(source, out):
    name = "model.layers.0.block_sparse_moe.experts.1"
    edited(large("minimax_m2"), source, lambda stored: stored[f"{name}.w3.weight"].mul_(9))
    rbln_quant.quantize(source, out, weights="nvfp4", effort="fast")
    assert tensors(out)[f"{name}.w1.weight_scale_2"] == tensors(out)[f"{name}.w3.weight_scale_2"]
