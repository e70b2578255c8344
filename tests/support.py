"""What the tests share. Nothing here uses the package's own readers."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parent.parent
BUILTIN = ROOT / "src" / "rbln_quant" / "data" / "builtin.txt"
ATOM, REBEL = "RBLN-CA22", "RBLN-CR03"
LAYER = "model.layers.0."
Q_PROJ = LAYER + "self_attn.q_proj"
SMALL = {"samples": 4, "seq_len": 64}

_folder = tempfile.TemporaryDirectory(prefix="rbln-quant-corpus-")
CORPUS = Path(_folder.name)
with tarfile.open(ROOT / "tests" / "fixtures" / "corpus.tar.xz") as _archive:
    _archive.extractall(CORPUS, filter="data")
TEXT = CORPUS / "text.txt"  # the built-in text's first pieces, which are of every kind
TEXT.write_text("\n=====\n".join(BUILTIN.read_text("utf-8").split("\n=====\n")[:38]) + "\n", "utf-8")
CASES = json.loads((CORPUS / "cases.json").read_text())
MOE = "ct-fp8-dynamic-qwen3-moe"
DENSE = [name for name in CASES if name != MOE]
FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"]


def tensors(folder):
    return {
        key: value.clone() for file in sorted(folder.glob("*.safetensors")) for key, value in load_file(file).items()
    }


def oracle(name):
    return load_file(CORPUS / "oracles" / f"{name}.safetensors")


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def contents(folder, pattern="*"):
    return {file.name: file.read_bytes() for file in sorted(folder.glob(pattern))}


def shards(folder):
    return contents(folder, "*.safetensors")


def relative(a, b):
    return float((a.double() - b.double()).norm() / b.double().norm())


def same_bytes(a, b):
    return a.shape == b.shape and torch.equal(*(x.contiguous().view(-1).view(torch.uint8) for x in (a, b)))


def weight(stored, module):
    return stored[f"{module}.weight"].float() * stored[f"{module}.weight_scale"].float().reshape(-1, 1)


def edited(source, folder, change=None, config=None):
    """A copy of a checkpoint, after `change(tensors)` and `config(settings)` have altered it in place."""
    source = CORPUS / source
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    stored, settings = tensors(source), read_json(source / "config.json")
    if change:
        change(stored)
    if config:
        config(settings)
    save_file({key: value.contiguous().clone() for key, value in stored.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def renaming(old, new):
    def change(stored):
        for key in [key for key in stored if key.endswith(old)]:
            stored[key.removesuffix(old) + new] = stored.pop(key)

    return change


def random_model(folder, family, dtype=torch.float32, auto=transformers.AutoModelForCausalLM, **overrides):
    """A seeded model from transformers, with norms and biases far from their trivial values."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "head_dim": 16, "vocab_size": 264, "max_position_embeddings": 4096}
    sizes |= {"bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 258, "initializer_range": 0.1}
    if family in ("mistral", "gemma2", "gemma3_text"):
        sizes["sliding_window"] = 24
    if family in ("gemma2", "gemma3_text"):
        sizes |= {"layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 20}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | overrides)
    return saved(auto.from_config(config), folder, dtype)


def saved(model, folder, dtype=torch.float32):
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    for file in (CORPUS / "base-llama").glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


@cache
def family_model(family):
    return random_model(CORPUS / f"random-{family}", family)


def token_ids(length=48, batch=1, seed=0):
    return torch.randint(1, 256, (batch, length), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def float_logits(folder, ids, **settings):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **settings)(ids).logits


def command(*words):
    return [sys.executable, "-m", "rbln_quant", *map(str, words)]


def process(*words, env=None, **options):
    # Under a limit on the size of files, Python would leave truncated bytecode for the other tests to import.
    env = {**(env or os.environ), "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(command(*words), env=env, capture_output=True, text=True, timeout=600, **options)


def change_json(path, **settings):
    path.write_text(json.dumps(read_json(path) | settings))


def with_bos(folder):
    """Make the corpus's tokenizer open each text with its BOS."""
    opening, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    tokens = {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}}
    processor = {"type": "TemplateProcessing", "single": [opening, text], "pair": [text], "special_tokens": tokens}
    change_json(folder / "tokenizer.json", post_processor=processor)
    return folder


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
