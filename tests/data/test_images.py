"""Chats with images, against what the model's processor makes of them."""

import base64
import io
import json
import shutil
import sys

import datasets
import numpy as np
import pytest
import torch
import transformers
from draw_pictures import drawn_chats
from PIL import Image
from support import CORPUS, TEXT, contents
from tiny_processors import PROCESSORS, with_processor
from tiny_vision import IMAGE, tiny_vision, vision_logits

import rbln_quant
from rbln_quant.data import sources
from rbln_quant.data.calibration_set import load_samples
from rbln_quant.data.images import decoded_image
from rbln_quant.data.processor import load_processor, prompt_with_images
from rbln_quant.data.prompts import asking
from rbln_quant.data.scoring_set import scoring_windows
from rbln_quant.data.sources import locate
from rbln_quant.data.tokenizer import load_tokenizer
from rbln_quant.errors import RblnQuantError
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe
from rbln_quant.options.groups import CalibrationOptions, HubOptions

QUESTION, ANSWER = "What does this picture show?", "Coloured noise, and nothing else."
PROSE = TEXT.read_text("utf-8")[:4000]


def source(name):
    return describe(open_checkpoint(with_processor(name) if isinstance(name, str) else name))


def noise(seed=0, size=(40, 28)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def text(words):
    return {"type": "text", "text": words}


def chat(*images, question=QUESTION, answer=ANSWER):
    return [{"role": "user", "content": [*images, text(question)]}, {"role": "assistant", "content": [text(answer)]}]


def at(path):
    return {"type": "image", "path": str(path)}


def strings(question):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": ANSWER}]


def written(folder, *rows):
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "chats.jsonl"


def loaded(name, data=None, **options):
    return load_samples(source(name), CalibrationOptions(data=data, **options), "balanced")


def processed(processor, messages, **options):
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **options)


def assert_same(pictured, expected):
    assert torch.equal(pictured.ids, expected["input_ids"])
    assert "pixel_values" in pictured.image and not {"attention_mask", "labels"} & set(pictured.image)
    assert all(torch.equal(values, expected[name]) for name, values in pictured.image.items())


@pytest.fixture
def folder(tmp_path):
    noise().save(tmp_path / "a b.png")
    noise(1, (30, 50)).save(tmp_path / "c.png")
    return tmp_path


@pytest.mark.parametrize("name", [name for name in PROCESSORS if name != "paligemma"])
def test_each_family_gets_what_its_processor_gives(name, folder):
    first, second = at(folder / "a b.png"), at(folder / "c.png")
    messages = [*chat(first), *chat(second, question="And this one?", answer="More of it.")]
    (pictured,) = loaded(name, written(folder, {"messages": messages})).pictured
    processor = load_processor(source(name))
    expected = processed(processor, messages)
    assert type(processor).__name__ == PROCESSORS[name]["class"]
    assert_same(pictured, expected)
    assert processor.tokenizer.decode(pictured.ids[0, pictured.answers]) == ANSWER + "More of it."
    ours = vision_logits(with_processor(name), {"input_ids": pictured.ids, **pictured.image})
    torch.testing.assert_close(ours, vision_logits(with_processor(name), expected))

    prompt = prompt_with_images(source(name), asking(QUESTION), [folder / "a b.png"], chat=True)
    assert_same(prompt, processed(processor, chat(first)[:1], add_generation_prompt=True))
    assert not prompt.answers.any()
    assert IMAGE in prompt_with_images(source(name), asking("A"), [folder / "c.png"], chat=False).ids


def test_a_model_without_a_template_takes_the_answer_as_a_suffix(folder):
    (pictured,) = loaded("paligemma", written(folder, {"messages": chat(at("a b.png"))})).pictured
    processor = load_processor(source("paligemma"))
    expected = processor(images=noise(), text=f"<image>{QUESTION}", suffix=ANSWER, return_tensors="pt")
    assert_same(pictured, expected)
    assert torch.equal(pictured.answers, expected["labels"][0] != -100)
    assert vision_logits(with_processor("paligemma"), {"input_ids": pictured.ids, **pictured.image}).isfinite().all()
    with pytest.raises(RblnQuantError, match="drop --chat"):
        prompt_with_images(source("paligemma"), asking(QUESTION), [folder / "c.png"], chat=True)


def test_the_processor_is_the_one_that_transformers_loads(folder):
    try:
        theirs = transformers.AutoProcessor.from_pretrained(with_processor("llava_next"), backend="pil")
    except (ImportError, ValueError):
        pytest.skip("AutoProcessor needs torchvision in this version of transformers")
    messages = chat(at(folder / "c.png"))
    assert_same(loaded("llava_next", written(folder, {"messages": messages})).pictured[0], processed(theirs, messages))


