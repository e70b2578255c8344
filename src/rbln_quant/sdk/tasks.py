"""What the SDK's interpreter is asked to do. Each task takes and returns JSON."""

import importlib
import importlib.metadata
import importlib.util
import logging
from logging.handlers import BufferingHandler
from typing import Any

_UNEXPECTED = "unexpected parameters/buffers"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def probe() -> dict[str, Any]:
    return {"version": _version("optimum-rbln"), "compiler": importlib.util.find_spec("rebel") is not None}


def machine() -> dict[str, Any]:
    import rebel

    versions = {name: _version(name) for name in ("optimum-rbln", "rebel-compiler", "vllm-rbln", "torch")}
    return {"npu": rebel.get_npu_name(0) if rebel.npu_is_available(0) else None, "versions": versions}


def _export(
    checkpoint: str,
    architecture: str,
    options: dict[str, Any],
    build: dict[str, Any] | None,
    causal_full_layers: bool,
    **loading: Any,
) -> Any:
    """Through the model's own class: the vendor's Auto classes would run a checkpoint's code."""
    vendor = importlib.import_module("optimum.rbln")
    model_class = getattr(vendor, f"RBLN{architecture}", None)
    if model_class is None:
        raise LookupError(f"this release has no class RBLN{architecture}")
    if causal_full_layers:
        from .from_model import keep_full_layers_causal

        keep_full_layers_causal()
    if build is None:
        return _from_pretrained(model_class, checkpoint, options, loading)

    from .from_model import load

    model, mend = load(checkpoint, architecture, **build)
    wrap = model_class._wrap_model_if_needed

    def wrap_and_mend(*args: Any, **kwargs: Any) -> Any:
        wrapped = wrap(*args, **kwargs)
        mend(wrapped)
        return wrapped

    if build["split"]:
        model_class._wrap_model_if_needed = wrap_and_mend
    return model_class.from_model(model, rbln_config=options)


def _from_pretrained(model_class: Any, checkpoint: str, options: dict[str, Any], loading: dict[str, Any]) -> Any:
    warnings = BufferingHandler(1 << 20)
    logging.getLogger("optimum.rbln").addHandler(warnings)
    load = model_class.get_pytorch_model

    def load_strictly(*args: Any, **kwargs: Any) -> Any:
        """The vendor only warns of tensors that it drops, and then compiles for an hour."""
        model = load(*args, **kwargs | loading)
        for text in (record.getMessage() for record in warnings.buffer):
            # SDK 0.8 needs one extra weight_scale beside int4 weights.
            if _UNEXPECTED in text and not (text.count("'") == 2 and text.endswith(".weight_scale']")):
                raise ValueError(text[:500])
        return model

    model_class.get_pytorch_model = load_strictly
    return model_class.from_pretrained(checkpoint, export=True, rbln_config=options)


def export(output: str, **call: Any) -> dict[str, Any]:
    _export(**call).save_pretrained(output)
    return {}


def dry_run(
    options: dict[str, Any], devices: int, inputs: str | None, steps: int, outputs: str, **call: Any
) -> dict[str, Any]:
    """Export through the stand-in. With a file of inputs, run them and save the outputs; else run each graph once."""
    import torch

    from . import float_operators, operators, stand_in

    stand_in.install(options["npu"], devices)
    if importlib.util.find_spec("optimum.rbln.ops"):  # older releases define the operators, with empty bodies
        importlib.import_module("optimum.rbln.ops")
    operators.register(operators.VENDOR_NAMESPACE)
    float_operators.register()
    if inputs and "quantization" not in options and int(importlib.metadata.version("transformers").split(".")[0]) >= 5:
        call["dtype"] = torch.float32  # as in the simulator; a float model would otherwise run in its own dtype
    model = _export(**call, options=options | {"create_runtimes": True})
    if not inputs:
        for graph in model.compiled_models:
            graph.run()
        return {"tokens": []}
    return _run(model, call["architecture"], inputs, steps, outputs)


def run_on_npu(output: str, inputs: str, steps: int, outputs: str, **call: Any) -> dict[str, Any]:
    """Compile as `export` does, and load the result as a server does."""
    export(output, **call)
    model_class = getattr(importlib.import_module("optimum.rbln"), f"RBLN{call['architecture']}")
    return _run(model_class.from_pretrained(output), call["architecture"], inputs, steps, outputs)


def grouped_linear() -> dict[str, Any]:
    from .groups import grouped_error

    return {"relative_error": grouped_error()}


def _run(model: Any, architecture: str, inputs: str, steps: int, outputs: str) -> dict[str, Any]:
    import torch
    from safetensors.torch import load_file, save_file

    batch = load_file(inputs)
    settings = {"max_new_tokens": steps, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    if model.config.is_encoder_decoder:
        from transformers import GenerationConfig, GenerationMixin

        # The plain loop, with none of the model's own beams, forced tokens or detection of the language.
        start = model.config.decoder_start_token_id
        model.generation_config = GenerationConfig(decoder_start_token_id=start, pad_token_id=0, **settings)
        result = GenerationMixin.generate(model, **batch)
        save_file({"outputs": torch.stack(result.logits, 1).float().contiguous()}, outputs)
        return {"tokens": result.sequences[:, :-1].tolist()}

    width = batch["input_ids"].shape[1]
    if architecture.endswith("Model"):  # the base class, which has no head
        hidden = model(**batch).last_hidden_state
        save_file({"outputs": hidden.float().contiguous()}, outputs)
        return {"tokens": []}

    model.generation_config.eos_token_id = None
    result = model.generate(**batch, pad_token_id=0, **settings)
    save_file({"outputs": torch.stack(result.logits, 1).float().contiguous()}, outputs)
    return {"tokens": result.sequences[:, width:].tolist()}
