"""A request's JSON, field by field. What is not understood, or cannot be honoured, is refused by name."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from holdall.server import limits
from holdall.server.errors import ApiError

T = TypeVar("T")

_KINDS = {str: "a text", bool: "true or false", list: "an array", dict: "an object"}


class Fields:
    """A JSON object whose fields are taken out one by one. A null is a field that is absent.

    Args:
        path: What errors put before a field's name, such as "messages[0].".
    """

    def __init__(self, given: object, path: str = "") -> None:
        if not isinstance(given, dict):
            raise ApiError(f"{repr(path[:-1]) if path else 'the body'} must be a JSON object", path[:-1] or None)
        self._left, self._path = {name: value for name, value in given.items() if value is not None}, path

    def error(self, name: str, problem: str, code: str = "invalid_value") -> ApiError:
        param = self._path + name[:64]
        return ApiError(f"'{param}' {problem}", param, code)

    def take(self, name: str) -> Any:
        return self._left.pop(name, None)

    def required(self, name: str) -> Any:
        if name not in self._left:
            raise self.error(name, "is required", "missing_required_parameter")
        return self.take(name)

    def holds(self, name: str, kind: type) -> bool:
        return name in self._left and isinstance(self._left[name], kind)

    def text(self, name: str) -> str:
        """A text that must be there."""
        text = self.typed(name, str)
        return str(self.required(name)) if text is None else text

    def typed(self, name: str, kind: type[T]) -> T | None:
        if (value := self.take(name)) is not None and not isinstance(value, kind):
            raise self.error(name, f"must be {_KINDS[kind]}", "invalid_type")
        return value

    def choice(self, name: str, choices: Collection[str]) -> str | None:
        if (value := self.take(name)) is not None and not (isinstance(value, str) and value in choices):
            raise self.error(name, f"can only be {' or '.join(map(repr, choices))} here", "unsupported_value")
        return value

    def number(self, name: str, least: float, most: float) -> float | None:
        if (value := self.take(name)) is not None and not (type(value) in (int, float) and least <= value <= most):
            raise self.error(name, f"must be a number from {least} to {most}")
        return None if value is None else float(value)

    def whole(self, name: str, least: int) -> int | None:
        if (value := self.take(name)) is not None and not (type(value) is int and least <= value < 1 << 64):
            raise self.error(name, f"must be a whole number from {least} on")
        return value

    def inner(self, name: str) -> Fields:
        return Fields(self._left.pop(name, {}), f"{self._path}{name}.")

    def each(self, name: str) -> list[Fields]:
        return [Fields(x, f"{self._path}{name}[{at}].") for at, x in enumerate(self.typed(name, list) or ())]

    def finish(self, ignored: Collection[str] = (), neutral: Mapping[str, object] | None = None) -> None:
        """Refuses the fields that are left, but for those that cannot change a reply, or not with their value."""
        for name, value in self._left.items():
            if neutral and name in neutral:
                if value != neutral[name] or isinstance(value, bool) != isinstance(neutral[name], bool):
                    problem = f"can only be {json.dumps(neutral[name])} here; leave it out"
                    raise self.error(name, problem, "unsupported_value")
            elif name not in ignored:
                raise self.error(name, "is not supported; leave it out", "unsupported_parameter")


def parsed(body: bytes | bytearray, most_values: int, names: Sequence[str]) -> Fields:
    """The fields of a request for the model that has these names. A name is only compared, and never opened."""
    try:
        given = json.loads(body.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        place = f" at character {error.pos}" if isinstance(error, json.JSONDecodeError) else ""
        raise ApiError(f"the body is not valid JSON in UTF-8{place}", code="invalid_json") from None
    require_plain(given, most_values)
    fields = Fields(given)
    require_model(fields.typed("model", str), names)
    return fields


def require_model(asked: str | None, names: Sequence[str]) -> None:
    if asked and asked not in names:
        raise ApiError(f"this server has only the model {names[0]!r}", "model", "model_not_found", 404)


def require_plain(given: object, most_values: int) -> None:
    """Refuses JSON that is too deep, has too many values, or holds what is no text or no finite number."""
    for count, value in enumerate(_values(given, 0)):
        if count == most_values:
            raise ApiError(f"the body has over {most_values:,} values; send less", code="request_too_large", status=413)
        if isinstance(value, float) and not math.isfinite(value):
            raise ApiError("the body has a number that is not finite", code="invalid_json")
        for text in value if isinstance(value, dict) else [value]:
            if isinstance(text, str) and not _is_text(text):
                raise ApiError("the body has half of a surrogate pair, which is no text", code="invalid_json")


def _is_text(text: str) -> bool:
    try:
        text.encode()
    except UnicodeError:
        return False
    return True


def _values(value: object, depth: int) -> Iterator[object]:
    if depth > limits.MOST_DEPTH:
        raise ApiError(f"the body is nested over {limits.MOST_DEPTH} deep", code="invalid_json")
    yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _values(each, depth + 1)