def test_every_way_of_saving_an_image_gives_the_same_sequence(folder):
    file, encoded = folder / "a b.png", base64.b64encode(png(noise())).decode()
    parts = [
        at("a b.png"),
        {"type": "image", "image": str(file)},
        {"type": "image", "url": file.as_uri()},
        {"type": "image", "base64": encoded},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}", "detail": "low"}},
        {"type": "input_image", "image_url": "a b.png"},
    ]
    shared = [{"from": "human", "value": f"<image>\n{QUESTION}"}, {"from": "gpt", "value": ANSWER}]
    rows = [
        *({"messages": chat(part)} for part in parts),
        {"conversations": shared, "image": "a b.png"},
        {"messages": strings(f"<image>{QUESTION}"), "images": ["a b.png"]},
        {"messages": strings(QUESTION), "images": [{"path": "a b.png", "bytes": None}]},
        {"messages": chat({"type": "image", "text": None, "index": 0}), "images": [str(file)]},
        {"instruction": QUESTION, "output": ANSWER, "images": ["a b.png"]},
        {"prompt": chat({"type": "image"})[:1], "completion": chat()[1:], "image": "a b.png"},
    ]
    model, located = source("llava"), locate(str(written(folder, *rows)), None, HubOptions(), scoring=True)
    samples = scoring_windows(located, load_tokenizer(model), length=64, count=99, source=model)
    assert (len(samples.pictured), samples.sequences, samples.notes) == (len(rows), [], ())
    expected = processed(load_processor(model), chat(at(file)))
    for pictured in samples.pictured:
        assert_same(pictured, expected)


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_embedded_images_have_the_fingerprint_of_their_files(kind, folder):
    rows = [{"messages": chat({"type": "image"}), "images": [{"bytes": png(noise()), "path": "gone.png"}]}]
    table = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    saved = folder / ("rows.parquet" if kind == "parquet" else "rows")
    table.to_parquet(saved) if kind == "parquet" else table.save_to_disk(saved)
    summary = loaded("llava", saved).summary()
    same = loaded("llava", written(folder, {"messages": chat(at("a b.png"))})).summary()
    other = loaded("llava", written(folder, {"messages": chat(at("c.png"))})).summary()
    assert summary | {"data": "", "sources": []} == same | {"data": "", "sources": []}
    assert (summary["sequences"], summary["images"]) == (1, 1)
    assert other["tokens"] == same["tokens"] and other["sha256"] != same["sha256"]


def test_pixels_are_as_a_viewer_shows_them(tmp_path):
    def shown(image, suffix=".png", **options):
        image.save(tmp_path / f"x{suffix}", **options)
        return np.asarray(decoded_image(tmp_path / f"x{suffix}", "here"))

    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    assert np.array_equal(shown(noise(), exif=exif), np.rot90(np.asarray(noise()), -1))
    assert shown(Image.new("RGBA", (2, 2), (0, 0, 0, 0))).min() == 255
    assert shown(Image.new("LA", (2, 2), (0, 51)))[0, 0].tolist() == [204] * 3
    palette = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    palette.putpalette([9, 9, 9, 200, 10, 20])
    assert shown(palette, transparency=0).tolist() == [[[255, 255, 255], [200, 10, 20]]]
    assert shown(Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)))[0, 0].tolist() == [100] * 3
    assert shown(Image.new("CMYK", (2, 2), (0, 255, 255, 0)), ".tiff")[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "is not a file"),
        (b"<html>", "no known format"),
        (png(noise())[:200], "cannot be read"),
        ("huge", "pixels"),
    ],
    ids=["missing", "page", "truncated", "huge"],
)
def test_a_bad_image_is_refused_by_record_and_file(content, cause, folder, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2000)
    if content:
        (folder / "bad.png").write_bytes(png(noise(size=(99, 99))) if content == "huge" else content)
    data = written(folder, {"messages": chat(at("c.png"))}, {"messages": chat(at("bad.png"))})
    with pytest.raises(RblnQuantError, match=rf"chats.jsonl, line 2: the image .*bad.png .*{cause}"):
        loaded("llava", data)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": chat({"type": "image", "url": "https://images.invalid/a.png"})}, "never fetched"),
        ({"messages": chat({"type": "image"})}, "1 places for images, and 0"),
        ({"messages": strings("<image>"), "images": ["c.png", "c.png"]}, "1 places for images, and 2"),
        ({"messages": chat(at("c.png"), {"type": "video", "path": "a.mp4"})}, "type video"),
        ({"messages": chat(*[at("c.png")] * 64)}, "only 1024 positions"),
    ],
)
def test_a_few_unusable_chats_are_skipped_and_many_are_refused(row, cause, folder):
    samples = loaded("llava", written(folder, {"messages": chat(at("c.png"))}, row))
    (note,) = samples.notes
    assert len(samples.pictured) == 1 and all(phrase in note.text for phrase in ("1 of 2", "line 2", cause))
    with pytest.raises(RblnQuantError, match=cause):
        loaded("llava", written(folder, row))


