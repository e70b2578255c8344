"""What is compiled or served: the NPU, lengths, batch and devices."""

from dataclasses import dataclass
from typing import Annotated

from ..declaration import Option, Options
from .npus import ATOM, REBEL, npu_named

EAGER, FLASH = "eager", "flash_attn"


NPU = Option(
    f"The target NPU, such as {ATOM.example} (ATOM, no fp8) or {REBEL.example} (REBEL).",
    check=npu_named,
    metavar="NAME",
)


@dataclass(frozen=True, kw_only=True)
class GraphOptions(Options):
    """What is compiled, named as in optimum-rbln 0.12. None asks for a default."""

    npu: Annotated[str, NPU]
    max_seq_len: Annotated[int | None, Option("[default: the model's, up to what eager attention takes]", least=1)] = (
        None
    )
    batch_size: Annotated[int | None, Option("[default: 1]", least=1)] = None
    num_devices: Annotated[
        int | None, Option("NPUs to share the model.  [default: 1]", least=1, aliases=("--tensor-parallel-size",))
    ] = None
    attn_impl: Annotated[str | None, Option("[default: eager where the length allows]", choices=(EAGER, FLASH))] = None
    kvcache_partition_len: Annotated[
        int | None, Option("For flash attention.  [default: the largest valid one]", least=1)
    ] = None
    kvcache_block_size: Annotated[int | None, Option("[default: the only valid one]", least=1)] = None
    prefill_chunk_size: Annotated[int | None, Option("[default: the NPU's]", least=1)] = None
    use_attention_mask: Annotated[bool, Option("Compile with an explicit attention mask.")] = False
    max_image_tokens: Annotated[
        int | None, Option("The largest image, for a tower that takes any size.  [default: the family's]", least=1)
    ] = None
