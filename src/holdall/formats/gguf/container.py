"""The GGUF container: typed values by key, and tensors. Nothing in it is trusted, and long lists stay on disk."""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple, NoReturn

import numpy as np

from holdall.base.errors import ModelError
from holdall.formats.gguf import MAGIC, is_gguf, part_names
from holdall.io.file_signatures import what_it_is
from holdall.ir.blocks import BLOCK_BYTES, BLOCKS
from holdall.ir.encodings import BFLOAT16, FLOAT16, HALF_BITS, EncodedWeight, stored_form
from holdall.ir.types import FLOAT32, Array, ValueType
from holdall.ir.weights import FileWeight, OpenFile, Weight, open_model_file

VERSIONS, USUAL_ALIGNMENT = (2, 3), 32
TENSOR_TYPES = {
    **{0: "float32", 1: FLOAT16, 30: BFLOAT16},
    **{2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 12: "q4_k", 13: "q5_k", 14: "q6_k"},
}
_OTHER_TYPES = {
    **{9: "Q8_1", 10: "Q2_K", 11: "Q3_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S"},
    **{20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"},
    **{29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0"},
}
MOST_KEYS = MOST_TENSORS = 1 << 16
MOST_LISTED, MOST_TEXT_BYTES, MOST_HEADER_BYTES = 1 << 22, 16 << 20, 256 << 20  # The first is for all lists together.
_MOST_NAME_BYTES, _MOST_DIMENSIONS, _MOST_ALIGNMENT, _WINDOW_BYTES = 1024, 4, 1 << 20, 256 << 10
_AGAIN = "fetch or copy it again"
_LENGTH = struct.Struct("<Q")


class Kind(IntEnum):
    """The type of a value."""

    UINT8, INT8, UINT16, INT16, UINT32, INT32, FLOAT32, BOOL, STRING, ARRAY, UINT64, INT64, FLOAT64 = range(13)


FORMATS: dict[Kind, str] = dict(
    zip([x for x in Kind if x not in (Kind.STRING, Kind.ARRAY)], "BbHhIif?Qqd", strict=True)
)  # For struct.


class _Cursor:
    """Reads a header in order, through a window."""

    def __init__(self, file: OpenFile, place: int) -> None:
        self.file, self.place, self._size = file, place, file.size
        self._window, self._start = b"", place

    def damaged(self, problem: str) -> NoReturn:
        raise ModelError(f"{self.file.path!r} is damaged ({problem}); {_AGAIN}")

    def skip(self, count: int) -> None:
        self.place += count
        if self.place > self._size:
            self.file.require(self.place)
        if self.place > MOST_HEADER_BYTES:
            self.damaged(f"its header passes {MOST_HEADER_BYTES >> 20} MiB")

    def take(self, count: int) -> bytes:
        start = self.place
        self.skip(count)
        if self.place > self._start + len(self._window):
            self._window, self._start = os.pread(self.file.descriptor, max(count, _WINDOW_BYTES), start), start
            self.file.require_unchanged()
        return self._window[start - self._start : self.place - self._start]

    def number(self, kind: Kind) -> Any:
        return struct.unpack(f"<{FORMATS[kind]}", self.take(struct.calcsize(f"<{FORMATS[kind]}")))[0]

    def count(self, what: str, most: int, kind: Kind = Kind.UINT64) -> int:
        if (count := int(self.number(kind))) > most:
            self.damaged(f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def kind(self) -> Kind:
        if (number := self.number(Kind.UINT32)) >= len(Kind):
            self.damaged(f"a value has the type {number}, which GGUF does not define")
        return Kind(number)

    def text(self, most: int = MOST_TEXT_BYTES) -> bytes:
        return self.take(self.count("bytes in a text", most))

    def name(self) -> str:
        return self.text(_MOST_NAME_BYTES).decode(errors="replace")

    def texts(self, count: int) -> Iterator[bytes]:
        """Texts, of which those inside the window are read with few calls: a vocabulary has half a million."""
        while count:
            yield self.text()
            count -= 1
            window, at, unpack = self._window, self.place - self._start, _LENGTH.unpack_from
            while count and at + 8 <= len(window) and (end := at + 8 + unpack(window, at)[0]) <= len(window):
                yield window[at + 8 : end]
                at, count = end, count - 1
            self.skip(self._start + at - self.place)


class Listed(NamedTuple):
    """A list in a header, which is read when it is asked for."""

    file: OpenFile
    kind: Kind
    length: int
    start: int

    def texts(self) -> Iterator[bytes]:
        return _Cursor(self.file, self.start).texts(self.length)

    def numbers(self) -> Array:
        dtype = np.dtype(f"<{FORMATS[self.kind]}")
        return np.frombuffer(_Cursor(self.file, self.start).take(self.length * dtype.itemsize), dtype)

    def __repr__(self) -> str:
        return f"a list of {self.length}"


class Container(NamedTuple):
    """The contents of a GGUF file, or of all the parts of a split one.

    Attributes:
        values: By key: a number, a text, or a `Listed`.
        spans: For each key, where the bytes of its type and value start and end in the first file.
        tensors: By their names in the file, with the outermost dimension first, as in NumPy.
    """

    files: tuple[OpenFile, ...]
    values: dict[str, Any]
    spans: dict[str, tuple[int, int]]
    tensors: dict[str, Weight]


def open_container(file: OpenFile) -> Container:
    """Reads a file's header, and those of its other parts if it is split."""
    own = _read(file)
    count = own.values.get("split.count", 0)
    if count in (0, 1):
        return own
    if len(names := part_names(file.path)) != count:
        raise ModelError(
            f"{file.path!r} is one of {str(count)[:20]} parts; keep them together, named as in a-00001-of-00002.gguf"
        )
    parts = [own if name == file.path else _read(open_model_file(name)) for name in names]
    tensors = {name: weight for part in parts for name, weight in part.tensors.items()}
    total = sum(len(part.tensors) for part in parts)
    for number, part in enumerate(parts):
        claimed = [part.values.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
        if claimed != [number, count, total] or total != len(tensors):
            raise ModelError(f"{part.files[0].path!r} does not go with the other parts; fetch or copy them all again")
    return parts[0]._replace(files=tuple(part.files[0] for part in parts), tensors=tensors)


def _read(file: OpenFile) -> Container:
    if not is_gguf(file):
        raise ModelError(f"{file.path!r} {what_it_is(file, 'no GGUF file', _AGAIN)}")
    cursor = _Cursor(file, len(MAGIC))
    if (version := cursor.number(Kind.UINT32)) not in VERSIONS:
        kind = "a big-endian GGUF file" if version >> 24 in VERSIONS else f"GGUF of version {version}"
        raise ModelError(
            f"{file.path!r} is {kind}; Holdall reads versions 2 and 3, little-endian, so name another copy"
        )
    tensor_count, key_count = cursor.count("tensors", MOST_TENSORS), cursor.count("keys", MOST_KEYS)
    values, spans = _values(cursor, key_count)
    records = [_record(cursor) for _ in range(tensor_count)]
    alignment = values.get("general.alignment", USUAL_ALIGNMENT)
    if type(alignment) is not int or not 0 < alignment <= _MOST_ALIGNMENT or alignment & alignment - 1:
        cursor.damaged("its general.alignment is no power of two")
    start = end = -(-cursor.place // alignment) * alignment
    tensors: dict[str, Weight] = {}
    for offset, name, encoding, shape in sorted(records):
        if name in tensors or offset % alignment or start + offset < end:
            cursor.damaged(f"{name!r} is listed twice, or overlaps another tensor")
        tensors[name] = _weight(cursor, name, start + offset, encoding, shape)
        file.require(end := start + offset + stored_form(tensors[name]).nbytes)
    return Container((file,), values, spans, tensors)


def _values(cursor: _Cursor, count: int) -> tuple[dict[str, Any], dict[str, tuple[int, int]]]:
    values: dict[str, Any] = {}
    spans, room = {}, MOST_LISTED
    for _ in range(count):
        key, start, kind = cursor.name(), cursor.place, cursor.kind()
        if key in values:
            cursor.damaged(f"it has {key!r} twice")
        if kind == Kind.ARRAY:
            values[key] = _listed(cursor, room)
            room -= values[key].length
        else:
            values[key] = cursor.text().decode(errors="replace") if kind == Kind.STRING else cursor.number(kind)
        spans[key] = start, cursor.place
    return values, spans


def _listed(cursor: _Cursor, room: int) -> Listed:
    listed = Listed(cursor.file, cursor.kind(), cursor.count("further entries in lists", room), cursor.place)
    if listed.kind == Kind.ARRAY:
        cursor.damaged("it has a list of lists, which llama.cpp does not read either")
    if listed.kind == Kind.STRING:
        for _ in cursor.texts(listed.length):
            pass
    else:
        cursor.skip(listed.length * struct.calcsize(f"<{FORMATS[listed.kind]}"))
    return listed


def _record(cursor: _Cursor) -> tuple[int, str, str, tuple[int, ...]]:
    name, rank = cursor.name(), cursor.count("dimensions", _MOST_DIMENSIONS, Kind.UINT32)
    shape = tuple(cursor.number(Kind.UINT64) for _ in range(rank))[::-1]
    if (number := cursor.number(Kind.UINT32)) not in TENSOR_TYPES:
        raise ModelError(
            f"{cursor.file.path!r} stores {name!r} as {_OTHER_TYPES.get(number, f'type {number}')}, which Holdall does "
            "not read; name a copy in Q4_K_M, Q5_K_M, Q6_K, Q4_0, Q8_0 or F16"
        )
    if not shape or not 0 < math.prod(shape) <= 8 * cursor.file.size:
        cursor.damaged(f"{name!r} has the shape {list(shape)}, which its {cursor.file.size:,} bytes cannot hold")
    return cursor.number(Kind.UINT64), name, TENSOR_TYPES[number], shape


def _weight(cursor: _Cursor, name: str, offset: int, encoding: str, shape: tuple[int, ...]) -> Weight:
    if encoding not in BLOCKS:
        stored = FileWeight(cursor.file, offset, ValueType(FLOAT32 if encoding == "float32" else HALF_BITS, shape))
        return stored if encoding == "float32" else EncodedWeight(stored, encoding)
    blocks, left = divmod(shape[-1], BLOCKS[encoding].weights)
    if left:
        cursor.damaged(f"the rows of {name!r} are no whole blocks of {encoding.upper()}")
    stored_type = ValueType(BLOCK_BYTES, (*shape[:-1], blocks * BLOCKS[encoding].nbytes))
    return EncodedWeight(FileWeight(cursor.file, offset, stored_type), encoding)
