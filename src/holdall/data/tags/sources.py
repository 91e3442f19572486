"""Finds tagged words in a file: as CoNLL, or as lists in a table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from holdall.base.errors import InputError
from holdall.data.lines import TextFile
from holdall.data.request import Request
from holdall.data.suffixes import CONLL, MAY_BE_CONLL
from holdall.data.tables.column_names import TEXT_WORDS, ends_in, key_of, named
from holdall.data.tables.columns import Columns, label_candidates, listed, only_column
from holdall.data.tables.lists import first_lists, items_in, plain_cell
from holdall.data.tables.table import Table
from holdall.data.tags.classes import Tags
from holdall.data.tags.conll import WORD_NAMES, Conll, are_entity_tags
from holdall.data.tags.examples import Sentence, TaggedExamples
from holdall.data.text.tokens import TokenInputs
from holdall.description import describe
from holdall.description.entities import has_prefix

_ENTITY_COLUMNS, _TAG_WORDS = ("ner_tags", "ner"), ("tags", "tag", "labels", "label")


def runs_tagger(request: Request) -> bool:
    """Whether the job is to give a tag for each word."""
    return not request.is_training and not request.cuts_texts and describe(request.model).is_tagger


def _may_hold_words(request: Request) -> bool:
    is_one_text = len(request.text_columns) <= 1 and len(request.label_columns) <= 1
    return is_one_text and (request.loss in (None, "cross_entropy") if request.is_training else runs_tagger(request))


def _way_to_tag(request: Request) -> str:
    if not request.is_training:
        return "run a tagger on it, with a table or nothing as --output"
    if request.loss in (None, "cross_entropy"):
        return "name one column for the words, and one for the tags"
    return "evaluate on data like that being trained on" if request.like else f"leave out --loss {request.loss}"


def of_conll(request: Request, inputs: TokenInputs, file: TextFile, suffix: str) -> TaggedExamples | None:
    """The file's sentences, if its name or its content shows that it is CoNLL."""
    if not _may_hold_words(request):
        if suffix in CONLL:
            raise InputError(f"{request.path!r} is CoNLL, with a tag for each word; {_way_to_tag(request)}")
        return None
    if suffix not in (*CONLL, *MAY_BE_CONLL) or not ((conll := Conll(file)).is_evident or suffix in CONLL):
        return None
    words, tags = conll.columns(next(iter(request.text_columns), None), request.label_column, request.is_training)
    note = f"{request.path}: CoNLL, with words in column {words + 1}"
    note += "" if tags is None else f" and tags in column {tags + 1}"
    classes = None if tags is None else Tags(request, file, f"column {tags + 1} of {request.path!r}")
    return _examples(request, inputs, file, map(Sentence._make, conll.sentences(words, tags)), classes, note)


def of_word_lists(request: Request, inputs: TokenInputs, table: Table) -> TaggedExamples | None:
    """The table's sentences, if it has a list of tags for each, or for a run a list of words."""
    if not _may_hold_words(request):
        return None
    given = [only_column(table, named(table.names, name), "text", name) for name in request.text_columns]
    words = next(iter(given or [name for name in table.names if key_of(name) in WORD_NAMES[:2]]), None)
    has_lists = words is not None and bool(first_lists(table, words))
    tags = None
    if request.is_training:
        if (tags := _tags_column(request, table, words, has_lists)) is None:
            return None
        words = words or Columns(table, (), tags, (), False).texts[0]
    elif words is None or not has_lists or (not given and any(ends_in(name, TEXT_WORDS) for name in table.names)):
        return None
    unused = [name for name in table.names if name and name not in (words, tags)]
    note = f"{request.path}: words from {words!r}" + f", tags from {tags!r}" * bool(tags)
    note += f"; not used: {listed(unused)}" * bool(unused)
    classes = Tags(request, table.file, repr(tags)) if tags else None
    examples = _examples(request, inputs, table.file, _sentences(table, words, tags), classes, note)
    examples.text_columns, examples.label_columns = (words,), (words, tags) if tags else ()  # A verdict has both.
    return examples


def _tags_column(request: Request, table: Table, words: str | None, has_lists: bool) -> str | None:
    """The column that has a tag for each word: by its name, by its lists beside those of words, or by its tags."""

    def holds_tags(name: str) -> bool:
        lists = first_lists(table, name)
        rows = lists or [cell.split() for cell in table.sample(name)]
        tags = [tag for row in rows for tag in row]
        if len(tags) > len(rows) and are_entity_tags(tags) and any(map(has_prefix, tags)):
            return True
        if key_of(name) in _ENTITY_COLUMNS:
            return words is not None or len(tags) > len(rows)
        return has_lists and _are_alike(first_lists(table, str(words)), lists)

    if request.label_column is not None:
        name = only_column(table, named(table.names, request.label_column), "label", request.label_column)
        return name if holds_tags(name) or (has_lists and first_lists(table, name)) else None
    others = [name for name in table.names if name and name != words]
    has_text = any(ends_in(name, TEXT_WORDS) for name in others)
    if has_text and not all(map(holds_tags, label_candidates(others))):
        return None  # The examples have a class, and their tags are only more to know about them.
    found = [name for name in others if holds_tags(name)]
    best = [name for name in found if key_of(name) in _ENTITY_COLUMNS] or [x for x in found if ends_in(x, _TAG_WORDS)]
    if not found and has_lists and not has_text:  # Rows whose lists do not match are then reported, each by its line.
        best = [name for name in others if ends_in(name, _TAG_WORDS) and first_lists(table, name)]
    return only_column(table, best or found, "label") if best or found else None


def _are_alike(words: Sequence[Sequence[str]], tags: Sequence[Sequence[str]]) -> bool:
    return 2 * sum(len(first) == len(second) for first, second in zip(words, tags, strict=False)) > len(words)


def texts_in(table: Table, name: str) -> Iterator[Sentence]:
    """A column's texts as the file has them, so that an entity's place is that in the user's own text."""
    for line, (value,) in table.values([name]):
        with table.bad_rows:
            cell = table.cell(line, name, value)
            yield Sentence(line, value if isinstance(value, str) else cell)


def _sentences(table: Table, words: str, tags: str | None) -> Iterator[Sentence]:
    names = [words, tags] if tags else [words]
    for line, values in table.values(names):
        with table.bad_rows:
            lists = [_items(table, line, name, value) for name, value in zip(names, values, strict=True)]
            if len(lists[0]) != len(lists[-1]):
                problem = f"{words!r} has {len(lists[0])} word(s), but {tags!r} has {len(lists[-1])} tag(s)"
                raise table.file.error(line, f"{problem}; give each word one")
            yield Sentence(line, *lists)


def _items(table: Table, line: int, name: str, value: object) -> list[str]:
    items = items_in(table, line, name, value)
    return plain_cell(table, line, name, value).split() if items is None else items


def _examples(
    request: Request, inputs: TokenInputs, file: TextFile, sentences: Iterator[Sentence], tags: Tags | None, note: str
) -> TaggedExamples:
    if not request.like:
        flags = ("--text-column", "--label-column", "--max-length", "--encoding", "--no-header", "--skip-bad-rows")
        request.refuse("tagged words", *flags)
    if request.is_training and not request.keeps_head:
        inputs.add_mask(request)
        inputs.pads_left = False  # Only a head that reads the last position needs that.
    examples = TaggedExamples(request, inputs, file, sentences, tags)
    examples.notes = [note, *examples.notes]
    return examples
