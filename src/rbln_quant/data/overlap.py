"""Whether scored text was calibrated on, told from a small sample of the hashes of the calibration's runs of tokens."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import xxhash

from ..notes import Note
from ..results import BUILT_IN, DataRecord

_RUN = 12  # tokens
_KEPT, _DIGITS = 256, 8  # the smallest hashes, and the hexadecimal digits of each
_FEWEST_SHARED, _LEAST_SHARE = 2, 0.1  # chats share their template's words, and any two texts a phrase or so


def _hashes(sequences: Iterable[Sequence[int]]) -> Iterable[int]:
    for ids in sequences:
        values = np.asarray(ids, "<i4")
        yield from (xxhash.xxh32_intdigest(values[start : start + _RUN].data) for start in range(len(ids) - _RUN + 1))


def sketch(sequences: Iterable[Sequence[int]]) -> str:
    return "".join(f"{value:0{_DIGITS}x}" for value in sorted(set(_hashes(sequences)))[:_KEPT])


def _shared(calibrated: str, sequences: Iterable[Sequence[int]]) -> float:
    """The share of the sequences' runs that calibration saw, judged by those whose hashes are as small as the kept."""
    kept = {int(calibrated[start : start + _DIGITS], 16) for start in range(0, len(calibrated), _DIGITS)}
    limit = max(kept) if len(kept) == _KEPT else 16**_DIGITS
    sample = {value for value in _hashes(sequences) if value <= limit}
    return len(sample & kept) / len(sample) if len(sample & kept) >= _FEWEST_SHARED else 0.0


def overlap_warning(calibration: DataRecord, origin: str, sequences: Iterable[Sequence[int]]) -> Note | None:
    name, advice = calibration["data"], "so these figures are too good. Score other text, or leave --data out."
    files = [Path(file).absolute() for file in calibration["sources"] if file != BUILT_IN]
    if (share := _shared(calibration.get("sketch", ""), sequences)) >= _LEAST_SHARE:
        shared = f"The model was calibrated on about {share:.0%} of this very text"
        text = f"{shared} ({name})"
    elif origin != BUILT_IN and Path(origin).absolute() in files:
        text, shared = (f"The model was calibrated on text from {place} too" for place in (origin, "the same file"))
    else:
        return None
    return Note("calibrated_on_this", f"{text}, {advice}", severity="warning", shared=f"{shared}, {advice}")
