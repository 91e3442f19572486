"""Examples in batches. A batch depends only on its step's number, so a run can start anywhere."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from holdall.data.examples import BatchType, Examples, digest
from holdall.data.order import Permutation
from holdall.description.signature import LABELS
from holdall.ir.types import Array
from holdall.ops.functional import IGNORED_LABEL

ROW_BYTES = 16  # For each row of a batch: its number among the examples, and among those that they were split from.


@dataclass(frozen=True)
class Batches:
    """Examples cut into batches, one for each step. Steps count from 0, and go round the examples again and again.

    Where a short batch would be refused or would cost several more plans, it is filled up with examples whose
    labels are ignored, or whose results the caller drops. `rows` never includes those.
    """

    examples: Examples
    size: int  # Over all ranks.
    seed: int | None = None  # None keeps the examples' order.
    is_fixed: bool = False  # The model takes no other size.
    rank: int = 0
    ranks: int = 1

    def share(self, rank: int, ranks: int) -> Batches:
        """One rank's part of each batch: every `ranks`-th example. It may have none of a short batch."""
        return replace(self, rank=rank, ranks=ranks)

    @cached_property
    def _can_ignore(self) -> bool:
        labels = self.examples.types(1)[0].get(LABELS)
        return self.examples.loss is None if labels is None else labels.dtype.kind == "i"

    @property
    def used(self) -> int:
        """How many examples an epoch takes: all, unless a fixed size meets labels that cannot be ignored."""
        count = self.examples.count
        return count - count % self.size if self.is_fixed and not self._can_ignore else count

    @property
    def per_epoch(self) -> int:
        return -(-self.used // self.size)

    @property
    def reading_bytes(self) -> int:
        """The most that `read` holds while it works, beside the batch that it gives."""
        return self.examples.reading_bytes + -(-self.size // self.ranks) * (ROW_BYTES + self.examples.row_bytes)

    def rows(self, step: int) -> Sequence[int]:
        """The examples that this rank has in a step."""
        return self._rows_at(step, self._own_places(step))

    def all_rows(self, step: int) -> Sequence[int]:
        """The examples that the ranks have between them."""
        return self._rows_at(step, self._places(step))

    def _places(self, step: int) -> range:
        batch = step % self.per_epoch
        return range(batch * self.size, min((batch + 1) * self.size, self.used))

    def _own_places(self, step: int) -> range:
        return self._places(step)[self.rank :: self.ranks]

    def _rows_at(self, step: int, places: range) -> Sequence[int]:
        if self.seed is None:
            return places
        return Permutation(self.examples.count, f"{self.seed} {step // self.per_epoch}").take(places)

    def read(self, step: int) -> dict[str, Array]:
        """A step's arrays, of at least one example. If `rows` is empty and labels count, give them no weight."""
        rows = self.rows(step)
        count = len(rows)
        if missing := self._read_size(count) - count:
            rows = array("q", rows) + array("q", self._rows_at(step, self._places(step)[:1])) * missing
        batch = self.examples.read(rows)
        if self._can_ignore and LABELS in batch:
            batch[LABELS][count:] = IGNORED_LABEL
        return batch

    def types(self, steps: int) -> list[BatchType]:
        """Each type of batch that the steps below `steps` can meet, the largest first."""
        ends = (0, min(steps, self.per_epoch) - 1)
        met = dict.fromkeys(self._read_size(len(self._own_places(step))) for step in ends)
        return [each for size in met for each in self.examples.types(size)]

    def fingerprint(self) -> str:
        """A checksum that is equal for two runs whose steps get the same examples, whatever their ranks."""
        return digest(self.examples.fingerprint(), self.size, self.seed, self.used)

    def _read_size(self, rows: int) -> int:
        if self._can_ignore and (self.is_fixed or self.ranks > 1 or len(self.examples.types(1)) > 1):
            return -(-self.size // self.ranks)
        return max(rows, 1)
