"""From the rows of a table, in any of the usual spellings, to chats as Transformers' templates take them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from holdall.base.errors import InputError
from holdall.data.tables.column_names import key_of
from holdall.data.tables.table import JsonLines, Table

ASSISTANT = "assistant"
# For each part of an example, the names that its column goes by.
_COLUMNS = {
    "messages": ("messages",),
    "conversations": ("conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "answer"),
    "system": ("system", "system_prompt"),
    **{name: (name,) for name in ("chosen", "rejected", "history", "tools", "documents", "chat_template_kwargs")},
}
_FOR_ANY_CHAT = ("system", "tools", "documents", "chat_template_kwargs")
_OF_A_PROMPT = ("prompt", "input", "history")
_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bot"), ASSISTANT)
_CALL = "function_call"  # ShareGPT's speaker of a call, and the key of OpenAI's first form of one.
_SPEAKERS = ("system", "user", ASSISTANT, "tool", _CALL)
_EXAMPLE = '[{"role": "user", "content": "Hello"}]'


class Chat(NamedTuple):
    """Messages, with the numbers of those that are to be learnt, and the template's further variables."""

    messages: list[dict[str, Any]]
    answers: list[int]
    variables: dict[str, Any]
    is_text: bool = False  # It was given as a prompt and its completion, and nothing more.


class Spelling:
    """The columns in which a table has its chats. `columns` is empty if it has none."""

    def __init__(self, table: Table, loss: str | None) -> None:
        self._table, self._path = table, table.file.path
        self._found = {part: [x for x in table.names if key_of(x) in names] for part, names in _COLUMNS.items()}
        parts = self._parts(loss)
        self.is_pair = "chosen" in parts
        self.columns = {part: self._one(part) for part in (*parts, *_FOR_ANY_CHAT) if parts and self._found[part]}

    def _parts(self, loss: str | None) -> Sequence[str]:
        found, keys = {part for part, names in self._found.items() if names}, set(map(key_of, self._table.names))
        has_pairs = {"chosen", "rejected"} <= found
        if loss == "dpo":
            if not has_pairs:
                raise InputError(f"dpo needs the columns 'prompt', 'chosen' and 'rejected', which {self._path!r} lacks")
        elif "messages" in found:
            return ["messages"]
        elif "text" in keys and not {"prompt", "completion"} <= found:
            return []
        elif not has_pairs or (loss and "completion" in found):
            return self._single_parts(found, keys)
        elif loss or "completion" in found:
            raise InputError(
                f"{self._path!r} has 'chosen' and 'rejected' answers; give --loss dpo to learn the preference, or "
                "--loss causal_lm with the answers to learn in a column 'completion'"
            )
        return ["chosen", "rejected", *(["conversations"] if "conversations" in found else _OF_A_PROMPT)]

    def _single_parts(self, found: set[str], keys: set[str]) -> Sequence[str]:
        has_completion = {"prompt", "completion"} <= found
        if "conversations" in found:
            if has_completion:
                whole, answer = self._one("conversations"), self._one("completion")
                raise InputError(f"{self._path!r} has answers in both {whole!r} and {answer!r}; remove or rename one")
            return ["conversations"]
        if has_completion and "label" in keys:
            raise InputError(
                f"{self._path!r} has answers and also a 'label', which may mark some as bad; to learn them all, remove "
                "that column, and to learn the labels, name the texts with --text-column"
            )
        return ["completion", *_OF_A_PROMPT] if has_completion else []

    def _one(self, part: str) -> str:
        first, *others = self._found[part]
        if others:
            raise InputError(f"both {first!r} and {others[0]!r} in {self._path!r} may hold the {part}; rename one")
        return first

    def rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each row's line, and its filled cells by their parts."""
        if isinstance(self._table, JsonLines):
            # A key that few rows have may be in none of the first, from which the columns are known.
            optional = [*_FOR_ANY_CHAT, *(_OF_A_PROMPT if "prompt" in self.columns else ())]
            parts = {name: part for part in (*self.columns, *optional) for name in _COLUMNS[part]}
            for line, row in self._table.objects():
                yield line, {parts[key_of(x)]: y for x, y in row.items() if key_of(x) in parts and y is not None}
        else:
            for line, cells in self._table.rows(list(self.columns.values())):
                yield line, {part: cell for part, cell in zip(self.columns, cells, strict=True) if cell}

    def chats(self, row: Mapping[str, Any]) -> list[Chat]:
        """A row's chat, or the chosen one and the rejected one."""
        whole = next((part for part in ("messages", "conversations") if part in self.columns), None)
        if whole:
            before = read_messages(_from_json(self._cell(row, whole)), self.columns[whole])
        else:
            before = self._prompt(row) if "prompt" in row or not self.is_pair else []
        if whole and not self.is_pair:
            return [_chat(row, [], before, False)]
        given = {part: self._cell(row, part) for part in ("completion", "chosen", "rejected") if part in self.columns}
        endings = [_said(each, ASSISTANT, self.columns[part]) for part, each in given.items()]
        if self.is_pair:
            before, endings = _parted(before, *endings)
        are_texts = all(isinstance(_from_json(each), str) for each in (row.get("prompt"), *given.values()))
        return [_chat(row, before, each, are_texts) for each in endings]

    def _cell(self, row: Mapping[str, Any], part: str) -> Any:
        if part not in row:
            raise InputError(f"the row has no {self.columns[part]!r}; add it, or remove the row")
        return row[part]

    def _prompt(self, row: Mapping[str, Any]) -> list[dict[str, Any]]:
        prompt, history = self._cell(row, "prompt"), _decoded(row, "history", list) or []
        if row.get("input"):
            if not (isinstance(_from_json(prompt), str) and isinstance(row["input"], str)):
                raise InputError("an input is a text that goes after a prompt of text; join the two, or remove one")
            prompt = f"{prompt}\n\n{row['input']}" if prompt else row["input"]
        if not all(isinstance(pair, list) and [*map(type, pair)] == [str, str] for pair in history):
            raise InputError('\'history\' must be a list such as [["Hello", "Hi"]]')
        earlier = [
            {"role": x, "content": y} for pair in history for x, y in zip(("user", ASSISTANT), pair, strict=True)
        ]
        return [*earlier, *_said(prompt, "user", self.columns.get("prompt", "prompt"))]


