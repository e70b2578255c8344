"""Layouts and spellings beyond the sample checkpoints, and faults that have hit other tools."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import (
    CORPUS,
    LAYER,
    Q_PROJ,
    contents,
    edited,
    random_model,
    read_json,
    relative,
    renaming,
    shards,
    tensors,
    weight,
)

import rbln_quant


@pytest.fixture
def converts_like(out, tmp_path):
    def check(variant, name):
        rbln_quant.convert(variant, out)
        rbln_quant.convert(CORPUS / name, tmp_path / "expected")
        assert shards(out) == shards(tmp_path / "expected")

    return check


def converted(folder, out, **options):
    rbln_quant.convert(folder, out, **options)
    return tensors(out)


def drop_config(settings):
    del settings["quantization_config"]


@pytest.mark.parametrize(
    ("name", "scales", "expected"),
    [
        ("ct-fp8-kv", {"k_scale": 0.02, "v_scale": 0.05}, (0.02, 0.05)),
        ("ct-fp8-kv", {"k_scales": 0.02, "v_scales": 0.05}, (0.02, 0.05)),
        ("ct-fp8-kv", {"k_proj.k_scale": 0.02, "v_proj.v_scale": 0.05}, (0.02, 0.05)),
        ("ct-fp8-kv", {"k_proj.output_scale": 0.02, "v_proj.output_scale": 0.05}, (0.02, 0.05)),
        ("ct-fp8-kv-phi3", {"qkv_proj.k_scale": 0.02, "qkv_proj.v_scale": 0.05}, (0.02, 0.05)),
        ("ct-fp8-kv", {"kv_scale": 0.05}, (0.05, 0.05)),
        ("ct-fp8-kv", {"kv_scales": [0.02, 0.05]}, (0.02, 0.05)),
        ("ct-fp8-kv", {"k_scale": [0.01, 0.02], "v_scale": [0.05, 0.03]}, (0.02, 0.05)),
    ],
)
def test_kv_scale_spellings(name, scales, expected, source, out):
    def change(stored):
        for layer in ("model.layers.0.self_attn", "model.layers.1.self_attn"):
            del stored[f"{layer}.k_scale"], stored[f"{layer}.v_scale"]
            stored.update({f"{layer}.{key}": torch.tensor(value) for key, value in scales.items()})

    stored = converted(edited(name, source, change), out)
    assert [stored[f"{LAYER}self_attn.{x}_scale"].item() for x in "kv"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("old", "new"),
    [("weight_scale", alias) for alias in ("scales", "w_scale", "scale")]
    + [("input_scale", alias) for alias in ("act_scale", "activation_scale", "a_scale")],
)
def test_scale_aliases(old, new, source, converts_like):
    converts_like(edited("ct-fp8-kv", source, renaming(old, new)), "ct-fp8-kv")


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("modelopt-fp8-kv", "tensorrt"),
        ("modelopt-nvfp4", "tensorrt"),
        ("quark-fp8-kv", "quark"),
        ("quark-fp8-kv-legacy", "quark"),
        *((name, "default") for name in ("ct-fp8-kv", "fbgemm-fp8", "transformers-fp8-block", "ct-w4a16-asym")),
        *((name, "default") for name in ("ct-w4a16-actorder", "ct-mxfp4", "ct-nvfp4")),
    ],
)
def test_tensors_that_leave_no_doubt_need_no_config(name, format, source, converts_like):
    edited(name, source, config=drop_config)
    (source / "hf_quant_config.json").unlink(missing_ok=True)
    assert rbln_quant.inspect(source)["format"] == format
    converts_like(source, name)


@pytest.mark.parametrize("name", ["ct-fp8-block-ragged", "autoround-gptq-sym", "autoawq-gemm", "quark-int4-group"])
def test_tensors_that_leave_doubt_are_refused(name, source, refused):
    refused(["convert", edited(name, source, config=drop_config)], "config")


@pytest.mark.parametrize("name", ["modelopt-fp8-kv", "modelopt-int4-awq"])
@pytest.mark.parametrize("place", ["side file", "config"])
def test_modelopt_settings_in_either_place(name, place, source, converts_like):
    edited(name, source, config=drop_config if place == "side file" else None)
    if place == "config":
        (source / "hf_quant_config.json").unlink()
    assert rbln_quant.inspect(source)["format"] == "tensorrt"
    converts_like(source, name)


@pytest.mark.parametrize("sdk", ["0.12", "0.9"])
def test_fnuz_is_read_by_value(sdk, source, out):
    def change(stored):
        codes = torch.tensor([0x40, 0x7F], dtype=torch.uint8).repeat(128, 64)
        stored[f"{Q_PROJ}.weight"], stored[f"{Q_PROJ}.weight_scale"] = (
            codes.view(torch.float8_e4m3fnuz),
            torch.tensor(0.5),
        )

    assert weight(converted(edited("ct-fp8-kv", source, change), out, sdk=sdk), Q_PROJ)[0, :2].tolist() == [0.5, 120]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2])
def test_every_code_of_other_fp8_formats_moves_by_value(dtype, source, out):
    codes = torch.arange(256, dtype=torch.uint8).repeat(64).view(128, 128).view(dtype)
    codes = codes.float().nan_to_num(0, 0, 0).to(dtype)
    stored = converted(edited("ct-fp8-kv", source, lambda s: s.update({f"{Q_PROJ}.weight": codes})), out)
    expected = weight(tensors(source), Q_PROJ)
    smallest_step = stored[f"{Q_PROJ}.weight_scale"] * 2**-9
    assert ((weight(stored, Q_PROJ) - expected).abs() <= smallest_step / 2).all()
    assert relative(weight(stored, Q_PROJ), expected) < 1e-5


@pytest.mark.parametrize(
    ("name", "codes", "outer", "value"),
    [
        ("ct-nvfp4", "weight_packed", "weight_global_scale", 3584.0),
        ("modelopt-nvfp4", "weight", "weight_scale_2", 1 / 3584),
    ],
)
def test_nvfp4_outer_scales(name, codes, outer, value, source, out):
    def change(stored):
        stored[f"{Q_PROJ}.{codes}"].fill_(0x77)  # the code for 6
        stored[f"{Q_PROJ}.weight_scale"].fill_(448)
        stored[f"{Q_PROJ}.{outer}"].fill_(value)

    assert torch.allclose(weight(converted(edited(name, source, change), out), Q_PROJ), torch.tensor(0.75))


def word(*nibbles):
    return torch.tensor(sum(nibble << 4 * i for i, nibble in enumerate(nibbles))).int()


def gptq_variant(source, change, **settings):
    edited("gptqmodel-gptq-actorder", source, change, lambda config: config["quantization_config"].update(settings))
    (source / "quantize_config.json").unlink()
    return source


@pytest.mark.parametrize(
    ("dialect", "zeros", "expected"),
    [
        ("gptq", word(*[7] * 8), [0.5] * 8),
        ("gptq_v2", word(*[8] * 8), [0.5] * 8),
        ("gptq", word(0, *[8] * 7) - word(*[1] * 8), [4.5] + [0.5] * 7),  # as GPTQModel stores a zero point of 0
    ],
)
def test_gptq_zero_points(dialect, zeros, expected, source, out):
    def change(stored):
        for suffix, value in (("qweight", word(*[9] * 8)), ("qzeros", zeros), ("scales", 0.5)):
            stored[f"{Q_PROJ}.{suffix}"].fill_(value)

    stored = converted(gptq_variant(source, change, checkpoint_format=dialect), out)
    assert weight(stored, Q_PROJ)[:8, 0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_symmetric_gptq_per_channel_keeps_its_codes(bits, source, out):
    random, expected = torch.Generator().manual_seed(bits), {}

    def pack(values):
        shifts = torch.arange(0, 32, bits)
        return (values.unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).int()

    def change(stored):
        for module in [key.removesuffix(".g_idx") for key in stored if key.endswith(".g_idx")]:
            rows, columns = stored[f"{module}.scales"].shape[1], len(stored[f"{module}.g_idx"])
            codes = torch.randint(2**bits, (rows, columns), generator=random)
            expected[module] = codes - 2 ** (bits - 1)
            stored[f"{module}.qweight"] = pack(codes).T
            stored[f"{module}.qzeros"] = pack(torch.full((1, rows), 2 ** (bits - 1) - 1))
            stored[f"{module}.scales"] = stored[f"{module}.scales"][:1]
            stored[f"{module}.g_idx"].zero_()
            stored[f"{module}.bias"] = torch.zeros(rows)  # as old AutoGPTQ adds

    stored = converted(gptq_variant(source, change, bits=bits, group_size=-1, sym=True), out)
    assert all(torch.equal(stored[f"{module}.weight"].long(), codes) for module, codes in expected.items())
    assert read_json(out / "rbln_quant.json")["quantization"]["weights"] == ("int8" if bits == 8 else "int4")


@pytest.mark.parametrize("name", ["quark-int4-group", "quark-uint4-group"])
def test_quarks_other_pack_order(name, source, converts_like):
    def change(stored):
        for key, words in stored.items():
            if words.dtype == torch.int32:
                nibbles = [words.long() >> 4 * place & 15 for place in (0, 4, 1, 5, 2, 6, 3, 7)]
                stored[key] = sum(nibble << 4 * i for i, nibble in enumerate(nibbles)).int()

    converts_like(
        edited(name, source, change, lambda c: c["quantization_config"]["export"].update(pack_method="order")), name
    )


def test_block_size_comes_from_the_config(source, out):
    random_model(source / "float", "llama", hidden_size=130, intermediate_size=200, num_attention_heads=2)
    name = LAYER + "mlp.up_proj"
    codes, scale = torch.ones(200, 130).to(torch.float8_e4m3fn), torch.tensor([[1.0, 2], [4, 8]])
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    change = {f"{name}.weight": codes, f"{name}.weight_scale_inv": scale}
    folder = edited(source / "float", source / "fp8", lambda s: s.update(change), lambda c: c.update(settings))
    values = weight(converted(folder, out), name)
    assert torch.allclose(values[[0, 127, 128, 199]][:, [127, 128]], scale.repeat_interleave(2, 0))


def test_mixed_schemes_meet_at_int8(source, out, tmp_path):
    other = "ct-w4a16-asym"

    def change(stored):
        for key in [key for key in stored if ".mlp." in key]:
            del stored[key]
        stored.update({key: value for key, value in tensors(CORPUS / other).items() if ".mlp." in key})

    def config(settings):
        group = read_json(CORPUS / other / "config.json")["quantization_config"]["config_groups"]["group_0"]
        settings["quantization_config"]["config_groups"]["group_1"] = group | {"targets": ["re:.*mlp.*"]}

    mixed = converted(edited("ct-fp8-kv", source, change, config), out)
    up = LAYER + "mlp.up_proj"
    assert torch.equal(weight(mixed, up), weight(converted(CORPUS / other, tmp_path / "other"), up))
    assert relative(weight(mixed, Q_PROJ), weight(tensors(source), Q_PROJ)) < 0.012


def test_a_skip_list_entry_does_not_match_a_longer_name(source, converts_like):
    skip = {"ignore": ["lm_head", LAYER + "mlp.gate"]}
    converts_like(edited("ct-fp8-kv", source, config=lambda c: c["quantization_config"].update(skip)), "ct-fp8-kv")


def test_a_quantized_head_is_decoded(source, out):
    codes = tensors(CORPUS / "ct-fp8-kv")["lm_head.weight"].mul(64).to(torch.float8_e4m3fn)
    change = {"lm_head.weight": codes, "lm_head.weight_scale": torch.tensor([1 / 64])}
    stored = converted(edited("ct-fp8-kv", source, lambda s: s.update(change)), out)
    assert torch.equal(stored["lm_head.weight"], codes.float() / 64)
    assert "lm_head.weight_scale" not in stored


def test_sharding_and_stray_files_change_nothing(source, out, tmp_path, converts_like):
    name = "ct-fp8-ignore-sharded-qwen2"
    shutil.copytree(CORPUS / name, source)
    save_file({"lm_head.weight": torch.zeros(264, 128)}, source / "consolidated.safetensors")
    converts_like(source, name)
    assert "consolidated.safetensors" in " ".join(read_json(out / "rbln_quant.json")["notes"])
    rbln_quant.convert(edited(name, tmp_path / "single"), tmp_path / "from-single")
    assert shards(tmp_path / "from-single") == shards(out)


def test_ordinary_oddities_of_a_folder(tmp_path, converts_like):
    """A snapshot of links, a path with a space and Hangul, a config with a BOM and CRLF, and no tokenizer."""
    blobs, snapshot = edited("ct-fp8-kv", tmp_path / "blobs"), tmp_path / "내 모델"
    text = json.dumps(read_json(blobs / "config.json"), indent=2).replace("\n", "\r\n")
    (blobs / "config.json").write_bytes(text.encode("utf-8-sig"))
    snapshot.mkdir()
    for file in ("config.json", "model.safetensors"):
        (snapshot / file).symlink_to(f"../blobs/{file}")
    converts_like(snapshot / "model.safetensors", "ct-fp8-kv")


def test_text_can_be_read_beside_configs_with_a_bom(source, out):
    for file in edited("fbgemm-fp8", source).glob("*.json"):
        file.write_bytes(file.read_text("utf-8").replace("\n", "\r\n").encode("utf-8-sig"))
    rbln_quant.calibrate_scales(source, out, samples=1)
    assert rbln_quant.generate(out, "The", max_new_tokens=2)["prompt_tokens"] >= 3


def test_templates_and_licences_are_copied_and_code_is_not(source, out):
    edited("ct-fp8-kv", source, config=lambda c: c.update(auto_map={"AutoConfig": "modeling.Config"}))
    files = {"chat_template.jinja": "<{{ messages[0].content }}>", "LICENSE": "terms\r\n", "modeling.py": "raise"}
    for name, text in files.items():
        (source / name).write_bytes(text.encode())
    rbln_quant.convert(source, out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "<hi>"
    assert contents(out)["LICENSE"] == b"terms\r\n"
    assert "modeling.py" not in contents(out) and "auto_map" not in read_json(out / "config.json")


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "rope", [{"rope_parameters": LLAMA3 | {"rope_theta": 5e5}}, {"rope_theta": 5e5, "rope_scaling": LLAMA3}]
)
def test_rope_is_written_in_both_spellings(rope, source, out):
    edited("base-llama", source, config=lambda c: (c.pop("rope_parameters"), c.update(rope)))
    rbln_quant.quantize(source, out, weights="int8")
    written = read_json(out / "config.json")
    assert (written["rope_theta"], written["rope_scaling"]) == (5e5, LLAMA3)
    expected = transformers.AutoConfig.from_pretrained(source).rope_parameters
    assert written["rope_parameters"] == transformers.AutoConfig.from_pretrained(out).rope_parameters == expected
