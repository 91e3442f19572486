"""Names such as `fc_0`, counted for each key across the whole process."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["generate", "guard", "switch"]


class UniqueNameGenerator:
    def __init__(self, prefix: str | None = None) -> None:
        self.prefix = prefix or ""
        self.ids: Counter[str] = Counter()

    def __call__(self, key: str) -> str:
        self.ids[key] += 1
        return f"{self.prefix}{key}_{self.ids[key] - 1}"


_generator = UniqueNameGenerator()


def generate(key: str) -> str:
    """Returns the next name for a key: `key_0`, then `key_1`, and so on."""
    return _generator(key)


def switch(new_generator: UniqueNameGenerator | str | None = None) -> UniqueNameGenerator:
    """Starts fresh counters, with a string for their prefix, or goes back to earlier ones. Returns those it left."""
    global _generator
    before = _generator
    _generator = new_generator if callable(new_generator) else UniqueNameGenerator(new_generator)
    return before


@contextmanager
def guard(new_generator: UniqueNameGenerator | str | None = None) -> Iterator[None]:
    """Switches the counters, as `switch` does, until the block ends."""
    before = switch(new_generator)
    try:
        yield
    finally:
        switch(before)
