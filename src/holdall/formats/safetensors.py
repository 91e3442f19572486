"""The header of a safetensors file, which array files and .hold models share."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from holdall.ir.types import DType
from holdall.ir.weights import OpenFile

METADATA = "__metadata__"
BFLOAT16 = np.dtype([("upper_half", "<u2")])
DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"<{kind.lower()}{bits // 8}") for kind in "IU" for bits in (8, 16, 32, 64)},
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
MAX_HEADER_BYTES = 100_000_000  # The limit of the format.
_MOST_DIMENSIONS = 64  # The limit of NumPy.


class Entry(NamedTuple):
    """`offset` counts from the start of the file. `dtype` is None if `code` is not a known one."""

    code: str
    dtype: DType | None
    shape: tuple[int, ...]
    offset: int


def is_safetensors(file: OpenFile) -> bool:
    head = os.pread(file.descriptor, 9, 0)
    return head[8:] == b"{" and int.from_bytes(head[:8], "little") <= MAX_HEADER_BYTES


def read_header(file: OpenFile) -> tuple[Any, dict[str, Entry]]:
    """The metadata and the tensors. A damaged header raises ValueError, TypeError or LookupError."""
    start = 8 + int.from_bytes(os.pread(file.descriptor, 8, 0), "little")
    file.require(start)
    header = json.loads(os.pread(file.descriptor, start - 8, 8))
    metadata, entries = header.pop(METADATA, None) or {}, {}
    for name, entry in header.items():
        dtype, shape, (begin, end) = DTYPES.get(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
        whole = all(type(number) is int and 0 <= number < 2**63 for number in (begin, end, *shape))
        if (
            not whole
            or len(shape) > _MOST_DIMENSIONS
            or (dtype is not None and end - begin != math.prod(shape) * dtype.itemsize)
        ):
            raise ValueError(f"the shape and offsets of {name!r} disagree")
        file.require(start + end)
        entries[name] = Entry(entry["dtype"], dtype, shape, start + begin)
    return metadata, entries


def header_bytes(
    tensors: Mapping[str, tuple[DType, tuple[int, ...]]], metadata: Mapping[str, str], alignment: int = 8
) -> bytes:
    """All that precedes the data, which follows in the order of `tensors` with no gaps."""
    entries: dict[str, Any] = {METADATA: dict(metadata)} if metadata else {}
    end = 0
    for name, (dtype, shape) in tensors.items():
        begin, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": (begin, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % alignment)
    return len(text).to_bytes(8, "little") + text
