"""Rows of text and of tokens on disk, so that any can be fetched and none takes memory."""

from __future__ import annotations

import struct
from array import array
from collections import Counter
from collections.abc import Iterable

from holdall.data.text.tokenizer import Encoded
from holdall.io.spool import Spool

NOT_UTF8 = b"\xff"  # No text holds this byte, so it can stand between texts.
_OFFSET, _SPAN = struct.Struct("q"), struct.Struct("qq")


class Records:
    """Rows of texts in a temporary file, read by their number."""

    def __init__(self, what: str, folder: str | None) -> None:
        self._fields, self._ends = Spool(what, folder), Spool(what, folder)
        self._ends.append(_OFFSET.pack(0))
        self.count = self.longest_bytes = 0

    def append(self, fields: Iterable[str]) -> None:
        record = NOT_UTF8.join([field.encode("utf-8", "surrogatepass") for field in fields])
        self._fields.append(record)
        self._ends.append(_OFFSET.pack(self._fields.nbytes))
        self.count += 1
        self.longest_bytes = max(self.longest_bytes, len(record))

    def __getitem__(self, row: int) -> list[str]:
        start, end = _SPAN.unpack(self._ends.read(row * _OFFSET.size, _SPAN.size))
        record = self._fields.read(start, end - start)
        return [field.decode("utf-8", "surrogatepass") for field in record.split(NOT_UTF8)]

    @property
    def nbytes(self) -> int:
        return self._fields.nbytes

    @property
    def checksums(self) -> tuple[int, int]:
        return self._fields.checksum, self._ends.checksum


class TokenRecords:
    """Tokenized examples in a temporary file, read by their number. `lengths` counts those of each length."""

    def __init__(self, what: str, folder: str | None) -> None:
        self._numbers, self._ends = Spool(what, folder), Spool(what, folder)
        self._ends.append(_OFFSET.pack(0))
        self.lengths, self.cut_count = Counter[int](), 0

    def append(self, example: Encoded) -> None:
        count = len(example.tokens)
        types = example.types if any(example.types) else ()
        self._numbers.append(array("I", [count, *example.tokens, *types]).tobytes())
        self._ends.append(_OFFSET.pack(self._numbers.nbytes))
        self.lengths[count] += 1
        self.cut_count += example.is_cut

    def __getitem__(self, row: int) -> Encoded:
        start, end = _SPAN.unpack(self._ends.read(row * _OFFSET.size, _SPAN.size))
        count, *numbers = array("I", self._numbers.read(start, end - start))
        return Encoded(numbers[:count], numbers[count:])
