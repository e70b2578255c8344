"""LoRA adapters, against the model that peft runs."""

import json
import os
import shlex
import shutil
import threading

import peft
import pytest
import torch
import transformers
import warm
from hub_stand_in import COMMIT, Hub
from safetensors.torch import load_file, save_file
from support import (
    ATOM,
    CORPUS,
    Q_PROJ,
    TEXT,
    change_json,
    contents,
    edited,
    process,
    read_json,
    relative,
    shards,
    tensors,
    token_ids,
    weight,
)
from tiny_experts import published
from tiny_models import exaone_name, tiny

import rbln_quant
from rbln_quant.formats import decode
from rbln_quant.pipeline import run as pipeline

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

INT8 = ("--weights", "int8")
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TIED, BIASED = "qwen3 reranker", "granite with biases"
TABLES = ["embed_tokens", "lm_head"]
A_NAME = f"base_model.model.{Q_PROJ}.lora_A.weight"


def base_model(base):
    return getattr(transformers, read_json(base / "config.json")["architectures"][0]).from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager"
    )


@torch.no_grad()
def trained(base, folder, save_embedding_layers="auto", **settings):
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(base_model(base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    if save_embedding_layers is True:
        model.get_input_embeddings().weight.mul_(1.2)
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return folder


@torch.no_grad()
def run(model):
    return model(token_ids())[0]


def with_peft(base, adapter):
    return peft.PeftModel.from_pretrained(base_model(base), adapter).eval()


def edit(adapter, change=None, **settings):
    (adapter / CONFIG).write_text(json.dumps(read_json(adapter / CONFIG) | settings))
    if change:
        stored = {name: values.clone() for name, values in load_file(adapter / WEIGHTS).items()}
        change(stored)
        save_file(stored, adapter / WEIGHTS)


@pytest.fixture
def base():
    return tiny("llama")[0]


@pytest.fixture
def adapter(base, tmp_path):
    return trained(base, tmp_path / "adapter")


CASES = {
    "plain": ("llama", {}),
    "patterns": ("llama", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 3, "up_proj": 30}}),
    "rslora": ("llama", {"use_rslora": True}),
    "some layers": ("llama", {"target_modules": ["q_proj"], "layers_to_transform": [1]}),
    "regex": ("llama", {"target_modules": r".*\.mlp\.\w+_proj", "exclude_modules": ["up_proj"]}),
    "dora": ("llama", {"use_dora": True}),
    "dora on the embedding": ("llama", {"use_dora": True, "target_modules": TABLES}),
    "trained tokens": ("llama", {"trainable_token_indices": {"embed_tokens": [5, 3, 46], "lm_head": [7]}}),
    "trained tokens, tied": (TIED, {"trainable_token_indices": list(range(9, 99))}),
    "a parameter": ("llama", {"target_modules": ["q_proj"], "target_parameters": ["k_proj.weight"]}),
    "tables": ("llama", {"target_modules": TABLES}),
    "scaled embedding": ("gemma3", {"target_modules": TABLES}),
    "tied embedding": (TIED, {"target_modules": TABLES[:1]}),
    "tied head": (TIED, {"target_modules": TABLES[1:]}),
    "kept tied": (TIED, {"target_modules": TABLES[:1], "ensure_weight_tying": True}),
    "saved modules": ("llama", {"modules_to_save": [*TABLES, "norm"]}),
    "saved block part": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}),
    "saved tied embedding": (TIED, {"modules_to_save": TABLES[:1]}),
    "saved tied head": (TIED, {"modules_to_save": TABLES[1:]}),
    "saved and kept tied": (TIED, {"modules_to_save": TABLES, "ensure_weight_tying": True}),
    "saved embedding layers": (TIED, {"save_embedding_layers": True}),
    "saved twice": (TIED, {"save_embedding_layers": True, "modules_to_save": TABLES[1:]}),
    "biases": (BIASED, {"bias": "all"}),
    "lora bias": (BIASED, {"lora_bias": True}),
    "multipliers": ("granite", {"target_modules": [*TABLES, "q_proj", "o_proj", "down_proj"]}),
    "fused": ("phi3", {}),
    "fused dora": ("phi3", {"use_dora": True}),
    "interleaved dora": ("ernie", {"use_dora": True, "bias": "lora_only"}),
    "no head": ("qwen3 embeddings", {"task_type": "FEATURE_EXTRACTION"}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_merged_model_is_pefts(tmp_path, monkeypatch, case):
    monkeypatch.setattr(decode, "TILE_VALUES", 1)
    base, settings = tiny(CASES[case][0])[0], CASES[case][1]
    adapter = trained(base, tmp_path / "adapter", **settings)
    expected = run(with_peft(base, adapter))
    assert relative(run(base_model(base)), expected) > 0.01
    assert relative(run(rbln_quant.load(adapter)), expected) < 1e-4


@pytest.mark.parametrize("name, copies", [("llama", TABLES), (TIED, None), (TIED, TABLES)])
@torch.no_grad()
def test_added_tokens_resize_the_output(source, out, name, copies):
    model = base_model(tiny(name)[0])
    model.resize_token_embeddings(272, mean_resizing=False)
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=copies, init_lora_weights=False)
    )
    model.save_pretrained(source)
    assert relative(run(rbln_quant.load(source)), run(model)) < 1e-4
    rbln_quant.quantize(source, out, weights="int8")
    assert read_json(out / "config.json")["vocab_size"] == len(tensors(out)["lm_head.weight"]) == 272


