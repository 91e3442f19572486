"""The first rows of a table, and what they say about its columns."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

_MOST_ROWS, _LEAST_ROWS, _MOST_CHARACTERS = 200, 3, 1 << 17
_NUMBER = re.compile(r"\W{0,3}\d[\d\W]*")  # Also a price, a share or a date.
_PHRASE_WORDS = 3


def first_of(rows: Iterable[T], characters: Callable[[T], int]) -> list[T]:
    """The first rows, as many as take little memory."""
    sample, total = [], 0
    for row in rows:
        sample.append(row)
        total += characters(row)
        if len(sample) == _MOST_ROWS or (total > _MOST_CHARACTERS and len(sample) >= _LEAST_ROWS):
            break
    return sample


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _word_count(cell: str) -> int:
    """Counts words, up to one more than a phrase has. Chinese, Japanese and Thai have short ones, and no spaces."""
    unspaced = len(re.findall("[\u0e00-\u0e7f\u3040-\u9fff]", cell[:40]))
    return max(len(cell.split(maxsplit=_PHRASE_WORDS)), min(unspaced // 2, _PHRASE_WORDS + 1))


def has_words(cells: Sequence[str]) -> bool:
    """Whether most of a column's filled cells are no numbers."""
    return 2 * sum(map(is_number, cells)) < len(cells)


def is_prose(cells: Sequence[str]) -> bool:
    """Whether many of a column's filled cells are longer than a name."""
    return has_words(cells) and 3 * sum(_word_count(cell) > _PHRASE_WORDS for cell in cells) >= len(cells)


def are_classes(cells: Sequence[str], texts: Sequence[str]) -> bool:
    """Whether a column's filled cells are short, and vary less than another's."""
    if is_prose(cells):
        return False
    is_shorter = sum(map(len, cells)) < sum(map(len, texts))
    return len(set(cells)) < len(set(texts)) or (is_shorter and len(set(cells)) == len(set(texts)))
