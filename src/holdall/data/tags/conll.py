"""CoNLL files: a word on each line, with its tags beside it, and an empty line after each sentence."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

from holdall.base.errors import InputError
from holdall.data.lines import MOST_LINE_CHARACTERS, TextFile
from holdall.data.tables.column_names import key_of
from holdall.data.tables.samples import is_number
from holdall.description.entities import has_prefix, is_outside

WORD_NAMES = ("tokens", "words", "token", "word")
_SAMPLED_LINES, _SAMPLED_CHARACTERS = 2000, 1000
_MOST_SHARE = 0.9  # Of the first lines, which have to agree. The rest are reported as bad when they are read.
_CHUNKS = {"NP", "VP"}  # CoNLL-2003 marks phrases as it does entities.
_DOCUMENT = "-DOCSTART-"
_COMMENT = re.compile(r"#\s*(id\b|[\w .-]+=\s)|# \w+\s*=")
_QUOTED = re.compile(r'"([^"]|"")+"')
_NO_WORD = re.compile(r"[0-9]+[-.][0-9]+")  # CoNLL-U's numbers for a contraction and for an ellipsis.


def are_entity_tags(cells: Sequence[str]) -> bool:
    """Whether nearly all cells are O or have a prefix. Single letters are tags only beside an O."""
    tags = Counter(cell for cell in cells if is_outside(cell) or has_prefix(cell))
    return tags.total() >= _MOST_SHARE * len(cells) and any(len(tag) > 1 or is_outside(tag) for tag in tags)


def _unquoted(field: str) -> str:
    """A field without the quotes that a spreadsheet has put around it. A lone quote is a word."""
    return field[1:-1].replace('""', '"') if _QUOTED.fullmatch(field) else field


def _fields(text: str, width: int | None = None) -> list[str]:
    """A line's columns. Between tabs a word may have spaces, unless it takes those to give so many columns."""
    spaced = re.findall(r"[^ \t\n]+", text)
    tabbed = [_unquoted(field.strip(" ")) for field in text.rstrip(" \t\n").split("\t")]
    return spaced if len(tabbed) == 1 or (len(tabbed) != width and len(spaced) == width) else tabbed


