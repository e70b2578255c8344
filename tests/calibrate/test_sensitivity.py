"""The gradients that weigh a linear's outputs, held against transformers' own model."""

import pytest
import torch
import transformers
from support import SMALL, TEXT, family_model, relative, shards, token_ids, write_rows
from tiny_models import MODELS, outputs, tiny
from tiny_vision import tiny_vision, vision_logits

import rbln_quant
from rbln_quant.calibrate import sensitivity
from rbln_quant.calibrate.calibration import Calibration
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.options.groups import JobOptions
from rbln_quant.planning import QUANTIZE, make_plan
from rbln_quant.runtime.block import read_planned_block
from rbln_quant.runtime.ranks import Ranks
from rbln_quant.runtime.runner import Runner
from rbln_quant.runtime.states import States, Store


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("name", ["self_attn.q_proj", "mlp.up_proj", "mlp.down_proj"])
@torch.no_grad()
def test_the_sensitivity_predicts_the_kl_of_noise_in_an_output(family, name, tmp_path, monkeypatch):
    """Noise of covariance C costs tr(G C) / 2. It is put along G's strongest direction, and along its weakest."""
    monkeypatch.setattr(sensitivity, "_MASSIVE", torch.inf)
    folder, ids, cpu = family_model(family), token_ids(64, 64), torch.device("cpu")
    plan = make_plan(describe(open_checkpoint(folder)), QUANTIZE, JobOptions(weights="int4", effort="best"))
    runner, store, batches = Runner(plan.source, cpu), Store(tmp_path, 1 << 30, cpu), [{"input_ids": ids}]
    gradients = sensitivity.Gradients(plan.method.weigh_outputs, runner, ranks=Ranks(), batches=batches)
    gradients.propagate(plan, store, first=0, rotation=None)
    block, floats = read_planned_block(plan, 0), States(store, runner.embed(batches))
    found = gradients.sensitivities(block, runner.build(block), floats)[name]
    costs, directions = torch.linalg.eigh(torch.block_diag(*found.blocks))

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    exact = model(ids).logits.double().log_softmax(-1)
    torch.manual_seed(0)
    for place in (0, -1):
        noise = 0.01 * torch.randn(*ids.shape, 1).sign() * directions[:, place]
        with model.model.layers[0].get_submodule(name).register_forward_hook(lambda _, x, y, noise=noise: y + noise):
            noisy = model(ids).logits.double().log_softmax(-1)
        kl = (exact.exp() * (exact - noisy)).sum()
        assert float(kl) == pytest.approx(0.01**2 * float(costs[place]) / 2, rel=0.3)
    assert costs[-1] > 2 * costs[0]


def test_best_beats_balanced_on_the_same_tokens(tmp_path):
    kl, source = {}, family_model("llama")
    for effort in ("balanced", "best"):
        rbln_quant.quantize(
            source, tmp_path / effort, weights="int4", effort=effort, samples=32, seq_len=128, data=TEXT
        )
        kl[effort] = rbln_quant.evaluate(tmp_path / effort, reference=source, data=TEXT)["kl"]
    assert kl["best"] < 0.9 * kl["balanced"]


def check_best(source, ids, expected, folder):
    errors, data = {}, write_rows(folder / "ids.jsonl", token_ids(64, 48, seed=1).tolist())
    for effort in ("fast", "best"):
        rbln_quant.quantize(source, folder / effort, weights="int8", effort=effort, data=data, seq_len=64, samples=48)
        errors[effort] = relative(rbln_quant.load(folder / effort)(input_ids=ids)[0], expected)
    assert errors["best"] < errors["fast"]


@pytest.mark.parametrize("name", [name for name, (kind, _, _) in MODELS.items() if name in (kind, "qwen3 embeddings")])
def test_best_runs_backward_through_every_kind_of_block(name, tmp_path):
    (source, same), ids = tiny(name), token_ids()
    check_best(source, ids, outputs(same, ids), tmp_path)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3", "gemma4", "paligemma"])
def test_best_in_a_model_that_sees(name, tmp_path):
    source, ids = tiny_vision(name), token_ids()
    check_best(source, ids, vision_logits(source, {"input_ids": ids}), tmp_path)


def test_best_resumes_to_the_same_bytes(out, monkeypatch):
    options, process = {"weights": "int4", "effort": "best", **SMALL}, Calibration.process

    def interrupted(self, block):
        if block.index == 1:
            raise KeyboardInterrupt
        process(self, block)

    rbln_quant.quantize(family_model("llama"), out.with_name("unbroken"), **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Calibration, "process", interrupted)
        rbln_quant.quantize(family_model("llama"), out, **options)
    done = []
    monkeypatch.setattr(Calibration, "process", lambda self, block: done.append(block.index) or process(self, block))
    rbln_quant.quantize(family_model("llama"), out, **options)
    assert done == [1] and shards(out) == shards(out.with_name("unbroken"))
