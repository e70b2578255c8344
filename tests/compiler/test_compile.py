"""Option checks, and the hand-off through the real optimum-rbln. No test writes an .rbln file."""

import json
import subprocess
import sys

import pytest
import transformers
from sdks import sdk_python
from support import ATOM, CORPUS, REBEL, ROOT, SMALL, edited, family_model, random_model, read_json

import rbln_quant
from rbln_quant.compiler import compile, dry_run
from rbln_quant.families import Architecture
from rbln_quant.targets import SDKS
from rbln_quant.targets.compile_rules import rbln_config, resolve
from rbln_quant.targets.graph import GraphOptions
from rbln_quant.targets.memory import memory

SCHEMES = {
    "fp8": {"weights": "fp8", "activations": "fp8", "kv_cache": "fp8"},
    "int8": {"weights": "int8", "activations": "int8"},
    "int4": {"weights": "int4"},
}
LLAMA_8B = {"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_8B |= {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
INT8 = rbln_quant.QuantizationConfig(weights="int8")


def quantized(family, scheme, sdk="0.12"):
    options = {"weights": "int8"} if (scheme, sdk) == ("int8", "0.9") else SCHEMES[scheme]
    folder = CORPUS / f"{family}-{scheme}-{sdk}"
    if not folder.exists():
        rbln_quant.quantize(family_model(family), folder, sdk=sdk, **options, **SMALL)
    return folder


@pytest.mark.parametrize("attention", ["eager", "flash_attn"])
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("sdk", ["0.12", "0.9"])
def test_the_vendors_graph_matches_the_simulator(sdk, family, scheme, attention):
    options = {"attn_impl": attention, "batch_size": 2, "prefill_chunk_size": 64, "sdk_python": sdk_python(sdk)}
    result = rbln_quant.compile(quantized(family, scheme, sdk), npu=REBEL, dry_run=True, **options)
    assert result["sdk_version"].startswith(sdk)
    assert result["logit_error"] < (0.02 if scheme == "fp8" else 1e-4)


def test_an_explicit_attention_mask():
    assert (
        rbln_quant.compile(quantized("gemma", "int4"), npu=ATOM, dry_run=True, use_attention_mask=True)["logit_error"]
        < 1e-4
    )


def test_a_dry_run_catches_a_model_that_the_vendor_computes_differently(source, out, cli):
    """The vendor fixes RoPE for the longest sequence, where transformers rescales it only once it is reached."""
    factors = {"short_factor": [1.0] * 8, "long_factor": [8.0] * 8, "original_max_position_embeddings": 256}
    rope = {"rope_parameters": {"rope_type": "longrope", "factor": 16.0, "rope_theta": 1e4, **factors}}
    rbln_quant.quantize(edited(family_model("llama"), source, config=lambda c: c.update(rope)), out, weights="int8")
    result = cli("compile", out, "--npu", ATOM, "--dry-run", "--max-seq-len", 2048)
    assert result.exit_code == 1 and "differ from the simulator" in result.stderr


@pytest.mark.parametrize("kind", ["t5", "bart", "whisper"])
def test_float_models_go_to_their_vendor_class(kind, source, monkeypatch):
    sizes = {
        "d_model": 64,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
    }
    sizes = {"d_model": 64, "num_layers": 1, "d_ff": 64, "n_positions": 64} if kind == "t5" else sizes
    config = transformers.AutoConfig.for_model(kind, decoder_start_token_id=0, init_std=0.2, **sizes)
    auto = transformers.AutoModelForSpeechSeq2Seq if kind == "whisper" else transformers.AutoModelForSeq2SeqLM
    auto.from_config(config).save_pretrained(source)
    result = rbln_quant.compile(source, npu=ATOM, dry_run=True, batch_size=2)
    assert "quantization" not in result["options"] and "optimum-rbln 0.12.0" in result["checked"][0]
    assert result["logit_error"] < 1e-4

    run_vendor = dry_run._run_vendor

    def with_other_inputs(*args, batch, **settings):
        return run_vendor(*args, batch={name: values.flip(0) for name, values in batch.items()}, **settings)

    monkeypatch.setattr(dry_run, "_run_vendor", with_other_inputs)
    with pytest.raises(rbln_quant.RblnQuantError, match="differ from transformers'"):
        rbln_quant.compile(source, npu=ATOM, dry_run=True, batch_size=2)


def test_a_dry_run_without_the_vendor_says_what_it_left_out(bare_python, out, cli):
    result = cli(
        "compile", quantized("llama", "int4"), "-o", out, "--npu", ATOM, "--dry-run", "--sdk-python", bare_python
    )
    assert result.exit_code == 0 and "optimum-rbln is not installed" in result.stdout
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize("python", ["ours", "bare", "absent"])
def test_without_the_sdk(python, bare_python, out, cli):
    path = {"ours": sys.executable, "bare": bare_python, "absent": out / "python"}[python]
    result = cli("compile", quantized("llama", "int4"), "-o", out, "--npu", ATOM, "--sdk-python", path)
    assert result.exit_code == 3 and "--sdk-python" in result.stderr
    assert not list(out.parent.iterdir())


REBEL_DOUBLE = """
import os, pathlib, sys
from rbln_quant_sdk import operators, stand_in
stand_in.install("RBLN-CA22", 2)
operators.register(operators.VENDOR_NAMESPACE)
bits, rebel = [], sys.modules["rebel"]
rebel.compile_from_torch = lambda *a, **k: bits.append(os.getenv("RBLN_QUANT_BITS")) or stand_in.CompiledModel(*a, **k)
stand_in.CompiledModel.save = lambda self, path: pathlib.Path(path).with_suffix(".trace").write_text(bits[0])
"""


@pytest.fixture
def tracing_compiler(tmp_path_factory, monkeypatch):
    """A `rebel` that leaves a .trace file where the real one would save a compiled model."""
    folder = tmp_path_factory.mktemp("rebel")
    (folder / "rebel.py").write_text(REBEL_DOUBLE)
    monkeypatch.setenv("PYTHONPATH", str(folder))


def test_an_export_is_completed_and_published(tracing_compiler, monkeypatch, source, out, cli):
    monkeypatch.setattr(compile, "COMPILED_FILES", "*.trace")
    edited("ct-w4a16-channel", source)
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [257, 7]}))
    ready = rbln_quant.convert(source, source.with_name("ready"))
    assert cli("compile", ready["output"], "-o", out, "--npu", ATOM, "--num-devices", 2).exit_code == 0
    assert (out / "prefill.trace").read_text() == "4"
    assert read_json(out / "rbln_config.json")["quantization"] == ready["quantization"]
    assert read_json(out / "generation_config.json") == {"eos_token_id": [257, 7]}
    assert read_json(out / "rbln_quant.json")["compiled"]["options"]["num_devices"] == 2
    assert "already compiled" in cli("compile", out, "--npu", ATOM, "--dry-run").stderr


