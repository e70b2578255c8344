"""An output tokenizes as its source does, whichever kind of tokenizer file that has."""

import json
import shutil

import pytest
import sentencepiece
import tokenizers
import transformers
from support import SMALL, TEXT, contents, random_model, read_json, relative, token_ids
from tiny_models import outputs, tiny
from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

import rbln_quant
from rbln_quant.data.tokenizer import load_tokenizer
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe

PROBE = "a b.\n\nIt's 1111  a  b.\n\n 안녕"
OWN_SPLIT = r"\p{N}{1,3}| ?\p{L}+| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"


def with_byte_level_tokenizer(folder, label, split=OWN_SPLIT, **settings):
    """The 256 bytes and a few merges, which the split decides on. Returns the ids of the probe."""
    tokenizer = Tokenizer(tokenizers.models.BPE())
    steps = [pre_tokenizers.Split(Regex(split), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    tokenizer.normalizer = normalizers.NFC()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=262, initial_alphabet=alphabet, special_tokens=["</s>"])
    tokenizer.train_from_iterator(["a b.\n\n111 a b.\n\n111"] * 9, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings |= {"tokenizer_class": label, "eos_token": "</s>", "bos_token": "</s>", "unk_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"pad_token": "</s>"}))
    return tokenizer.encode(PROBE).ids


def ids_of(folder):
    """As users get them, and as calibration does."""
    theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)(PROBE).input_ids
    assert load_tokenizer(describe(open_checkpoint(folder)))(PROBE).input_ids == theirs
    return theirs


@pytest.mark.parametrize(
    ("name", "label", "settings"),
    [
        ("llama", "LlamaTokenizerFast", {}),
        ("llama", "LlamaTokenizer", {}),
        ("mistral", "LlamaTokenizerFast", {}),
        ("phi3", "GPT2Tokenizer", {}),
        ("phi3 with a window", "GPT2Tokenizer", {}),
        ("granite", "GPT2Tokenizer", {}),
        ("exaone", "GPT2Tokenizer", {}),
        ("seed_oss", "PreTrainedTokenizerFast", {}),
        ("ernie", "Ernie4_5_Tokenizer", {"auto_map": {"AutoTokenizer": ["tokenization.Ernie4_5_Tokenizer", None]}}),
    ],
)
def test_the_ids_are_those_of_tokenizer_json(name, label, settings, source, out, cli):
    expected = with_byte_level_tokenizer(shutil.copytree(tiny(name)[0], source), label, **settings)
    assert load_tokenizer(describe(open_checkpoint(source)))(PROBE).input_ids == expected
    assert cli("quantize", source, "-o", out, "--weights", "int8").exit_code == 0
    assert ids_of(out) == expected
    assert contents(out)["tokenizer.json"] == contents(source)["tokenizer.json"]


@pytest.mark.parametrize(("split", "model_type"), [(PRETOKENIZE_REGEX, "qwen2"), (OWN_SPLIT, "llama")])
def test_seed_oss_is_a_qwen2_only_if_that_keeps_its_tokens(split, model_type, source, out):
    expected = with_byte_level_tokenizer(shutil.copytree(tiny("seed_oss")[0], source), "PreTrainedTokenizerFast", split)
    rbln_quant.quantize(source, out, weights="int8")
    assert read_json(out / "config.json")["model_type"] == model_type
    assert ids_of(out) == expected
    assert relative(outputs(out, token_ids()), outputs(source, token_ids())) < 0.06


def test_a_sound_label_is_left_alone(source, out):
    with_byte_level_tokenizer(shutil.copytree(tiny("llama")[0], source), "GPT2Tokenizer")
    rbln_quant.quantize(source, out, weights="int8")
    assert contents(out, "tokenizer*") == contents(source, "tokenizer*")


@pytest.mark.parametrize("family", ["llama", "mistral", "phi3"])
def test_a_sentencepiece_model_alone(family, source, out, cli):
    (random_model(source, family, vocab_size=800) / "tokenizer.json").unlink()
    with (source / "tokenizer.model").open("wb") as file:
        settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(input=TEXT, model_writer=file, vocab_size=800, **settings)
    (source / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    result = cli("quantize", source, "-o", out, "--weights", "int4", "--samples", SMALL["samples"], "--seq-len", 64)
    assert result.exit_code == 0, result.output
    text = "The model's 12 layers, 안녕"
    ours = transformers.AutoTokenizer.from_pretrained(out)(text, add_special_tokens=False).input_ids
    expected = sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model")).encode(text)
    if family == "mistral":  # whose first space transformers leaves out, for the source too
        expected = transformers.AutoTokenizer.from_pretrained(source)(text, add_special_tokens=False).input_ids
    assert ours == expected
