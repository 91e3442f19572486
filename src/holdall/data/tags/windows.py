"""Which token stands for each word, and how a long text is cut into windows that a model can read."""

from __future__ import annotations

import string
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from holdall.data.text.tokenizer import Piece

_MOST_CONTEXT = 64
# Thai, Lao, Burmese, Khmer, kana and ideographs, which have no spaces between words.
_UNSPACED = ((0xE00, 0xEFF), (0x1000, 0x109F), (0x1780, 0x17FF), (0x3040, 0x30FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF))
_FIRST_RARE_IDEOGRAPH, _LAST_RARE_IDEOGRAPH = 0x20000, 0x2FA1F


class Word(NamedTuple):
    """A word that has tokens of its own. The first of them has its tag."""

    number: int  # Among all the words.
    place: int  # Of that token.
    start: int
    end: int


class Window(NamedTuple):
    """The tokens that a model reads at once, and among them those whose tags count. The others give context."""

    read: range
    tagged: range


def spans_of_joined(words: Sequence[str]) -> list[tuple[int, int]]:
    """Where each word is, once they are joined by spaces."""
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    return [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]


def spans_in(text: str) -> list[tuple[int, int]]:
    """Where the words of a text are. As for BERT, each punctuation mark and each ideograph is one."""
    spans: list[tuple[int, int]] = []
    is_open = False
    for at, character in enumerate(text):
        joins = not character.isspace() and not _stands_alone(character)
        if joins and is_open:
            spans[-1] = spans[-1][0], at + 1
        elif not character.isspace():
            spans.append((at, at + 1))
        is_open = joins
    return spans


def _stands_alone(character: str) -> bool:
    if character.isascii():
        return character in string.punctuation
    ranges = (*_UNSPACED, (_FIRST_RARE_IDEOGRAPH, _LAST_RARE_IDEOGRAPH))
    return unicodedata.category(character).startswith("P") or any(low <= ord(character) <= high for low, high in ranges)


def aligned(text: str, pieces: Sequence[Piece], spans: Sequence[tuple[int, int]]) -> list[Word]:
    """The words with their first tokens. A word is left out if it has none, and joined to another that has it.

    A token that is only the space before a word is that word's first, as in Transformers.
    """
    words: list[Word] = []
    ends = [end for _, end in spans]
    for place, (_, start, end, spelling) in enumerate(pieces):
        number, covered = bisect_right(ends, start), text[start:end]
        while number < len(spans) and spans[number][0] == spans[number][1]:
            number += 1
        if number == len(spans) or (not covered.strip() and (covered not in ("", " ") or end < spans[number][0])):
            continue
        stop = max(ends[number], start + len(covered.rstrip()))
        goes_on = spelling.startswith("##") and not covered.startswith("#")
        if words and (goes_on or spans[number][0] < words[-1].end):
            words[-1] = words[-1]._replace(end=max(stop, words[-1].end))
        else:
            words.append(Word(number, place, spans[number][0], stop))
    return words


def windows(count: int, room: int, starts: Sequence[int], *cuts: Sequence[int]) -> Iterator[Window]:
    """Windows of up to `room` tokens, in one of which each of `count` tokens is tagged.

    Args:
        starts: The places at which words begin.
        cuts: Those at which a window's tags should end: the best kind first, and before any other word's start.
    """
    context, start = min(room // 4, _MOST_CONTEXT), 0
    while True:
        later = bisect_left(starts, start - context)
        begin = min(starts[later], start) if later < len(starts) else start
        if count - begin <= room:
            yield Window(range(begin, count), range(start, count))
            return
        limit = begin + room - context
        lasts = (places[at - 1] for places in (*cuts, starts) if (at := bisect_right(places, limit)))
        stop = next((last for last in lasts if last > start), limit)
        yield Window(range(begin, begin + room), range(start, stop))
        start = stop
