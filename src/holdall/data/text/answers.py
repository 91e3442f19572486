"""Finds the assistant's answers in the text that a chat template writes.

A template may trim a message, rewrite earlier turns or move the system prompt, so the text of a chat's first turns need
not begin the text of all of them. The chat is therefore written once more, with a mark at each end of each message's
words, and the marks are believed only if that text is otherwise the same. An answer begins after what the template
writes to ask for it, counted from the last mark before it, and it ends with the first token that ends a turn.
"""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from holdall.base.errors import InputError
from holdall.data.text.chats import ASSISTANT, Chat
from holdall.data.text.templates import ChatTemplates, reasoning_of
from holdall.data.text.tokenizer import ScoredText

_BEGIN, _END, _LITERAL = "b", "e", "l"
# Which roles get marks, in the order that is tried. Some templates look into a system prompt or an answer.
_MARKED: tuple[Callable[[str], bool], ...] = (
    lambda role: True,
    lambda role: role != "system",
    lambda role: role == "user",
    lambda role: False,
)
_OPEN_TAG = re.compile(r"<[^<>\s]*\Z")  # As far as <think> and <tool_call> agree.
_TO_SCORE_ALL = "use another template, or give --train-on all"


class _Text(NamedTuple):
    """A template's text without its marks, and where each of those stood."""

    text: str
    marks: dict[str, list[int]]

    def at(self, kind: str, message: int) -> int | None:
        """The place of a mark that was written exactly once."""
        places = self.marks.get(f"{kind}{message}", ())
        return places[0] if len(places) == 1 else None


class ChatWriter:
    """Writes chats out, with the places of their answers.

    Args:
        templates: Without any, a prompt and its completion are joined as they are.
        controls: How the control tokens are spelt.
        ends: The same for those that end a turn.
    """

    def __init__(self, templates: ChatTemplates | None, controls: Collection[str], ends: Sequence[str]) -> None:
        self.templates, self._end = templates, "".join(ends[:1])
        self.controls, self.ends = _any_of(controls), _any_of(ends)

    def written(self, chat: Chat, finds_answers: bool) -> tuple[ScoredText, list[str]]:
        """A chat's text, and what the user should hear of it. Each such remark has {} for a count of chats."""
        if self.templates and chat.is_text and self.controls.match(chat.messages[0]["content"].lstrip()):
            raise InputError("the prompt begins with a control token, as if a template had written it; give its words")
        writing = _Writing(self, chat)
        if self.templates:
            whole = writing.whole()
            scored = writing.answers(whole) if finds_answers else [(0, len(whole.text))]
        else:
            prompt, answer = (each["content"] for each in writing.messages)
            prompt += "" if not prompt or prompt[-1].isspace() or answer[:1].isspace() else "\n"
            whole = writing.unmarked(prompt + answer + self._end)
            scored = [(len(writing.unmarked(prompt).text) * finds_answers, len(whole.text))]
        if literals := whole.marks.get(_LITERAL, []):
            writing.remarks.append("{} chat(s) spell a control token, which is read as plain text")
        return ScoredText(whole.text, scored, literals), [*dict.fromkeys(writing.remarks)]

    def prompt(self, chat: Chat) -> tuple[str, Sequence[int]]:
        """The text that asks for a chat's next answer, and the `literals` of that as a `ScoredText`."""
        asking = chat._replace(variables=chat.variables | {"add_generation_prompt": True})
        whole = _Writing(self, asking, line_end="\r\n").whole()
        return whole.text, whole.marks.get(_LITERAL, [])


