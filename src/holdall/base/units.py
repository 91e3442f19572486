"""Counts of bytes as people write them."""

import operator
import re
from typing import Literal, TypeAlias

from holdall.base.errors import InputError

MIB = 1 << 20
Budget: TypeAlias = int | Literal["min"] | None  # Bytes, the least that is worth having, or no limit.

_SIZE = r"(?ai)(\d{1,20})(?:\.(\d{1,20}))?\s*(?:([kmgt])(i?))?(b?)"


def parse_size(size: str | int) -> int:
    """The bytes in a count, or in a size such as `300MiB`, `512Mi` (both binary), `1.5 GB` or `2g` (both decimal)."""
    if not isinstance(size, str):
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 0:
            raise InputError(f"a size is a whole number of bytes or a text such as '300MiB', but got {size!r}")
        return operator.index(size)
    match = re.fullmatch(_SIZE, size.strip())
    if match is None:
        raise InputError(f"{size!r} is not a size; write it like 300MiB, 1.5GiB or 512MB")
    whole, fraction, prefix, binary, unit = match.groups("")
    if not prefix and not unit and int(whole) < MIB:
        raise InputError(f"the size {match[0]} has no unit; did you mean {match[0]}MiB?")
    scale: int = (1024 if binary else 1000) ** " kmgt".index(prefix.lower() or " ")
    count: int = int(whole + fraction) * scale // 10 ** len(fraction)
    return count


def format_size(count: int) -> str:
    """A count of bytes in binary units, to one decimal. It rounds up, so a budget works as printed."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> power > 0:
            whole, tenths = divmod(-(-count * 10 >> power), 10)
            return f"{whole}.{tenths} {unit}" if tenths else f"{whole} {unit}"
    return f"{count} B"
