"""Texts whose words are tagged, or are to be. A long one is several examples, so that no word is lost."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.data.examples import BatchType, Examples, Origin, digest
from holdall.data.lines import TextFile
from holdall.data.request import Request
from holdall.data.strata import Strata
from holdall.data.tags.classes import Tags
from holdall.data.tags.windows import Word, aligned, spans_in, spans_of_joined, windows
from holdall.data.text.lengths import cheapest_lengths
from holdall.data.text.records import Records, TokenRecords
from holdall.data.text.tokens import TokenInputs
from holdall.description.entities import entities_in, is_outside, parsed
from holdall.description.signature import LABELS
from holdall.ir.types import INT64, Array, TensorType
from holdall.ops.functional import IGNORED_LABEL

_BYTES_FOR_EACH_BYTE = 30  # Of a record, once it is parsed.
_BYTES_FOR_EACH_TOKEN = 400  # Of one text's prediction: as Python objects, then as JSON, and then encoded.


class Sentence(NamedTuple):
    """A text, or its words and any tags."""

    line: int
    text: str | Sequence[str]
    tags: Sequence[str] = ()


class TaggedExamples(Examples):
    """Windows of texts, tokenized to disk. Words are joined by spaces, so that they get the tokens of running text."""

    def __init__(
        self, request: Request, inputs: TokenInputs, file: TextFile, sentences: Iterable[Sentence], tags: Tags | None
    ) -> None:
        self.inputs, self._tags, self._file, self.pad_token = inputs, tags, file, inputs.tokenizer.pad_id
        self._records = Records(repr(request.path), request.scratch_dir)
        self._tokens = TokenRecords(repr(request.path), request.scratch_dir)
        self._frame = inputs.tokenizer.frame
        self._text_count = self._longest_text = self._long_count = 0
        for sentence in sentences:
            with file.bad_rows:
                self._add(sentence)
        if not self._longest_text:
            raise InputError(f"{request.path!r} has no examples{' with any text' * bool(self._text_count)}")
        self.count, self.is_unpadded, self.scratch_dir = self._records.count, inputs.is_unpadded, request.scratch_dir
        size, counts = request.batch_size or self.usual_batch_size, self._tokens.lengths
        self._lengths = inputs.sole_length(max(counts)) or cheapest_lengths(counts, size, inputs.max_length)
        self.row_bytes = inputs.row_bytes(self._lengths[-1], _BYTES_FOR_EACH_BYTE * self._records.longest_bytes)
        self.reading_bytes = 0 if tags else _BYTES_FOR_EACH_TOKEN * self._longest_text
        if self._long_count:
            self.notes = [
                f"{self._long_count:,} of {self._text_count:,} texts have over {inputs.max_length} tokens, "
                "and are read whole, in windows that overlap (--max-length)"
            ]
        if tags:
            self._adopt(tags)

    def _add(self, sentence: Sentence) -> None:
        line, given, tags = sentence
        text, spans = (given, spans_in(given)) if isinstance(given, str) else (" ".join(given), spans_of_joined(given))
        tags = self._tags.add(tags, line) if self._tags else ()
        pieces = self.inputs.tokenizer.pieces(text)
        words = aligned(text, pieces, spans)
        if tags and len(words) < len(tags):
            self._file.bad_rows.remark(line, "{} sentence(s) have a word that gives no token, whose tag is not used")
        if self._tags and not words:
            return
        starts, room = [word.place for word in words], self.inputs.max_length - len(self._frame.around([]).tokens)
        for read, tagged in windows(len(pieces), room, starts, *_between_entities(words, tags)):
            self._tokens.append(self._frame.around([each.token for each in pieces[read.start : read.stop]]))
            own = words[bisect_left(starts, tagged.start) : bisect_left(starts, tagged.stop)]
            shift, is_last = len(self._frame.before) - read.start, tagged.stop == len(pieces)
            if self._tags:
                caption = ""
                details: object = [(word.place + shift, tags[word.number], text[word.start : word.end]) for word in own]
            else:
                spelt = [None] * (tagged.start + shift) + [each.spelling for each in pieces[tagged.start : tagged.stop]]
                caption = text if is_last else ""
                details = spelt, [word[1:] for word in own], not is_last
            self._records.append([str(line), caption, json.dumps(details)])
        self._text_count += 1
        self._longest_text, self._long_count = (
            max(self._longest_text, len(pieces)),
            self._long_count + (len(pieces) > room),
        )

    @property
    def whole_count(self) -> int:
        return self._text_count

    def types(self, size: int) -> list[BatchType]:
        types = [self.inputs.type(size, each) for each in self._lengths[::-1]]
        labels = ({LABELS: TensorType(INT64, next(iter(each.values())).shape)} if self._tags else {} for each in types)
        return [each | more for each, more in zip(types, labels, strict=True)]

    def read(self, rows: Sequence[int]) -> dict[str, Array]:
        encoded = [self._tokens[row] for row in rows]
        longest = max(1, *(len(each.tokens) for each in encoded))
        batch = self.inputs.batch(
            encoded, longest if self.is_unpadded else next(x for x in self._lengths if longest <= x)
        )
        if self._tags:
            batch[LABELS] = labels = np.full(next(iter(batch.values())).shape, IGNORED_LABEL, INT64)
            for own, row in zip(labels, rows, strict=True):
                for place, tag, _ in json.loads(self._records[row][2]):
                    own[place] = self._tags.numbers[tag]
        return batch

    def _strata(self) -> Strata | None:
        """A sentence's labels are the types of its entities."""
        if not self._tags:
            return None
        type_of = {tag: parsed(tag)[1].casefold() for tag in self._tags.numbers}
        columns = {kind: column for column, kind in enumerate(sorted({*type_of.values()} - {""}))}

        def has(rows: Sequence[int]) -> Array:
            found = np.zeros((len(rows), len(columns)), bool)
            for own, row in zip(found, rows, strict=True):
                kinds = {type_of[tag] for _, tag, _ in json.loads(self._records[row][2])}
                own[[columns[kind] for kind in kinds if kind]] = True
            return found

        return Strata(self, has).counted() if columns else None

    def origin(self, row: int) -> Origin:
        line, caption, details = self._records[row]
        if not self._tags:
            return Origin(self._file.unit, int(line), caption, *json.loads(details))
        words = [word for _, _, word in json.loads(details)]
        return Origin(self._file.unit, int(line), " ".join(words), words)

    def recorded_in(self, model: Model) -> Model:
        return self.inputs.recorded_in(model, (), continued=False)  # It is run on texts, and not on lists of words.

    def fingerprint(self) -> str:
        tokenizer = self.inputs.tokenizer.checksums
        return digest(self._records.checksums, tokenizer, self._lengths, self.inputs.max_length, self.class_names)


def _between_entities(words: Sequence[Word], tags: Sequence[str]) -> list[list[int]]:
    """Where a cut touches no entity, and where it splits none. Each window's entities are counted on their own."""
    if not tags:
        return []
    inside = {number for each in entities_in(tags) for number in range(each.start + 1, each.stop)}
    apart = [word.place for word in words if all(map(is_outside, tags[max(word.number - 1, 0) : word.number + 1]))]
    return [apart, [word.place for word in words if word.number not in inside]]
