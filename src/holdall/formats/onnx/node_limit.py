"""Counts the nodes of an import, so that a small file cannot have millions built before it is refused.

What an operator becomes depends on shapes, which only the import works out. So an import that has outgrown its file
forecasts its total as it goes, from the size of what it has built and the number of like things that are to come.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeVar

from holdall.base.errors import ModelError

Item = TypeVar("Item")

MAX_NODES = 1_000_000
MAX_UNFORESEEN_NODES = 30_000  # Those of bodies and functions that are built again, in ways that no forecast covers.
_FORECAST_INTERVAL = 10_000
_USUAL_GROWTH = 12  # For each node in the file, so many are allowed beyond that limit, and before the first forecast.


@dataclass
class _Progress:
    """How far the import is through some items, of which those of one kind make about as many nodes."""

    items: Sequence[Any]
    kind: Callable[[Any], Hashable]
    is_foreseen: bool  # Whether this is in an iteration that the first of its loop has predicted.
    is_rebuilt: bool
    starts: list[int] = field(default_factory=list)  # The count at the start of each item so far.

    def nodes_to_come(self, end: int) -> int:
        """Predicts the later items' nodes, if the present one ends at this count: each as the least of its kind."""
        kinds, least = [*map(self.kind, self.items)], dict[Hashable, int]()
        for kind, (start, stop) in zip(kinds, pairwise(self.starts), strict=False):
            least[kind] = min(stop - start, least.get(kind, MAX_NODES))
        least.setdefault(kinds[len(self.starts) - 1], end - self.starts[-1])
        return sum(least.get(kind, 0) for kind in kinds[len(self.starts) :])


class NodeCounter:
    """Counts each node of the file and each that it becomes. Work that takes as long counts as so many nodes.

    Without `file_nodes`, the number of nodes in the file, it applies only the limit on the total.
    """

    def __init__(self, path: str, file_nodes: int | None = None) -> None:
        self.path, self.count = path, 0
        self._usual = MAX_NODES if file_nodes is None else _USUAL_GROWTH * file_nodes
        self._unforeseen, self._next_forecast = 0, self._usual + _FORECAST_INTERVAL
        self._open: list[_Progress] = []  # The outermost first.

    @property
    def excess(self) -> int:
        """The nodes that the length of the file does not account for."""
        return self.count - self._usual

    def add(self, nodes: int) -> None:
        total = self.count = self.count + nodes
        if self._open and self._open[-1].is_rebuilt and not self._open[-1].is_foreseen:
            self._unforeseen += nodes
        if self._unforeseen > self._usual + MAX_UNFORESEEN_NODES:
            raise ModelError(
                f"{self.path!r} expands to more than {MAX_UNFORESEEN_NODES:,} nodes that cannot be counted ahead, "
                "which is the limit; look for a loop without a fixed number of iterations, or for deep nesting"
            )
        if total >= self._next_forecast:
            self._next_forecast = total + _FORECAST_INTERVAL
            for progress in reversed(self._open):
                total += progress.nodes_to_come(total)
        self._require_within_limit(total)

    def each(
        self, items: Sequence[Item], kind: Callable[[Item], Hashable] | None = None, is_rebuilt: bool = False
    ) -> Iterator[Item]:
        """Yields and counts the iterations of a loop, or with `kind` the nodes of a graph, which may be `rebuilt`."""
        self._require_within_limit(self.count + len(items))
        depth, is_foreseen = len(self._open), bool(self._open) and self._open[-1].is_foreseen
        progress = _Progress(items, kind or (lambda _: None), is_foreseen, is_rebuilt)
        for item in items:
            self._open[depth:] = [progress]  # Also drops any inner loop that was left early.
            progress.starts.append(self.count)
            self.add(1)
            yield item
            progress.is_foreseen |= kind is None
        del self._open[depth:]

    def _require_within_limit(self, total: int) -> None:
        if total > MAX_NODES:
            raise ModelError(
                f"{self.path!r} has more than {MAX_NODES:,} nodes once its functions, loops and operators are spelt "
                "out, which is the limit"
            )