def test_an_export_without_a_compiled_model_is_a_failure(tracing_compiler, out, cli):
    result = cli("compile", quantized("llama", "int4"), "-o", out, "--npu", ATOM)
    assert result.exit_code == 3 and "without writing" in result.stderr
    assert not list(out.parent.iterdir())


def test_the_printed_call_runs(tmp_path):
    call = rbln_quant.convert(CORPUS / "ct-fp8-kv", tmp_path / 'it\'s "here"')["export_call"]
    setup = f"""import sys; sys.path.append({str(ROOT / "src" / "rbln_quant")!r})
from sdk import operators, stand_in; stand_in.install("{REBEL}", 1); operators.register("rbln_custom_ops")\n"""
    subprocess.run([sys.executable, "-c", setup + call], check=True)
    assert (tmp_path / 'it\'s "here"-rbln' / "rbln_config.json").exists()


def test_checkpoints_that_must_not_reach_the_sdk(refused, tmp_path):
    refused(["compile", CORPUS / "ct-fp8-kv", "--npu", REBEL], "convert")
    refused(["compile", quantized("llama", "fp8"), "--npu", ATOM], "ATOM")
    rbln_quant.convert(CORPUS / "ct-w8a8", tmp_path / "littered")
    (tmp_path / "littered" / "adapter.safetensors").touch()
    refused(["compile", tmp_path / "littered", "--npu", ATOM], "adapter.safetensors")
    rbln_quant.convert(CORPUS / "ct-w4a16-channel", tmp_path / "packed", layout="vllm")
    refused(["compile", tmp_path / "packed", "--npu", REBEL], "vllm layout")
    manifest = tmp_path / "packed" / "rbln_quant.json"
    manifest.write_text(manifest.read_text().replace('"layout": "vllm"', '"layout": "optimum"'))
    refused(["compile", tmp_path / "packed", "--npu", REBEL], "edited")


