"""What several benchmarks measure on or against. Imports wait, since a timed child starts with its parent's memory."""

import json


def downloaded(model):
    """The model's folder, so that every job reads the same files and none of them waits for the Hub."""
    from rbln_quant.formats.checkpoint import open_checkpoint

    return open_checkpoint(model).download().folder.path


def first_layers(model, layers, work):
    """The model's folder, or with `layers` a copy that ends after so many."""
    model = downloaded(model)
    if not layers:
        return model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = work / "source"
    if not folder.exists():
        AutoModelForCausalLM.from_pretrained(model, num_hidden_layers=layers).save_pretrained(folder)
        AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def write_default_samples(model, samples, path):
    """The token ids that `balanced` calibrates on without --data, a sequence to a line."""
    from rbln_quant.data.calibration_set import load_samples
    from rbln_quant.formats.checkpoint import open_checkpoint
    from rbln_quant.formats.describe import describe
    from rbln_quant.options.groups import JobOptions

    loaded = load_samples(describe(open_checkpoint(model)), JobOptions(samples=samples), "balanced")
    path.write_text("".join(f"{json.dumps(ids)}\n" for ids in loaded.sequences))
    return path
