"""From a file of text to the kind of examples that it and the model imply."""

from __future__ import annotations

import os
from collections.abc import Iterator

from holdall.data.chats import rendered_chats
from holdall.data.columns import Columns, key_of
from holdall.data.corpus import END_OF_DOCUMENT, Corpus
from holdall.data.examples import Examples
from holdall.data.labels import Labels
from holdall.data.lines import TextFile
from holdall.data.request import Request
from holdall.data.suffixes import DELIMITERS, JSON_LINES, PLAIN_TEXT
from holdall.data.tables import Delimited, JsonLines, Table
from holdall.data.texts import TextExamples
from holdall.data.tokens import TokenInputs
from holdall.description import describe
from holdall.errors import InputError

MESSAGES = "messages"


def open_text(request: Request) -> Examples:
    file, suffix = TextFile(request.path, request.skip_bad_rows), os.path.splitext(request.path)[1].lower()
    like = request.like
    inputs = TokenInputs(request, like.inputs.tokenizer if isinstance(like, TextExamples | Corpus) else None)
    given = [name for name in (*request.text_columns, request.label_column) if name is not None]
    notes = [*file.notes, *([] if like else [f"tokenizer: {inputs.tokenizer.where}"])]
    examples: Examples
    if suffix in JSON_LINES:
        examples = _of_table(request, inputs, JsonLines(file), notes)
    elif suffix not in PLAIN_TEXT or given or (request.is_training and not _may_continue(request)):
        examples = _of_table(request, inputs, Delimited(file, DELIMITERS.get(suffix, "\t"), given), notes)
    elif request.is_training:
        examples = Corpus(request, inputs, (piece.encode() for piece in file.pieces()))
    else:
        lines = ((str(line), text.strip()) for line, text in file.lines(cut=True) if not text.isspace())
        examples = TextExamples(request, inputs, lines)
    examples.notes = [*notes, *file.bad_rows.notes(), *examples.notes]
    return examples


def _may_continue(request: Request) -> bool:
    return request.loss == "causal_lm" or (request.loss is None and describe(request.model).is_language_model)


def _of_table(request: Request, inputs: TokenInputs, table: Table, notes: list[str]) -> Examples:
    chats = [name for name in table.names if key_of(name) == MESSAGES]
    if isinstance(table, JsonLines) and chats and not request.text_columns:
        if not request.is_training or not _may_continue(request):
            raise InputError(f"{request.path!r} holds chats, which are for training a language model with causal_lm")
        return TextExamples(request, inputs, rendered_chats(table, chats[0], inputs))
    label = request.label_column if request.is_training else None
    columns = Columns(request.path, table.names, request.text_columns, label)
    source = f"{request.path}: text from {' and '.join(map(repr, columns.texts))}"
    if not request.is_training:
        notes.append(source)
        return TextExamples(request, inputs, ([str(line), *texts] for line, texts in table.rows(columns.texts)))
    if request.loss == "causal_lm" or (_may_continue(request) and not columns.has_label):
        notes.append(source)
        documents = (
            "\n".join(texts).encode() + END_OF_DOCUMENT for _, texts in table.rows(columns.texts) if any(texts)
        )
        return Corpus(request, inputs, documents)
    label = columns.label()
    labels = Labels(request, label, table.file.error)
    notes.append(f"{source}, labels from {label!r}")

    def labelled() -> Iterator[list[str]]:
        for line, cells in table.rows([label, *columns.texts]):
            labels.add(cells[0], line)
            yield cells

    return TextExamples(request, inputs, labelled(), labels)
