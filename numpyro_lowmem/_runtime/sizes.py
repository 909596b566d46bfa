"""Byte counts and other sizes, as people write and read them."""

import math
import numbers
import re

KiB, MiB, GiB = 2**10, 2**20, 2**30

Bytes = int | float | str

_SIZE = re.compile(r"(\d[\d_]*\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(?:([kmgtp])(i?))?(b|bytes?)?")


def parse_bytes(size: Bytes, name: str = "memory_budget") -> int:
    """Read `2e9`, `"2GB"`, `"1.5 GiB"` or `"512m"`.

    `GB` is decimal. `GiB` is binary, and so is a bare letter, as in Docker and SLURM.
    """
    value = math.nan
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip().lower()):
            number, prefix, binary, unit = match.groups()
            base = 1000 if unit and not binary else 1024
            power = "kmgtp".index(prefix) + 1 if prefix else 0
            value = float(number.replace("_", "")) * base**power
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        value = float(size)
    if not 1 <= value < math.inf:
        raise ValueError(
            f"Cannot read {name}={size!r}. Give a positive number of bytes, such as 2e9, "
            'or text such as "2GB", "1.5 GiB" or "512m".'
        )
    return round(value)


def format_bytes(size: float) -> str:
    """Write a byte count in the binary unit that suits it."""
    if size < KiB:
        return f"{size:.0f} B"
    power = min(int(math.log(size, 1024)), 5)
    return f"{size / 1024**power:.1f} {'KMGTP'[power - 1]}iB"


def whole_number(value: object, name: str, least: int = 1) -> int:
    """Check an argument that counts something."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def even_split(total: int, most: int) -> int:
    """The smallest piece that covers `total` in as few pieces as `most` would."""
    return math.ceil(total / math.ceil(total / most)) if total > 0 else 1
