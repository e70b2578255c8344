"""The dry run: the simulator, and beside it the vendor's own loader and graph over our operators."""

import copy
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..errors import RblnQuantError
from ..families import Architecture
from ..families.sample_image import Pixels, SampleImage
from ..formats.checkpoint import Checkpoint
from ..results import Settings
from ..runtime.device import float32_arithmetic
from ..runtime.loading import ModelLoader
from ..simulator.simulator import Simulator
from ..targets import Optimum
from ..targets.graph import FLASH, GraphOptions
from .interpreter import Export, Interpreter

_STEPS = 4
_MOST_SEQUENCES = 4  # more would show nothing new, and each one fills its part of the cache
_ENCODED = 12  # tokens
_NOT_ON_AN_NPU = "the closed compiler, and the model on an NPU"
_TEXT_BEFORE_IMAGE = 3
_MOST_TEXT_AROUND_IMAGE = 521
# Relative L2 error of the outputs. With an fp8 cache, a last-bit difference can flip a key's rounding.
_TOLERANCE, _TOLERANCE_WITH_CACHE = 1e-3, 5e-2

Rows = list[list[int]]


@dataclass
class Findings:
    checked: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    error: float | None = None  # of the vendor's outputs against the simulator's, if both ran


def _sample_image(architecture: Architecture, most_tokens: int | None) -> SampleImage:
    """`most_tokens` is what the tower is compiled for, in a family whose images vary in size."""
    from transformers import AutoConfig

    assert architecture.spec.tower
    config = AutoConfig.for_model(**copy.deepcopy(architecture.float_config()))
    reserved = [value for key, value in config.to_dict().items() if key.endswith(("_token_id", "_token_index"))]
    image = architecture.spec.tower.sample(config, most_tokens or 0)
    return replace(image, reserved=frozenset(token for token in reserved if isinstance(token, int)))


def _image_inputs(image: SampleImage, ids: list[int]) -> dict[str, Tensor]:
    """The processor's outputs, other than the ids and their mask, for one sequence."""
    random = torch.Generator().manual_seed(0)
    types = {image.types: [[int(token == image.marked) for token in ids]]} if image.types else {}
    return {
        name: torch.rand(values.shape, generator=random) if isinstance(values, Pixels) else torch.tensor(values)
        for name, values in (image.tensors | types).items()
    }


def _random_text(architecture: Architecture, lengths: list[int], reserved: frozenset[int] = frozenset()) -> Rows:
    random = torch.Generator().manual_seed(0)
    allowed = torch.tensor([token for token in range(1, architecture.vocabulary) if token not in reserved])
    return [allowed[torch.randint(len(allowed), (length,), generator=random)].tolist() for length in lengths]


def _text_prompts(graph: GraphOptions, architecture: Architecture, room: int) -> Rows:
    """Seeded token ids that spill into a second chunk where there is one. Their lengths differ if they are decoded."""
    longest = min((graph.prefill_chunk_size or 0) + 9, room)
    shorter = 0 if architecture.headless else 7
    return _random_text(architecture, [max(1, longest - shorter * slot) for slot in range(graph.batch_size or 1)])


def _prompts(graph: GraphOptions, architecture: Architecture, sdk: Optimum) -> tuple[Rows, SampleImage | None]:
    """With an image in each, if the model takes one and there is room for it."""
    chunk, room = graph.prefill_chunk_size or 0, (graph.max_seq_len or 0) - _STEPS
    if not architecture.sees_images:
        return _text_prompts(graph, architecture, room), None
    image = _sample_image(architecture, graph.max_image_tokens)
    in_one_chunk = min(room, chunk)
    # The text after an image may start a chunk of its own, all of which is written to the cache.
    room = in_one_chunk if sdk.route(architecture).prefills_at_once else max(room - chunk, in_one_chunk)
    fits = room > len(image.tokens) + _TEXT_BEFORE_IMAGE
    middle = image.tokens if fits else []
    longest = min(chunk + 9, _MOST_TEXT_AROUND_IMAGE, room - len(middle))
    lengths = [max(_TEXT_BEFORE_IMAGE + 1, longest - 7 * slot) for slot in range(graph.batch_size or 1)]
    texts = _random_text(architecture, lengths, image.reserved)
    return [text[:_TEXT_BEFORE_IMAGE] + middle + text[_TEXT_BEFORE_IMAGE:] for text in texts], image if fits else None


