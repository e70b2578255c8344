"""Whether decoded weights look like a trained model's. An error against our own decoding cannot show a misread format.

Trained weights gather around zero, and those of one model are of similar size. A wrong zero point moves their mean, a
wrong sign convention empties their middle, and a scale that is applied the wrong way changes their size.
"""

import statistics
from dataclasses import dataclass, replace

from ..errors import RblnQuantError, some
from ..families import Adjustment
from .decode import Decoder
from .describe import Linear, Source
from .manifest import MANIFEST
from .reader import read_floats
from .stored import Field

_SAMPLE_VALUES = 1 << 16
_MOST_MEAN = 0.25  # in standard deviations. A zero point that is off by one moves 4-bit weights by 0.35 or more.
_LEAST_MIDDLE = 0.12  # the share within half a standard deviation of zero: 0.38 for a Gaussian, 0.29 if uniform
_MOST_APART = 100  # the ratio of a projection's size to the median one's
_MOST_FROM_EMBEDDING = 500


@dataclass(frozen=True)
class _Sample:
    size: float  # the root mean square
    fault: str | None


def _first_rows(field: Field | None, share: float) -> Field | None:
    if field is None:
        return None
    rows, *rest = field.tensor.shape
    return replace(field, tensor=replace(field.tensor, shape=(round(rows * share), *rest)))


def _first_group(linear: Linear) -> Linear:
    """Transposed codes would be read whole, but their first group of columns lies at the start of each tensor."""
    storage = linear.storage
    (rows, columns), width = storage.shape, storage.block_size[1]
    fields = [field for field in (storage.codes, storage.scale, storage.zero) if field]
    if not all(field.transposed for field in fields) or storage.reordered or columns % width or width % 32:
        return linear
    codes, scale, zero = (_first_rows(field, width / columns) for field in (storage.codes, storage.scale, storage.zero))
    assert codes
    return replace(
        linear, storage=replace(storage, shape=(rows, width), codes=codes, scale=scale, zero=zero, group_index=None)
    )


def _sample(source: Source, linear: Linear) -> _Sample:
    folder = source.checkpoint.folder.path
    part = _first_group(replace(linear, adjustment=Adjustment()))
    rows, columns = part.shape
    values = Decoder(folder, part).floats(range(min(rows, max(16, _SAMPLE_VALUES // columns)))).double()
    if linear.pre_scale:
        values = values * read_floats(folder, linear.pre_scale)[:columns]
    sizes = values.square().mean(1, keepdim=True).sqrt()
    if not sizes.any():
        return _Sample(0.0, None)

    values = (values / sizes)[sizes[:, 0] > 0]  # so that no loud row decides
    mean, spread = float(values.mean()), float(values.std())
    fault = None
    if abs(mean) > (_MOST_MEAN + 4 / values.numel() ** 0.5) * spread:
        fault = f"its mean is {abs(mean):.0%} of its size, as with a wrong zero point"
    elif float((values.abs() < 0.5).double().mean()) < _LEAST_MIDDLE:
        fault = "almost none of its values are near zero, as with signed codes read as unsigned"
    return _Sample(float(sizes[sizes > 0].median()), fault)


def _size_fault(size: float, usual: float, *, most: float, what: str) -> str | None:
    if not size or not usual or 1 / most < size / usual < most:
        return None
    return f"its values are {size / usual:.2g} times the size of {what}, as with a wrong scale"


def check_plausible(source: Source) -> list[str]:
    """A fault in most projections means a misread format, and is refused. One in a few is returned as a note."""
    if not source.quantized or source.checkpoint.folder.exists(MANIFEST):  # our folds change the sizes
        return []
    linears = dict(source.projections()) | source.tables
    samples = {name: _sample(source, linear) for name, linear in linears.items()}
    embedding = samples[source.architecture.names.embedding].size
    usual = statistics.median(samples[name].size for name, _ in source.projections())
    decoded = [name for name, linear in linears.items() if linear.quantized]

    faults = {}
    for name in decoded:
        size = samples[name].size
        fault = (
            samples[name].fault
            or _size_fault(size, usual, most=_MOST_APART, what="the other projections'")
            or _size_fault(size, embedding, most=_MOST_FROM_EMBEDDING, what="the embedding's")
        )
        if fault:
            faults[linears[name].storage.codes.tensor.name] = fault
    if not faults:
        return []
    name, fault = next(iter(faults.items()))
    if len(faults) > len(decoded) / 2:
        raise RblnQuantError(
            f"Read as {source.producer.name}, {len(faults)} of the {len(decoded)} quantized weights of "
            f"{source.checkpoint.folder.name} do not look like a trained model's. For {name}, {fault}. The config "
            "does not say how they are stored: restore the producer's own, or run `rbln-quant quantize` on the "
            "float model."
        )
    return [
        f"Implausible once decoded: {some(faults)}. For the first, {fault}. The source may be damaged: compare the "
        "output with the float model, using `rbln-quant evaluate`."
    ]
