"""The prompts and chats in a file, for a language model to answer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from holdall.base.errors import InputError
from holdall.data.lines import TextFile
from holdall.data.request import Request
from holdall.data.tables.columns import Columns
from holdall.data.tables.table import Table
from holdall.data.text.chats import Chat, Questions
from holdall.data.text.files import table_in


def read_prompts(request: Request, file: TextFile) -> Iterator[tuple[int, str | Chat]]:
    """Each row's line, and its text or its chat. Work on one belongs in `with file.bad_rows`."""
    if (table := table_in(request, file)) is None:
        for line, text in file.lines():
            with file.bad_rows:
                file.require_row(line, text)
                if text := text.strip():
                    yield line, text
    elif not request.text_columns and (questions := Questions(table, None)).columns:
        for line, row in questions.rows():
            with file.bad_rows:
                yield line, _question(file, line, questions, row)
    else:
        for line, (text,) in table.rows(_text_column(table, request.text_columns)):
            with file.bad_rows:
                if not text:
                    raise file.error(line, "the row has no prompt; add it, or remove the row")
                yield line, text


def _question(file: TextFile, line: int, questions: Questions, row: Mapping[str, Any]) -> str | Chat:
    try:
        return questions.question(row)
    except InputError as error:
        raise file.error(line, str(error)) from None


def _text_column(table: Table, given: Sequence[str]) -> Sequence[str]:
    if len(names := Columns(table, given, None, (), False).texts) > 1:
        raise InputError(f"a prompt is one text, but got {names[0]!r} and {names[1]!r}; name one with --text-column")
    return names