class _Writing:
    """The work on one chat. Its `messages` have a mark inside each control token that they spell."""

    def __init__(self, writer: ChatWriter, chat: Chat, line_end: str = "\n") -> None:
        self._line_end = line_end  # What becomes of a carriage return with a line feed.
        self._writer, self._answers, self._tag = writer, chat.answers, "zq7xk"
        given = json.dumps(chat)
        while self._tag in given:
            self._tag += os.urandom(4).hex()  # By chance, so that no message can make the marks long.
        self.messages, self._variables = self._escaped(chat.messages), self._escaped(chat.variables)
        self.remarks: list[str] = []

    def _mark(self, kind: str, message: int | str = "") -> str:
        return f"{self._tag}{kind}{message}_"

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._writer.controls.sub(lambda found: found[0][0] + self._mark(_LITERAL) + found[0][1:], value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(each) for key, each in value.items()}
        return [*map(self._escaped, value)] if isinstance(value, list) else value

    def unmarked(self, text: str) -> _Text:
        pieces = re.split(rf"{self._tag}([a-z]\d*)_", text.replace("\r\n", self._line_end))
        marks, place = defaultdict(list), 0
        for piece, mark in zip(pieces[::2], pieces[1::2], strict=False):
            marks[mark].append(place := place + len(piece))
        return _Text("".join(pieces[::2]), dict(marks))

    def _rendered(self, messages: Sequence[dict[str, Any]], asks: bool = False) -> _Text:
        assert self._writer.templates
        variables = self._variables | ({"add_generation_prompt": True} if asks else {})
        return self.unmarked(self._writer.templates.render(messages, **variables))

    def _attempted(self, messages: Sequence[dict[str, Any]], asks: bool = False) -> _Text | None:
        try:
            return self._rendered(messages, asks) if messages else None
        except InputError:
            return None

    def whole(self) -> _Text:
        """The chat's text. Some templates take the arguments of a call only as a text of JSON."""
        try:
            return self._rendered(self.messages)
        except InputError:
            calls = [call["function"] for each in self.messages for call in each.get("tool_calls", ())]
            for call in calls:
                call["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)
            if calls and (found := self._attempted(self.messages)):
                return found
            raise

    def _marked(self, number: int, message: dict[str, Any]) -> dict[str, Any]:
        """A message with marks inside any space around its words, where trimming it has the same effect."""
        content = message["content"]
        if not (words := content.strip()) and message["role"] in (ASSISTANT, "system"):
            return message
        before, _, after = content.partition(words) if words else (content, "", "")
        return message | {"content": f"{before}{self._mark(_BEGIN, number)}{words}{self._mark(_END, number)}{after}"}

    def answers(self, plain: _Text) -> list[tuple[int, int]]:
        """The first character of each answer, and the one after its last."""
        given, whole = self.messages, plain
        for is_marked in _MARKED:
            marked = [self._marked(at, each) if is_marked(each["role"]) else each for at, each in enumerate(given)]
            if (found := self._attempted(marked)) and found.text == plain.text:
                self.messages, whole = marked, found
                break
        self._note_omissions(given, whole)
        return [self._span(whole, number) for number in self._answers]

    def _note_omissions(self, given: Sequence[dict[str, Any]], whole: _Text) -> None:
        """Refuses a template that leaves out an answer, and remarks on whatever else it leaves out."""
        for number, (before, message) in enumerate(zip(given, self.messages, strict=True)):
            if before != message and f"{_END}{number}" not in whole.marks and "tool_calls" not in message:
                if number in self._answers:
                    raise InputError(f"the model's chat template leaves out message {number + 1}; {_TO_SCORE_ALL}")
                role = "system" if message["role"] == "system" else "other"
                self.remarks.append(f"warning: the model's chat template leaves {role} messages out of {{}} chat(s)")
        names = [
            (tool.get("function") or tool) for tool in self._variables.get("tools") or () if isinstance(tool, dict)
        ]
        if any(str(each.get("name", "")) not in whole.text for each in names if isinstance(each, dict)):
            self.remarks.append("warning: the model's chat template leaves the tools out of {} chat(s)")
        thought = reasoning_of(given[-1])  # Most templates are meant to drop the earlier ones.
        if isinstance(thought, str) and self.unmarked(thought).text.strip() not in whole.text:
            self.remarks.append("warning: the model's chat template leaves the answer's thinking out of {} chat(s)")

    def _span(self, whole: _Text, number: int) -> tuple[int, int]:
        start = self._start(whole, number)
        end = None if start is None else self._end(whole, number, start)
        others = (at for mark, places in whole.marks.items() if mark[1:] not in ("", str(number)) for at in places)
        if start is None or end is None or end <= start or any(start < at < end for at in others):
            raise InputError(f"cannot tell where the model's chat template puts message {number + 1}; {_TO_SCORE_ALL}")
        for call in self.messages[number].get("tool_calls", ()):
            if call["function"]["name"] not in whole.text[start:end]:
                raise InputError(
                    f"the model's chat template does not write the call of a tool in message {number + 1}; "
                    "use a model that was made for tools, or write the call as the message's content"
                )
        if not any(any(self._tokens(each, whole, start, end)) for each in (self._writer.ends, self._writer.controls)):
            self.remarks.append("warning: the template ends an answer with no token in {} chat(s), so none is learnt")
        return start, end

    def _start(self, whole: _Text, number: int) -> int | None:
        own, earlier = whole.at(_BEGIN, number), self.messages[:number]
        if not (prompt := self._attempted(earlier, asks=True)):
            return own
        start, rest = _shared(whole, prompt, number)
        if not rest:
            return start
        others = [each for key, each in self.messages[number].items() if key not in ("role", "content")]
        if own is not None and all(isinstance(x, str) and x.strip() not in whole.text[start:own] for x in others):
            return own
        # The prompt may open a thought that the history lacks. That is no doubt, once the turns before it agree.
        bare = self._attempted(earlier)
        if bare and len(prompt.text) - len(rest) >= _agreeing(bare.text, prompt.text):
            start = tag.start() if (tag := _OPEN_TAG.search(whole.text, max(start - 32, 0), start)) else start
            return start if own is None else min(start, own)
        return None

    def _end(self, whole: _Text, number: int, start: int) -> int | None:
        writer, own = self._writer, whole.at(_END, number)
        if own is not None and (result := whole.at(_BEGIN, number + 1)) is not None and start < result < own:
            # Gemma 4 writes the words beside a call after its result, where the model never says them.
            self.remarks.append("the template puts a call's words after its result in {} chat(s); they are not scored")
            own = None
        after = start if own is None else own
        following = len(whole.text) if number + 1 == len(self.messages) else whole.at(_BEGIN, number + 1)
        if following is not None and (found := next(self._tokens(writer.ends, whole, after, following), None)):
            return found.end()
        if not (closed := self._attempted(self.messages[: number + 1])):
            return None
        end, rest = _shared(whole, closed, number + 1)
        if found := next(self._tokens(writer.ends, whole, after, end), None):
            return found.end()
        if own is None and rest.strip():
            return None
        # The model declares none of these as an end. One of them may close a thought or open a call.
        controls = [
            x for x in self._tokens(writer.controls, whole, after, following or len(whole.text)) if x.start() < end
        ]
        if own is None or "tool_calls" in self.messages[number]:
            return next((each.end() for each in controls[::-1] if not whole.text[each.end() : end].strip()), end)
        return controls[0].end() if controls else end

    def _tokens(self, spellings: re.Pattern[str], whole: _Text, start: int, end: int) -> Iterator[re.Match[str]]:
        """The tokens that the template itself has written between two places."""
        literals = whole.marks.get(_LITERAL, ())
        return (found for found in spellings.finditer(whole.text, start, end) if found.start() + 1 not in literals)


def _shared(whole: _Text, part: _Text, count: int) -> tuple[int, str]:
    """How far the whole text agrees with that of its first messages, from their last mark on, and what those add."""
    places = ((whole.at(_END, number), part.at(_END, number)) for number in reversed(range(count)))
    here, there = next(((x, y) for x, y in places if x is not None and y is not None), (0, 0))
    same = _agreeing(whole.text[here:], part.text[there:])
    return here + same, part.text[there + same :]


def _agreeing(first: str, second: str) -> int:
    """How many characters two texts begin with alike."""
    return next(
        (at for at, (x, y) in enumerate(zip(first, second, strict=False)) if x != y), min(len(first), len(second))
    )


def _any_of(spellings: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(filter(None, spellings), key=len, reverse=True))) or "(?!)")
