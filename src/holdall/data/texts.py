"""Examples that are each a text, a pair of texts or a chat. They are tokenized as their batch is read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from holdall.data.examples import BatchType, Examples, Origin, digest
from holdall.data.labels import Labels
from holdall.data.records import Records
from holdall.data.request import Request
from holdall.data.tokens import Encoded, TokenInputs
from holdall.errors import InputError
from holdall.ir.types import Array
from holdall.train.losses import LABELS

MEASURED_BYTES = 2 << 20  # Up to here every text is measured, which takes a second or two.
_SAMPLED_TEXTS = 200
_CHARACTERS_FOR_EACH_TOKEN = 16  # Far more than any tokenizer averages, so what lies beyond would be cut anyway.
_LEAST_CHARACTERS = 2048
_MOST_LENGTHS = 4  # Each costs a plan.
_LENGTH_STEP = 8


class TextExamples(Examples):
    """A batch is padded to the shortest of a few lengths that holds it. Those depend on nothing but the data.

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
        kept = max(inputs.max_length * _CHARACTERS_FOR_EACH_TOKEN, _LEAST_CHARACTERS)
        empty = 0
        for tag, *texts in rows:
            empty += not any(texts)
            self._records.append([tag, *[text[:kept] for text in texts]])
        self.count, self.reading_bytes = self._records.count, inputs.reading_bytes(self._records.longest_bytes)
        if empty == self.count:
            raise InputError(f"{request.path!r} has no examples{' with any text' * bool(empty)}")
        self.notes = [f"warning: {empty:,} of the {self.count:,} texts are empty"] * bool(empty)
        self.loss = "causal_lm" if self._is_continued else None
        if labels:
            labels.refuse_stray_words()
            self._adopt(labels)
        self._lengths = self._chosen_lengths()

    def _chosen_lengths(self) -> list[int]:
        """From the longest text's down to the median's, since few batches are shorter than that."""
        inputs, is_whole = self.inputs, self._records.nbytes <= MEASURED_BYTES
        rows = range(0, self.count, 1 if is_whole else max(self.count // _SAMPLED_TEXTS, 1))
        lengths = [len(self._encode(self._records[row])[0]) for row in rows]
        if full := lengths.count(inputs.max_length):
            share = f"{full:,} of {self.count:,}" if is_whole else f"about {full / len(lengths):.0%} of the"
            self.notes = [*self.notes, f"{share} texts reach {inputs.max_length} tokens and are cut (--max-length)"]
        if inputs.fixed_length or not (inputs.has_mask or self._is_continued):
            return [inputs.max_length]  # The model sees the padding, so it always gets the same.
        longest = max(lengths) if is_whole else min(inputs.max_length, self._records.longest_bytes + _LENGTH_STEP)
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
        length = next(each for each in self._lengths if all(len(tokens) <= each for tokens, _ in encoded))
        batch = self.inputs.batch(encoded, length, continued=self._is_continued)
        return batch | ({LABELS: self._labels.encode([record[0] for record in records])} if self._labels else {})

    def origin(self, row: int) -> Origin:
        line, *texts = self._records[row]
        return Origin("line", int(line), " | ".join(texts))

    def fingerprint(self) -> str:
        tokenizer = self.inputs.tokenizer.checksums
        return digest(self._records.checksums, tokenizer, self._lengths, self.loss, self.class_names)
