"""Examples that are each a chat, or a chosen and a rejected one, with the tokens that the loss counts."""

from __future__ import annotations

import json
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np

from holdall.api.model import Model
from holdall.base.errors import InputError, printable
from holdall.data.examples import DEFAULT_BATCH_SIZE, BatchType, Examples, Origin, digest
from holdall.data.request import Request
from holdall.data.tables.table import JsonLines, Table
from holdall.data.text.answers import ChatWriter
from holdall.data.text.chats import Spelling, checked_messages, template_variables
from holdall.data.text.lengths import cheapest_lengths, longest_of_sorted
from holdall.data.text.records import Records, TokenRecords
from holdall.data.text.templates import ChatTemplates
from holdall.data.text.texts import TextExamples
from holdall.data.text.tokenizer import Encoded, ScoredText
from holdall.data.text.tokens import DEFAULT_LENGTH, TokenInputs
from holdall.description.signature import LABELS
from holdall.ir.types import Array
from holdall.ops.functional import IGNORED_LABEL
from holdall.system.limits import count_children

# Longer chats come in smaller batches, so that a step's time and spill file stay as for any other text.
_USUAL_BATCH_TOKENS = DEFAULT_BATCH_SIZE * DEFAULT_LENGTH
_SHOWN_LINES, _SHOWN_CHARACTERS, _CAPTION_CHARACTERS = 6, 100, 500


class ChatExamples(Examples):
    """Chats, tokenized once, to disk. A pair takes two rows of a batch, the chosen one first."""

    def __init__(self, request: Request, inputs: TokenInputs, table: Table, spelling: Spelling) -> None:
        self.inputs, self.scratch_dir, self._unit = inputs, request.scratch_dir, table.file.unit
        self.loss, self._rows = ("dpo", 2) if spelling.is_pair else ("causal_lm", 1)
        self._finds_answers = request.train_on != "all"
        self._tokens = TokenRecords(repr(request.path), request.scratch_dir)  # The type of a scored token is 1.
        self._facts = Records(
            repr(request.path), request.scratch_dir
        )  # Each example's line, length, terms and caption.
        self._caption_length = _CAPTION_CHARACTERS * request.keeps_captions
        self._counts, self._totals, self._shown = Counter[int](), Counter[str](), list[str]()
        self._checksum = 0  # Of the chats as they were given, since a template may write today's date.
        follows_data, tokenizer = inputs.follow_chats(), inputs.tokenizer
        with tokenizer.chat_templates() if tokenizer.has_chat_template else nullcontext() as templates:
            self._opening = [] if templates else tokenizer.opening_ids
            self._read(table, spelling, ChatWriter(templates, *tokenizer.control_spellings))
            count_children([*(templates.process_ids if templates else ()), *tokenizer.process_ids])
        self.count = self._facts.count
        if not self.count:
            why = "".join(f": {note}" for note in table.bad_rows.notes() if note != table.bad_rows.skipped())
            raise InputError(f"{request.path!r} has no answer to learn{why}")
        if follows_data:
            fitting = _USUAL_BATCH_TOKENS // (self._rows * max(self._counts))
            self.usual_batch_size = min(max(fitting, 1), DEFAULT_BATCH_SIZE)
        self._lengths = self._chosen_lengths(request.batch_size or self.usual_batch_size, request.keeps_order)
        self.row_bytes = self._rows * inputs.row_bytes(self._lengths[-1])
        self.notes = [*self._notes(request, spelling)]

    def _read(self, table: Table, spelling: Spelling, writer: ChatWriter) -> None:
        for line, row in spelling.rows():
            with table.bad_rows:
                with _blaming(table, line):
                    chats = spelling.chats(row)
                    given = json.dumps([chat[:3] for chat in chats], ensure_ascii=False)
                given = table.clean(line, given)
                if not writer.templates and not all(chat.is_text for chat in chats):
                    self.inputs.tokenizer.chat_templates()  # Which says that there is none, and what to do.
                if self._finds_answers and not all(chat.answers for chat in chats):
                    table.bad_rows.remark(line, "left out {} chat(s) with no answer, which only --train-on all learns")
                    continue
                with _blaming(table, line):
                    written = [writer.written(chat, self._finds_answers) for chat in chats]
                if self._add(line, [text for text, _ in written]):
                    self._checksum = zlib.crc32(given.encode(), self._checksum)
                    for remark in dict.fromkeys(each for _, remarks in written for each in remarks):
                        table.bad_rows.remark(line, remark)
                else:
                    length = f"{self.inputs.max_length} tokens (--max-length)"
                    table.bad_rows.remark(line, f"left out {{}} chat(s) whose answer begins after {length}")

    def _add(self, line: int, texts: list[ScoredText]) -> bool:
        """Keeps an example, unless none of its answer is left once it is cut."""
        inputs, opening = self.inputs, self._opening
        if self._rows > 1:  # As in TRL, all that follows the prompt counts.
            texts = [each._replace(scored=[(each.scored[0][0], len(each.text))]) for each in texts]
        shortened = [each._replace(text=inputs.shortened(each.text, cuts_left=False)) for each in texts]
        found = inputs.tokenizer.encode_scored(shortened, inputs.max_length - len(opening))
        encoded = [Encoded(opening + tokens, [0] * len(opening) + scored) for tokens, scored, _ in found]
        terms = [sum(each.types[1:]) for each in encoded]  # Nothing predicts a first token.
        if not all(terms):
            return False
        for each in encoded:
            self._tokens.append(each)
            self._totals["tokens"] += len(each.tokens)
        length, ends = max(len(each.tokens) for each in encoded), [end for _, _, end in found]
        caption = " | ".join(text[start:stop] for text, scored, _ in texts for start, stop in scored)
        self._facts.append(
            map(str, (line, length, terms[0] if self._rows == 1 else 1, caption[: self._caption_length]))
        )
        self._counts[length] += 1
        is_cut = any(text.text[end : text.scored[-1][1]].strip() for text, end in zip(texts, ends, strict=True))
        self._totals.update(scored=sum(terms), cut=is_cut)
        self._shown = self._shown or [f"{self._unit} {line}, as the model gets it:", *_excerpt(texts, ends)]
        return True

    def _chosen_lengths(self, size: int, keeps_order: bool) -> list[int]:
        inputs = self.inputs
        if inputs.fixed_length:
            return [inputs.max_length]
        if keeps_order:
            return cheapest_lengths(self._counts, size, inputs.max_length)
        lengths = cheapest_lengths(longest_of_sorted(self._counts, size), 1, inputs.max_length)
        self.is_grouped = len(lengths) > 1 and size > 1
        return lengths

    def _notes(self, request: Request, spelling: Spelling) -> Iterator[str]:
        kind, totals = "pairs" if spelling.is_pair else "chats", self._totals
        columns = ", ".join(map(repr, spelling.columns.values()))
        scored = f"{totals['scored']:,} of their {totals['tokens']:,} tokens are scored"
        yield f"{request.path}: {self.count:,} {kind} from {columns}; {scored}"
        if totals["cut"]:
            length = self.inputs.max_length
            yield f"{totals['cut']:,} of {self.count:,} {kind} have over {length} tokens and are cut (--max-length)"
        yield from () if request.like else self._shown

    def _padded(self, length: int) -> int:
        return next(each for each in self._lengths if length <= each)

    def sizes(self, rows: Sequence[int]) -> list[tuple[int, int]]:
        return [(self._padded(int(length)), int(terms)) for _, length, terms, _ in map(self._facts.__getitem__, rows)]

    def types(self, size: int) -> list[BatchType]:
        return [self.inputs.type(size * self._rows, each, continued=True) for each in self._lengths[::-1]]

    def read(self, rows: Sequence[int]) -> dict[str, Array]:
        encoded = [self._tokens[row * self._rows + side] for row in rows for side in range(self._rows)]
        length = self._padded(max(len(each.tokens) for each in encoded))
        batch = self.inputs.batch([Encoded(each.tokens) for each in encoded], length, continued=True)
        for labels, each in zip(batch[LABELS], encoded, strict=True):
            labels[labels != IGNORED_LABEL] = np.where(each.types, each.tokens, IGNORED_LABEL)
        return batch

    def origin(self, row: int) -> Origin:
        line, *_, caption = self._facts[row]
        return Origin(self._unit, int(line), caption)

    def recorded_in(self, model: Model) -> Model:
        return self.inputs.recorded_in(model, (), continued=True)

    def fingerprint(self) -> str:
        inputs = self.inputs
        return digest(self._checksum, inputs.tokenizer.checksums, inputs.max_length, self._finds_answers, self.loss)