class Questions(Spelling):
    """The columns in which a table has what a model is to answer. Any answers that it has are passed over."""

    def _parts(self, loss: str | None) -> Sequence[str]:
        whole = [part for part in ("messages", "conversations") if self._found[part]]
        return whole[:1] or (_OF_A_PROMPT if self._found["prompt"] else [])

    def question(self, row: Mapping[str, Any]) -> str | Chat:
        """A row's prompt if that is a text and all that it has, and else its chat without a last answer."""
        messages = self._prompt(row) if "prompt" in self.columns else self.chats(row)[0].messages
        while messages and messages[-1]["role"] == ASSISTANT:
            messages.pop()
        if not any(each["content"] for each in messages):
            raise InputError("the row has nothing to answer; add a prompt, or remove the row")
        chat = _chat(row, messages, [], False)
        is_text = isinstance(_from_json(row.get("prompt")), str | int | float)
        return str(messages[0]["content"]) if is_text and len(chat.messages) == 1 and not chat.variables else chat


def _chat(row: Mapping[str, Any], before: list[dict[str, Any]], ending: list[dict[str, Any]], is_text: bool) -> Chat:
    """The chat in which the assistant's turns of `ending` are learnt, but for those with a weight of 0."""
    if system := row.get("system"):
        first = [*before, *ending][0]
        if not isinstance(system, str) or (first["role"] == "system" and first["content"] != system):
            raise InputError("'system' must be a text, in a chat that has no other system message; remove one")
        before = before if first["role"] == "system" else [{"role": "system", "content": system}, *before]
    answers = [at for at, each in enumerate(ending, len(before)) if each["role"] == ASSISTANT and each.get("weight", 1)]
    messages = [{key: value for key, value in each.items() if key != "weight"} for each in (*before, *ending)]
    variables = {key: value for key, value in template_variables(row).items() if value != []}
    return Chat(messages, answers, variables, is_text and len(messages) == 2 and not variables)


