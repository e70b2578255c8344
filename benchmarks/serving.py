"""What matters in service, on the 135M model: the time that answers take, and KV scales at its full length."""

import argparse
import json
import time
from pathlib import Path

import torch
import transformers
from subjects import downloaded

import rbln_quant
from rbln_quant.data.prompts import Prompter, choose_prompts
from rbln_quant.evaluation.answers import answer
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.options.groups import ChatOptions
from rbln_quant.runtime.loading import ModelLoader

MODEL, PROMPTS, NEW_TOKENS, CONTEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 128, 8192
SECTIONS = ("answers", "cache")


def answers(model, folder, text):
    """Both times include loading the model."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    prompter = Prompter(tokenizer, ChatOptions(), model=MODEL, flag="--answers")
    prompts, _ = choose_prompts([None], prompter, count=PROMPTS, room=CONTEXT)
    prompts = (prompts * 2)[:PROMPTS]  # its template takes no tools, which leaves a few too few
    start = time.perf_counter()
    with torch.no_grad():
        answer(
            ModelLoader.as_stored(open_checkpoint(folder)),
            prompts,
            tokenizer,
            new_tokens=NEW_TOKENS,
            device=torch.device("cpu"),
        )
    ours, start = time.perf_counter() - start, time.perf_counter()
    batch = tokenizer.pad({"input_ids": [prompt.ids for prompt in prompts]}, return_tensors="pt")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    theirs.generate(**batch, do_sample=False, max_new_tokens=NEW_TOKENS)
    theirs = time.perf_counter() - start
    print(
        f"| {PROMPTS} answers of {NEW_TOKENS} tokens | {ours:.0f} s, {ours / theirs:.2f}x the time of "
        "transformers' `generate` |"
    )


def cache(model, folder, text):
    short = json.loads((folder / "rbln_quant.json").read_bytes())["kv_cache"]
    job = {"weights": "int8", "kv_cache": "fp8", "data": ["builtin", text], "samples": 2, "seq_len": CONTEXT}
    long = rbln_quant.quantize(model, folder.with_name("long"), overwrite=True, **job)["kv_cache"]
    for part, name in {"k": "key", "v": "value"}.items():
        share = max(long[layer][part]["peak"] / short[layer][part]["limit"] for layer in short)
        print(f"| the largest {name} in {CONTEXT:,} tokens, in the worst layer | {share:.2f} of what its scale holds |")
    scored = rbln_quant.evaluate(folder, reference=model, data=text, samples=1, seq_len=CONTEXT)
    first, *_, last = (each["kl_by_source"]["kv_cache"] for each in scored["by_position"])
    print(f"| KL that the cache adds, in the first and last eighth of one such window | {first:.4f} and {last:.4f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help=f"of {CONTEXT:,} tokens or more")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--work", type=Path, default=Path("out"))
    args = parser.parse_args()
    model, folder = downloaded(MODEL), args.work / "serving" / "short"
    if not folder.exists():
        rbln_quant.quantize(model, folder, weights="int8", kv_cache="fp8")
    print("| Measure | Result |\n|---|---|")
    for section in args.only:
        globals()[section](model, folder, args.text)


if __name__ == "__main__":
    main()
