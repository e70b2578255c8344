"""LAMBADA (Paperno et al., 2016): how often each model predicts a passage's last word.

It scores the outputs that texts.py left in FOLDER, decoded into transformers by the independent tools/score.py.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import fmean, stdev

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.append(str(Path(__file__).parent.parent / "tools"))
from score import load

BATCH = 16


@torch.no_grad()
def marks(model, tokenizer, passages):
    """As lm-evaluation-harness marks it: right if every token of the word is the likeliest."""
    whole = tokenizer(passages).input_ids
    starts = [len(ids) for ids in tokenizer([text.rsplit(" ", 1)[0] for text in passages]).input_ids]
    right, by_length = {}, sorted(range(len(whole)), key=lambda number: len(whole[number]))
    for first in range(0, len(whole), BATCH):
        numbers = by_length[first : first + BATCH]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(whole[number][:-1]) for number in numbers], True)
        for number, hidden in zip(numbers, model.model(ids, use_cache=False).last_hidden_state, strict=True):
            guesses = model.lm_head(hidden[starts[number] - 1 : len(whole[number]) - 1]).argmax(-1)
            right[number] = int(guesses.tolist() == whole[number][starts[number] :])
    return [right[number] for number in range(len(whole))]


def percent(values, sign=""):
    return f"{100 * fmean(values):{sign}.1f} ± {100 * stdev(values) / len(values) ** 0.5:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("passages", type=Path, help='lines of {"text": ...}')
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--count", type=int, help="score only the first so many passages")
    parser.add_argument("--jobs", nargs="+", default=["float", "balanced", "peer"])
    args = parser.parse_args()
    passages = [json.loads(line)["text"] for line in args.passages.read_text("utf-8").splitlines()][: args.count]
    tokenizer, results = AutoTokenizer.from_pretrained(args.model), {}
    for job in args.jobs:
        saved = args.folder / f"lambada-{job}-{len(passages)}.json"
        if not saved.exists():
            if job == "float":
                model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
            else:
                model = load(args.folder / job, {"weights": "int4"})
            saved.write_text(json.dumps(marks(model, tokenizer, passages)))
        results[job] = json.loads(saved.read_text())

    print(f"| Job | Accuracy, % | Against {args.jobs[0]}, paired |\n|---|---|---|")
    for job, right in results.items():
        change = [ours - theirs for ours, theirs in zip(right, results[args.jobs[0]], strict=True)]
        print(f"| {job} | {percent(right)} | {percent(change, '+') if job != args.jobs[0] else ''} |")


if __name__ == "__main__":
    main()
