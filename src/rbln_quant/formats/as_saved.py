"""Whether a folder can go to the SDK as it is, which reads none of the fine-tunes that we mend while reading."""

from ..errors import RblnQuantError
from .adapter_config import MERGE_WITH_PEFT
from .checkpoint import Checkpoint
from .describe import has_leftover_settings

_QUANTIZE = "Run `rbln-quant quantize` on it and compile the result."


def check_loads_as_saved(checkpoint: Checkpoint) -> None:
    folder = checkpoint.folder
    if adapter := checkpoint.adapter:
        raise RblnQuantError(
            f"{adapter.folder.name} holds a LoRA adapter that is not merged, and the SDK would compile the base "
            f"without it. {_QUANTIZE} To stay in float: {MERGE_WITH_PEFT}"
        )
    if checkpoint.wrapped:
        raise RblnQuantError(
            f"{folder.name} has training wrappers in tensor names such as {checkpoint.wrapped[0]}, so the SDK would "
            f"not find those weights. {_QUANTIZE} To stay in float, save the model again without the wrapper."
        )
    if has_leftover_settings(checkpoint):
        raise RblnQuantError(
            f"{folder.where('config.json')} or a file beside it has quantization settings that are left over, since "
            f"every tensor is float, and the SDK would act on them. {_QUANTIZE} To stay in float, remove "
            "quantization_config or that file."
        )
