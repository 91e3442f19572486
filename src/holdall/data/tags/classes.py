"""From the tags of words, as names or as numbers, to a tagger's classes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from holdall.base.errors import InputError, abridged
from holdall.data.labels import MOST_CLASSES, MOST_LABEL_CHARACTERS, number_in
from holdall.data.lines import TextFile
from holdall.data.request import Request
from holdall.description import describe
from holdall.description.entities import OUTSIDE, entities_in, has_prefix, is_outside, mark_entities, parsed

_SHOWN = 12
_STAND_INS = {"S": "B", "E": "I"}  # For classes of a scheme that marks no ends.


class _Numbering:
    """Finds a tag among some classes, in any letter case, and in their own scheme if it is of another."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self._exact = {name: number for number, name in enumerate(names)}
        self._by_meaning = {_meaning(name): number for number, name in enumerate(names)}

    def find(self, tag: str) -> int | None:
        if tag in self._exact:
            return self._exact[tag]
        part, kind = _meaning(tag)
        return self._by_meaning.get((part, kind), self._by_meaning.get((_STAND_INS.get(part, part), kind)))


def _meaning(tag: str) -> tuple[str, str]:
    part, kind = parsed(tag)
    return part, kind.casefold()


class Tags:
    """A data set's tags. It is shown each sentence's, and then `settle`s on classes.

    Args:
        column: Where they are, for messages.
    """

    loss = "cross_entropy"

    def __init__(self, request: Request, file: TextFile, column: str) -> None:
        self._request, self._file, self._column, model = request, file, column, describe(request.model)
        self._own = (model.class_names or tuple(map(str, range(model.class_count or 0)))) if model.is_tagger else ()
        if request.keeps_head and not self._own:
            raise InputError(f"the model tags no words, as {request.path!r} does; train it on such tags first")
        trained = (request.like and request.like.class_names) or ()
        self._fixed = _Numbering(trained or (self._own if request.keeps_head else request.class_names))
        self._counted = tuple(map(str, range(request.classes))) if isinstance(request.classes, int) else ()
        self._by_number = request.class_names or self._counted or trained or self._own
        self._counts, self._entities, self._has_numbers = Counter[str](), Counter[str](), False

    def add(self, tags: Sequence[str], line: int) -> list[str]:
        """Counts a sentence's tags unless one is refused, and gives them by name."""
        names = [tag if tag in self._counts else self._name(tag, line) for tag in tags]
        self._counts.update(names)
        self._entities.update(each.type for each in entities_in(names))
        if len(self._counts) > MOST_CLASSES:
            raise InputError(
                f"{self._column} has over {MOST_CLASSES:,} tags; name the tags' column with --label-column"
            )
        return names

    def _name(self, tag: str, line: int) -> str:
        way_out = "correct it, or remove the sentence"
        if not 0 < len(tag) <= MOST_LABEL_CHARACTERS:
            raise self._file.error(line, f"a tag in {self._column} has {len(tag):,} characters; {way_out}")
        if (number := number_in(tag)) is not None and tag not in self._by_number:
            if not self._has_numbers and self._counts:
                raise self._file.error(line, f"the tag {tag} is a number, but those before it are names; {way_out}")
            if not (names := self._by_number):
                raise InputError(
                    f"the tags in {self._column} are numbers, such as {tag} at {self._file.unit} {line}; "
                    "give their names in order, as in --classes O,B-PER,I-PER"
                )
            if not (number.is_integer() and 0 <= number < len(names)):
                problem = f"the tag is {tag}, but there are {len(names)} classes ({abridged(names, _SHOWN)})"
                raise self._file.error(line, f"{problem}; correct it, or give all the names with --classes")
            tag, self._has_numbers = names[int(number)], True
        if self._fixed.names and self._fixed.find(tag) is None:
            which = "model's classes" if self._request.keeps_head else "classes being trained"
            raise self._file.error(
                line, f"{tag!r} is none of the {which} ({abridged(self._fixed.names, _SHOWN)}); {way_out}"
            )
        return tag

    def settle(self) -> None:
        own, like = _Numbering(self._own), self._request.like
        kinds = [{_meaning(name)[1] for name in names} for names in (self._counts, self._own)]
        is_known = all(own.find(tag) is not None for tag in self._counts)
        if self._fixed.names:
            numbering = self._fixed
        elif self._counts.keys() <= {*self._counted}:
            numbering = _Numbering(self._counted)
        elif is_known and (self._has_numbers or 2 * len(kinds[0]) >= len(kinds[1])):
            numbering = own
        else:
            numbering = _Numbering(self._found())
        self.names = numbering.names
        self.are_new = like.has_new_classes if like else self.names != self._own
        self.numbers = {tag: numbering.find(tag) for tag in self._counts}

    def _found(self) -> list[str]:
        """The tags in sorted order, with both B and I of each type, since other data may well have the other."""
        spellings = {_meaning(tag): tag for tag in sorted(self._counts, key=lambda tag: (self._counts[tag], tag))}
        if len(spellings) < 2:
            only = next(iter(self._counts))
            raise InputError(f"every word of {self._request.path!r} is {only!r}; learning takes two tags or more")
        marked = [tag for tag in spellings.values() if has_prefix(tag)] if mark_entities(self._counts) else []
        if marked and (bare := [tag for tag in spellings.values() if not has_prefix(tag) and not is_outside(tag)]):
            raise InputError(
                f"{self._column} has tags such as {marked[0]!r}, but also {bare[0]!r}, which has no such prefix; "
                "correct it, or give all the names with --classes"
            )
        for tag in marked:
            for part in "BI":
                spellings.setdefault((part, _meaning(tag)[1]), part + tag[1:])
        return sorted(spellings.values())

    def notes(self) -> Iterator[str]:
        whose = "" if self._request.like else ", new to the model" if self.are_new else ", which the model has"
        if mark_entities(self.names):
            what, counts = f"{len(self._entities):,} type(s) of entity, in {len(self.names):,} tags", self._entities
        else:
            what, counts = f"{len(self._counts):,} tags", self._counts
        yield f"{what}{whose}: {abridged([f'{x} ({counts[x]:,})' for x in sorted(counts)], _SHOWN) or OUTSIDE}"
        if self._has_numbers and not (self._request.classes or self._request.like):
            pairs = abridged([f"{number} = {name}" for number, name in enumerate(self._own)], _SHOWN)
            yield f"the numbers are read as the model's own ({pairs}); if they mean others, give those with --classes"
