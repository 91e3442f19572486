"""Which row of a pool holds the state after which tokens. No state can be cut back, so some early ones are saved."""

from __future__ import annotations

from collections.abc import Sequence

from holdall.ops.states import NO_ROW


class SavedStates:
    """The rows that no text is writing. A saved one never changes, until it is the oldest and its room is needed."""

    def __init__(self, rows: int) -> None:
        self._free: list[int] = [*range(rows)][::-1]
        self._saved: dict[int, list[int]] = {}  # The oldest first.

    def latest(self, tokens: list[int]) -> tuple[int, int]:
        """The length of the longest beginning of these tokens whose state is saved, and its row."""
        found = ((len(own), row) for row, own in self._saved.items() if tokens[: len(own)] == own)
        return max(found, default=(0, NO_ROW))

    def save(self, row: int, tokens: list[int]) -> None:
        if row != NO_ROW and row not in self._saved:
            self._saved[row] = [*tokens]

    def next_row(self, row: int) -> int:
        """Where the state goes that follows the one in this row."""
        if row != NO_ROW and row not in self._saved:
            return row
        if self._free:
            return self._free.pop()
        oldest = next(iter(self._saved))
        del self._saved[oldest]
        return oldest

    def keep_beginnings(self, texts: Sequence[list[int]]) -> None:
        """Frees the states that begin none of the texts whose keys and values are in the cache."""
        for row, own in [*self._saved.items()]:
            if not any(each[: len(own)] == own for each in texts):
                del self._saved[row]
                self._free.append(row)
