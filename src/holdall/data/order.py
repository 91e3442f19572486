"""Shuffled orders that take no memory, and can be entered at any place."""

import random
from array import array
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from holdall.io.spool import Spool
from holdall.ir.types import Array

_ROUNDS = 8
_ROW_BYTES = 8
_WORD = (1 << 64) - 1
_BLOCK = 4096  # So many places are shuffled at a time, so that the temporaries stay small.
_FEWEST_FOR_NUMPY = 12  # Its calls cost more than fewer places take in Python.

_Words = TypeVar("_Words", int, Array)  # Arrays are of uint64.


class Permutation:
    """A shuffled `range(count)`: a Feistel network on the next even number of bits, repeated until in range."""

    def __init__(self, count: int, seed: str) -> None:
        generator = random.Random(seed)  # NumPy's generators would take several MiB to import.
        self._keys = [generator.getrandbits(64) for _ in range(_ROUNDS)]
        self._count, self._half_bits = count, max(((count - 1).bit_length() + 1) // 2, 3)

    def __getitem__(self, place: int) -> int:
        if not 0 <= place < self._count:
            raise IndexError(place)
        return self._in_range(self._enciphered(place))

    def take(self, places: Sequence[int], offset: int = 0) -> Sequence[int]:
        """What lies at each of the places, counted from `offset`. The result takes 8 bytes for each."""
        rows = array("q", [0]) * len(places)
        for start in range(0, len(places), _BLOCK):
            words = np.frombuffer(rows, np.uint64)[start : start + _BLOCK]
            words[:] = places[start : start + _BLOCK]
            words += offset
            if words.max() >= self._count:
                raise IndexError(int(words.max()))
            pending = np.arange(len(words))
            while len(pending) >= _FEWEST_FOR_NUMPY:
                words[pending] = self._enciphered(words[pending])
                pending = pending[words[pending] >= self._count]
            for index in pending.tolist():
                words[index] = self._in_range(self._enciphered(int(words[index])))
        return rows

    def _in_range(self, word: int) -> int:
        while word >= self._count:
            word = self._enciphered(word)
        return word

    def _enciphered(self, words: _Words) -> _Words:
        left, right = words >> self._half_bits, words & (1 << self._half_bits) - 1
        for key in self._keys:
            left, right = right, left ^ _mixed(right ^ key) >> 64 - self._half_bits
        return left << self._half_bits | right


class RowList:
    """Numbers of rows or lines, on disk. `what` names them in errors."""

    def __init__(self, what: str, folder: str | None) -> None:
        self._spool = Spool(what, folder)

    def append(self, row: int) -> None:
        self._spool.append(row.to_bytes(_ROW_BYTES, "little"))

    def __len__(self) -> int:
        return self._spool.nbytes // _ROW_BYTES

    def take(self, places: Sequence[int]) -> Sequence[int]:
        return array("q", (int.from_bytes(self._spool.read(at * _ROW_BYTES, _ROW_BYTES), "little") for at in places))

    @property
    def identity(self) -> int:
        return self._spool.checksum


class Groups:
    """Rows in groups of one length, the longest first, on disk. `terms` is the sum of all rows' terms.

    Args:
        sizes: The length of each row in turn, and its terms.
    """

    def __init__(self, sizes: Iterable[tuple[int, int]], folder: str | None) -> None:
        groups: dict[int, RowList] = {}
        self.terms = 0
        for row, (length, terms) in enumerate(sizes):
            if length not in groups:
                groups[length] = RowList("the order of the examples", folder)
            groups[length].append(row)
            self.terms += terms
        self._groups = [groups[length] for length in sorted(groups, reverse=True)]

    def take(self, places: range, seed: str | None) -> Sequence[int]:
        """The rows at some ascending places. With a seed, each group is shuffled."""
        rows, first = array("q"), 0
        for number, group in enumerate(self._groups):
            count = len(group)
            inside: Sequence[int] = [place - first for place in places if first <= place < first + count]
            inside = inside if seed is None else Permutation(count, f"{seed} group {number}").take(inside)
            rows.extend(group.take(inside))
            first += count
        return rows


def _mixed(word: _Words) -> _Words:
    """The multiplications of SplitMix64, whose upper bits depend on every bit of the word."""
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    mixed: _Words = (word ^ word >> 27) * 0x94D049BB133111EB & _WORD
    return mixed
