"""The tags that mark entities, such as B-PER, and the entities that a row of them makes."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLUM])[-_](.+)|([BIES])", re.IGNORECASE)
_SYNONYMS = {"L": "E", "U": "S", "M": "I"}  # Those of BILOU and BMES.
_UNNAMED = "_"  # The type of a bare B or I, as seqeval calls it.


class Entity(NamedTuple):
    """A stretch of words, from `start` up to `stop`."""

    type: str
    start: int
    stop: int


def has_prefix(tag: str) -> bool:
    return _PREFIXED.fullmatch(tag) is not None


def is_outside(tag: str) -> bool:
    return tag.upper() == OUTSIDE


def mark_entities(tags: Collection[str]) -> bool:
    """Whether these classes mark entities, as parts of speech do not."""
    return any(map(is_outside, tags)) or (bool(tags) and all(map(has_prefix, tags)))


@lru_cache(maxsize=1024)
def parsed(tag: str) -> tuple[str, str]:
    """A tag's part in its entity, which is one of BIES or else O, and the entity's type. With no prefix it is I."""
    if not (found := _PREFIXED.fullmatch(tag)):
        return (OUTSIDE, "") if is_outside(tag) else ("I", tag)
    part = (found[1] or found[3]).upper()
    return _SYNONYMS.get(part, part), found[2] or _UNNAMED


def entities_in(tags: Iterable[str]) -> list[Entity]:
    """Reads tags of any scheme as seqeval and conlleval do: a tag that cannot continue an entity begins one."""
    found: list[Entity] = []
    open_type = None
    for place, (part, kind) in enumerate(map(parsed, tags)):
        if part in "IE" and kind == open_type:
            found[-1] = found[-1]._replace(stop=place + 1)
        elif part != OUTSIDE:
            found.append(Entity(kind, place, place + 1))
        open_type = kind if part in "BI" else None
    return found