def _parted(
    prompt: list[dict[str, Any]], chosen: list[dict[str, Any]], rejected: list[dict[str, Any]]
) -> tuple[list[dict[str, Any]], list[list[dict[str, Any]]]]:
    """A pair's prompt and its two endings. Those may be whole chats, which then hold the prompt themselves."""
    if chosen[0]["role"] != ASSISTANT:
        shared = next((at for at, (x, y) in enumerate(zip(chosen, rejected, strict=False)) if x != y), None)
        shared = min(len(chosen), len(rejected)) - 1 if shared is None else shared
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    if not prompt or {chosen[0]["role"], rejected[0]["role"]} != {ASSISTANT}:
        raise InputError("'chosen' and 'rejected' must be the assistant's answers to one 'prompt'; correct the row")
    return prompt, [chosen, rejected]


def _from_json(cell: Any) -> Any:
    """A cell, or the messages that it holds as a text of JSON, as those of a CSV file do."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        try:
            found = json.loads(cell)
        except (ValueError, RecursionError):
            return cell
        if found and all(isinstance(each, dict) and ("role" in each or {"from", "value"} <= {*each}) for each in found):
            return found
    return cell


def _said(given: Any, role: str, name: str) -> list[dict[str, Any]]:
    """The messages in a cell that holds a text, a message or a list of them."""
    given = _from_json(given)
    if isinstance(given, str | int | float):
        return [{"role": role, "content": given if isinstance(given, str) else json.dumps(given)}]
    return read_messages([given] if isinstance(given, dict) else given, name)


def read_messages(given: object, name: str) -> list[dict[str, Any]]:
    """The messages of a chat, which errors call `name`, each with a role and a text as its content."""
    if not isinstance(given, list) or not given or not all(isinstance(each, dict) for each in given):
        raise InputError(f"{name!r} must be a list such as {_EXAMPLE}{', in JSON' * isinstance(given, str)}")
    return [_message({key: value for key, value in each.items() if value is not None}, name) for each in given]


def _message(given: dict[str, Any], name: str) -> dict[str, Any]:
    """A message with a role, a text as its content, and any calls of tools in one form."""
    is_shared = "role" not in given
    speaker, content = given.pop("from" if is_shared else "role", None), given.pop("content", None)
    content = given.pop("value", None) if content is None else content
    calls = given.pop("tool_calls", None) or given.pop(_CALL, None)
    if not isinstance(speaker, str) or (content is None and not calls):
        lacking = "content" if isinstance(speaker, str) else "role"
        raise InputError(f"{name!r} must be a list such as {_EXAMPLE}, but a message has no {lacking}")
    role = _ROLES.get(key_of(speaker), key_of(speaker))
    if is_shared and role not in _SPEAKERS:
        raise InputError(f"cannot tell whether {speaker!r:.40} is the user or the assistant; write 'human' or 'gpt'")
    if role == _CALL:
        role, content, calls = ASSISTANT, None, content
    if given.get("weight", 1) not in (0, 1):
        raise InputError(f"a message's weight is 0 or 1, but got {given['weight']!r:.40}; correct it")
    if calls := _decoded({"tool_calls": calls}, "tool_calls", object):
        given["tool_calls"] = [*map(_call, calls if isinstance(calls, list) else [calls])]
    return {"role": role, "content": _words(content, role), **given}


def _words(content: Any, role: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(x, dict) and x.get("type") == "text" for x in content):
        if all(isinstance(part.get("text"), str) for part in content):
            return "".join(part["text"] for part in content)
    elif role == "tool":
        return json.dumps(content, ensure_ascii=False)
    raise InputError('a message\'s content is a text, or parts such as {"type": "text", "text": "Hi"}; remove others')


def _call(given: Any) -> dict[str, Any]:
    function = given.get("function") or given if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError('the call of a tool must be such as {"name": "add", "arguments": {"a": 1}}')
    named = {"name": function["name"], "arguments": _decoded(function, "arguments", dict) or {}}
    return {"type": "function", "function": named} | ({"id": given["id"]} if given.get("id") else {})


def checked_messages(given: object, name: str) -> list[dict[str, Any]]:
    """The messages of a chat, which errors call `name`, with their roles in lower case."""
    if not isinstance(given, list | tuple) or not given or not all(map(_is_message, given)):
        raise InputError(f"{name!r} must be a list such as {_EXAMPLE}")
    return [{**each, "role": key_of(each["role"])} for each in given]


def _is_message(message: object) -> bool:
    """Whether it has a role, and either words or the call of a tool."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    content = message.get("content")
    return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))


def template_variables(row: Mapping[str, Any]) -> dict[str, Any]:
    """What a row gives the template beside its messages."""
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
