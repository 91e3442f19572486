"""The forms in which families of models write the call of a tool, and how each is read."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

_DECODER = json.JSONDecoder()
_NAMED = re.compile(r"\s*([\w.-]+)\s*(?:\[CALL_ID\]\w*)?\[ARGS\]")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # Jinja writes them as Python does.
_CONSTANT = r"\b(?P<constant>True|False|None)\b"

_QWEN_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_QWEN_CALL = re.compile(
    rf"\s*<function=(?P<name>[\w.-]+)>(?P<arguments>(?:{_QWEN_PARAMETER.pattern})*+)\s*</function>", re.DOTALL
)
_GEMMA_TEXT = r'<\|"\|>(?P<text>.*?)<\|"\|>'
_GEMMA_CALL = re.compile(rf"\s*call:(?P<name>[\w.-]+)(?P<arguments>(?:{_GEMMA_TEXT}|[^<])*+)", re.DOTALL)
_GEMMA_PIECE = re.compile(rf"{_GEMMA_TEXT}|(?<=[{{,])\s*+(?P<key>[^{{}}\[\],:<]+):|{_CONSTANT}", re.DOTALL)
# LFM's template does not escape a quote, so only one before punctuation ends a text.
_PYTHON_TEXT = r"""(?P<quote>['"])(?P<escaped>(?:\\.|[^\\])*?)(?P=quote)(?=\s*[,:)\]}])"""
_PYTHON_PIECE = re.compile(
    rf"{_PYTHON_TEXT}|(?<![\w.-])(?:(?P<name>[\w.-]++)\(|(?P<key>[\w.-]++)\s*=)|(?P<closing>\))|{_CONSTANT}", re.DOTALL
)
_ESCAPE = re.compile(r"""\\(?:[nrt"\\]|u[0-9a-fA-F]{4}|('))""")

# For each tool, the parameters that may be a text, each with whether it may also be null.
Tools: TypeAlias = Mapping[str, Mapping[str, bool]]


class Call(NamedTuple):
    name: str
    arguments: str  # A JSON object.


class Form(NamedTuple):
    """How a family of models writes calls.

    Attributes:
        opening: What begins one. Without any, a reply that begins as JSON may be one.
        read: From the text after the opening, gives the calls and the rest. It raises ValueError if there is none.
        controls: The control tokens, if such they are, that must be seen in the reply.
    """

    opening: str
    read: Callable[[str, Tools], tuple[list[Call], str]]
    controls: tuple[str, ...]


def offered(tools: Sequence[Mapping[str, Any]]) -> Tools:
    """What reading calls needs of a request's tools."""
    found: dict[str, dict[str, bool]] = {}
    for function in (each["function"] for each in tools):
        properties = function["parameters"].get("properties")
        types = {name: _types(x) for name, x in properties.items()} if isinstance(properties, dict) else {}
        found[function["name"]] = {name: "null" in each for name, each in types.items() if "string" in each}
    return found


def _types(schema: Any) -> list[Any]:
    """The names of the types that a JSON schema declares."""
    if isinstance(schema, list):
        return [name for each in schema for name in _types(each)]
    return _types([schema.get(key) for key in ("type", "anyOf", "oneOf")]) if isinstance(schema, dict) else [schema]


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


def _calls(given: Any) -> list[Call]:
    return [*map(_call, given if isinstance(given, list) and given else [given])]


def _after(closing: str, rest: str) -> str:
    """What follows a call's closing, which only the end of the reply may take the place of."""
    if (rest := rest.lstrip()) and not rest.startswith(closing):
        raise ValueError
    return rest.removeprefix(closing)


def _hermes(text: str, tools: Tools) -> tuple[list[Call], str]:
    given, rest = _json(text)
    return [_call(given)], _after("</tool_call>", rest)


def _mistral(text: str, tools: Tools) -> tuple[list[Call], str]:
    if named := _NAMED.match(text):
        arguments, rest = _json(text[named.end() :])
        return [_call({"name": named[1], "arguments": arguments})], rest
    given, rest = _json(text)
    return _calls(given), rest


def _llama(text: str, tools: Tools) -> tuple[list[Call], str]:
    given, rest = _json(text)
    return [_call(given)], rest.removeprefix(";")


def _qwen(text: str, tools: Tools) -> tuple[list[Call], str]:
    if not (found := _QWEN_CALL.match(text)):
        raise ValueError
    texts, given = tools.get(found["name"], {}), _QWEN_PARAMETER.findall(found["arguments"])
    arguments = {key: _unquoted(value, texts.get(key)) for key, value in given}
    return [_call({"name": found["name"], "arguments": arguments})], _after("</tool_call>", text[found.end() :])


def _unquoted(written: str, is_nullable_text: bool | None) -> Any:
    """A value that is written with no quotes, so that only its schema tells the text 7 from the number."""
    word = _CONSTANTS.get(written.strip(), written)
    if is_nullable_text is not None:
        return None if is_nullable_text and word == "null" else written
    try:
        return json.loads(word)
    except ValueError:
        return written


def _gemma(text: str, tools: Tools) -> tuple[list[Call], str]:
    if not (found := _GEMMA_CALL.match(text)):
        raise ValueError
    arguments = _GEMMA_PIECE.sub(_as_json, found["arguments"])
    return [_call({"name": found["name"], "arguments": arguments})], _after("<tool_call|>", text[found.end() :])


def _lfm(text: str, tools: Tools) -> tuple[list[Call], str]:
    written, _, rest = text.partition("<|tool_call_end|>")
    given = json.loads(_PYTHON_PIECE.sub(_as_json, written))
    return _calls(given), rest


def _as_json(piece: re.Match[str]) -> str:
    """JSON's spelling of a piece of Gemma's calls or of Python's."""
    kind = piece.lastgroup or ""
    match kind, piece[kind]:
        case "text", text:
            return json.dumps(text)
        case "escaped", text:
            return json.dumps(_ESCAPE.sub(lambda escape: escape[1] or json.loads(f'"{escape[0]}"'), text))
        case "key", key:
            return f"{json.dumps(key.strip())}:"
        case "name", name:
            return f'{{"name": "{name}", "arguments": {{'
        case "constant", constant:
            return _CONSTANTS[constant]
    return "}}"


HERMES = Form("<tool_call>", _hermes, ("<tool_call>", "</tool_call>"))
MISTRAL = Form("[TOOL_CALLS]", _mistral, ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"))
LLAMA = Form("", _llama, ())
QWEN = HERMES._replace(read=_qwen)
GEMMA = Form("<|tool_call>", _gemma, ("<|tool_call>", "<tool_call|>", '<|"|>'))
LFM = Form("<|tool_call_start|>", _lfm, ("<|tool_call_start|>", "<|tool_call_end|>"))
FORMS = (HERMES, QWEN, GEMMA, LFM, MISTRAL, LLAMA)
