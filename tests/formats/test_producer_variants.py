"""Formats that look like another producer's and mean something else, against each producer's own formula."""

import json

import pytest
import torch
from fixtures.build import sketch
from support import CORPUS, Q_PROJ, edited, oracle, random_model, relative, renaming, tensors, weight

import rbln_quant
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
AUTOROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int"}
GPTQMODEL_FP8 = {"quant_method": "fp8", "weight_scale_semantics": "inverse"}
SIGN_BITS = torch.tensor(0x88888888).int()


def relabelled(name, folder, settings, change=None):
    edited(name, folder, change, lambda config: config.update(quantization_config=settings))
    (folder / "quantization_config.json").unlink(missing_ok=True)
    return folder


@pytest.fixture
def converted(cli, out):
    def convert(folder):
        result = cli("convert", folder, "-o", out)
        assert result.exit_code == 0, result.output
        return tensors(out)

    return convert


def assert_is_the_sample(stored, name):
    truth = {key: value for key, value in oracle(name).items() if key.endswith("_proj.weight")}
    assert truth
    for key, theirs in truth.items():
        assert relative(sketch(weight(stored, key.removesuffix(".weight"))), theirs) < 0.012, key


def under_awq_names(scales="scales", zeros="qzeros", words=lambda words: words):
    def change(stored):
        for old, new in (("weight", "qweight"), ("weight_scale", scales), ("weight_zero_point", zeros)):
            renaming(f"_proj.{old}", f"_proj.{new}")(stored)
        stored.update({key: words(value) for key, value in stored.items() if value.dtype == torch.int32})

    return change


def in_plain_order(words):
    nibbles = [words.long() >> 4 * place & 15 for place in (0, 4, 1, 5, 2, 6, 3, 7)]
    return sum(nibble << 4 * i for i, nibble in enumerate(nibbles)).int()


@pytest.mark.parametrize(
    ("name", "settings", "change"),
    [
        ("quark-int4-group", {"zero_point": False, "pack_method": "reorder"}, under_awq_names()),
        ("quark-int4-group", {"zero_point": False, "pack_method": "reorder"}, under_awq_names("qscales", "qqzeros")),
        ("quark-int4-group", {"zero_point": False, "pack_method": "order"}, under_awq_names(words=in_plain_order)),
        ("quark-uint4-group", {"zero_point": True, "pack_method": "reorder"}, under_awq_names()),
        ("quark-uint4-group", {"export": {"pack_method": "order"}}, under_awq_names(words=in_plain_order)),
    ],
)
def test_quarks_awq_export(name, settings, change, source, converted):
    assert_is_the_sample(converted(relabelled(name, source, AWQ | settings, change)), name)


@pytest.mark.parametrize("signed", [True, False])
def test_without_pack_method_the_zero_points_tell_quark_from_gptqmodel(signed, source, converted):
    change = under_awq_names() if signed else under_awq_names(words=lambda words: words ^ SIGN_BITS)
    relabelled("quark-int4-group", source, AWQ | {"zero_point": False}, change)
    assert_is_the_sample(converted(source), "quark-int4-group")
    assert ("pack_method" in "".join(describe(open_checkpoint(source)).producer.notes())) == signed


def test_unsigned_codes_under_quarks_label_are_refused(source, refused):
    settings = AWQ | {"zero_point": False, "pack_method": "reorder"}
    refused(["convert", relabelled("autoawq-gemm", source, settings)], "qzeros", "contradicts")


def without_the_offset(stored):
    stored.update({key: (value.long() + 0x11111111).int() for key, value in stored.items() if key.endswith("qzeros")})


@pytest.mark.parametrize(
    ("name", "settings", "change"),
    [
        ("autoround-gptq-sym", {"sym": True, "packing_format": "auto_round:auto_gptq"}, None),
        ("autoround-gptq-sym", {"sym": True}, None),
        ("autoround-gptq-sym", {"sym": True, "packing_format": "auto_round:gptqmodel"}, without_the_offset),
        ("autoround-gptq-asym-qwen2", {"sym": False, "packing_format": "auto_round"}, without_the_offset),
        ("autoround-gptq-asym-qwen2", {"sym": False, "backend": "auto_round:exllamav2"}, without_the_offset),
        ("autoround-gptq-asym-qwen2", {"quant_method": "intel/auto-round", "backend": "auto_round:gptq:marlin"}, None),
        ("autoawq-gemm", {"sym": False, "packing_format": "auto_round:auto_awq"}, None),
    ],
)
def test_autorounds_own_format(name, settings, change, source, converted):
    assert_is_the_sample(converted(relabelled(name, source, AUTOROUND | settings, change)), name)
    assert rbln_quant.inspect(source)["format"] == "auto-round"


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"packing_format": "auto_round:llm_compressor"}, "packing_format"),
        ({"packing_format": "auto_round", "data_type": "mx_int"}, "mx_int"),
        ({"packing_format": "auto_round", "sym": True}, "qzeros"),
        ({"packing_format": "auto_round:gptqmodel", "sym": False, "autoround_version": "0.6.0"}, "0.6.0"),
        ({"bits": 3}, "3-bit"),
    ],
)
def test_autoround_that_cannot_be_read(settings, phrase, source, refused):
    refused(["convert", relabelled("autoround-gptq-sym", source, AUTOROUND | settings)], phrase)