def test_an_adapter_under_a_relabelled_familys_own_names(tmp_path):
    exaone, llama = tiny("exaone")
    adapter = trained(llama, tmp_path / "adapter")
    expected = run(with_peft(llama, adapter))

    def rename(stored):
        for name in list(stored):
            stored["base_model.model." + exaone_name(name.removeprefix("base_model.model."))] = stored.pop(name)

    edit(adapter, rename, target_modules=".*")
    assert relative(run(rbln_quant.load(exaone, adapter=adapter)), expected) < 1e-4


def test_given_beside_and_alone_write_the_merged_weights(cli, base, source, tmp_path):
    adapter = trained(base, tmp_path / "adapter", target_modules=["q_proj", "lm_head"], modules_to_save=["norm"])
    shutil.copytree(base, source)
    shutil.copytree(adapter, source, dirs_exist_ok=True)
    shutil.copy(base / "config.json", adapter)
    ways = {"given": [base, "--adapter", adapter], "beside": [source], "alone": [adapter]}
    for way, words in ways.items():
        out = tmp_path / way
        result = cli("quantize", *words, *INT8, "-o", out)
        assert shards(out) == shards(tmp_path / "given")
        assert not list(out.glob("adapter*"))
        assert read_json(out / "rbln_quant.json")["source"]["adapter"] == {"name": str(words[-1]), "revision": None}
        assert "is merged in" in (out / "README.md").read_text()

        suggested = next(line for line in result.stdout.splitlines() if "rbln-quant evaluate" in line)
        check = shlex.split(suggested)[1:]
        assert cli(*check, "--samples", 1, "--seq-len", 32, "--max-kl", 0.002).exit_code == 0
    merged, written = with_peft(base, adapter).merge_and_unload().state_dict(), tensors(out)
    assert relative(weight(written, Q_PROJ), merged[f"{Q_PROJ}.weight"]) < 0.01
    assert relative(written["lm_head.weight"], merged["lm_head.weight"]) < 1e-6
    for reference, status in ((adapter, 0), (base, 1)):
        words = ["--data", TEXT, "--samples", 1, "--seq-len", 32, "--max-kl", 0.002]
        assert cli("evaluate", out, "--reference", reference, *words).exit_code == status


def test_a_calibrated_run_equals_one_on_pefts_merge(base, adapter, source, out, tmp_path):
    shutil.copytree(base, source)
    with_peft(base, adapter).merge_and_unload().save_pretrained(source)
    options = {"weights": "fp8", "activations": "fp8", "samples": 2, "seq_len": 32}
    rbln_quant.quantize(adapter, out, **options)
    rbln_quant.quantize(source, tmp_path / "merged", **options)
    ours, theirs = tensors(out), tensors(tmp_path / "merged")
    assert all(relative(ours[name].float(), theirs[name].float()) < 0.02 for name in theirs)


def test_a_quantized_base_is_rounded_again(source, out, tmp_path):
    base = CORPUS / "ct-fp8-ignore-sharded-qwen2"
    rbln_quant.convert(base, tmp_path / "plain")
    plain = weight(tensors(tmp_path / "plain"), Q_PROJ)
    a, b = torch.randn(2, plain.shape[1]) * plain.std(), torch.randn(plain.shape[0], 2)
    source.mkdir()
    save_file({A_NAME: a, A_NAME.replace("_A", "_B"): b}, source / WEIGHTS)
    (source / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 1}))
    manifest = rbln_quant.convert(base, out, adapter=source)
    assert relative(weight(tensors(out), Q_PROJ), plain + b @ a / 2) < 0.04
    assert manifest["layers"][Q_PROJ]["treatment"] == "rounded"
    assert "The base is quantized" in " ".join(manifest["notes"])


