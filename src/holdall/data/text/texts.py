"""Examples that are each a text, a pair of texts or a chat. They are tokenized as their batch is read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.data.examples import BatchType, Examples, Origin, digest
from holdall.data.labels import Labels
from holdall.data.request import Request
from holdall.data.text.records import Records
from holdall.data.text.tokenizer import Encoded
from holdall.data.text.tokens import TokenInputs
from holdall.description import Kind, describe
from holdall.description.signature import LABELS
from holdall.ir.types import Array

MEASURED_BYTES = 2 << 20  # Up to here every text is measured, which takes a second or two.
COUNTED_BYTES = 32 << 20  # Of texts that are long enough to be cut. Beyond that, their number is estimated.
_SAMPLED_TEXTS = 200
_CHARACTERS_FOR_EACH_TOKEN = 16  # Far more than any tokenizer averages, so what lies beyond would be cut anyway.
_LEAST_CHARACTERS = 2048
_MOST_STRETCH = 8  # For a text that is mostly blanks.
_MOST_LENGTHS = 4  # Each costs a plan.
_LENGTH_STEP = 8


class TextExamples(Examples):
    """Texts, pairs or chats. A batch is padded to the shortest of a few lengths, which depend only on the data.

    Args:
        rows: Each example's label, or its line if it has none, and then its texts.
        labels: Has seen every label once `rows` is used up. Chats, which are continued, have none.
    """

    def __init__(
        self, request: Request, inputs: TokenInputs, rows: Iterable[Sequence[str]], labels: Labels | None = None
    ) -> None:
        self.inputs, self._labels, self._records = inputs, labels, Records(repr(request.path), request.scratch_dir)
        self._is_continued = request.is_training and labels is None
        self.pad_token = None if self._is_continued else inputs.tokenizer.pad_id
        self.is_unpadded = inputs.is_unpadded and not self._is_continued
        self._is_tagged, self.unit = describe(request.model).kind == Kind.TAGS, "line"
        empty = 0
        for tag, *texts in rows:
            empty += not any(texts)
            self._records.append([tag, *map(self._shortened, inputs.prepared(texts))])
        self.count, self.reading_bytes = self._records.count, inputs.reading_bytes(self._records.longest_bytes)
        if empty == self.count:
            raise InputError(f"{request.path!r} has no examples{' with any text' * bool(empty)}")
        self.notes = [f"warning: {empty:,} of the {self.count:,} texts are empty"] * bool(empty)
        self.loss = "causal_lm" if self._is_continued else None
        if labels:
            labels.refuse_stray_words()
            self._adopt(labels)
        self._lengths = self._chosen_lengths()
        self.row_bytes = inputs.row_bytes(self._lengths[-1], self._records.longest_bytes)
        self.notes = [*self.notes, *self._cut_notes()]

    def _shortened(self, text: str) -> str:
        """A text without what lies far beyond the tokens that the model takes."""
        tokenizer, length = self.inputs.tokenizer, self.inputs.max_length
        usual = max(length * _CHARACTERS_FOR_EACH_TOKEN, _LEAST_CHARACTERS)
        for count in (usual, _MOST_STRETCH * usual):
            kept = text[-count:] if tokenizer.cuts_left else text[:count]
            # Each word is a token or more, so counting words spares most texts the tokenizer.
            if len(kept) == len(text) or len(kept.split(None, length + 1)) > length + 1:
                break
            if len(tokenizer.encode(kept, special=False)) > length:
                break
        return kept

    def _cut_notes(self) -> Iterator[str]:
        """A note that counts the texts that are cut. Only those with nearly a byte for each token are tokenized."""
        length = self.inputs.max_length
        if self._records.longest_bytes + _LENGTH_STEP <= length:
            return
        cut = measured = unmeasured = nbytes = 0
        for record in map(self._records.__getitem__, range(self.count)):
            if (size := sum(len(text.encode(errors="replace")) for text in record[1:])) + _LENGTH_STEP <= length:
                continue
            if nbytes > COUNTED_BYTES:
                unmeasured += 1
            else:
                cut, measured, nbytes = cut + self._encode(record).is_cut, measured + 1, nbytes + size
        if cut or unmeasured:
            share = f"{'about ' * bool(unmeasured)}{cut + cut * unmeasured // measured:,} of {self.count:,}"
            yield f"{share} texts have over {length} tokens and are cut (--max-length)"

    def _chosen_lengths(self) -> list[int]:
        """The lengths that batches are padded to, from the median text's up to the longest's."""
        inputs, is_whole = self.inputs, self._records.nbytes <= MEASURED_BYTES
        rows = range(0, self.count, 1 if is_whole else max(self.count // _SAMPLED_TEXTS, 1))
        lengths = [len(self._encode(self._records[row]).tokens) for row in rows]
        longest = max(lengths) if is_whole else min(inputs.max_length, self._records.longest_bytes + _LENGTH_STEP)
        if self.is_unpadded:
            return [max(longest, 1)]
        if inputs.fixed_length or not (inputs.has_mask or self._is_continued):
            return [inputs.max_length]  # The model sees the padding, so it always gets the same.
        chosen, median = [longest], sorted(lengths)[len(lengths) // 2]
        while len(chosen) < _MOST_LENGTHS and chosen[-1] > max(1.5 * median, 4 * _LENGTH_STEP):
            chosen.append(min(chosen[-1] // 2, 4 * max(lengths)))
        return sorted({min(max(each + -each % _LENGTH_STEP, _LENGTH_STEP), inputs.max_length) for each in chosen})

    def _encode(self, record: Sequence[str], length: int | None = None) -> Encoded:
        tokenizer, special = self.inputs.tokenizer, not self._is_continued
        return tokenizer.encode_example(record[1:], length or self.inputs.max_length, special=special)

    def types(self, size: int) -> list[BatchType]:
        labels = {LABELS: self._labels.type(size)} if self._labels else {}
        return [self.inputs.type(size, each, continued=self._is_continued) | labels for each in self._lengths[::-1]]

    def read(self, rows: Sequence[int]) -> dict[str, Array]:
        records = [self._records[row] for row in rows]
        encoded = [self._encode(record, self._lengths[-1]) for record in records]
        longest = max(1, *(len(each.tokens) for each in encoded))
        length = longest if self.is_unpadded else next(each for each in self._lengths if longest <= each)
        batch = self.inputs.batch(encoded, length, continued=self._is_continued)
        return batch | ({LABELS: self._labels.encode([record[0] for record in records])} if self._labels else {})

    def origin(self, row: int) -> Origin:
        line, *texts = self._records[row]
        if self.loss:  # Its first field is a label.
            return Origin("example", row + 1, " | ".join(texts))
        tokens = self.inputs.tokenizer.spell_example(texts, self._lengths[-1]) if self._is_tagged else ()
        return Origin(self.unit, int(line), " | ".join(texts), tokens)

    def recorded_in(self, model: Model) -> Model:
        return self.inputs.recorded_in(model, self.text_columns, continued=self._is_continued)

    def fingerprint(self) -> str:
        tokenizer = self.inputs.tokenizer.checksums
        return digest(self._records.checksums, tokenizer, self._lengths, self.loss, self.class_names)
