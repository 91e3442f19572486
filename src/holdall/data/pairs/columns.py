"""Which columns of a table hold an anchor, its positive, any negatives and a score, and which loss those imply."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from itertools import chain, combinations
from typing import NamedTuple

from holdall.base.errors import InputError
from holdall.data.pairs.scores import score_in
from holdall.data.request import Request
from holdall.data.tables.column_names import is_index, key_of, named, words_of
from holdall.data.tables.columns import label_candidates, listed, only_column
from holdall.data.tables.lists import first_lists
from holdall.data.tables.samples import has_words, is_prose
from holdall.data.tables.table import Table
from holdall.description import describe
from holdall.description.signature import CONTRASTIVE, COSINE, PAIRED

_POSITIVE, _NEGATIVE = {"positive", "positives", "pos"}, {"negative", "negatives", "neg", "negs"}
# Of each role, the words of an earlier group win.
_ANCHORS = ({"anchor"}, {"query", "question", "premise", "claim"})
_POSITIVES = (_POSITIVE, {"passage", "document", "doc", "answer", "context", "hypothesis", "evidence"}, {"text"})
_SCORES = {"score", "label", "labels", "similarity", "relatedness", "relevance", "relevant", "duplicate", "match"}
_TWINS = ("12", "01", "ab")  # How the names of two halves end, as in "sentence1" and "text_a".


class PairColumns(NamedTuple):
    """The columns of a table of pairs. `are_named` tells whether their names, or the user, say that it is one."""

    texts: list[str]  # The anchor, its positive or partner, and any negatives.
    score: str | None
    are_named: bool

    @property
    def has_positives(self) -> bool:
        """Whether the second text is said to match the first, whatever other columns there are."""
        return len(self.texts) > 2 or _says(self.texts[1], _POSITIVE)


def _says(name: str, words: Collection[str]) -> bool:
    return any(word.rstrip("0123456789") in words for word in words_of(name))


def _cells(table: Table, name: str) -> list[str]:
    return [*chain.from_iterable(first_lists(table, name))] or table.sample(name)


def _holds_scores(table: Table, name: str) -> bool:
    cells = [] if first_lists(table, name) else table.sample(name)
    return 2 * sum(score_in(cell) is not None for cell in cells) > len(cells)


def _in_role(names: Sequence[str], groups: Sequence[Collection[str]]) -> list[str]:
    return next(filter(None, ([name for name in names if _says(name, words)] for words in groups)), [])


def _are_twins(first: str, second: str) -> bool:
    first, second = (re.sub(r"[\s_-]", "", key_of(name)) for name in (first, second))
    return first[:-1] == second[:-1] != "" and first[-1:] + second[-1:] in _TWINS


def _named_pair(names: Sequence[str]) -> list[str]:
    twins = [pair for a, b in combinations(names, 2) for pair in ([a, b], [b, a]) if _are_twins(*pair)]
    if len(twins) == 1:
        return twins[0]
    anchors = _in_role([name for name in names if not _says(name, _POSITIVE)], _ANCHORS)
    positives = _in_role([name for name in names if name not in anchors], _POSITIVES)
    if len(names) == 2 and positives and _says(positives[0], _POSITIVE):
        anchors = [name for name in names if name not in positives]
    return [*anchors, *positives] if len(anchors) == len(positives) == 1 else []


def has_names_over_prose(table: Table) -> bool:
    """Whether the first row has single words where two columns have sentences, as "english" and "german" do."""
    return all(name.isidentifier() for name in table.names) and sum(is_prose(table.sample(x)) for x in table.names) > 1


def _given(table: Table, name: str, role: str) -> str:
    return only_column(table, named(table.names, name), role, name)


def _others(table: Table, taken: Collection[str | None]) -> list[str]:
    return [name for name in table.names if name and name not in taken and not is_index(name)]


def pair_columns(request: Request, table: Table) -> PairColumns | None:
    """The table's columns as those of pairs, if it can be read so in only one way."""
    score = None if request.label_column is None else _given(table, request.label_column, "label")
    texts, are_named = [_given(table, name, "text") for name in request.text_columns], True
    if len({*texts, score}) <= len(texts):
        raise InputError(f"a column is named twice among {listed([*texts, score or ''])}; name it once")
    if not texts:
        worded = [x for x in _others(table, [score]) if has_words(_cells(table, x)) and not _holds_scores(table, x)]
        negatives = [name for name in worded if _says(name, _NEGATIVE)]
        rest = [name for name in worded if name not in negatives]
        are_named = bool(pair := _named_pair(rest))
        if pair or len(rest) == 2 or (not table.has_header and request.loss == CONTRASTIVE):
            texts = [only_column(table, [name], "text") for name in (*(pair or rest), *negatives)]
    numeric = [name for name in _others(table, texts) if _holds_scores(table, name)]
    scores = [name for name in numeric if _says(name, _SCORES)] or label_candidates(numeric)
    scores = [score] if score else scores or (numeric if request.loss != CONTRASTIVE else [])
    return PairColumns(texts, scores[0] if len(scores) == 1 else None, are_named) if texts[1:] else None


