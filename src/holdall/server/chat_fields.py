"""The messages and the tools of a request, as a chat template takes them."""

from __future__ import annotations

import json
import re
import zlib
from typing import Any

from holdall.server.fields import Fields

_ROLES = ("system", "developer", "user", "assistant", "tool")
_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's templates take no other.
# A client may send an answer back as it got it, with what its helpers have added.
_ECHOED = ("annotations", "parsed", "parsed_arguments", "index", "prompt_cache_breakpoint")


def messages_of(fields: Fields) -> list[dict[str, Any]]:
    if not (given := fields.each("messages")):
        raise fields.error("messages", "must hold at least one message", "missing_required_parameter")
    return [*map(_message, given)]


def _message(fields: Fields) -> dict[str, Any]:
    if (role := fields.choice("role", _ROLES)) is None:
        fields.required("role")
    message: dict[str, Any] = {"role": "system" if role == "developer" else role}
    if role == "assistant" and (calls := fields.each("tool_calls")):
        message["tool_calls"] = [*map(_call, calls)]
    if role == "tool":
        message["tool_call_id"] = _call_id(fields, "tool_call_id")
    if fields.holds("content", list):
        message["content"] = "".join(map(_part, fields.each("content")))
    elif fields.holds("content", object) or "tool_calls" not in message:
        message["content"] = fields.text("content")
    message |= {key: text for key in ("name", "reasoning_content") if (text := fields.typed(key, str))}
    fields.finish(_ECHOED)
    return message


def _part(fields: Fields) -> str:
    fields.choice("type", ["text"])
    text = fields.text("text")
    fields.finish(_ECHOED)
    return text


def _call_id(fields: Fields, name: str) -> str:
    given = fields.text(name)
    return given if _CALL_ID.fullmatch(given) else f"c{zlib.crc32(given.encode()):08x}"


def _call(fields: Fields) -> dict[str, Any]:
    fields.choice("type", ["function"])
    number, function = _call_id(fields, "id"), fields.inner("function")
    name, text = function.text("name"), function.text("arguments")
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise function.error("arguments", "must be the text of a JSON object")
    function.finish(_ECHOED)
    fields.finish(_ECHOED)
    return {"id": number, "type": "function", "function": {"name": name, "arguments": arguments}}


def tools_of(fields: Fields) -> list[dict[str, Any]]:
    """The tools that the model may call."""
    tools = [*map(_tool, fields.each("tools"))]
    return [] if fields.choice("tool_choice", ["auto", "none"]) == "none" else tools


def _tool(fields: Fields) -> dict[str, Any]:
    fields.choice("type", ["function"])
    function = fields.inner("function")
    if not _NAME.fullmatch(name := function.text("name")):
        raise function.error("name", "must be up to 64 letters, digits, dots, dashes and underscores")
    description, parameters = function.typed("description", str), function.typed("parameters", dict)
    function.finish(neutral={"strict": False})
    fields.finish()
    # Some templates fail without these two.
    parameters = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


def switches_of(fields: Fields) -> dict[str, bool]:
    """The template's variables that a request may set. Any other could replace its special tokens or its messages."""
    given = fields.inner("chat_template_kwargs")
    switches = {name: x for name in ("enable_thinking", "thinking") if (x := given.typed(name, bool)) is not None}
    given.finish()
    return switches
