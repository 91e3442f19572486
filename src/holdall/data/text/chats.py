"""Examples that are each a chat, written out as a model's template has it."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from holdall.base.errors import InputError
from holdall.data.examples import DEFAULT_BATCH_SIZE, digest
from holdall.data.request import Request
from holdall.data.tables.column_names import key_of
from holdall.data.tables.table import JsonLines
from holdall.data.text.lengths import cheapest_lengths
from holdall.data.text.templates import ChatTemplates
from holdall.data.text.texts import COUNTED_BYTES, TextExamples
from holdall.data.text.tokens import DEFAULT_LENGTH, TokenInputs
from holdall.system.limits import count_children

# Longer chats come in smaller batches, so that a step's time and spill file stay as for any other text.
_USUAL_BATCH_TOKENS = DEFAULT_BATCH_SIZE * DEFAULT_LENGTH


class ChatExamples(TextExamples):
    """The chats under the key `name`, each with any `tools`, `documents` and `chat_template_kwargs` of its line."""

    def __init__(self, request: Request, inputs: TokenInputs, table: JsonLines, name: str) -> None:
        self._checksum = 0  # Of the chats as they were given.
        self._follows_data = inputs.follow_chats()
        with inputs.tokenizer.chat_templates() as templates:
            self._is_dated = templates.reads_the_clock
            super().__init__(request, inputs, self._rendered(table, name, templates))
            count_children([*templates.process_ids, *inputs.tokenizer.process_ids])

    def _chosen_lengths(self, request: Request) -> list[int]:
        if not self._follows_data or self._tokens is None:
            return super()._chosen_lengths(request)
        fitting = _USUAL_BATCH_TOKENS // max(*self._tokens.lengths, 1)
        self.usual_batch_size = min(max(fitting, 1), DEFAULT_BATCH_SIZE)
        size = request.batch_size or self.usual_batch_size
        return cheapest_lengths(self._tokens.lengths, size, self.inputs.max_length)

    def _is_tokenized_at_once(self, request: Request) -> bool:
        """Chats are long, so counting those that are cut would take as long."""
        return self._follows_data or self._records.nbytes <= COUNTED_BYTES or super()._is_tokenized_at_once(request)

    def _rendered(self, table: JsonLines, name: str, templates: ChatTemplates) -> Iterator[list[str]]:
        for line, row in table.objects():
            with table.bad_rows:
                messages = table.value(line, row, name)
                try:
                    messages, variables = checked_messages(messages, name), _variables(row)
                    text = templates.render(messages, **variables)
                except InputError as error:
                    raise table.file.error(line, str(error)) from None
                self._checksum = zlib.crc32(json.dumps([messages, variables]).encode(), self._checksum)
                yield ["", table.clean(line, text)]

    def fingerprint(self) -> str:
        """Leaves out a date that the template writes, so that a run resumes on another day."""
        if self._is_dated or self._follows_data:
            return digest(self._checksum, self.inputs.tokenizer.checksums, self.inputs.max_length)
        return super().fingerprint()


def checked_messages(given: object, name: str) -> list[dict[str, Any]]:
    """The messages of a chat, which errors call `name`, with their roles in lower case."""
    if not isinstance(given, list | tuple) or not given or not all(map(_is_message, given)):
        raise InputError(f'{name!r} must be a list such as [{{"role": "user", "content": "Hello"}}]')
    return [{**each, "role": key_of(each["role"])} for each in given]


def _is_message(message: object) -> bool:
    """Whether it has a role, and either words or the call of a tool."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))


def _variables(row: Mapping[str, Any]) -> dict[str, Any]:
    variables = _decoded(row, "chat_template_kwargs", dict) or {}
    for key in ("tools", "documents"):
        if (listed := _decoded(row, key, list)) is not None:
            if not all(isinstance(each, dict) for each in listed):
                raise InputError(f"{key!r} must be a list of JSON objects")
            variables[key] = listed
    return {key: value for key, value in variables.items() if key != "messages"}


def _decoded(row: Mapping[str, Any], key: str, kind: type[Any]) -> Any:
    """A value of this kind, or None. Data sets often hold one as a text of JSON, to give its column one type."""
    value = row.get(key)
    try:
        value = json.loads(value or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise InputError(f"{key!r} is a text that is no JSON") from None
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{key!r} must be a JSON {'array' if kind is list else 'object'}")
    return value