class Conll:
    """A file of sentences, whose columns are numbered from 1 unless a header names them."""

    def __init__(self, file: TextFile) -> None:
        self.file = file
        lines = (text[:_SAMPLED_CHARACTERS] for _, text in islice(file.lines(), _SAMPLED_LINES))
        texts = [text for text in lines if text.strip() and not text.startswith(_DOCUMENT)]
        plain = [text for text in texts if not text.startswith("#")] or texts
        self._width = Counter(len(_fields(text)) for text in plain).most_common(1)[0][0] if plain else 0
        rows = [row for text in plain if len(row := _fields(text, self._width)) == self._width]
        self._is_regular = len(rows) >= _MOST_SHARE * len(plain)
        has_header = len(rows) > 1 and self._width > 1 and _is_header(rows[0])
        self._header = rows.pop(0) if has_header else None
        self._columns = list(zip(*rows, strict=True))
        self._tagged = [place for place, cells in enumerate(self._columns) if are_entity_tags(cells)]

    @property
    def is_evident(self) -> bool:
        """Whether the content alone shows a word and the tag of an entity on each line."""
        words = [cells for place, cells in enumerate(self._columns) if place not in self._tagged]
        are_single = any(sum(" " not in cell for cell in cells) >= _MOST_SHARE * len(cells) for cells in words[:1])
        return self._is_regular and bool(self._tagged) and are_single

    def _place(self, name: str) -> int:
        for names in (self._header or (), [str(place + 1) for place in range(self._width)]):
            if key_of(name) in (keys := [*map(key_of, names)]):
                return keys.index(key_of(name))
        raise InputError(f"{self.file.path!r} has no column {name!r}; give a number from 1 to {self._width}")

    @property
    def _is_numbered(self) -> bool:
        """Whether the first column counts the words of each sentence."""
        numbers = [cell for cell in self._columns[0] if not _NO_WORD.fullmatch(cell)]
        if self._width == 1 or not numbers or not all(cell.isdecimal() for cell in numbers):
            return False
        return all(after <= 1 or after == before + 1 for before, after in pairwise(map(int, numbers)))

    def _variety(self, place: int) -> int:
        """How many different words a column has. Their lemmas and their parts of speech have fewer."""
        return len({cell for cell in self._columns[place] if not is_number(cell)})

    def columns(self, words: str | None, tags: str | None, needs_tags: bool) -> tuple[int, int | None]:
        """The places of the words and of the tags: those that are named, or else the evident ones."""
        if not self._columns:
            raise InputError(f"{self.file.path!r} has no examples")
        tagged = self._tagged if tags is None else [self._place(tags)]
        free = [place for place in range(self._is_numbered, self._width) if place not in tagged]
        word_place = max(free, key=self._variety, default=0) if words is None else self._place(words)
        if not needs_tags:
            return word_place, None
        found = [place for place in tagged or free if place != word_place]
        if len(found) > 1:
            found = [place for place in found if not {cell[2:] for cell in self._columns[place]} >= _CHUNKS] or found
        if not found:
            raise InputError(
                f"{self.file.path!r} has no column of tags; put a tab or a space between a word and its tag"
            )
        if len(found) > 1:
            shown = "; ".join(f"{x + 1} has {', '.join([*dict.fromkeys(self._columns[x])][:3])}" for x in found[:8])
            raise InputError(
                f"cannot tell which column of {self.file.path!r} holds the tags ({shown}); "
                "give its number with --label-column"
            )
        return word_place, found[0]

    def sentences(self, words: int, tags: int | None) -> Iterator[tuple[int, list[str], list[str]]]:
        """Each sentence's first line, words and tags. One bad line makes it a bad row."""
        is_numbered = self._is_numbered
        for lines in self._blocks():
            with self.file.bad_rows:
                rows = [self._checked(line, text) for line, text in lines]
                rows = [row for row in rows if not (is_numbered and _NO_WORD.fullmatch(row[0]))]
                yield lines[0][0], [row[words] for row in rows], [] if tags is None else [row[tags] for row in rows]

    def _checked(self, line: int, text: str) -> list[str]:
        self.file.require_row(line, text)
        if len(fields := _fields(text, self._width)) != self._width:
            problem = f"{text.strip()[:60]!r} has {len(fields)} column(s), but most lines have {self._width}"
            raise self.file.error(
                line, f"{problem}; give each word its tag, and put tabs between them if it has spaces"
            )
        return fields

    def _blocks(self) -> Iterator[list[tuple[int, str]]]:
        block, characters = list[tuple[int, str]](), 0
        for line, text in self.file.lines():
            is_header = self._header is not None and _fields(text, self._width) == self._header
            if not text.strip() or text.startswith(_DOCUMENT) or is_header:
                if block:
                    yield block
                block, characters = [], 0
            elif block or not self._is_comment(text):
                block.append((line, text))
                if (characters := characters + len(text)) > MOST_LINE_CHARACTERS:
                    raise InputError(
                        f"{self.file.path!r}, line {block[0][0]}: this sentence has over {MOST_LINE_CHARACTERS:,} "
                        "characters; put an empty line after each sentence"
                    )
        if block:
            yield block

    def _is_comment(self, text: str) -> bool:
        """Whether a line before a sentence is no word of it. A word may be "#" or a hashtag."""
        if not text.startswith("#"):
            return False
        if len(fields := _fields(text, self._width)) != self._width:
            return True
        return not are_entity_tags([fields[self._tagged[-1]]]) if self._tagged else bool(_COMMENT.match(text))


def _is_header(row: Sequence[str]) -> bool:
    names = [*map(key_of, row)]
    has_tags = any(re.search(r"tags?$|labels?$|^ner$|^entity$|pos$", name) for name in names)
    return has_tags and any(name in (*WORD_NAMES, "text", "form") for name in names)
