"""Tiny models whose weights are set to do one thing, so that a fault can be built into a twin."""

import json

import torch
import transformers
from support import CORPUS

TEMPLATE = (
    "{% if tools %}[tools]{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}</s>{% endfor %}"
    "{% if add_generation_prompt %}"
    "{{ '<call>' if tools else '<think>' if enable_thinking else '[assistant]' }}{% endif %}"
)
CALL = ['{"name": "weather", ', '"arguments": {"city": ', '"Seoul"', "}}", "</s>"]
WEATHER = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
SOUND = {
    "[assistant]": ["Hello", " there", " friend", "</s>"],
    "<call>": CALL,
    "<think>": ["Hmm.\n\n", " Well", "</think>", "42", "\n\nBye", "</s>"],
}
WORDS = [*SOUND, *(word for words in SOUND.values() for word in words), '"Busan"', "}]", " again"]
SIZE = 320


def tokenizer():
    loaded = transformers.AutoTokenizer.from_pretrained(CORPUS / "base-llama")
    loaded.add_tokens(WORDS)
    loaded.chat_template = TEMPLATE
    return loaded


def _blank(family="llama", **settings):
    """Each token is a channel of its own, and the one layer adds nothing."""
    sizes = {"vocab_size": SIZE, "hidden_size": SIZE, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 64}
    sizes |= {"num_attention_heads": 5, "num_key_value_heads": 5, "max_position_embeddings": 4096}
    config = transformers.AutoConfig.for_model(family, bos_token_id=256, eos_token_id=257, **sizes | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            parameter.copy_(1e-4 * torch.randn(parameter.shape, generator=torch.manual_seed(0)))
    model.model.embed_tokens.weight += torch.eye(SIZE)
    return model


def _saved(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def scripted(folder, **changes):
    """After each token comes the next of its script. `changes` are by name: a token, and what follows it instead."""
    model, ids = _blank(), tokenizer().convert_tokens_to_ids
    following = {a: b for start, words in SOUND.items() for a, b in zip([start, *words], words, strict=False)}
    for token, then in (following | dict(changes.values())).items():
        model.lm_head.weight[ids(then), ids(token)] = 1
    return _saved(model, folder)


def bad_at_korean(folder):
    """It goes astray after the bytes with which Hangul starts, and nowhere else."""
    model, loaded = transformers.AutoModelForCausalLM.from_pretrained(scripted(folder)), tokenizer()
    for syllable in "\uac00\ub098\uc544\ud558":
        model.lm_head.weight.data[0, loaded(syllable, add_special_tokens=False).input_ids[0]] = 0.2
    return _saved(model, folder)


def remembering(folder, window):
    """After a digit it expects those that it can see, however far back they are, within its window."""
    model, digits = _blank("mistral", sliding_window=window), tokenizer().convert_tokens_to_ids(list("0123456789"))
    attention, slowest = model.model.layers[0].self_attn, 31  # the channel that RoPE hardly turns
    for number, digit in enumerate(digits):
        attention.q_proj.weight[slowest, digit] = attention.k_proj.weight[slowest, digit] = 0.5
        attention.v_proj.weight[number, digit] = 1 / SIZE**0.5
        attention.o_proj.weight[SIZE - 1 - number, number] = 1
        model.lm_head.weight[digit, SIZE - 1 - number] = 2
    return _saved(model, folder)


def task_file(folder, questions=12):
    rows = [{"question": f"What is {n} plus {42 - n}?", "answer": "42"} for n in range(questions)]
    (folder / "sums.json").write_text(json.dumps(rows))
    task = {"task": "sums", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "sums.json"}}}
    task |= {
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "answer",
    }
    task |= {"generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 12}, "metric_list": [{"metric": "exact_match"}]}
    (folder / "sums.yaml").write_text(json.dumps(task))
    return folder / "sums.yaml"
