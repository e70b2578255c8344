"""The simulator, `generate` and `evaluate`, against transformers and the independent scorer."""

import itertools
import json

import pytest
import score
import torch
import transformers
from PIL import Image
from support import FAMILIES, SMALL, TEXT, edited, family_model, float_logits, relative, token_ids
from tiny_models import outputs, tiny
from tiny_processors import with_processor
from tiny_vision import VISION_MODELS, image_inputs, random_vision_model, tiny_vision

import rbln_quant
from rbln_quant.data.processor import load_processor
from rbln_quant.declaration import as_flags, declared
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.options.commands import GenerateOptions
from rbln_quant.recipe.file import _checked
from rbln_quant.runtime.loading import ModelLoader
from rbln_quant.simulator.simulator import Simulator

SCHEMES = {
    "int4": {"weights": "int4"},
    "dynamic": {"weights": "int8", "activations": "int8"},
    "static": {"weights": "int8", "activations": "int8", "static": True},
    "fp8": {"weights": "fp8", "activations": "fp8", "kv_cache": "fp8"},
}


def simulated(folder, ids, **options):
    """Two sequences that stand at different positions: their logits from prefill, then from ten batched steps."""
    simulator = Simulator(ModelLoader.as_stored(open_checkpoint(folder)), length=96, chunk=16, batch=2, **options)
    prompts = (37, 16)
    logits = [simulator.prefill(ids[b, :n].tolist(), b, every_position=True) for b, n in enumerate(prompts)]
    steps = torch.stack([simulator.decode([ids[b, n + t] for b, n in enumerate(prompts)]) for t in range(10)], 1)
    return [torch.cat(parts) for parts in zip(logits, steps, strict=True)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"partition": 32}, {"masked": True}, {"partition": 32, "masked": True}])
def test_a_float_model_matches_transformers(family, options):
    ids = token_ids(batch=2)
    as_in_the_sdk = {"attn_logit_softcapping": None} if family == "gemma2" else {}
    expected = float_logits(family_model(family), ids, **as_in_the_sdk)
    for ours, theirs in zip(simulated(family_model(family), ids, **options), expected, strict=True):
        assert relative(ours, theirs[: len(ours)]) < 1e-5


@pytest.mark.parametrize(
    "name", ["gemma4", "gemma4 with per-layer embeddings and keys as values", "qwen3_5", "phi", "opt"]
)
def test_other_decoders_match_transformers(name):
    (folder, _), ids = tiny(name), token_ids(batch=2)
    for ours, theirs in zip(simulated(folder, ids), outputs(folder, ids), strict=True):
        assert relative(ours, theirs[: len(ours)]) < 1e-5


def twice(inputs):
    """The prompt two times over, with another image the second time."""
    other = inputs | {"pixel_values": inputs["pixel_values"].flip(-1)}
    along_tokens = ("input_ids", "token_type_ids", "mm_token_type_ids")
    return {key: torch.cat([values, other[key]], int(key in along_tokens)) for key, values in inputs.items()}


