"""Finds the calls of tools in a model's reply, in the form that its chat template has taught it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from holdall.base.errors import InputError

_DECODER = json.JSONDecoder()
_NAMED = re.compile(r"\s*([\w.-]+)\s*(?:\[CALL_ID\]\w*)?\[ARGS\]")


class Call(NamedTuple):
    name: str
    arguments: str  # A JSON object.


class Form(NamedTuple):
    """How a family of models writes calls.

    Attributes:
        opening: What begins one. Without any, a reply that begins as JSON may be one.
        read: Takes the text after the opening, and gives the calls and the rest. It raises ValueError if there is none.
        controls: The control tokens, if such they are, that must be seen in the reply.
    """

    opening: str
    read: Callable[[str], tuple[list[Call], str]]
    controls: tuple[str, ...]


def _json(text: str) -> tuple[Any, str]:
    value, end = _DECODER.raw_decode(text := text.lstrip())
    return value, text[end:].lstrip()


def _call(given: Any) -> Call:
    if not isinstance(given, dict) or not isinstance(given.get("name"), str):
        raise ValueError
    key = next((each for each in ("arguments", "parameters") if each in given), None)
    if key is None and len(given) > 1:
        raise ValueError
    arguments = given[key] if key else {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    text.encode()  # An escape may have spelt half of a surrogate pair.
    return Call(given["name"], text)


def _hermes(text: str) -> tuple[list[Call], str]:
    given, rest = _json(text)
    if rest and not rest.startswith("</tool_call>"):
        raise ValueError
    return [_call(given)], rest.removeprefix("</tool_call>")


def _mistral(text: str) -> tuple[list[Call], str]:
    if named := _NAMED.match(text):
        arguments, rest = _json(text[named.end() :])
        return [_call({"name": named[1], "arguments": arguments})], rest
    given, rest = _json(text)
    return [*map(_call, given if isinstance(given, list) and given else [given])], rest


def _llama(text: str) -> tuple[list[Call], str]:
    given, rest = _json(text)
    return [_call(given)], rest.removeprefix(";")


HERMES = Form("<tool_call>", _hermes, ("<tool_call>", "</tool_call>"))
MISTRAL = Form("[TOOL_CALLS]", _mistral, ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"))
LLAMA = Form("", _llama, ())


class CallReader:
    """Parts a reply into its words and its calls, as it comes. What is no sound call of an offered tool stays words."""

    def __init__(self, form: Form, names: Collection[str]) -> None:
        self._form, self._names, self._held = form, names, ""
        self._is_open = self._has_words = False

    def add(self, piece: str) -> str:
        """The words that are now certain to be no part of a call, or of the space before one."""
        opening, text = self._form.opening, self._held + piece
        if self._is_open:
            start = 0
        elif not opening:
            self._is_open = not self._has_words and text.lstrip().startswith("{")
            start = len(text) if self._has_words or (text.strip() and not self._is_open) else 0
        else:
            self._is_open = opening in text
            begun = next(count for count in range(len(opening), -1, -1) if text.endswith(opening[:count]))
            start = len(text[: text.index(opening) if self._is_open else len(text) - begun].rstrip())
        self._held, self._has_words = text[start:], self._has_words or start > 0
        return text[:start]

    def finish(self) -> tuple[str, list[Call]]:
        """The words that were held back, and the calls."""
        opening, words, rest, calls = self._form.opening, "", self._held, list[Call]()
        while self._is_open and rest.strip() and opening in rest:
            before, _, after = rest.partition(opening) if opening else ("", "", rest)
            try:
                found, after = self._form.read(after)
                if any(each.name not in self._names for each in found):
                    raise ValueError
            except (ValueError, RecursionError):
                if not opening:
                    break
                found, before = [], before + opening
            words, rest, calls = words + before, after, [*calls, *found]
        return (words + rest).rstrip() if calls else self._held, calls


def form_of(render: Callable[..., str]) -> Form | None:
    """The form that reads back a call as a template writes it, or else the one that it asks for. It may have none."""
    name, question = "look_up", {"role": "user", "content": "Where?"}
    schema = {"type": "object", "properties": {"town": {"type": "string", "description": "A town."}}, "required": []}
    tools = [{"type": "function", "function": {"name": name, "description": "Finds a town.", "parameters": schema}}]
    call = {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": {"town": "Oslo"}}}

    def text(messages: Sequence[Mapping[str, Any]]) -> str:
        try:
            return render(messages, tools=tools)
        except InputError:
            return ""

    if name not in (asked := text([question])):
        return None
    whole = text([question, {"role": "assistant", "content": "", "tool_calls": [call]}])
    if "Oslo" not in whole:
        return HERMES if HERMES.opening in asked and '"arguments"' in asked else None
    answer = whole.rpartition("Where?")[2]
    for form in (HERMES, MISTRAL, LLAMA):
        reader = CallReader(form, [name])
        reader.add(answer if form.opening else answer[answer.find("{") :] * ('"parameters"' in answer))
        if reader.finish()[1] == [Call(name, '{"town": "Oslo"}')]:
            return form
    return None