def pairs_in(request: Request, table: Table) -> tuple[str, PairColumns] | None:
    """The loss and the columns, if the table is for an embedding model or a reranker to learn from or be judged on."""
    model, loss = describe(request.model), request.loss
    if loss in PAIRED:
        return loss, _checked(request, table, pair_columns(request, table))
    if len(request.label_columns) > 1 or request.classes not in (None, 1):
        return None
    if loss == "bce" or (loss is None and model.reranker_activation):
        found = pair_columns(request, table)
        return ("bce", found) if found and (found := _of_relevance(request, table, found)) else None
    if loss or not model.gives_embeddings or not (found := pair_columns(request, table)):
        return None
    if request.keeps_head and found.score and not found.has_positives:
        return COSINE, found
    is_unlabelled = request.label_column is None and (found.has_positives or not _others(table, found.texts))
    if not (found.are_named and is_unlabelled) or _are_texts_with_classes(table, found.texts):
        return None
    return CONTRASTIVE, found._replace(score=None)


def _are_texts_with_classes(table: Table, names: Sequence[str]) -> bool:
    """Whether the second of two columns has a few short values that repeat, as "pos" has for parts of speech."""
    texts, cells = (_cells(table, name) for name in names[:2])
    return len(names) == 2 and not is_prose(cells) and 2 * len({*cells}) <= len({*texts})


def _of_relevance(request: Request, table: Table, found: PairColumns) -> PairColumns | None:
    """The columns for a reranker, unless they may be for a model that gives several labels, or any number."""
    model = describe(request.model)
    has_classes = (model.example_outputs or 0) > 1 and (request.keeps_head or model.is_multi_label)
    if has_classes or not (found.are_named or model.reranker_activation):
        return None
    if found.texts[2:]:
        return None if request.label_column else found._replace(score=None)
    if not found.score or not _holds_scores(table, found.score):
        return None
    return found if request.loss or all(0 <= (score_in(x) or 0) <= 1 for x in table.sample(found.score)) else None


def _checked(request: Request, table: Table, found: PairColumns | None) -> PairColumns:
    """The columns for a loss on embeddings that was asked for, which they must suit."""
    path, columns = repr(request.path), listed(table.names)
    if not found:
        raise InputError(
            f"{request.loss} needs two texts in each row, and cannot tell them among the columns of {path} "
            f"({columns}); name each with --text-column" + ", and then any negatives" * (request.loss == CONTRASTIVE)
        )
    if request.loss == COSINE:
        if found.texts[2:] or not found.score:
            raise InputError(
                f"cosine needs two texts and a score, but {path} has {columns}; name the score with --label-column, "
                "or for texts that all match give --loss contrastive"
            )
        return found
    if request.label_column is not None:
        raise InputError("contrastive reads no labels; leave --label-column out, or for scores give --loss cosine")
    labels = [name for name in _others(table, found.texts) if name == found.score or _says(name, _SCORES)]
    label = next((name for name in labels if len({*table.sample(name)}) > 1), None)
    if label and not (found.has_positives or request.text_columns):
        raise InputError(
            f"contrastive takes every pair as a match, but {path} tells them apart in {label!r}; give --loss cosine, "
            "or if all do match, name the two texts with --text-column"
        )
    return found._replace(score=None)