def fp8_blocks(floats, height, width):
    """Codes, and the largest magnitude of each block. The last blocks may be short."""
    rows, columns = floats.shape
    padded = torch.nn.functional.pad(floats.float(), (0, -columns % width, 0, -rows % height))
    blocks = padded.view(len(padded) // height, height, -1, width)
    blocks = blocks * (1 + torch.rand(len(blocks), 1, blocks.shape[2], 1) * 4)  # so that no two scales are alike
    largest = blocks.abs().amax((1, 3), keepdim=True)
    codes = (blocks * 448 / largest).to(torch.float8_e4m3fn)
    values = (codes.float() * largest / 448).view_as(padded)[:rows, :columns]
    return codes.view_as(padded)[:rows, :columns], largest, values


def in_fp8(block, scale_name, scale, expected):
    def change(stored):
        torch.manual_seed(0)
        for module in [key.removesuffix(".weight") for key in stored if key.endswith("_proj.weight")]:
            floats = stored[f"{module}.weight"]
            stored[f"{module}.weight"], largest, expected[module] = fp8_blocks(floats, *block(floats.shape))
            stored[f"{module}.{scale_name}"] = scale(largest)

    return change


def per_row(expected):
    return in_fp8(lambda shape: (1, shape[1]), "weight_scale_inv", lambda largest: 448 / largest.flatten(), expected)


@pytest.mark.parametrize("place", ["config.json", "quantize_config.json"])
def test_gptqmodels_fp8_scales_divide(place, source, converted):
    expected = {}
    relabelled("base-llama", source, GPTQMODEL_FP8 if place == "config.json" else {}, per_row(expected))
    if place != "config.json":
        (source / place).write_text(json.dumps(GPTQMODEL_FP8))
    stored = converted(source)
    assert all(relative(weight(stored, module), values) < 1e-6 for module, values in expected.items())


@pytest.mark.parametrize(
    ("settings", "block", "tolerance"),
    [
        ({"weight_scale_method": "tensor"}, lambda shape: shape, 1e-6),
        ({"weight_scale_method": "block", "weight_block_size": [32, 64]}, lambda shape: (32, 64), 0.03),
    ],
)
def test_gptqmodels_fp8_per_tensor_and_block(settings, block, tolerance, source, converted):
    def scale(largest):
        return 448 / (largest.squeeze() if settings["weight_scale_method"] == "tensor" else largest[:, 0, :, 0])

    expected = {}
    change = in_fp8(block, "weight_scale_inv", scale, expected)
    stored = converted(relabelled("base-llama", source, GPTQMODEL_FP8 | settings, change))
    assert all(relative(weight(stored, module), values) < tolerance for module, values in expected.items())


def test_row_scales_that_might_divide_are_refused(source, refused):
    relabelled("base-llama", source, {"quant_method": "fp8"}, per_row({}))
    refused(["convert", source], f"{Q_PROJ}.weight_scale_inv", "weight_scale_semantics")


@pytest.mark.parametrize(
    ("settings", "size"), [({"quant_algo": "fp8_pb_wo"}, 128), ({"quant_algo": "FP8_PB_WO", "group_size": 64}, 64)]
)
def test_modelopts_ragged_fp8_blocks(settings, size, source, converted):
    floats = random_model(source / "float", "llama", hidden_size=130, intermediate_size=200, num_attention_heads=2)
    expected = {}
    change = in_fp8(lambda shape: (size, size), "weight_scale", lambda largest: largest / 448, expected)
    stored = converted(relabelled(floats, source / "fp8", {"quant_method": "modelopt"} | settings, change))
    assert all(relative(weight(stored, module), values) < 0.03 for module, values in expected.items())


def test_modelopts_blocks_of_an_unrecorded_size_are_refused(source, refused):
    change = in_fp8(lambda shape: (64, 64), "weight_scale", lambda largest: largest / 448, {})
    relabelled(CORPUS / "base-llama", source, {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"}, change)
    refused(["convert", source], "weight_scale", "contradicts")
