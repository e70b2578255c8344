"""A matrix's shape from its tensors, for the modules that no spec describes."""

import struct

from ...errors import RblnQuantError
from ...families import Shape
from ..header import FLOAT_DTYPES, TensorInfo
from ..repository import Folder
from ..stored import CODES, WEIGHT_SCALES, Module, contradiction, expect


def _matrix(tensor: TensorInfo) -> TensorInfo:
    if len(tensor.shape) != 2 or not tensor.count:
        raise contradiction(tensor, "a matrix")
    return tensor


def _beside(module: Module, codes: TensorInfo, *spellings: str) -> TensorInfo:
    found = module.peek(*spellings)
    if found is None:
        raise RblnQuantError(
            f"{codes} holds packed codes, but {module.name}.{spellings[0]} is missing, and with it their shape. "
            "Download or export the checkpoint again."
        )
    return found


def _recorded(tensor: TensorInfo, folder: Folder) -> Shape:
    expect(tensor, (2,), ["I32", "I64"])
    shape = struct.unpack(
        "<2q" if tensor.dtype == "I64" else "<2i", folder.read(tensor.file, tensor.offset, tensor.size)
    )
    if min(shape) < 1:
        raise contradiction(tensor, "two positive numbers")
    return shape


def stored_shape(module: Module, folder: Folder) -> Shape:
    """[out, in]. The producer then checks every tensor against it."""
    codes = module.peek(*CODES)
    assert codes
    height, width = _matrix(codes).shape
    if codes.dtype not in ("U8", "I32"):
        return (height, width)
    if codes.dtype == "I32" and module.peek("weight_packed"):
        return _recorded(_beside(module, codes, "weight_shape"), folder)
    scale = _beside(module, codes, *WEIGHT_SCALES, "qscales")
    if codes.dtype == "U8":  # ModelOpt's int4 pairs rows, and fp4, whose scales have 8 bits, pairs columns
        return (2 * height, width) if scale.dtype in FLOAT_DTYPES else (height, 2 * width)
    rows = _matrix(scale).shape[1]
    if width != rows:  # AWQ and Quark pack along the output
        return (rows, height)
    if index := module.peek("g_idx"):
        return (rows, index.count)
    per_word = round(rows / _matrix(_beside(module, codes, "qzeros")).shape[1])
    return (rows, height * per_word)
