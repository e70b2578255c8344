"""The --device option, and the arithmetic that is done there."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from ..errors import RblnQuantError
from ..machine import cores, has_launchers_threads, users_threads

_USABLE_SHARE = 0.9  # of a GPU's free memory; the rest is for cuBLAS, cuSOLVER and the allocator's gaps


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


def usable_memory(device: torch.device) -> int | None:
    """The bytes that a job may take on a GPU, including what torch has cached there. None for any other device."""
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(_USABLE_SHARE * (torch.cuda.mem_get_info(device)[0] + cached))


def _threads() -> int:
    """torch counts the machine's cores, whatever share of them the process has."""
    current = torch.get_num_threads()
    if users_threads():
        return current
    return cores() if current == 1 and has_launchers_threads() else min(current, cores())


@contextmanager
def float32_arithmetic() -> Iterator[None]:
    """Meanwhile float32 means float32, whatever the caller has set, and gradients are off but can be turned on.

    TF32 keeps 10 bits, which is too few for a Hessian's factor and for the KL of an 8-bit model. torch also
    keeps to the cores that the process has.
    """
    backends = torch.backends
    settings = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)  # type: ignore[attr-defined]
    with ExitStack() as stack:
        if (threads := _threads()) != torch.get_num_threads():
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        for setting in settings:
            stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
        # torch refuses a product if its older setting contradicts these, and then refuses to read that setting too.
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for setting in settings:
            setting.fp32_precision = "ieee"
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        yield