@contextmanager
def _blaming(table: Table, line: int) -> Iterator[None]:
    """Makes a problem that of a row."""
    try:
        yield
    except RecursionError:
        raise table.file.error(line, "the row is nested too deeply; correct it") from None
    except InputError as error:
        raise table.file.error(line, str(error)) from None


def _excerpt(texts: Sequence[ScoredText], ends: Sequence[int]) -> list[str]:
    """A line for each stretch that is only read or is scored. Its kind comes first, where no text can fake it."""
    stretches: list[tuple[str, str]] = []
    for kind, (text, scored, _), end in zip(("chosen", "rejected"), texts, ends, strict=False):
        place = scored[0][0] if stretches else 0
        for start, stop in scored:
            stretches += [("read", text[:end][place:start]), (kind if texts[1:] else "scored", text[:end][start:stop])]
            place = stop
    lines = [f"  {kind:<9}{_abridged(printable(text))}" for kind, text in stretches if text]
    return lines if len(lines) <= _SHOWN_LINES else [*lines[: _SHOWN_LINES - 2], "  ...", *lines[-2:]]


def _abridged(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS + 5 else f"{text[:half]} ... {text[-half:]}"


class WholeChats(TextExamples):
    """The chats under the key `name` as version 1 read them, for its checkpoints: texts of which all is scored."""

    def __init__(self, request: Request, inputs: TokenInputs, table: JsonLines, name: str) -> None:
        self._checksum = 0  # Of the chats as they were given.
        with inputs.tokenizer.chat_templates() as templates:
            self._is_dated = templates.reads_the_clock
            super().__init__(request, inputs, self._rendered(table, name, templates))
            count_children([*templates.process_ids, *inputs.tokenizer.process_ids])

    def _rendered(self, table: JsonLines, name: str, templates: ChatTemplates) -> Iterator[list[str]]:
        for line, row in table.objects():
            with table.bad_rows:
                messages = table.value(line, row, name)
                with _blaming(table, line):
                    messages, variables = checked_messages(messages, name), template_variables(row)
                    text = templates.render(messages, **variables)
                self._checksum = zlib.crc32(json.dumps([messages, variables]).encode(), self._checksum)
                yield ["", table.clean(line, text)]

    def fingerprint(self) -> str:
        """Leaves out a date that the template writes, so that a run resumes on another day."""
        if self._is_dated:
            return digest(self._checksum, self.inputs.tokenizer.checksums, self.inputs.max_length)
        return super().fingerprint()
