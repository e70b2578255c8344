"""What the NPUs and each runtime accept, and how it spells things. docs/verification.md says how each fact is known."""

import re

from ..errors import UsageError
from .base import Contents, Deployment, Target
from .npus import ATOM, REBEL, Npu, check_npu, npu_for, npu_named
from .optimum import COMPILED_MARKER, OPTIMUM_0_8, OPTIMUM_0_9, OPTIMUM_0_12, Optimum
from .routes import FROM_MODEL, FROM_PRETRAINED, Route
from .vllm import GROUP_SIZES, VLLM

__all__ = [
    "ATOM",
    "COMPILED_MARKER",
    "DEFAULT_LAYOUT",
    "DEFAULT_SDK",
    "EXPERTS_LAYOUT",
    "FROM_MODEL",
    "FROM_PRETRAINED",
    "GROUP_SIZES",
    "LAYOUTS",
    "REBEL",
    "SDKS",
    "Contents",
    "Deployment",
    "Npu",
    "Optimum",
    "Route",
    "Target",
    "check_npu",
    "npu_for",
    "npu_named",
    "release_of",
    "sdk_for_version",
    "target_for",
]

SDKS = {sdk.sdk: sdk for sdk in (OPTIMUM_0_12, OPTIMUM_0_9, OPTIMUM_0_8)}  # newest first
DEFAULT_SDK = OPTIMUM_0_12.sdk
DEFAULT_LAYOUT = OPTIMUM_0_12.layout
EXPERTS_LAYOUT = VLLM.layout  # the one that holds quantized experts
LAYOUTS = (DEFAULT_LAYOUT, VLLM.layout)


def target_for(sdk: str, layout: str) -> Target:
    if layout != VLLM.layout:
        return SDKS[sdk]
    if sdk != DEFAULT_SDK:
        raise UsageError("--layout vllm does not go through optimum-rbln: drop --sdk.")
    return VLLM


def release_of(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


def sdk_for_version(version: str) -> Optimum:
    """The newest known release line that is not newer than an installed version."""
    return next((sdk for name, sdk in SDKS.items() if release_of(version) >= release_of(name)), OPTIMUM_0_8)