def test_the_adapters_tokenizer_and_template_win(base, adapter, source, out):
    shutil.copytree(base, source)
    (source / "chat_template.jinja").write_text("the base's")
    (source / "special_tokens_map.json").write_text("{}")
    shutil.copy(base / "tokenizer.json", adapter)
    settings = read_json(base / "tokenizer_config.json") | {"chat_template": "the adapter's"}
    (adapter / "tokenizer_config.json").write_text(json.dumps(settings))
    rbln_quant.quantize(source, out, weights="int8", adapter=adapter)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == "the adapter's"
    assert not (out / "special_tokens_map.json").exists()


@pytest.mark.parametrize("file", [CONFIG, WEIGHTS])
def test_an_adapter_that_changes_during_the_run(file, base, adapter, refused, monkeypatch):
    def read_and_replace(plan, index, read=pipeline.read_planned_block):
        shutil.copy(adapter / file, adapter / "new")
        (adapter / "new").replace(adapter / file)
        return read(plan, index)

    monkeypatch.setattr(pipeline, "read_planned_block", read_and_replace)
    refused(["quantize", base, "--adapter", adapter, "--weights", "int8"], file, "changed during the run")


@pytest.mark.parametrize(
    "key, value",
    {
        "peft_type": "IA3",
        "task_type": "SEQ_CLS",
        "init_lora_weights": "pissa_niter_4",
        "layer_replication": [[0, 2], [1, 2]],
        "alora_invocation_tokens": [1],
        "use_something_new": True,
        "lora_alpha": "12",
        "base_model_name_or_path": None,
    }.items(),
)
def test_other_settings_are_refused_by_name(refused, adapter, key, value):
    edit(adapter, **{key: value})
    refused(["quantize", adapter, *INT8], CONFIG, key)


DAMAGE = {
    "is missing": (lambda stored: stored.pop(A_NAME), {}),
    "holds no tensors": (dict.clear, {}),
    "non-finite": (lambda stored: stored[A_NAME].fill_(torch.nan), {}),
    "layers.7": (lambda stored: stored.update({A_NAME.replace(".0.", ".7."): torch.ones(4, 64)}), {}),
    "score.weight": (lambda stored: stored.update({"base_model.model.score.weight": torch.ones(2, 64)}), {}),
    "resized": (lambda stored: stored.update({"base_model.model.lm_head.weight": torch.ones(270, 64)}), {}),
    "does not fit": (None, {"r": 8}),
    "does not target": (None, {"target_modules": ["q_proj"]}),
    "magnitude_vector": (None, {"use_dora": True}),
    "with --adapter": (None, {"base_model_name_or_path": "/no/such/base"}),
}


@pytest.mark.parametrize("phrase", DAMAGE)
def test_an_adapter_that_does_not_fit_is_refused(refused, adapter, phrase):
    edit(adapter, DAMAGE[phrase][0], **DAMAGE[phrase][1])
    refused(["quantize", adapter, *INT8], phrase)


def test_what_cannot_take_an_adapter_is_refused(cli, refused, base, adapter, source, tmp_path):
    shutil.copytree(base, source)
    shutil.copytree(adapter, source, dirs_exist_ok=True)
    refused(["quantize", source, "--adapter", adapter, *INT8], "a second")
    refused(["quantize", base, "--adapter", source / "model.safetensors", *INT8], "is a file")
    refused(["compile", source, "--npu", ATOM], "not merged")
    refused(["compile", adapter, "--npu", ATOM], "not merged")
    rbln_quant.quantize(base, tmp_path / "written", weights="int8")
    refused(["convert", tmp_path / "written", "--adapter", adapter], "rotated or rescaled")
    assert cli("quantize", base, "--adapter", adapter, *INT8, "-o", adapter, "--overwrite").exit_code == 1
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    refused(["quantize", adapter, *INT8], "adapter_model.bin is a pickle")


