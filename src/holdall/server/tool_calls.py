"""Finds the calls of tools in a model's reply, in the form that its chat template has taught it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from holdall.base.errors import InputError
from holdall.server.call_forms import FORMS, HERMES, Call, Form, Tools, offered


class CallReader:
    """Parts a reply into its words and its calls, as it comes. What is no sound call of an offered tool stays words."""

    def __init__(self, form: Form, tools: Tools) -> None:
        self._form, self._tools, self._held = form, tools, ""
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
                found, after = self._form.read(after, self._tools)
                if any(each.name not in self._tools for each in found):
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
    for form in FORMS:
        reader = CallReader(form, offered(tools))
        reader.add(answer if form.opening else answer[answer.find("{") :] * ('"parameters"' in answer))
        if reader.finish()[1] == [Call(name, '{"town": "Oslo"}')]:
            return form
    return None
