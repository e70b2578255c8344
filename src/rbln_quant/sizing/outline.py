"""A model as far as its configs tell, without a look at its weights."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import RblnQuantError
from ..families import Architecture
from ..families.spec import LinearSpec
from ..formats.adapter import has_adapter
from ..formats.checkpoint import CONFIG, Checkpoint
from ..formats.describe import Linear, Source, StoredBlock, malformed_config
from ..formats.files import local_path
from ..formats.header import TensorInfo
from ..formats.producers import Producer, Unquantized, detect
from ..formats.repository import Folder, open_repository
from ..formats.storage import Field, Storage
from ..options.groups import HubOptions, PathLike
from ..output.manifest import read_manifest
from ..quant.formats import NVFP4, NumberFormat
from ..results import Manifest
from ..targets import COMPILED_MARKER

_UNREAD = TensorInfo("", "BF16", ())
_PLACEHOLDER = "MODEL"


@dataclass(frozen=True, kw_only=True)
class ConfigOnlyModel:
    name: str  # by which a command would be given the model
    folder: Path | None  # if it is a local one
    checkpoint: Checkpoint  # which has no tensors
    architecture: Architecture
    producer: Producer
    manifest: Manifest | None
    lacks_weights: bool  # a local config that has none beside it

    @property
    def quantized(self) -> bool:
        return self.producer.format != "float"

    @property
    def seems_fp8(self) -> bool:
        return self.producer.seems_fp8()

    @property
    def experts_format(self) -> NumberFormat | None:
        """If it is one of four bits, which `convert` keeps."""
        return NVFP4 if self.architecture.has_experts and self.producer.seems_nvfp4() else None

    def stand_in(self) -> Source:
        """For the planner to accept or refuse a job on: one block of each kind, with no scales but the weights'."""
        architecture = self.architecture.with_distinct_blocks()
        dtype = "fp8" if self.seems_fp8 else "int8"

        def linear(spec: LinearSpec, *, is_routed: bool) -> Linear:
            stored_as = dtype if self.quantized and not spec.in_float else "float"
            storage = Storage(spec.shape, Field(_UNREAD), stored_as, block_size=(1, spec.shape[1]))
            if is_routed and self.experts_format:
                storage = replace(storage, dtype="e2m1", block_size=(1, 16), outer_scale=_UNREAD)
            return Linear(storage=storage, rows=range(spec.shape[0]), adjustment=architecture.adjustment(spec.role))

        blocks = [
            StoredBlock(
                {name: linear(spec, is_routed=name in block.routed) for name, spec in block.linears.items()},
                vectors={},
                kv=[],
            )
            for block in architecture.blocks
        ]
        return Source(
            self.checkpoint,
            Unquantized({}),
            architecture,
            final_norm=_UNREAD,
            blocks=blocks,
            tied_head=architecture.tied,
        )


def _check_folder(folder: Folder, file: str) -> None:
    if folder.exists(COMPILED_MARKER):
        raise RblnQuantError(
            f"{folder.name} is already compiled (it has {COMPILED_MARKER}). Give the model that it was compiled from."
        )
    if not folder.exists(file) and has_adapter(folder):
        raise RblnQuantError(f"{folder.name} is an adapter, which changes no size. Give its base model.")
    if not folder.exists(file):
        raise RblnQuantError(f"{folder.where(file)} is missing. Give the model's config, its folder or its Hub id.")


def read_outline(source: PathLike, hub: HubOptions) -> ConfigOnlyModel:
    """`source` is a folder, a config, a file beside one, or a Hub id."""
    folder = open_repository(
        source, revision=hub.revision, cache_dir=hub.cache_dir, local_files_only=hub.local_files_only
    )
    path, name, file = local_path(source), str(source), CONFIG
    if path.is_file() and path.suffix == ".json":
        file = path.name
        name = str(Path(source).parent) if file == CONFIG else _PLACEHOLDER
    _check_folder(folder, file)
    checkpoint = Checkpoint(folder, folder.json(file), tensors={})
    with malformed_config(checkpoint):
        architecture, producer = Architecture(checkpoint.config), detect(checkpoint)
    is_models_own = file == CONFIG
    has_weights = is_models_own and any(each.endswith(".safetensors") for each in folder.files)
    return ConfigOnlyModel(
        name=name,
        folder=folder.path if path.exists() and is_models_own else None,
        checkpoint=checkpoint,
        architecture=architecture,
        producer=producer,
        manifest=read_manifest(folder) if is_models_own else None,
        lacks_weights=path.exists() and not has_weights,
    )