@torch.no_grad()
def check_with_images(folder, prompts, **options):
    """Each prompt in a slot of its own, against transformers' forward pass and then its `generate`."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    runnable = ModelLoader.as_stored(open_checkpoint(folder))
    simulator = Simulator(runnable, length=192, chunk=16, batch=len(prompts), **options)
    simulator.prefill(range(40))  # nothing of it may stay behind
    search = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None}
    answers = []
    for slot, inputs in enumerate(prompts):
        image = {key: values for key, values in inputs.items() if key != "input_ids"}
        ours = simulator.prefill(inputs["input_ids"][0].tolist(), slot, every_position=True, image=image)
        torch.testing.assert_close(ours, model(**inputs).logits[0], atol=1e-4, rtol=0)
        vars(model.model)["rope_deltas"] = None  # transformers keeps the last prompt's
        answers.append(
            torch.cat(model.generate(**inputs, **search, output_logits=True, return_dict_in_generate=True).logits)
        )
    expected = torch.stack(answers, 1)
    for before, after in itertools.pairwise(expected):
        torch.testing.assert_close(simulator.decode(before.argmax(-1).tolist()), after, atol=1e-4, rtol=0)


def three_prompts(name):
    one, two = image_inputs(name), twice(image_inputs(name))
    if name == "paligemma":  # it has one prefix, which holds every image
        two["token_type_ids"] = (torch.arange(78) >= 70).long()[None]
    return [one, {"input_ids": torch.arange(20, 53)[None]}, two]


@pytest.mark.parametrize("name", VISION_MODELS)
def test_images_match_transformers(name):
    check_with_images(tiny_vision(name), three_prompts(name))


def with_decoder(name, folder, **settings):
    model_type, given, _ = VISION_MODELS[name]
    return random_vision_model(folder, model_type, given | {"text_config": given["text_config"] | settings})


@pytest.mark.parametrize("options", [{"partition": 32}, {"masked": True}])
@pytest.mark.parametrize(
    ("name", "settings"), [("gemma3", {}), ("gemma4", {"hidden_size_per_layer_input": 8}), ("exaone4_5", {})]
)
def test_images_longer_than_the_window_match_transformers(name, settings, options, source):
    check_with_images(with_decoder(name, source, sliding_window=12, **settings), three_prompts(name), **options)


def test_a_prefix_longer_than_the_window_is_refused(source):
    with_decoder("paligemma", source, model_type="gemma2", sliding_window=30, attn_logit_softcapping=None)
    short, _, long = three_prompts("paligemma")
    check_with_images(source, [short])
    with pytest.raises(rbln_quant.RblnQuantError, match="longer than the sliding window"):
        check_with_images(source, [long])


@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_simulator_and_evaluate_match_the_independent_scorer(scheme, out):
    folder, ids = family_model("qwen3"), token_ids(batch=2)
    quantization = rbln_quant.quantize(folder, out, **SCHEMES[scheme], **SMALL)["quantization"]
    model, plain = score.load(out, quantization), score.load(out, {"weights": quantization["weights"]})
    ours, theirs = simulated(out, ids, partition=32)[0], model(ids).logits[0, :47]
    # A last-bit difference can flip one rounding, but leaving rounding out would be far worse.
    assert relative(ours, theirs) < max(1e-5, 0.5 * relative(plain(ids).logits[0, :47], theirs))

    rows = score.windows(transformers.AutoTokenizer.from_pretrained(folder), TEXT.read_text("utf-8"), 4)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    result = rbln_quant.evaluate(out, reference=folder, data=TEXT, samples=4)
    for key, value in score.score(model, reference, rows).items():
        assert result[key] == pytest.approx(value, rel=0.02)
    assert result["kl_by_source"]["weights"] == pytest.approx(score.score(plain, reference, rows)["kl"], rel=0.02)
    assert sum(result["kl_by_source"].values()) == pytest.approx(result["kl"], rel=0.01)
    assert [0 < layer["error"] < 0.5 for layer in result["layers"]] == [True, True]  # despite any rotation


@pytest.mark.parametrize("chat", [False, True])
def test_generate_is_transformers_greedy_search(chat, source):
    edited(family_model("llama"), source)
    (source / "chat_template.jinja").write_text("Q: {{ messages[0].content }}{{ ' A:' if add_generation_prompt }}")
    tokenizer, pieces = transformers.AutoTokenizer.from_pretrained(source), []
    ids = tokenizer("Q: 안녕 A:" if chat else "안녕", add_special_tokens=not chat, return_tensors="pt").input_ids
    expected = transformers.AutoModelForCausalLM.from_pretrained(source).generate(
        ids, max_new_tokens=70, do_sample=False
    )
    result = rbln_quant.generate(source, "안녕", max_new_tokens=70, chat=chat, stream=pieces.append)
    assert result["tokens"] == expected[0, ids.shape[1] :].tolist()
    assert len(pieces) > 1 and "".join(pieces) == result["text"]
    assert result["text"] == tokenizer.decode(
        result["tokens"], skip_special_tokens=True, clean_up_tokenization_spaces=False
    )


@pytest.fixture
def pictures(tmp_path):
    files = [tmp_path / "across.png", tmp_path / "round.png"]
    for file, picture in zip(files, (Image.linear_gradient("L"), Image.radial_gradient("L")), strict=True):
        picture.convert("RGB").save(file)
    return files


@pytest.mark.parametrize(
    ("name", "count", "chat", "text"),
    [
        ("qwen3_vl", 2, True, "user: " + "<|vision_start|><|image_pad|><|vision_end|>" * 2 + "Why?{eos}\nassistant: "),
        ("idefics3", 0, True, "user: Why?{eos}\nassistant: "),
        ("llava", 1, False, "<image>Why?"),
        ("paligemma", 1, False, "<image>Why?"),
    ],
)
def test_generate_with_images_is_transformers_greedy_search(name, count, chat, text, pictures, cli):
    folder, files = with_processor(name), pictures[:count]
    processor = load_processor(describe(open_checkpoint(folder)))
    images = [[Image.open(file) for file in files]] if files else None
    text = text.format(eos=processor.tokenizer.eos_token)
    inputs = processor(text=text, images=images, add_special_tokens=bool(files), return_tensors="pt")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    expected = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0].tolist()
    flags = as_flags({"image": files, "max_new_tokens": 8} | ({"chat": True} if chat else {}))
    result = json.loads(cli("generate", folder, "Why?", *flags, "--json").stdout)
    assert result["prompt_tokens"] == inputs["input_ids"].shape[1]
    assert result["tokens"] == expected[result["prompt_tokens"] :]


def test_unusable_images_are_refused_before_the_model_is_loaded(pictures, monkeypatch):
    monkeypatch.delattr(ModelLoader, "load")
    for folder, image, message in [
        (family_model("llama"), pictures[0], "cannot see images"),
        (tiny_vision("llava"), str(pictures[0]), "no preprocessor_config.json"),
        (with_processor("llava"), [pictures[0], "absent.png"], "--image absent.png is not a file"),
        (with_processor("llava"), TEXT, "no known format"),
        (with_processor("llava"), Image.new("RGB", (8, 8)), "must be the path of a file"),
    ]:
        with pytest.raises(rbln_quant.RblnQuantError, match=message):
            rbln_quant.generate(folder, "Why?", image=image)


def test_a_repeatable_option_takes_a_list_in_recipes(tmp_path):
    def read(value):
        return _checked({"image": value}, declared(GenerateOptions), where="recipe", base=tmp_path)["image"]

    assert read(["a", "b"]) == [str(tmp_path / "a"), str(tmp_path / "b")]
    assert read("a") == str(tmp_path / "a")
    with pytest.raises(rbln_quant.RblnQuantError, match="image must be a string, not 1"):
        read(["a", 1])


def test_generate_stops_at_the_generation_configs_eos(source):
    edited("ct-fp8-kv", source)
    first = rbln_quant.generate(source, "The", max_new_tokens=3)["tokens"][0]
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [257, first]}))
    assert rbln_quant.generate(source, "The")["tokens"] == [first]
