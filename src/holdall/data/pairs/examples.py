"""Examples that are each a few texts: read apart by an embedding model, or two together by a reranker."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.data.examples import DEFAULT_BATCH_SIZE, BatchType, Examples, Origin, Part, digest
from holdall.data.order import RowList
from holdall.data.pairs.columns import PairColumns
from holdall.data.pairs.scores import Scores
from holdall.data.request import Request
from holdall.data.tables.columns import listed
from holdall.data.tables.lists import first_lists, items_in
from holdall.data.tables.table import Table
from holdall.data.text.texts import TextExamples
from holdall.data.text.tokens import TokenInputs
from holdall.description import describe
from holdall.description.pipeline import DOCUMENT_PROMPTS, QUERY_PROMPTS, named_prompt
from holdall.description.signature import CONTRASTIVE, LABELS, PAIRED
from holdall.io.spool import Spool
from holdall.ir.types import FLOAT32, INT64, Array, TensorType

# An example's negatives are the rest of its batch, but an epoch needs enough steps too.
_LEAST_BATCH, _MOST_BATCH, _FEWEST_STEPS = 32, 256, 32
_RELEVANCE = "relevance"  # The name of a reranker's output, where no column gives one.
_BUCKETS = 1 << 16  # Anchors are held out a bucket at a time, which takes no memory for each.
_BLOCK = 4096


def _identity(text: str) -> int:
    """A number from 0 on that tells a text from all others, near enough. hashlib would take 3 MiB."""
    raw = text.encode()
    return zlib.crc32(raw) | (zlib.crc32(raw[::-1]) >> 1) << 32


class PairExamples(Examples):
    """Pairs or triplets of texts. For an embedding model, each text of an example has a row of the inputs.

    The labels are the scores, or for `contrastive` a number for each text, which equal texts share.
    """

    def __init__(self, request: Request, inputs: TokenInputs, table: Table, columns: PairColumns) -> None:
        self.inputs, self._columns, self.loss, self.scratch_dir = inputs, columns, request.loss, request.scratch_dir
        is_apart, model = self.loss in PAIRED, describe(request.model)
        if self.loss == CONTRASTIVE and request.batch_size == 1 and len(columns.texts) == 2:
            raise InputError("contrastive takes the other pairs of a batch as negatives; raise --batch-size from 1")
        if request.keeps_head and not is_apart and model.example_outputs != 1:
            raise InputError("the model gives no single score for a pair of texts; train it with --loss bce first")
        self._width = len(columns.texts) if is_apart else 1  # The rows of the inputs that an example has.
        self._key = np.dtype([("score", "f8"), ("texts", INT64, (self._width,))])
        self._keys = Spool(repr(request.path), request.scratch_dir)
        self._scores = Scores(table, columns.score, str(self.loss)) if columns.score else None
        self.text_columns, self.label_columns = tuple(columns.texts), [*filter(None, [columns.score])]
        self._texts = texts = self._read(request, table)
        self.count, self.pad_token, self.is_unpadded = texts.count // self._width, texts.pad_token, texts.is_unpadded
        self.reading_bytes, self.row_bytes = texts.reading_bytes, self._width * texts.row_bytes
        if self._scores:
            like = request.like._scores if isinstance(request.like, PairExamples) else None
            self._scores.settle(like.top if like else None, must_vary=not (request.like or request.keeps_head))
        self.notes = [*self._notes(request, table), *texts.notes]
        if self.loss == CONTRASTIVE:
            if self.count == 1 and self._width == 2:
                raise InputError(f"{request.path!r} has one pair, and contrastive compares it with others; give more")
            fitting = 2 ** int(math.log2(self.count / _FEWEST_STEPS))
            self.usual_batch_size = min(max(fitting, _LEAST_BATCH), _MOST_BATCH)
        if not is_apart:
            self.class_names, self.has_new_classes = (columns.score or _RELEVANCE,), model.example_outputs != 1

    def _read(self, request: Request, table: Table) -> TextExamples:
        inputs, most = self.inputs, request.most_examples
        inputs.add_mask(request)
        inputs.is_unpadded &= self._width == 1  # The texts of an example share a batch.
        self._prompts = self._chosen_prompts(request) if self._width > 1 else [""]
        if self.loss == CONTRASTIVE and not request.batch_size:
            most = most and most * _MOST_BATCH // DEFAULT_BATCH_SIZE
        texts = TextExamples(replace(request, most_examples=most and most * self._width), inputs, self._rows(table))
        texts.unit = table.file.unit
        return texts

    def _chosen_prompts(self, request: Request) -> list[str]:
        """The prompt of each text. An anchor is a query and the others are documents, where the model has those."""
        files, usual, self.inputs.prompt = request.model.metadata, self.inputs.prompt, ""
        if self.loss != CONTRASTIVE or not describe(request.model).embedding_settings:
            return [usual] * self._width
        query, document = (named_prompt(files, names) for names in (QUERY_PROMPTS, DOCUMENT_PROMPTS))
        return [usual if each is None else each for each in (query, *[document] * (self._width - 1))]

    def _rows(self, table: Table) -> Iterator[list[str]]:
        """Each row of the inputs, as its line and its texts. It keeps the labels as it goes."""
        for line, texts, score in self._examples(table):
            self._keys.append(np.array((score, [*map(_identity, texts[: self._width])]), self._key).tobytes())
            if self._width == 1:
                yield [str(line), *texts]
            else:
                yield from ([str(line), prompt + text] for prompt, text in zip(self._prompts, texts, strict=True))

    def _examples(self, table: Table) -> Iterator[tuple[int, list[str], float]]:
        names, score, scores = self._columns.texts, self._columns.score, self._scores
        has_lists = [bool(first_lists(table, name)) for name in names]
        for line, values in table.values([*names, *filter(None, [score])]):
            with table.bad_rows:
                anchors, *others = (
                    _texts_in(table, line, *each) for each in zip(names, values, has_lists, strict=False)
                )
                if len(anchors) > 1 or (scores and len(others[0]) > 1):
                    name = names[len(anchors) == 1]
                    raise table.file.error(line, f"{name!r} holds several texts; give each a row of its own")
                if scores:
                    yield line, [*anchors, *others[0]], scores.read(table.cell(line, str(score), values[-1]), line)
                elif self._width == 1:
                    yield from ((line, [*anchors, x], place == 0) for place, each in enumerate(others) for x in each)
                else:  # Every text of a list gets an example.
                    turns = range(max(map(len, others)))
                    yield from ((line, [*anchors, *(each[at % len(each)] for each in others)], 1) for at in turns)

    def _notes(self, request: Request, table: Table) -> Iterator[str]:
        (anchor, second, *negatives), score = self._columns[:2]
        roles = f"anchors from {anchor!r}, positives from {second!r}"
        roles += f", negatives from {listed(negatives)}" * bool(negatives)
        roles = f"text from {anchor!r} and {second!r}, scores from {score!r}" if score else roles
        unused = [name for name in table.names if name and name not in (*self._columns.texts, score)]
        yield f"{request.path}: {roles}" + f"; not used: {listed(unused)}" * bool(unused)
        yield from self._scores.notes() if self._scores else ()
        if any(self._prompts) and not request.like:
            yield f"the model's prompts go before the texts: {' and '.join(repr(x[:80]) for x in self._prompts[:2])}"

    def _inner(self, rows: Sequence[int]) -> list[int]:
        return [row * self._width + place for row in rows for place in range(self._width)]

    def _keys_of(self, rows: Sequence[int]) -> Array:
        size = self._key.itemsize
        return np.frombuffer(b"".join(self._keys.read(row * size, size) for row in rows), self._key)

    def labels(self, rows: Sequence[int]) -> Array:
        keys = self._keys_of(rows)
        if self.loss == CONTRASTIVE:
            return keys["texts"].flatten()
        return np.asarray(keys["score"] / (self._scores.top if self._scores else 1), FLOAT32)

    def split(self, share: float, *, by_class: bool = True) -> tuple[Examples, Examples]:
        """Holds out all the examples of an anchor or none, so that it is judged on queries that it has not seen."""
        counts, rows = np.zeros(_BUCKETS, INT64), range(self.count)

        def buckets() -> Iterator[Array]:
            return (self._keys_of(rows[at : at + _BLOCK])["texts"][:, 0] % _BUCKETS for at in rows[::_BLOCK])

        for block in buckets():
            np.add.at(counts, block, 1)
        totals = counts.cumsum()
        if not len(possible := np.flatnonzero((totals > 0) & (totals < self.count))):
            return super().split(share, by_class=by_class)
        last = possible[np.abs(totals[possible] - share * self.count).argmin()]
        parts = RowList("the held-out share", self.scratch_dir), RowList("the held-out share", self.scratch_dir)
        for row, is_held in enumerate(chain.from_iterable((block <= last).tolist() for block in buckets())):
            parts[is_held].append(row)
        return Part(self, parts[0]), Part(self, parts[1])

    def types(self, size: int) -> list[BatchType]:
        labels = TensorType(INT64, (size, self._width)) if self.loss == CONTRASTIVE else TensorType(FLOAT32, (size, 1))
        return [each | {LABELS: labels} for each in self._texts.types(size * self._width)]

    def read(self, rows: Sequence[int]) -> dict[str, Array]:
        return self._texts.read(self._inner(rows)) | {LABELS: self.labels(rows).reshape(len(rows), -1)}

    def origin(self, row: int) -> Origin:
        origins = [*map(self._texts.origin, self._inner([row]))]
        captions = (each.caption[len(prompt) :] for each, prompt in zip(origins, self._prompts, strict=True))
        return origins[0]._replace(caption=" | ".join(captions), tokens=())

    def recorded_in(self, model: Model) -> Model:
        columns = () if self.loss in PAIRED else self.text_columns[:2]  # An embedding model is run on single texts.
        return self.inputs.recorded_in(model, columns, continued=False)

    def fingerprint(self) -> str:
        return digest(self._texts.fingerprint(), self._keys.checksum, self.loss)


def _texts_in(table: Table, line: int, name: str, value: object, has_lists: bool) -> list[str]:
    items = items_in(table, line, name, value) if has_lists or isinstance(value, list) else None
    if not (texts := [*filter(None, [table.cell(line, name, value)] if items is None else items)]):
        raise table.file.error(line, f"{name!r} has no text; add one, or remove the row")
    return texts
