"""KL on a vision-language model's own answers about pictures, scored by transformers alone.

The float model answers a question about each picture in a folder, and every output is scored on those answers. Outputs
and the tower's features stay in --work, so a second run does only what is missing.
"""

import argparse
import hashlib
import re
import time
from pathlib import Path
from unittest import mock

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import rbln_quant
from rbln_quant.data import calibration_set
from rbln_quant.data.processor import load_processor
from rbln_quant.formats.checkpoint import open_checkpoint
from rbln_quant.formats.describe import describe

QUESTIONS = ["Describe this image in detail.", "What do you see here?", "Explain what this picture shows, and where."]
# Each job's options, and how many built-in pictures it gets if not the usual number.
JOBS = {
    "int4 fast": ({"effort": "fast"}, None),
    "int4 on text alone": ({}, 0),
    "int4": ({}, None),
}


def load(folder, tower_outputs):
    """Every output has the same tower, which takes most of the time, so it runs once for each picture."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    tower = model.get_encoder("image")
    forward = tower.forward

    def remembered(pixel_values, **others):
        file = tower_outputs / hashlib.sha256(pixel_values.numpy().tobytes()).hexdigest()
        if not file.exists():
            save_file({"last_hidden_state": forward(pixel_values, **others).last_hidden_state.contiguous()}, file)
        return transformers.modeling_outputs.BaseModelOutputWithPooling(**load_file(file))

    tower.forward = remembered
    return model


def answered(args, model):
    """Each picture's inputs with the float model's answer added, and its log-probabilities for that answer."""
    processor, cases = load_processor(describe(open_checkpoint(args.model).download())), []
    for number, file in enumerate(sorted(args.pictures.iterdir())):
        content = [{"type": "image"}, {"type": "text", "text": QUESTIONS[number % len(QUESTIONS)]}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        size = {"longest_edge": args.longest_edge}
        inputs = dict(processor(text=text, images=[Image.open(file).convert("RGB")], size=size, return_tensors="pt"))
        output = model.generate(
            **inputs, max_new_tokens=args.tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        del inputs["attention_mask"]
        inputs["input_ids"] = output.sequences[:, :-1]
        cases.append((inputs, torch.cat(output.logits).log_softmax(-1)))
    return cases


def kl(model, cases):
    by_token = []
    for inputs, theirs in cases:
        ours = model(**inputs, logits_to_keep=len(theirs)).logits[0].log_softmax(-1)
        by_token.append((theirs.exp() * (theirs - ours)).sum(-1))
    return float(torch.cat(by_token).mean())


def round_plainly(model):
    """One scale for each row, from its largest weight."""
    for layer in model.get_decoder().layers.modules():
        if isinstance(layer, torch.nn.Linear):
            scale = layer.weight.abs().amax(1, keepdim=True) / 7.5
            layer.weight.copy_((layer.weight / scale).round().clamp(-8, 7) * scale)
    return model


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path, help="a folder of photographs or other images")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="of the Idefics3 family")
    parser.add_argument("--longest-edge", type=int, default=1024, help="in pixels, after the processor's resizing")
    parser.add_argument("--tokens", type=int, default=96, help="of each answer, at most")
    parser.add_argument("--only", default=".*", help="a regular expression for the jobs to run")
    parser.add_argument("--work", type=Path, default=Path("out/vision"))
    args = parser.parse_args()
    towers = args.work / "towers"
    towers.mkdir(parents=True, exist_ok=True)
    cases = answered(args, load(args.model, towers))

    plain = kl(round_plainly(load(args.model, towers)), cases)
    print(f"{len(cases)} pictures, {sum(len(logs) for _, logs in cases)} tokens of answers\n")
    print(f"| Job | KL | Of plain rounding's | Seconds |\n|---|---|---|---|\n| plain rounding | {plain:.3f} | 1 | |")
    for job in filter(re.compile(args.only).fullmatch, JOBS):
        (options, pictures), folder, start = JOBS[job], args.work / job, time.perf_counter()
        if not folder.exists():
            with mock.patch.object(
                calibration_set, "BUILTIN_PICTURES", calibration_set.BUILTIN_PICTURES if pictures is None else pictures
            ):
                rbln_quant.quantize(args.model, folder, weights="int4", **options)
        seconds, found = time.perf_counter() - start, kl(load(folder, towers), cases)
        print(f"| {job} | {found:.3f} | {found / plain:.2f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
