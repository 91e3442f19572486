"""Counts the nodes of an import, so that a small file cannot have millions built before it is refused.

What an operator becomes depends on shapes, which only an import works out. So an import that has outgrown its file
stops for a survey: the same import, which builds one turn of each repetition and only counts the others.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from holdall.base.errors import ModelError

Item = TypeVar("Item")

MAX_NODES = 1_000_000
MAX_REBUILT_NODES = 30_000  # Those that a survey has to build of file nodes which it has met before.
_NODES_BEFORE_SURVEY = 4000
_USUAL_GROWTH = 12  # Both of those numbers grow by so much for each node in the file.


class TooManyNodes(ModelError):
    pass


class Tally:
    """A node of the file counts, and so does each that it becomes. Work that takes as long counts as so many nodes.

    Attributes:
        survey: Does the import again, with the tally that it is given.
    """

    def __init__(self, path: str, file_nodes: int = 0) -> None:
        self.path, self._file_nodes, self.count = path, file_nodes, 0
        self.survey: Callable[[Tally], None] | None = None

    @property
    def excess(self) -> int:
        """What the length of the file does not account for."""
        return self.count - _USUAL_GROWTH * self._file_nodes

    def add(self, nodes: int) -> None:
        self.count += nodes
        self._require_room(0)
        if self.survey and self.excess > _NODES_BEFORE_SURVEY:
            survey, self.survey = self.survey, None
            survey(_Survey(self.path, self._file_nodes))

    def visit(self, node: object) -> None:
        """Moves on to a node of the file."""
        self.add(1)

    def _require_room(self, nodes: int) -> None:
        if self.count + nodes > MAX_NODES:
            raise TooManyNodes(
                f"{self.path!r} has more than {MAX_NODES:,} nodes once its functions, loops and operators are spelt "
                "out, which is the limit"
            )

    def turns(self, items: Sequence[Item]) -> Iterator[Item]:
        """For a loop that makes about as many nodes of each item. A survey gets only the first."""
        self._require_room(len(items))
        for item in items:
            self.add(1)
            yield item

    def called(self, call: Callable[[], Item], signature: Callable[[], Hashable]) -> Item:
        """The result of a call. A survey makes only the first of those with one signature."""
        return call()


class _Survey(Tally):
    def __init__(self, path: str, file_nodes: int) -> None:
        super().__init__(path, file_nodes)
        self._visited: dict[int, object] = {}  # By identity, which lasts only while a message is held.
        self._is_revisit, self._rebuilt = False, -_USUAL_GROWTH * file_nodes
        self._calls: dict[Hashable, tuple[Any, int]] = {}

    def add(self, nodes: int) -> None:
        super().add(nodes)
        self._rebuilt += nodes * self._is_revisit
        if self._rebuilt > MAX_REBUILT_NODES:
            raise TooManyNodes(
                f"{self.path!r} expands to more than {MAX_REBUILT_NODES:,} nodes that cannot be counted ahead, which "
                "is the limit; look for a loop without a fixed number of turns, or for deep nesting"
            )

    def visit(self, node: object) -> None:
        self._is_revisit, self._visited[id(node)] = id(node) in self._visited, node
        super().visit(node)

    def _skip(self, nodes: int) -> None:
        super().add(nodes)

    def turns(self, items: Sequence[Item]) -> Iterator[Item]:
        before = self.count
        yield from super().turns(items[:1])
        self._skip((self.count - before) * (len(items) - 1))

    def called(self, call: Callable[[], Item], signature: Callable[[], Hashable]) -> Item:
        result: Item
        if (key := signature()) in self._calls:
            result, nodes = self._calls[key]
            self._skip(nodes)
        else:
            before, result = self.count, call()
            self._calls[key] = result, self.count - before
        return result
