"""A cache that keeps what was used last."""

from collections import OrderedDict
from typing import TypeVar

Key = TypeVar("Key")
Entry = TypeVar("Entry")


class Recent(OrderedDict[Key, Entry]):
    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def use(self, key: Key) -> Entry:
        """The entry. If there are too many, the one that has gone unused for longest is dropped."""
        self.move_to_end(key)
        if len(self) > self._most:
            self.popitem(last=False)
        return self[key]
