"""The NPUs."""

import re
from dataclasses import dataclass

from ..errors import RblnQuantError, UsageError
from ..notes import Note
from ..quant.formats import FP8
from .scheme import QuantizationConfig

CHUNK_MULTIPLE = 64
_KNOWN_NAMES = ("RBLN-CA02", "RBLN-CA12", "RBLN-CA15", "RBLN-CA22", "RBLN-CA25", "RBLN-CR03", "RBLN-CR13", "RBLN-CR23")
USUAL_DEVICE_COUNTS = (1, 2, 4, 8, 16)  # the only ones in the vendor's model zoo


@dataclass(frozen=True, kw_only=True)
class AttentionLimits:
    eager_length: int
    partitions: tuple[int, int]  # smallest and largest
    default_partition: int
    default_chunk: int
    window_and_chunk: int  # a sliding window plus the prefill chunk may not exceed this


@dataclass(frozen=True, kw_only=True)
class Npu:
    family: str
    example: str
    fp8: bool
    memory: int  # bytes of DRAM per device, less what the system reserves
    limits: AttentionLimits


ATOM = Npu(
    family="ATOM",
    example="RBLN-CA22",
    fp8=False,
    memory=(16 << 30) - (288 << 20),
    limits=AttentionLimits(
        eager_length=32768, partitions=(1024, 32768), default_partition=16384, default_chunk=128, window_and_chunk=32768
    ),
)
REBEL = Npu(
    family="REBEL",
    example="RBLN-CR03",
    fp8=True,
    memory=(144 - 4) << 30,  # 1 GiB on each of four chiplets
    limits=AttentionLimits(
        eager_length=16384, partitions=(1024, 16384), default_partition=8192, default_chunk=512, window_and_chunk=32767
    ),
)


def npu_named(name: str) -> Npu:
    match = re.fullmatch(r"RBLN-C([AR])\d+", name) if isinstance(name, str) else None
    if not match:
        raise UsageError(
            f"--npu must be a name such as {ATOM.example} (ATOM) or {REBEL.example} (REBEL), not {name!r}."
        )
    return ATOM if match[1] == "A" else REBEL


def npu_notes(name: str | None) -> list[Note]:
    if name is None or name in _KNOWN_NAMES:
        return []
    text = f"{name} is not a known NPU, and is taken to be like {npu_named(name).example}."
    return [Note("unknown_npu", f"{text} Known: {', '.join(_KNOWN_NAMES)}.")]


def npu_for(scheme: QuantizationConfig) -> Npu:
    """The NPU to name in examples."""
    formats = (scheme.weight_format, scheme.weight_format.beside, scheme.input_format, scheme.cache_format)
    return REBEL if FP8 in formats else ATOM


def check_npu(name: str, scheme: QuantizationConfig) -> None:
    if not npu_named(name).fp8 and npu_for(scheme).fp8:
        raise RblnQuantError(
            f"{name} is an ATOM NPU and has no fp8, but the scheme is {scheme}. Convert with --npu {name} and "
            f"no fp8 option to get int8 weights and an fp16 KV cache, or target a REBEL NPU ({REBEL.example})."
        )
