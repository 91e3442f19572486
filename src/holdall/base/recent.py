"""A cache that keeps what was used last."""

from collections import OrderedDict
from typing import TypeVar

Key = TypeVar("Key")
Entry = TypeVar("Entry")


class Recent(OrderedDict[Key, Entry]):
    """A dictionary that keeps only the `most` entries that were used last."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def use(self, key: Key) -> Entry:
        """Returns an entry and marks it as used. If there are too many, the one unused for longest is dropped."""
        self.move_to_end(key)
        if len(self) > self._most:
            self.popitem(last=False)
        return self[key]