def _batch(prompts: Rows, image: SampleImage | None) -> dict[str, Tensor]:
    """As a processor gives it, padded on the left."""
    width, rows = max(map(len, prompts)), []
    for prompt in prompts:
        padding = [0] * (width - len(prompt))
        text = {"input_ids": padding + prompt, "attention_mask": padding + [1] * len(prompt)}
        row = {name: torch.tensor([values]) for name, values in text.items()}
        rows.append(row | _image_inputs(image, padding + prompt) if image else row)
    return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}


def _simulate(simulator: Simulator, prompts: Rows, image: SampleImage | None, tokens: Rows | None) -> Tensor:
    """Logits [batch, steps, vocabulary], along `tokens` or else greedily. Without a head, the last hidden states."""
    if simulator.headless:
        return torch.stack([simulator.prefill(ids, slot, every_position=True) for slot, ids in enumerate(prompts)])
    images = [_image_inputs(image, ids) if image else None for ids in prompts]
    first = [simulator.prefill(ids, slot, image=images[slot]) for slot, ids in enumerate(prompts)]
    logits = [torch.cat(first)]
    for step in range(_STEPS - 1):
        chosen = [row[step] for row in tokens] if tokens else logits[-1].argmax(-1).tolist()
        logits.append(simulator.decode(chosen))
    return torch.stack(logits, 1)


def _with_decoder_options(export: Export, key: str | None, changes: Settings) -> Export:
    options = export["options"]
    return {**export, "options": options | ({key: options[key] | changes} if key else changes)}


def _run_vendor(
    interpreter: Interpreter, export: Export, *, devices: int, batch: dict[str, Tensor] | None
) -> tuple[Rows, Tensor | None]:
    """The tokens that the vendor's model chose, and its outputs."""
    with tempfile.TemporaryDirectory() as folder:
        inputs, outputs = Path(folder) / "inputs.safetensors", Path(folder) / "outputs.safetensors"
        if batch:
            save_file(batch, inputs)
        run = {"devices": devices, "inputs": str(inputs) if batch else None, "steps": _STEPS, "outputs": str(outputs)}
        answer = interpreter.run("dry_run", {**export, **run})
        return answer["tokens"], load_file(outputs)["outputs"].clone() if batch else None


def _largest_error(theirs: Tensor, ours: Tensor) -> float:
    return float(((theirs - ours).norm(dim=-1) / ours.norm(dim=-1)).max())


def _encoder_inputs(config: Any, graph: GraphOptions) -> dict[str, Tensor]:
    """Sound's features, or token ids of differing lengths."""
    random, size = torch.Generator().manual_seed(0), graph.batch_size or 1
    if hasattr(config, "num_mel_bins"):
        shape = (size, config.num_mel_bins, 2 * config.max_source_positions)
        return {"input_features": torch.rand(shape, generator=random) * 2 - 1}
    mask = torch.arange(_ENCODED) < _ENCODED - torch.arange(size)[:, None] % _ENCODED
    ids = torch.randint(config.vocab_size, mask.shape, generator=random)
    return {"input_ids": ids.where(mask, config.pad_token_id), "attention_mask": mask.long()}


def is_encoder_decoder(checkpoint: Checkpoint, class_name: str) -> bool:
    import transformers

    model_type = str(checkpoint.config.get("model_type"))
    is_known = model_type in transformers.CONFIG_MAPPING and class_name.endswith("ForConditionalGeneration")
    return is_known and bool(getattr(transformers.CONFIG_MAPPING[model_type], "is_encoder_decoder", False))


def dry_run_encoder_decoder(
    checkpoint: Checkpoint, graph: GraphOptions, *, interpreter: Interpreter, export: Export
) -> Findings:
    """The simulator has no encoders, so transformers takes its place, along the tokens that the vendor chose."""
    import transformers

    folder = checkpoint.folder.path
    batch = _encoder_inputs(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False), graph)
    tokens, theirs = _run_vendor(interpreter, export, devices=graph.num_devices or 1, batch=batch)
    model_class = getattr(transformers, export["architecture"])
    with float32_arithmetic():
        model = model_class.from_pretrained(folder, dtype=torch.float32, use_safetensors=True)
        ours = model(**batch, decoder_input_ids=torch.tensor(tokens)).logits
    assert theirs is not None
    if not (error := _largest_error(theirs, ours)) <= _TOLERANCE:
        raise RblnQuantError(
            f"The logits of optimum-rbln {interpreter.version} differ from transformers' by {error:.2g}, where at most "
            f"{_TOLERANCE} is expected. The SDK would compile another model than this checkpoint describes: do not "
            "compile it."
        )
    checked = [
        f"optimum-rbln {interpreter.version} loads the model, and its graphs run over our operators",
        f"the vendor's generate matches transformers' logits to {error:.1e}",
    ]
    return Findings(checked, ["whether a KV cache fits beside the weights", _NOT_ON_AN_NPU], error)


