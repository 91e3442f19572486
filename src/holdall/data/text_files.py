"""From a file of text to the kind of examples that it and the model imply."""

from __future__ import annotations

import os
from collections.abc import Iterator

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
from holdall.errors import InputError
from holdall.train.losses import scores_its_vocabulary

MESSAGES = "messages"


def open_text(request: Request) -> Examples:
    file, suffix = TextFile(request.path), os.path.splitext(request.path)[1].lower()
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
    examples.notes = [*notes, *examples.notes]
    return examples


def _may_continue(request: Request) -> bool:
    return request.loss == "causal_lm" or (request.loss is None and scores_its_vocabulary(request.model.graph))


def _of_table(request: Request, inputs: TokenInputs, table: Table, notes: list[str]) -> Examples:
    chats = [name for name in table.names if key_of(name) == MESSAGES]
    if isinstance(table, JsonLines) and chats and not request.text_columns:
        if not request.is_training or not _may_continue(request):
            raise InputError(f"{request.path!r} holds chats, which are for training a language model with causal_lm")
        return TextExamples(request, inputs, _chats(table, chats[0], inputs))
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


def _chats(table: JsonLines, name: str, inputs: TokenInputs) -> Iterator[list[str]]:
    inputs.tokenizer.require_chat_template()
    for line, (messages,) in table.values([name]):
        if not isinstance(messages, list) or not messages or not all(map(_is_message, messages)):
            raise table.file.error(line, f'{name!r} must be a list such as [{{"role": "user", "content": "Hello"}}]')
        try:
            text = inputs.tokenizer.render_chat([{**each, "role": key_of(each["role"])} for each in messages])
        except InputError as error:
            raise table.file.error(line, str(error)) from None
        yield ["", table.clean(line, text)]


def _is_message(message: object) -> bool:
    """One that calls a tool may have no content."""
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str) or "tool_calls" in message)
    )
