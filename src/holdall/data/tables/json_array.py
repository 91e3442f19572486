"""The items of a JSON array, read one at a time."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import chain, count, filterfalse, islice

from holdall.base.errors import InputError
from holdall.data.lines import MOST_LINE_CHARACTERS, TextFile


def is_array(file: TextFile) -> bool:
    """Whether a file begins as an array of objects does."""
    characters = chain.from_iterable(file.pieces(checked=False))
    return "".join(islice(filterfalse(str.isspace, characters), 2)) == "[{"


def items(file: TextFile) -> Iterator[tuple[int, str]]:
    """Each item's number, from 1, and its JSON on one line."""
    pieces, decoder, text = file.pieces(checked=False), json.JSONDecoder(), ""

    def next_character() -> str:
        nonlocal text
        while not (text := text.lstrip()) and (text := next(pieces, "")):
            pass
        return text[:1]

    next_character()
    for number in count(1):
        text = text[1:]  # The bracket or the comma.
        if next_character() == "]":
            break
        while True:
            try:
                end = decoder.raw_decode(text)[1]
                break
            except (ValueError, RecursionError) as error:
                if len(text) > MOST_LINE_CHARACTERS or not (more := next(pieces, "")):
                    reason = error.msg if isinstance(error, json.JSONDecodeError) else error
                    problem = f"is not JSON ({reason}), or has over {MOST_LINE_CHARACTERS:,} characters"
                    raise InputError(f"item {number} of {file.path!r} {problem}; correct it") from None
                text += more
        yield number, text[:end].replace("\n", " ")
        text = text[end:]
        if next_character() == "]":
            break
        if not text.startswith(","):
            raise InputError(f"item {number} of {file.path!r} has no comma or ] after it; correct the file")
    text = text[1:]
    if next_character():
        raise InputError(
            f"{file.path!r} goes on after its array; write one array of objects, or one object on each line, "
            'with a chat as {"messages": [...]}'
        )
