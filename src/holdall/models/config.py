"""A model's configuration, read with the defaults of its family, and checked key by key."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from holdall.base.errors import ModelError

MOST_LAYERS = 1024
# How a format's weights may differ from Transformers'.
INTERLEAVED = "interleaved"  # Within each head, the rows of queries and keys that rotate together are neighbours.
TRANSPOSED = "transposed"  # GPT-2's matrices have a row for each output, as those of other families do.
TILED = "tiled"  # In linear attention, the value heads that share a key head are not neighbours, but evenly spread.
_MOST_COUNT = 1 << 31


class UnsupportedModel(ModelError):
    """Raised for a model that may be sound, but that no family here defines."""


class Config:
    """Settings by name. A getter raises ModelError, naming `where`, for a value of the wrong kind."""

    def __init__(
        self, given: Mapping[str, Any], defaults: Mapping[str, Any], where: str, layout: Collection[str] = ()
    ) -> None:
        self.given, self.where, self.layout, self._values = given, where, layout, {**defaults, **given}

    def get(self, key: str) -> Any:
        """A value as the file has it, or None."""
        return self._values.get(key)

    def count(self, key: str, default: int | None = None, most: int = _MOST_COUNT) -> int:
        """A whole number from 1 on. `default` stands for null."""
        value = default if self.get(key) is None else self.get(key)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not 0 < value <= most:
            self.refuse(key, f"a whole number from 1 to {most:,}")
        return value

    def counts(self, key: str, length: int | None = None, most: int = _MOST_COUNT) -> list[int]:
        """A list of whole numbers from 1 on, of this length if one is given."""
        values = self.get(key)
        is_list = isinstance(values, list) and 0 < len(values) <= MOST_LAYERS and length in (None, len(values))
        if not is_list or not all(type(each) is int and 0 < each <= most for each in values):
            self.refuse(key, f"a list of {length or 'some'} whole numbers from 1 to {most:,}")
        return list(values)

    def optional_count(self, key: str) -> int | None:
        """A whole number from 1 on, or None for null."""
        return None if self.get(key) is None else self.count(key)

    def count_or_zero(self, key: str, most: int = _MOST_COUNT) -> int:
        """A whole number from 0 on, for which null is 0."""
        return 0 if self.get(key) in (None, 0) else self.count(key, most=most)

    def number(self, key: str, default: float | None = None) -> float:
        """A number above 0. `default` stands for null."""
        value = default if self.get(key) is None else self.get(key)
        if not is_positive(value):
            self.refuse(key, "a number above 0")
        return float(value)  # type: ignore[arg-type]

    def rate(self, *keys: str) -> float:
        """The share that a dropout drops: that of the first key that is not null, or else 0."""
        key = next((each for each in keys if self.get(each) is not None), None)
        if key and not (type(self.get(key)) in (int, float) and 0 <= self.get(key) < 1):
            self.refuse(key, "a share of at least 0 and below 1")
        return float(self.get(key)) if key else 0.0

    def flag(self, key: str) -> bool:
        """True or false. Null is false."""
        if self.get(key) not in (None, False, True):
            self.refuse(key, "true or false")
        return bool(self.get(key))

    def token(self, key: str) -> int | None:
        """A token's number, or None for null."""
        if self.get(key) is not None and (type(self.get(key)) is not int or abs(self.get(key)) > _MOST_COUNT):
            self.refuse(key, "the number of a token")
        return self.get(key)  # type: ignore[no-any-return]

    def choice(self, key: str, options: Collection[str]) -> str:
        """One of the names that are supported."""
        if not isinstance(self.get(key), str) or self.get(key) not in options:
            self.lack(key)
        return str(self.get(key))

    def each_layer(self, key: str, options: Collection[object], usual: list[Any]) -> list[Any]:
        """A list with one of the options for each layer. `usual` stands for null."""
        values = usual if self.get(key) is None else self.get(key)
        if not isinstance(values, list) or len(values) != len(usual):
            self.refuse(key, f"a list with an entry for each of the {len(usual)} layers")
        if any(each not in [*options] for each in values):
            self.lack(key)
        return values

    def section(self, key: str) -> Mapping[str, Any]:
        """The settings inside a key, which are none for null."""
        if not isinstance(self.get(key), dict | None):
            self.refuse(key, "a JSON object")
        return self.get(key) or {}

    def share_of(self, whole: str, parts: str) -> int:
        """One count divided by another, which must come out even."""
        if self.count(whole) % self.count(parts):
            self.refuse(whole, f"a multiple of {parts}, which is {self.count(parts)}")
        return self.count(whole) // self.count(parts)

    def refuse(self, key: str, wanted: str) -> NoReturn:
        """Raises for a value that no model can have."""
        raise ModelError(f"{self._setting(key)}, which must be {wanted}; fetch it again, or correct it")

    def lack(self, key: str) -> NoReturn:
        """Raises for a value that a model may have, but that is not supported."""
        raise UnsupportedModel(f"{self._setting(key)}, which Holdall does not know")

    def _setting(self, key: str) -> str:
        return f"{self.where} sets {key[:80]} to {reprlib.repr(self.get(key))}"


def is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e38 and math.isfinite(value)
