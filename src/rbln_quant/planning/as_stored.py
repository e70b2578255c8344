"""The plan by which a checkpoint is run or compiled."""

from ..errors import RblnQuantError
from ..formats.describe import Source
from ..formats.manifest import MANIFEST, read_manifest
from ..recipe import Recipe
from ..target import DEFAULT_SDK
from .layout import Layout
from .plan import Plan, make_plan


def plan_as_stored(source: Source) -> Plan | None:
    """Our own output as it is, a producer's checkpoint as `convert` would write it, and None for a float model."""
    checkpoint, manifest = source.checkpoint, read_manifest(source.checkpoint.folder)
    if not manifest:
        return make_plan(source, Recipe("convert")) if source.quantized else None
    sdk, kind = manifest["recipe"].get("sdk", DEFAULT_SDK), manifest["recipe"].get("layout", "optimum")
    layout = Layout(make_plan(source, Recipe("convert", sdk=sdk, layout=kind)))
    expected = {name: shape for shard in range(layout.shards) for name, (_, shape) in layout.tensors(shard).items()}
    found = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
    if layout.plan.scheme.to_dict() != manifest["quantization"] or found != expected:
        raise RblnQuantError(
            f"{checkpoint.folder.where(MANIFEST)} does not describe the tensors and config beside it. "
            "The folder was edited: run `rbln-quant convert` on it, or write it again."
        )
    return layout.plan
