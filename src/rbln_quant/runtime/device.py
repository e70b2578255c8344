"""The --device option."""

import torch

from ..errors import RblnQuantError


def resolve_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or "cpu")
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise RblnQuantError(f"--device must be cpu, cuda or cuda:N, not {name!r}.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise RblnQuantError(f"--device {name}: torch sees {torch.cuda.device_count()} CUDA devices. Use --device cpu.")
    return device
