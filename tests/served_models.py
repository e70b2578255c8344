"""Tiny models of sizes that vllm-rbln takes, and the commands that rbln-quant prints for them."""

import html
import re
from pathlib import Path

import torch
import vllm_server
from support import REBEL, random_model, relative, token_ids
from tiny_experts import MIXTURES
from tiny_models import MODELS, as_exaone

import rbln_quant
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.runtime.loading import ModelLoader
from rbln_quant.simulator.simulator import Simulator

SIZES = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "max_position_embeddings": 2048}
SIZES |= {"initializer_range": 0.05}
IN_FLOAT32 = " --rbln-enforce-model-fp32"
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}


def servable(name, folder="source", **changes):
    """A model of tiny_models or tiny_experts."""
    model_type, _, settings = MODELS.get(name) or (name, None, MIXTURES[name] | _EXPERTS)
    settings = settings | SIZES
    if model_type in ("mistral", "ministral", "gemma2", "gemma3_text") or "sliding_window" in settings:
        settings["sliding_window"] = 64
    if model_type == "qwen2_moe":
        settings["shared_expert_intermediate_size"] = 256
    if model_type == "phi":
        settings["intermediate_size"] = 1024
    if model_type == "exaone":
        return as_exaone(random_model(Path("llama").absolute(), "llama", **settings), Path(folder))
    return random_model(Path(folder), model_type, **settings | changes)


def serve_lines(text):
    return re.findall(r"vllm serve [^<\n]*", html.unescape(text))


def simulated(folder, prompt, forced):
    simulator = Simulator(ModelLoader.as_stored(open_checkpoint(folder)), length=2048, chunk=128)
    return torch.cat([simulator.prefill(prompt), *(simulator.decode([token]) for token in forced)])


def error_of(line, folder, *, length=600, npu=REBEL):
    """Of the real engine's logits against the simulator's, over two or more prefill chunks and some decode steps."""
    ids = token_ids(length + 4)[0].tolist()
    prompt, forced = ids[:length], ids[length:]
    return relative(vllm_server.logits(line, prompt, forced, npu), simulated(folder, prompt, forced))


def written(cli, *words):
    """Write `out` in the vllm layout, and return the one command that the summary, the card and the report give."""
    result = cli(*words, "-o", "out", "--layout", "vllm")
    assert result.exit_code == 0, result.output
    (line,) = serve_lines(result.stdout)
    rbln_quant.report("out", "page.html")
    assert serve_lines(Path("page.html").read_text()) == [line]
    assert serve_lines(Path("out/README.md").read_text()) == [line.replace("serve out", "serve MODEL")]
    return line
