"""The safetensors container, which array files, .hold models and checkpoints share."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from holdall.io.atomic import atomic_write, require_room
from holdall.ir import encodings
from holdall.ir.encodings import HALF_BITS, EncodedWeight
from holdall.ir.sizes import typical
from holdall.ir.types import Array, DType, ValueType
from holdall.ir.weights import CHUNK_BYTES, FileWeight, OpenFile, Weight, Weights

METADATA = "__metadata__"
BFLOAT16 = np.dtype([("upper_half", "<u2")])
DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"<{kind.lower()}{bits // 8}") for kind in "IU" for bits in (8, 16, 32, 64)},
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
ENCODINGS = {"F16": encodings.FLOAT16, "BF16": encodings.BFLOAT16}
MAX_HEADER_BYTES = 100_000_000  # The limit of the format.
_MOST_DIMENSIONS = 64  # The limit of NumPy.


class Entry(NamedTuple):
    """A tensor in a header. `offset` counts from the file's start, and `dtype` is None for an unknown `code`."""

    code: str
    dtype: DType | None
    shape: tuple[int, ...]
    offset: int


def is_safetensors(file: OpenFile) -> bool:
    head = os.pread(file.descriptor, 9, 0)
    return head[8:] == b"{" and int.from_bytes(head[:8], "little") <= MAX_HEADER_BYTES


def tensor_count(file: OpenFile) -> int:
    """How many tensors the header lists, found without parsing it, which takes ten times its size in memory."""
    key, end = b'"data_offsets"', min(8 + int.from_bytes(os.pread(file.descriptor, 8, 0), "little"), file.size)
    return sum(
        os.pread(file.descriptor, min(CHUNK_BYTES + len(key) - 1, end - start), start).count(key)
        for start in range(8, end, CHUNK_BYTES)
    )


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


def weight_at(file: OpenFile, entry: Entry) -> Weight:
    """A tensor of a known type, where it lies. One of 16-bit floats is a float32 weight in that encoding."""
    if encoding := ENCODINGS.get(entry.code):
        return EncodedWeight(FileWeight(file, entry.offset, ValueType(HALF_BITS, entry.shape)), encoding)
    return FileWeight(file, entry.offset, ValueType(np.dtype(entry.dtype), entry.shape))


class _Halves(Weight):
    """The bits of an encoded weight, under the element type that a header gives them."""

    def __init__(self, weight: EncodedWeight) -> None:
        [code] = (code for code, encoding in ENCODINGS.items() if encoding == weight.encoding)
        self.type, self._stored = weight.type._replace(dtype=DTYPES[code]), weight.stored

    def array(self) -> Array:
        return self._stored.array().view(self.type.dtype)

    def read_into(self, target: Array, start: int = 0) -> None:
        self._stored.read_into(target, start)


def as_stored(weight: Weight) -> Weight:
    """What to write so that `weight_at` gives this weight back, in its own encoding."""
    return _Halves(weight) if isinstance(weight, EncodedWeight) and weight.encoding in ENCODINGS.values() else weight


def floats_in(raw: bytes) -> dict[str, Array]:
    """The tensors of a small file, as float32. A damaged file raises ValueError, TypeError or LookupError."""
    start = 8 + int.from_bytes(raw[:8], "little")
    arrays = {}
    for name, entry in json.loads(raw[8:start]).items():
        if name != METADATA:
            begin, end = entry["data_offsets"]
            stored = np.frombuffer(memoryview(raw)[start + begin : start + end], DTYPES[entry["dtype"]])
            if stored.dtype == BFLOAT16:
                stored = encodings.decoded(stored.view(HALF_BITS), encodings.BFLOAT16)
            arrays[name] = stored.astype(np.float32, copy=False).reshape(entry["shape"])
    return arrays


def header_bytes(
    tensors: Mapping[str, tuple[DType, tuple[int, ...]]], metadata: Mapping[str, str], alignment: int = 8
) -> bytes:
    """All that precedes the data, which follows in the order of `tensors` with no padding."""
    entries: dict[str, Any] = {METADATA: dict(metadata)} if metadata else {}
    end = 0
    for name, (dtype, shape) in tensors.items():
        begin, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": (begin, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % alignment)
    return len(text).to_bytes(8, "little") + text


def widest_first(weights: Weights) -> Weights:
    """Orders weights by falling element size, which aligns each one although the format allows no padding."""
    return dict(sorted(weights.items(), key=lambda pair: -pair[1].type.dtype.itemsize))


class WeightWriter:
    """Writes a safetensors file with these weights, in their order, reading them a chunk at a time."""

    def __init__(self, weights: Weights, metadata: Mapping[str, str], alignment: int = 8) -> None:
        types = {name: (x.type.dtype, tuple(map(typical, x.type.shape))) for name, x in weights.items()}
        self._weights, self.header = weights, header_bytes(types, metadata, alignment)
        self.nbytes = len(self.header) + sum(weight.nbytes for weight in weights.values())

    def chunks(self) -> Iterator[bytes | memoryview]:
        """Yields the file's bytes in chunks, each valid until the next is asked for."""
        yield self.header
        for weight in self._weights.values():
            yield from weight.chunks()

    def check(self, path: str) -> None:
        """Raises InputError if `write` would be refused."""
        require_room(path, self.nbytes)

    def write(self, path: str) -> None:
        self.check(path)
        with atomic_write(path) as file:
            for chunk in self.chunks():
                file.write(chunk)
