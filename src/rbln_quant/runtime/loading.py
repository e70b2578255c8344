"""A checkpoint as the model that the NPU would run."""

import codecs
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers

from ..errors import RblnQuantError
from ..families import EMBEDDING, HEAD
from ..formats.checkpoint import CONFIG, Checkpoint
from ..formats.describe import Source, describe
from ..formats.manifest import write_json
from ..formats.producers import SETTINGS_FILES
from ..planning import Plan, make_plan, plan_as_stored
from ..quant.linear import FloatLinear, frozen
from ..recipe import Recipe
from ..scheme import QuantizationConfig
from .attention import IMPLEMENTATION
from .block import Layer, read_float_layer, read_layer, read_table
from .runner import empty_model, fill_layer, final_norm

GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class Runnable:
    """A source as `plan` would write it, or in float without a plan."""

    source: Source
    plan: Plan | None = None

    @classmethod
    def as_stored(cls, checkpoint: Checkpoint) -> "Runnable":
        plan_as_stored(describe(checkpoint))  # whatever the headers show is refused before a download
        source = describe(checkpoint.download(SETTINGS_FILES))
        return cls(source, plan_as_stored(source))

    @classmethod
    def as_scheme(cls, checkpoint: Checkpoint, scheme: QuantizationConfig) -> "Runnable":
        source = describe(checkpoint.download(SETTINGS_FILES))
        recipe = Recipe(
            "convert", scheme.weights, scheme.activations, scheme.kv_caches, static=scheme.static_activations
        )
        plan = make_plan(source, replace(recipe, activations="fp16") if scheme.dynamic else recipe)
        if scheme.dynamic and source.architecture.biased:
            raise RblnQuantError("The SDK gets biases wrong with dynamic int8, and this model has some: drop dynamic.")
        return cls(source, replace(plan, scheme=scheme))

    @property
    def dynamic(self) -> bool:
        return self.plan is not None and self.plan.scheme.dynamic

    def layer(self, index: int) -> Layer:
        return read_layer(self.plan, index) if self.plan else read_float_layer(self.source, index)

    def load(self, layers: int | None = None, attention: str = IMPLEMENTATION) -> Any:
        source, folder = self.source, self.source.checkpoint.folder
        if layers is not None and layers > len(source.layers):
            raise RblnQuantError(f"{folder.name} has {len(source.layers)} layers, so {layers} cannot be loaded.")
        model = empty_model(source, attention, layers)
        for index, module in enumerate(model.model.layers):
            fill_layer(module, self.layer(index), self.dynamic)
        embedding = read_table(source, EMBEDDING).floats()
        shared = source.tables[HEAD] is source.tables[EMBEDDING]
        model.model.embed_tokens.weight = frozen(embedding)
        model.model.norm.weight = frozen(final_norm(source))
        model.lm_head = FloatLinear(embedding if shared else read_table(source, HEAD).floats())
        if folder.exists(GENERATION_CONFIG):
            model.generation_config.update(**folder.json(GENERATION_CONFIG))
        return model.eval()


def load_tokenizer(checkpoint: Checkpoint, way_out: str = "") -> Any:
    folder, cause = checkpoint.folder, "it has no tokenizer files"
    if any(file.startswith(("tokenizer.", "vocab.", "spiece.")) for file in folder.files):
        try:
            with tempfile.TemporaryDirectory() as name:  # transformers cannot read JSON that has a BOM
                copy = Path(name)
                checkpoint.copy_companions(copy)
                for file in copy.glob("*.json"):
                    file.write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))
                write_json(
                    copy / CONFIG, {key: checkpoint.config[key] for key in checkpoint.config.keys() - {"auto_map"}}
                )
                return transformers.AutoTokenizer.from_pretrained(copy, trust_remote_code=False)
        except Exception as error:  # tokenizers raises bare Exceptions
            cause = f"its tokenizer does not load ({error})"
    raise RblnQuantError(
        f"Text cannot be read for {folder.name}: {cause}. Copy the base model's tokenizer files there{way_out}."
    )
