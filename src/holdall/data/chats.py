"""Chats, written out as a model's template has them."""

from __future__ import annotations

from collections.abc import Iterator

from holdall.data.column_names import key_of
from holdall.data.tables import JsonLines
from holdall.data.tokens import TokenInputs
from holdall.errors import InputError


def rendered_chats(table: JsonLines, name: str, inputs: TokenInputs) -> Iterator[list[str]]:
    inputs.tokenizer.require_chat_template()
    for line, row in table.objects():
        with table.bad_rows:
            messages = table.value(line, row, name)
            if not isinstance(messages, list) or not messages or not all(map(_is_message, messages)):
                example = '[{"role": "user", "content": "Hello"}]'
                raise table.file.error(line, f"{name!r} must be a list such as {example}")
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