def test_a_recipe_compares_with_the_merged_model(cli, base, adapter, tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(
        f'source = "{base}"\n[quantize]\nadapter = "adapter"\nweights = "int8"\noutput = "out"\n'
        f'[evaluate]\ndata = "{TEXT}"\nsamples = 1\nseq_len = 32\nmax_kl = 0.002\n'
    )
    assert cli("run", recipe).exit_code == 0


def test_an_adapter_and_its_base_on_the_hub_and_then_offline(base, adapter, out, tmp_path):
    rbln_quant.quantize(adapter, tmp_path / "local", weights="int8")
    edit(adapter, base_model_name_or_path="them/base")
    (adapter / "chat_template.jinja").write_text("the adapter's")
    with Hub() as hub:
        hub.repos |= {"them/base": contents(base), "them/adapter": contents(adapter)}
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": "hf_stand_in"}
        env = os.environ | settings | {"HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        result = warm.run(
            "-m", "rbln_quant", "quantize", "them/adapter", *INT8, "-o", out, env=env, libraries=warm.TORCH
        )
        hub.shutdown()
    assert result.returncode == 0, result.stderr
    assert shards(out) == shards(tmp_path / "local")
    assert (out / "chat_template.jinja").read_text() == "the adapter's"
    assert read_json(out / "rbln_quant.json")["source"]["adapter"] == {"name": "them/adapter", "revision": COMMIT}
    assert "is merged into" in process("inspect", "them/adapter", *INT8, "--local-files-only", "--json", env=env).stdout


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "mixtral", "granitemoe"])
@pytest.mark.parametrize("layout", ["optimum", "vllm"])
def test_fused_experts_are_merged_as_peft_merges_them(family, layout, tmp_path, out, cli):
    base, settings = (
        published(family),
        {"target_parameters": ["gate_up_proj", "down_proj"], "target_modules": ["q_proj"]},
    )
    if family == "qwen3_moe":
        settings = {
            "target_modules": "all-linear"
            if layout == "vllm"
            else [f"{x}_proj" for x in (*"qkvo", "gate", "up", "down")]
        }
    adapter = trained(base, tmp_path / "adapter", **settings)
    expected = run(with_peft(base, adapter))
    assert (
        relative(run(rbln_quant.load(base, adapter=adapter)), expected)
        < 1e-4
        < relative(run(base_model(base)), expected)
    )
    if (family, layout) != ("granitemoe", "optimum"):
        assert cli("quantize", adapter, "-o", out, *INT8, "--layout", layout).exit_code == 0
        assert relative(run(rbln_quant.load(out)), expected) < 0.5 * relative(run(base_model(base)), expected)


@pytest.mark.parametrize("declared_by", ["names", "card"])
def test_an_adapter_with_no_task_may_still_be_for_embeddings(declared_by, base, tmp_path, out):
    loader = transformers.AutoModel if declared_by == "names" else transformers.AutoModelForCausalLM
    peft.get_peft_model(loader.from_pretrained(base), peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    if declared_by == "card":
        (tmp_path / "adapter" / "README.md").write_text("---\npipeline_tag: sentence-similarity\n---\n")
    assert rbln_quant.quantize(tmp_path / "adapter", out, weights="int8")["task"] == "feature-extraction"


def test_an_adapter_for_embeddings_keeps_the_basis(base, tmp_path, out, cli):
    adapter = trained(base, tmp_path / "adapter", task_type="FEATURE_EXTRACTION")
    assert cli("quantize", adapter, "-o", out, "--weights", "int4", "--samples", 8, "--seq-len", 128).exit_code == 0
    ours, theirs = (
        model.model(token_ids(batch=8))[0][:, -1]
        for model in (rbln_quant.load(out), with_peft(base, adapter).base_model.model)
    )
    assert torch.cosine_similarity(ours, theirs).mean() > 0.9


@pytest.mark.parametrize("file", ["chat_template.json", "chat_template.jinja", "tokenizer_config.json"])
def test_the_bases_template_stays_unless_the_adapter_has_one(file, base, source, tmp_path, out):
    shutil.copytree(base, source)
    settings = read_json(source / file) if (source / file).exists() else {}
    (source / file).write_text(json.dumps(settings | {"chat_template": "the base's template"}))
    adapter = trained(source, tmp_path / "adapter")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(base / name, adapter)
    change_json(adapter / "tokenizer_config.json", eos_token="<extra_0>")
    rbln_quant.quantize(adapter, out, weights="int8")
    assert "the base's template" in (out / file).read_text()
    assert read_json(out / "generation_config.json")["eos_token_id"] == [257, 260]


def test_the_way_out_from_a_bitsandbytes_base_keeps_the_adapter(base, adapter, source, refused):
    def pack(stored):
        stored[f"{Q_PROJ}.weight"] = torch.zeros(2048, 1, dtype=torch.uint8)

    edited(base, source, pack, lambda config: config.update(quantization_config={"quant_method": "bitsandbytes"}))
    edit(adapter, base_model_name_or_path=str(source))
    refused(["quantize", adapter, *INT8], "16-bit", f"--adapter {adapter}")