def test_a_folder_for_a_newer_sdk_is_refused(bare_python, refused):
    refused(
        ["compile", quantized("llama", "fp8"), "--npu", REBEL, "--sdk", "0.9", "--sdk-python", bare_python], "--sdk 0.9"
    )


@pytest.mark.parametrize(
    ("options", "config", "phrase"),
    [
        ({"prefill_chunk_size": 100}, {}, "multiple of 64"),
        ({"max_seq_len": 1000}, {}, "multiple of the prefill chunk"),
        ({"max_seq_len": 32768, "attn_impl": "eager"}, {}, "above the 16384"),
        ({"kvcache_partition_len": 512}, {}, "from 1024 to 16384"),
        ({"kvcache_partition_len": 4096, "max_seq_len": 4096}, {}, "twice"),
        ({"kvcache_partition_len": 4096, "max_seq_len": 10240}, {}, "multiple of the partition"),
        ({"kvcache_partition_len": 4096, "attn_impl": "eager"}, {}, "for flash"),
        ({"kvcache_block_size": 1024, "max_seq_len": 2048}, {}, "must equal"),
        ({"num_devices": 3}, {}, "1, 2, 4, 8, 16, 32"),
        ({"use_attention_mask": True}, {"model_type": "mistral"}, "every layer slides"),
        ({}, {"model_type": "mistral", "sliding_window": 32768}, "sliding window"),
    ],
)
def test_rules(options, config, phrase):
    with pytest.raises(rbln_quant.RblnQuantError, match=phrase):
        resolve(GraphOptions(npu=REBEL, **options), Architecture(LLAMA_8B | config), scheme=INT8, sdk=SDKS["0.12"])


@pytest.mark.parametrize("npu", [ATOM, REBEL])
@pytest.mark.parametrize("context", [100, 512, 8000, 40960, 131072])
@pytest.mark.parametrize(
    "asked",
    [{}, {"attn_impl": "flash_attn"}, {"max_seq_len": 131072}, {"max_seq_len": 40960}, {"kvcache_partition_len": 4096}],
)
def test_defaults_pass_the_vendors_own_checks(npu, context, asked):
    import rbln_load

    rbln_load.install_rebel_double()
    from optimum.rbln.transformers.modeling_attention_utils import validate_attention_method

    architecture = Architecture(LLAMA_8B | {"max_position_embeddings": context})
    found, _ = resolve(GraphOptions(npu=npu, **asked), architecture, scheme=INT8, sdk=SDKS["0.12"])
    validate_attention_method(
        found.attn_impl, found.kvcache_partition_len, found.kvcache_block_size, found.max_seq_len, npu
    )
    assert found.max_seq_len % found.prefill_chunk_size == 0
    old, _ = resolve(GraphOptions(npu=npu, **asked), architecture, scheme=INT8, sdk=SDKS["0.9"])
    assert (
        "tensor_parallel_size" in rbln_config(old, SDKS["0.9"], scheme=INT8, architecture=architecture)
        and (old.kvcache_partition_len or 4096) >= 4096
    )


def test_memory_per_device():
    use = memory(GraphOptions(npu=ATOM, max_seq_len=8192, num_devices=4), Architecture(LLAMA_8B), None)
    assert use["weights"] == pytest.approx(8.03e9 * 2 / 4, rel=1e-3)  # Llama-3-8B has 8.03 billion parameters
    assert use["kv_cache"] == 8192 * 128 * 1024 / 4  # and a cache of 128 KiB per token


DRY_RUN = """
import resource, sys, rbln_quant
rbln_quant.compile(sys.argv[1], npu="RBLN-CA22", dry_run=True, max_seq_len=8192, batch_size=512)
print(max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)))
"""


def test_a_dry_run_refuses_a_cache_that_does_not_fit_and_needs_little_for_one_that_does(source, out, cli):
    rbln_quant.quantize(random_model(source, "llama", num_key_value_heads=4, head_dim=64), out, weights="int8")
    result = cli("compile", out, "--npu", ATOM, "--dry-run", "--max-seq-len", 8192, "--batch-size", 2048)
    assert result.exit_code == 1 and "34.4 GB of KV cache do not fit" in result.stderr
    if sys.platform == "linux":  # the cache would take 17 GB in float32. The shell keeps this process's peak out.
        peak = subprocess.check_output(["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", DRY_RUN, out])
        assert int(peak) * 1024 < 1.5e9
