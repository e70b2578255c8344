"""Whether decoded weights look like a trained model's. An error against our own decoding cannot show a misread format.

Trained weights gather around zero, and those of one model are of similar size. A wrong zero point moves their mean, a
wrong sign convention empties their middle, and a scale that is applied the wrong way changes their size.
"""

import math
import statistics
from dataclasses import dataclass, replace

from ..errors import RblnQuantError, some
from ..families import Adjustment
from ..notes import Note
from .checkpoint import MANIFEST
from .decode import Decoder
from .describe import Linear, Source
from .reader import read_floats
from .storage import Field

_SAMPLE_VALUES = 1 << 16
_SAMPLE_COLUMNS = 128
_FEWEST_TO_REFUSE = 3
# In standard deviations. A zero point that is off by one moves 4-bit weights by 0.2 in groups of 32, more in larger.
_DOUBTFUL_MEAN, _MOST_MEAN = 0.13, 0.27
_LEAST_MIDDLE = 0.2  # the share within half a standard deviation of zero: 0.38 for a Gaussian, 0.29 if uniform
_MOST_APART = 100  # the ratio of a projection's size to the median one's
_MOST_FROM_EMBEDDING = 500


@dataclass(frozen=True)
class _Sample:
    size: float  # the root mean square
    fault: str | None = None
    doubt: str | None = None  # too weak a sign to refuse on


def _first_rows(field: Field | None, share: float) -> Field | None:
    if field is None:
        return None
    rows, *rest = field.tensor.shape
    return replace(field, tensor=replace(field.tensor, shape=(round(rows * share), *rest)))


def _first_groups(linear: Linear) -> Linear:
    """Transposed codes would be read whole, but their first groups of columns lie at the start of each tensor."""
    storage = linear.storage
    rows, columns = storage.shape
    width = math.lcm(storage.block_size[1], _SAMPLE_COLUMNS)
    fields = [field for field in (storage.codes, storage.scale, storage.zero) if field]
    if not all(field.transposed for field in fields) or storage.reordered or columns % width:
        return linear
    codes, scale, zero = (_first_rows(field, width / columns) for field in (storage.codes, storage.scale, storage.zero))
    assert codes
    return replace(
        linear, storage=replace(storage, shape=(rows, width), codes=codes, scale=scale, zero=zero, group_index=None)
    )


def _sample(source: Source, linear: Linear) -> _Sample:
    folder = source.checkpoint.folder.path
    part = _first_groups(replace(linear, adjustment=Adjustment()))
    rows, columns = part.shape
    values = Decoder(folder, part).floats(range(min(rows, max(16, _SAMPLE_VALUES // columns)))).double()
    if linear.pre_scale:
        values = values * read_floats(folder, linear.pre_scale)[:columns]
    sizes = values.square().mean(1, keepdim=True).sqrt()
    if not sizes.any():
        return _Sample(0.0)

    values = (values / sizes)[sizes[:, 0] > 0]  # so that no loud row decides
    mean, spread = float(values.mean()), float(values.std())
    noise = 3 / values.numel() ** 0.5
    lopsided = linear.storage.bits == 2  # its four levels are not centred on zero
    shifted = f"its mean is {abs(mean):.0%} of its size, as with a wrong zero point"
    fault = doubt = None
    if float((values.abs() < 0.5).double().mean()) < _LEAST_MIDDLE:
        fault = "almost none of its values are near zero, as with signed codes read as unsigned"
    elif not lopsided and abs(mean) > (_MOST_MEAN + noise) * spread:
        fault = shifted
    elif not lopsided and abs(mean) > (_DOUBTFUL_MEAN + noise) * spread:
        doubt = shifted
    return _Sample(float(sizes[sizes > 0].median()), fault, doubt)


def _size_fault(size: float, usual: float, *, most: float, what: str) -> str | None:
    if not size or not usual or 1 / most < size / usual < most:
        return None
    return f"its values are {size / usual:.2g} times the size of {what}, as with a wrong scale"


def check_plausible(source: Source) -> list[Note]:
    """A fault in most projections means a misread format, and is refused. One in a few is returned as a note."""
    if not source.quantized or source.checkpoint.folder.exists(MANIFEST):  # our folds change the sizes
        return []
    linears = dict(source.projections()) | source.tables
    samples = {name: _sample(source, linear) for name, linear in linears.items()}
    embedding = samples[source.architecture.names.embedding].size
    usual = statistics.median(samples[name].size for name, _ in source.projections())
    decoded = [name for name, linear in linears.items() if linear.quantized]

    faults, doubts = {}, {}
    for name in decoded:
        size = samples[name].size
        fault = (
            samples[name].fault
            or _size_fault(size, usual, most=_MOST_APART, what="the other projections'")
            or _size_fault(size, embedding, most=_MOST_FROM_EMBEDDING, what="the embedding's")
        )
        tensor = linears[name].storage.codes.tensor.name
        if fault:
            faults[tensor] = fault
        elif doubt := samples[name].doubt:
            doubts[tensor] = doubt
    suspects = faults | doubts
    if not suspects:
        return []
    name, fault = next(iter(suspects.items()))
    if len(faults) > len(decoded) / 2 and len(faults) >= _FEWEST_TO_REFUSE:
        raise RblnQuantError(
            f"Read as {source.producer.name}, {len(faults)} of the {len(decoded)} quantized weights of "
            f"{source.checkpoint.folder.name} do not look like a trained model's. For {name}, {fault}. The config "
            "does not say how they are stored: restore the producer's own, or run `rbln-quant quantize` on the "
            "float model."
        )
    text = (
        f"Implausible once decoded: {some(suspects)}. For the first, {fault}. The source may be damaged or misread: "
        "compare the output with the float model, using `rbln-quant evaluate`."
    )
    return [Note("implausible", text)]
