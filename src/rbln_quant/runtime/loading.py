"""A checkpoint as the model that the NPU would run."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ..errors import RblnQuantError
from ..formats.checkpoint import Checkpoint
from ..formats.describe import Source, describe
from ..formats.plausibility import check_plausible
from ..formats.producers import SETTINGS_FILES
from ..machine import process_memory
from ..options.groups import JobOptions
from ..output.layout import read_output
from ..output.manifest import read_manifest
from ..output.turn_ends import stored_generation_settings
from ..planning import CONVERT, Plan, make_plan
from ..progress import log
from ..sizes import format_size
from ..targets import DEFAULT_SDK, EXPERTS_LAYOUT, SDKS, Contents, Target
from ..targets.scheme import QuantizationConfig
from .attention import IMPLEMENTATION
from .block import Block, read_final_norm, read_float_block, read_planned_block, read_written_block
from .device import usable_memory
from .experts import Experts
from .model import check_outer_tensors, empty_model, fill_block, fill_outer, set_head, set_weight
from .weights import table_reader


def _exact_layout(source: Source) -> str | None:
    """A producer's quantized experts are scored as they are, and not as an NPU would need them."""
    return EXPERTS_LAYOUT if any(linear.quantized for linear in source.routed_experts()) else None


@dataclass(frozen=True)
class ModelLoader:
    source: Source
    scheme: QuantizationConfig | None  # None for a model in float
    read_block: Callable[[int], Block]
    target: Target = SDKS[DEFAULT_SDK]
    contents: Contents | None = None  # None for a model in float

    @classmethod
    def in_float(cls, source: Source) -> "ModelLoader":
        return cls(source, None, partial(read_float_block, source))

    @classmethod
    def as_planned(cls, plan: Plan) -> "ModelLoader":
        if plan.source.checkpoint.local:
            for note in check_plausible(plan.source):
                log.warning("%s", note)
        return cls(
            plan.source, plan.scheme, partial(read_planned_block, plan), plan.output.target, plan.output.contents
        )

    @classmethod
    def as_stored(cls, checkpoint: Checkpoint) -> "ModelLoader":
        """Our own output as it is, a producer's checkpoint as `convert` would write it, or a float model."""
        if not checkpoint.local:
            cls._of(describe(checkpoint))  # whatever the headers show is refused before a download
        return cls._of(describe(checkpoint.download(SETTINGS_FILES)))

    @classmethod
    def _of(cls, source: Source) -> "ModelLoader":
        if manifest := read_manifest(source.checkpoint.folder):
            output = read_output(source, manifest)
            return cls(
                output.source, output.scheme, partial(read_written_block, output), output.target, output.contents
            )
        if source.quantized:
            return cls.as_planned(make_plan(source, CONVERT, JobOptions(layout=_exact_layout(source))))
        return cls.in_float(source)

    @classmethod
    def as_scheme(cls, checkpoint: Checkpoint, scheme: QuantizationConfig) -> "ModelLoader":
        source = describe(checkpoint.download(SETTINGS_FILES))
        if scheme.dynamic and (fault := SDKS[DEFAULT_SDK].unsupported_dynamic_inputs(source.architecture)):
            raise RblnQuantError(f"This model has biases, and {fault}: drop dynamic.")
        options = JobOptions(
            layout=_exact_layout(source),
            weights=scheme.weights,
            activations="fp16" if scheme.dynamic else scheme.activations,  # dynamic scales need no planning
            kv_cache=scheme.kv_caches,
            static=scheme.static_activations,
        )
        return replace(cls.as_planned(make_plan(source, CONVERT, options)), scheme=scheme)

    @property
    def dynamic(self) -> bool:
        return self.scheme is not None and self.scheme.dynamic

    @property
    def quantizes_cache(self) -> bool:
        return self.scheme is not None and self.scheme.quantizes_cache

    def block(self, index: int) -> Block:
        block = self.read_block(index)
        block.round()
        return block

    def check_whole_fits(self, device: torch.device, flag: str, *, cached_tokens: int) -> None:
        """`flag` is what needs the whole model in memory, with a KV cache of so many tokens."""
        architecture, name = (self.contents or self.source).architecture, self.source.checkpoint.folder.name
        tables = 1 if architecture.tied or architecture.headless else 2
        needed = 4 * tables * architecture.vocabulary * architecture.hidden
        needed += 4 * cached_tokens * sum(attention.cached_values(1) for attention in architecture.attentions)
        of_experts = 1 if any(each.quantized for each in self.source.routed_experts()) else 2  # as they are stored
        for block in architecture.blocks[: architecture.layers]:
            for linear_name, linear in block.linears.items():
                in_float = of_experts if linear_name in block.routed else 4
                needed += math.prod(linear.shape) * (1 if self.scheme and not linear.in_float else in_float)
        available = min(process_memory(), usable_memory(device) or math.inf)
        if needed > available:
            raise RblnQuantError(
                f"{flag} holds all of {name} in memory, which takes at least {format_size(needed)}, and there are "
                f"{format_size(available)}. Use a larger machine, or drop {flag}: KL is scored a layer at a time."
            )

    @contextmanager
    def whole(self, device: torch.device) -> Iterator[Any]:
        """The model to score. Our attention leaves out a soft cap, as the SDK does, and so does transformers' SDPA."""
        is_capped = self.scheme is None and self.source.architecture.caps_attention
        model = self.load(attention="eager" if is_capped else IMPLEMENTATION).to(device)
        try:
            yield model
        finally:
            model.to("meta")  # whoever still refers to it
            if device.type == "cuda":
                torch.cuda.empty_cache()

    def load(self, layers: int | None = None, attention: str = IMPLEMENTATION) -> Any:
        """The whole model in memory, or its first `layers` blocks."""
        source, folder, names = self.source, self.source.checkpoint.folder, self.source.architecture.names
        if layers is not None and layers > source.architecture.layers:
            raise RblnQuantError(
                f"{folder.name} has {source.architecture.layers} layers, so {layers} cannot be loaded."
            )
        model = empty_model(source, attention, layers)
        for index, module in enumerate(model.get_submodule(names.blocks)):
            fill_block(module, self.block(index), dynamic=self.dynamic)
        for experts in [module for module in model.modules() if isinstance(module, Experts)]:
            experts.hold()
        embedding = table_reader(source, names.embedding).floats()
        set_weight(model, names.embedding, embedding)
        set_weight(model, names.final_norm, read_final_norm(source))
        check_outer_tensors(source, model)
        fill_outer(model, source, source.passed_through)
        if names.head:
            same = source.tables[names.head] == source.tables[names.embedding]
            set_head(model, names.head, embedding if same else table_reader(source, names.head).floats())
            if same:  # so that a GPU gets one copy
                model.get_submodule(names.head).weight = model.get_submodule(names.embedding).weight
            model.generation_config.update(**stored_generation_settings(source))
        return model.eval()
