"""Byte counts: as people write them."""

import re

from .errors import UsageError

_PREFIXES = "KMGT"


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def parse_size(option: str, text: str | int) -> int:
    """Read 8GB, 512MiB, 1.5G or a plain number of bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", str(text).strip().upper())
    if not match:
        raise UsageError(f"{option} must be a size such as 8GB or 512MiB, not {text!r}.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1 if prefix else 0))