def dry_run(
    checkpoint: Checkpoint | None, graph: GraphOptions, *, sdk: Optimum, interpreter: Interpreter, export: Export
) -> Findings:
    """`checkpoint` is None for a model that the simulator cannot run."""
    runnable, findings = ModelLoader.as_stored(checkpoint) if checkpoint else None, Findings()
    prompts, image = Rows(), None
    if runnable:
        architecture = runnable.source.architecture
        key = sdk.route(architecture).decoder_key
        if (graph.batch_size or 1) > _MOST_SEQUENCES:
            findings.not_checked.append(f"the graphs at batch size {graph.batch_size}: they ran at {_MOST_SEQUENCES}")
            graph = replace(graph, batch_size=_MOST_SEQUENCES)
            export = _with_decoder_options(export, key, {"batch_size": _MOST_SEQUENCES})
        if graph.attn_impl == FLASH:  # only the real compiler can size the cache by itself
            per_sequence = (graph.max_seq_len or 0) // (graph.kvcache_block_size or 1)
            export = _with_decoder_options(export, key, {"kvcache_num_blocks": per_sequence * (graph.batch_size or 1)})
        prompts, image = _prompts(graph, architecture, sdk)
        if architecture.sees_images and not image:
            findings.not_checked.append("the tower: --max-seq-len and the chunk leave no room for an image")
    tokens, theirs = None, None
    if interpreter.version:
        batch = _batch(prompts, image) if prompts else None
        tokens, theirs = _run_vendor(interpreter, export, devices=graph.num_devices or 1, batch=batch)
        findings.checked.append(
            f"optimum-rbln {interpreter.version} loads the model, and its graphs run over our operators"
        )
    else:
        findings.not_checked.append("the vendor's loader and graph: optimum-rbln is not installed (see --sdk-python)")
    if runnable is None:
        findings.not_checked.append("the logits: the simulator runs only the families that can be quantized")
        findings.not_checked.append("whether a KV cache fits beside the weights")
    findings.not_checked.append(_NOT_ON_AN_NPU)
    if runnable is None:
        return findings

    simulator = Simulator(
        runnable,
        length=graph.max_seq_len or 0,
        chunk=graph.prefill_chunk_size or 0,
        batch=graph.batch_size or 1,
        partition=graph.kvcache_partition_len,
        masked=graph.use_attention_mask,
    )
    outputs = "hidden states" if simulator.headless else "logits"
    if not _simulate(simulator, prompts, image, tokens).isfinite().all():
        raise RblnQuantError(f"The simulator's {outputs} are not finite. Check the scales with `rbln-quant evaluate`.")
    phases = "chunked prefill" if simulator.headless else "chunked prefill and decode"
    findings.checked.append(f"the simulator gives finite {outputs} through {phases}")
    if theirs is None:
        return findings

    simulator.round_inputs(False)  # the vendor's layers clamp their inputs but never round them
    ours = _simulate(simulator, prompts, image, tokens)
    findings.error = error = _largest_error(theirs, ours)
    tolerance = _TOLERANCE_WITH_CACHE if runnable.quantizes_cache else _TOLERANCE
    if not error <= tolerance:
        raise RblnQuantError(
            f"The {outputs} of optimum-rbln {interpreter.version} differ from the simulator's by {error:.2g}, where "
            f"at most {tolerance} is expected. The SDK would compile another model than this checkpoint describes: "
            "do not compile it. See docs/verification.md for the known causes."
        )
    call = "forward pass" if simulator.headless else "generate"
    fed = ", with an image in the prompt" if image else ""
    findings.checked.append(f"the vendor's {call} matches the simulator's {outputs} to {error:.1e}{fed}")
    return findings
