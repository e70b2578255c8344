"""Every vision-language family through every command, with an image in the prompt, against transformers."""

import importlib.util
import json

import pytest
import torch
import transformers
from PIL import Image
from support import ATOM, edited, read_json, relative, same_bytes, tensors
from tiny_models import scales_for
from tiny_processors import with_processor
from tiny_vision import VISION_MODELS, image_inputs, tiny_vision, vision_logits

import rbln_quant
from rbln_quant.data.processor import load_processor
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe

DATA = {"samples": 8, "seq_len": 128}
ANSWER = "It shows a gradient, from dark to light."


@pytest.fixture
def chats(tmp_path):
    Image.radial_gradient("L").resize((32, 32)).convert("RGB").save(tmp_path / "picture.png")
    question = [{"type": "image", "path": "picture.png"}, {"type": "text", "text": "What is this?"}]
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": ANSWER}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    return tmp_path / "chats.jsonl"


def kl(theirs, ours):
    theirs, ours = theirs.log_softmax(-1), ours.log_softmax(-1)
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


@pytest.mark.parametrize("name", VISION_MODELS)
@torch.no_grad()
def test_family(name, chats, tmp_path):
    source, inputs, scales = with_processor(name), image_inputs(name), scales_for(VISION_MODELS[name][0])
    expected = vision_logits(source, inputs)
    plain, folded, calibrated, converted, int4 = (tmp_path / str(n) for n in range(5))
    assert relative(rbln_quant.load(source)(**inputs).logits, expected) < 1e-4

    rbln_quant.quantize(source, plain, weights="int8")
    assert read_json(plain / "config.json")["architectures"] == read_json(source / "config.json")["architectures"]
    rounded = vision_logits(plain, inputs)
    assert relative(rounded, expected) < 0.06

    result = rbln_quant.quantize(source, folded, weights="int8", effort="balanced", **scales, **DATA)
    assert result["calibration"]["images"] > 0 and result["task"] == "image-text-to-text"
    assert relative(vision_logits(folded, inputs), expected) < 0.15
    rotated = "rotate_residual" in [step["step"] for step in result["steps"]]
    assert rotated != any("stream is not rotated" in note for note in result["notes"])
    assert rotated == (name not in ("exaone4_5", "gemma3", "gemma4"))

    rbln_quant.calibrate_scales(plain, calibrated, **scales, **DATA)
    rbln_quant.convert(calibrated, converted, activations="fp16", kv_cache="fp16")
    assert relative(vision_logits(converted, inputs), rounded) < 1e-4
    assert 0 < rbln_quant.evaluate(calibrated, reference=source, data=chats)["images"]["kl"] < 0.02
    assert rbln_quant.generate(plain, "What is this?", image=tmp_path / "picture.png", max_new_tokens=2)["tokens"]

    rbln_quant.quantize(source, int4, weights="int4", **DATA)
    if not importlib.util.find_spec("optimum"):
        pytest.skip("the rest needs optimum-rbln, which pins transformers")
    assert rbln_quant.compile(int4, npu=ATOM, dry_run=True)["logit_error"] < 1e-4


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])  # which add to the stream between blocks, and mask otherwise
def test_answers_about_images_are_scored_apart_from_text(name, chats, out):
    source = with_processor(name)
    rbln_quant.quantize(source, out, weights="int4", effort="fast")
    processor, (chat,) = load_processor(describe(open_checkpoint(source))), [json.loads(chats.read_text())["messages"]]
    picture = Image.open(chats.parent / "picture.png")
    chat[1]["content"] = [{"type": "text", "text": ANSWER}]
    asked, whole = (
        dict(processor(text=text, images=[picture], add_special_tokens=False, return_tensors="pt"))
        for text in (
            processor.apply_chat_template(chat[:1], add_generation_prompt=True),
            processor.apply_chat_template(chat),
        )
    )
    alone = rbln_quant.evaluate(out, reference=source, data=chats)
    first = asked["input_ids"].shape[1]
    answer = slice(first - 1, first - 1 + alone["images"]["tokens"])
    assert alone["images"]["tokens"] >= len(processor.tokenizer(ANSWER, add_special_tokens=False).input_ids)
    expected = kl(*(vision_logits(folder, whole)[0, answer] for folder in (source, out)))
    assert alone["kl"] == alone["images"]["kl"] == pytest.approx(expected, rel=1e-3)

    text = json.dumps({"text": "A line of plain text, long enough for a window or two. " * 4})
    (chats.parent / "text.jsonl").write_text(text)
    chats.write_text(f"{chats.read_text()}\n{text}")
    mixed = rbln_quant.evaluate(out, reference=source, data=chats, seq_len=128)
    assert mixed["images"]["kl"] == pytest.approx(expected, rel=1e-3)
    assert (
        mixed["kl"] == rbln_quant.evaluate(out, reference=source, data=chats.parent / "text.jsonl", seq_len=128)["kl"]
    )
    between = (mixed["kl"] + mixed["images"]["kl"]) / 2
    assert not rbln_quant.evaluate(out, reference=source, data=chats, seq_len=128, max_kl=between)["passed"]


def test_a_tower_keeps_its_bytes_under_the_names_of_its_modules(out):
    source = tiny_vision("llava")
    rbln_quant.quantize(source, out, weights="int4", **DATA)
    model, ours = transformers.LlavaForConditionalGeneration.from_pretrained(source), tensors(out)
    tower = {name: values for name, values in model.state_dict().items() if name.startswith("model.vision_tower.")}
    assert tower and all(same_bytes(ours[name], values) for name, values in tower.items())


@pytest.mark.parametrize(
    ("change", "phrases"),
    [
        (lambda stored: stored.pop("visual.merger.mlp.2.bias"), ["visual.merger.mlp.2.bias", "missing"]),
        (lambda stored: stored.update({"visual.extra.weight": torch.ones(2)}), ["visual.extra.weight", "no such"]),
        (lambda stored: stored.update({"audio.weight": torch.ones(2)}), ["audio.weight", "no such"]),
        (lambda stored: stored.update({"visual.merger.mlp.2.bias": torch.ones(2)}), ["mlp.2.bias", "[64]"]),
    ],
)
def test_a_tower_must_be_the_one_in_the_config(change, phrases, source, refused):
    refused(["quantize", edited(tiny_vision("qwen2_vl"), source, change), "--weights", "int8"], *phrases)


@pytest.mark.parametrize(
    ("name", "settings", "phrase"),
    [
        ("gemma4", {"num_kv_shared_layers": 1}, "share a KV cache"),
        ("gemma4", {"enable_moe_block": True}, "experts"),
        ("llava", {"model_type": "cohere2"}, "its language model is a cohere2"),
    ],
)
def test_decoders_that_cannot_run(name, settings, phrase, source, refused):
    edited(tiny_vision(name), source, config=lambda config: config["text_config"].update(settings))
    refused(["quantize", source, "--weights", "int8"], phrase)


def test_static_scales_that_cannot_be_folded_are_refused(refused):
    words = ["--weights", "int8", "--activations", "int8", "--static"]
    refused(["quantize", tiny_vision("gemma4"), *words], "nothing before o_proj", "dynamic")