def test_an_image_column_is_never_left_out_in_silence(folder):
    (note,) = loaded("llava", written(folder, {"text": PROSE, "file_name": "c.png"})).notes
    assert "record 1" in note.text and "only a chat" in note.text
    blind = shutil.copytree(CORPUS / "base-llama", folder / "blind")
    (blind / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    (note,) = loaded(blind, written(folder, {"messages": strings(PROSE), "images": ["c.png"]})).notes
    assert "cannot see images" in note.text
    with pytest.raises(RblnQuantError, match="cannot see images"):
        loaded(blind, written(folder, {"messages": chat(at("c.png"))}))
    with pytest.raises(RblnQuantError, match="cannot see images"):
        prompt_with_images(source(blind), asking(QUESTION), [folder / "c.png"], chat=False)


def test_text_is_cut_after_the_images(folder):
    messages = chat(at(folder / "c.png"), question=PROSE[:100], answer=PROSE)
    whole, data = processed(load_processor(source("gemma3")), messages), written(folder, {"messages": messages})
    for length in (16, 1024):
        (pictured,) = loaded("gemma3", data, seq_len=length).pictured
        kept = pictured.ids.shape[1]
        assert_same(pictured, {**whole} | {name: whole[name][:, :kept] for name in ("input_ids", "token_type_ids")})
        assert (pictured.ids == IMAGE).sum() == 64
        assert pictured.answers.sum() == 16 if length == 16 else kept == 1024


def test_text_keeps_its_words_and_loses_placeholders(folder):
    question = f"Is <image> {PROSE[:60]}"
    rows = [{"messages": strings(question)}, {"messages": chat(at("c.png"), question=question)}]
    samples, processor = loaded("llava", written(folder, *rows)), load_processor(source("llava"))
    cleaned = question.replace("<image>", "")
    assert samples.sequences == processed(processor, chat(question=cleaned))["input_ids"].tolist()
    assert_same(samples.pictured[0], processed(processor, chat(at(folder / "c.png"), question=cleaned)))


@pytest.mark.parametrize("large", [False, True])
def test_only_the_chosen_images_are_decoded(large, folder, monkeypatch):
    monkeypatch.setattr(sources, "SMALL", 0 if large else 2**20)
    opened, real = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file, **options: opened.append(file) or real(file, **options))
    words = TEXT.read_text("utf-8")
    rows = [
        {"messages": chat(at("c.png"), answer=f"Number {i}.")} if i % 2 else {"text": words[256 * i : 256 * (i + 1)]}
        for i in range(120)
    ]
    samples = loaded("llava", written(folder, *rows), samples=8, seq_len=64)
    assert len(opened) == len(samples.pictured) and 3 <= len(opened) <= 5
    assert len(samples.sequences) + len(samples.pictured) == 8 and not samples.exhausted


def test_one_chat_many_times_is_too_uniform(folder):
    with pytest.raises(RblnQuantError, match="6 chats with images, only 1 differ"):
        loaded("llava", written(folder, *[{"messages": chat(at("c.png"))}] * 6))


def test_drawn_pictures_are_seeded_and_varied():
    def pixels(seed):
        return [image.tobytes() for image, _, _ in drawn_chats(8, seed)]

    first = pixels(0)
    assert first == pixels(0) and len({*first, *pixels(1)}) == 16


def test_built_in_pictures_take_one_tile_beside_the_text():
    samples, processor = loaded("idefics3", samples=3), load_processor(source("idefics3"))
    assert len(samples.sequences) >= 3 and not samples.notes
    for pictured, (image, question, answer) in zip(samples.pictured, drawn_chats(3, 0), strict=True):
        messages = chat({"type": "image", "image": image}, question=question, answer=answer)
        assert_same(pictured, processed(processor, messages, processor_kwargs={"do_image_splitting": False}))
        assert pictured.image["pixel_values"].shape[1] == 1


def test_without_a_processor_or_pillow_only_the_users_images_are_refused(folder, monkeypatch):
    def check(model, phrase):
        samples = loaded(model, samples=2)
        assert samples.sequences and not samples.pictured and "images" not in samples.summary()
        assert phrase in samples.notes[0].text
        with pytest.raises(RblnQuantError) as refusal:
            loaded(model, written(folder, {"messages": chat(at("c.png"))}))
        assert phrase in str(refusal.value)

    check(tiny_vision("llava"), "no preprocessor_config.json")
    monkeypatch.setitem(sys.modules, "PIL", None)
    check(with_processor("llava"), "pip install 'rbln-quant[images]'")


def test_the_processors_files_are_copied(tmp_path):
    model = with_processor("qwen2_5_vl")
    rbln_quant.quantize(model, tmp_path / "out", weights="int8", effort="fast")
    ours, theirs = contents(tmp_path / "out"), contents(model)
    for file in ("preprocessor_config", "video_preprocessor_config", "processor_config", "chat_template"):
        assert ours[f"{file}.json"] == theirs[f"{file}.json"]


def test_generate_keeps_a_prompt_that_the_template_takes_only_as_parts():
    expected = processed(load_processor(source("llava")), chat()[:1], add_generation_prompt=True)["input_ids"]
    result = rbln_quant.generate(with_processor("llava"), prompt=QUESTION, chat=True, max_new_tokens=1)
    assert result["prompt_tokens"] == expected.shape[1]


def test_a_float_picture_is_refused(tmp_path):
    Image.new("F", (32, 32), 0.5).save(tmp_path / "a.tiff")
    with pytest.raises(rbln_quant.RblnQuantError, match="floats"):
        decoded_image(tmp_path / "a.tiff", "a row")
