"""Examples that are each a text, a pair of texts or a chat."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.data.examples import BatchType, Examples, Origin, digest
from holdall.data.label_sets import LabelSets
from holdall.data.labels import Labels
from holdall.data.order import RowList
from holdall.data.request import Request
from holdall.data.text.corpus import SAMPLED_SHARE
from holdall.data.text.lengths import LENGTH_STEP, halved_lengths
from holdall.data.text.records import Records, TokenRecords
from holdall.data.text.tokenizer import Encoded
from holdall.data.text.tokens import TokenInputs
from holdall.description import Kind, describe
from holdall.description.signature import CONTINUING, LABELS
from holdall.ir.types import Array

MEASURED_BYTES = 2 << 20  # Up to here every text is measured, which takes a second or two.
COUNTED_BYTES = 32 << 20  # Of texts that are long enough to be cut. Beyond that, their number is estimated.
_SAMPLED_TEXTS = 200
_CHARACTERS_AT_ONCE = 1 << 14  # For each call of the tokenizer, which may be in another process.


class TextExamples(Examples):
    """Texts, pairs or chats. A batch is padded to the shortest of a few lengths, which depend only on the data.

    They are tokenized once, to disk, unless they are many and a job needs its first results soon: a run, or a training
    that reads few of them. Then each is tokenized when its batch is read.

    Args:
        rows: Each example's line, its label if there are labels, and then its texts.
        labels: Has seen every label once `rows` is used up. Chats, which are continued, have none.
    """

    def __init__(
        self,
        request: Request,
        inputs: TokenInputs,
        rows: Iterable[Sequence[str]],
        labels: Labels | LabelSets | None = None,
    ) -> None:
        self.inputs, self._labels, self._records = inputs, labels, Records(repr(request.path), request.scratch_dir)
        self._is_continued = request.is_training and labels is None and request.loss in (None, *CONTINUING)
        self.pad_token = None if self._is_continued else inputs.tokenizer.pad_id
        self.is_unpadded = inputs.is_unpadded and not self._is_continued
        self._is_tagged, self.unit = describe(request.model).kind == Kind.TAGS, "line"
        self.scratch_dir, self._lines, empty = request.scratch_dir, RowList(repr(request.path), request.scratch_dir), 0
        for tag, *texts in rows:
            if labels:  # A checkpoint's fingerprint has the records, and blank lines must not change that.
                self._lines.append(int(tag))
                tag, *texts = texts
            empty += not any(texts)
            self._records.append(
                [tag, *(inputs.shortened(x, inputs.tokenizer.cuts_left) for x in inputs.prepared(texts))]
            )
        self.count = self._records.count
        if empty == self.count:
            raise InputError(f"{request.path!r} has no examples{' with any text' * bool(empty)}")
        self.notes = [f"warning: {empty:,} of the {self.count:,} texts are empty"] * bool(empty)
        self.loss = "causal_lm" if self._is_continued else None
        if labels:
            self._adopt(labels)
        self._tokens = self._tokenized(request) if self._is_tokenized_at_once(request) else None
        if self._tokens is None:
            inputs.keep_tokenizer()
        if self._tokens is None or self._is_tagged:
            self.reading_bytes = inputs.reading_bytes(self._records.longest_bytes)
        self._lengths = self._chosen_lengths(request)
        self.row_bytes = inputs.row_bytes(self._lengths[-1], self._records.longest_bytes)
        self.notes = [*self.notes, *self._cut_notes()]

    def _is_tokenized_at_once(self, request: Request) -> bool:
        reads_few = request.most_examples is not None and request.most_examples < SAMPLED_SHARE * self.count
        return self._records.nbytes <= MEASURED_BYTES or (request.is_training and not reads_few)

    def _tokenized(self, request: Request) -> TokenRecords:
        tokens, inputs = TokenRecords(repr(request.path), request.scratch_dir), self.inputs
        waiting, characters = [], 0
        for row in range(self.count):
            waiting.append(self._records[row][1:])
            characters += sum(map(len, waiting[-1])) + LENGTH_STEP
            if characters >= _CHARACTERS_AT_ONCE or row == self.count - 1:
                for each in inputs.tokenizer.encode_examples(waiting, inputs.max_length, not self._is_continued):
                    tokens.append(each)
                waiting, characters = [], 0
        return tokens

    def _cut_notes(self) -> Iterator[str]:
        cut, is_estimate = (self._tokens.cut_count, False) if self._tokens else self._count_cut()
        if cut or is_estimate:
            share = f"{'about ' * is_estimate}{cut:,} of {self.count:,}"
            yield f"{share} texts have over {self.inputs.max_length} tokens and are cut (--max-length)"

    def _count_cut(self) -> tuple[int, bool]:
        """How many texts are cut, and whether that is an estimate. It tokenizes those with a byte for each token."""
        length = self.inputs.max_length
        if self._records.longest_bytes + LENGTH_STEP <= length:
            return 0, False
        cut = measured = unmeasured = nbytes = 0
        for record in map(self._records.__getitem__, range(self.count)):
            if (size := sum(len(text.encode(errors="replace")) for text in record[1:])) + LENGTH_STEP <= length:
                continue
            if nbytes > COUNTED_BYTES:
                unmeasured += 1
            else:
                cut, measured, nbytes = cut + self._encode(record).is_cut, measured + 1, nbytes + size
        return cut + cut * unmeasured // max(measured, 1), bool(unmeasured)

    def _chosen_lengths(self, request: Request) -> list[int]:
        """The lengths that batches are padded to. A checkpoint's fingerprint has them, so they must never change."""
        inputs, is_whole = self.inputs, self._records.nbytes <= MEASURED_BYTES
        rows = range(0, self.count, 1 if is_whole else max(self.count // _SAMPLED_TEXTS, 1))
        lengths = [len(self._example(row).tokens) for row in rows]
        longest = max(lengths) if is_whole else min(inputs.max_length, self._records.longest_bytes + LENGTH_STEP)
        longest = max(longest, *self._tokens.lengths) if self._tokens else longest
        return inputs.sole_length(longest, continued=self._is_continued) or halved_lengths(
            lengths, longest, inputs.max_length
        )

    def _example(self, row: int, length: int | None = None) -> Encoded:
        return self._tokens[row] if self._tokens else self._encode(self._records[row], length)

    def _encode(self, record: Sequence[str], length: int | None = None) -> Encoded:
        tokenizer, special = self.inputs.tokenizer, not self._is_continued
        return tokenizer.encode_example(record[1:], length or self.inputs.max_length, special=special)

    def types(self, size: int) -> list[BatchType]:
        labels = {LABELS: self._labels.type(size)} if self._labels else {}
        return [self.inputs.type(size, each, continued=self._is_continued) | labels for each in self._lengths[::-1]]

    def read(self, rows: Sequence[int]) -> dict[str, Array]:
        encoded = [self._example(row, self._lengths[-1]) for row in rows]
        longest = max(1, *(len(each.tokens) for each in encoded))
        length = longest if self.is_unpadded else next(each for each in self._lengths if longest <= each)
        batch = self.inputs.batch(encoded, length, continued=self._is_continued)
        return batch | ({LABELS: self._encoded(rows)} if self._labels else {})

    def _encoded(self, rows: Sequence[int]) -> Array:
        assert self._labels
        return self._labels.encode([self._records[row][0] for row in rows])

    def labels(self, rows: Sequence[int]) -> Array:
        return self._encoded(rows).reshape(-1)

    def origin(self, row: int) -> Origin:
        line, *texts = self._records[row]
        if self._labels:
            return Origin(self.unit, self._lines.take([row])[0], " | ".join(texts))
        if self.loss:
            return Origin("example", row + 1, " | ".join(texts))
        tokens = self.inputs.tokenizer.spell_example(texts, self._lengths[-1]) if self._is_tagged else ()
        return Origin(self.unit, int(line), " | ".join(texts), tokens)

    def recorded_in(self, model: Model) -> Model:
        return self.inputs.recorded_in(model, self.text_columns, continued=self._is_continued)

    def fingerprint(self) -> str:
        tokenizer = self.inputs.tokenizer.checksums
        return digest(self._records.checksums, tokenizer, self._lengths, self.loss, self.class_names)
