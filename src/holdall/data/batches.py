"""Examples in batches. A batch depends only on its step's number, so a run can start anywhere."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from holdall.data.examples import BatchType, Examples, digest
from holdall.data.order import Groups, Permutation
from holdall.description.signature import LABELS, LOSS_WEIGHT
from holdall.ir.types import Array
from holdall.ops.functional import IGNORED_LABEL

ROW_BYTES = 16  # For each row of a batch: its number among the examples, and among those that they were split from.
_SIZES_AT_ONCE = 1024


@dataclass(frozen=True)
class Batches:
    """Examples cut into batches, one for each step. Steps count from 0, and go round the examples again and again.

    Where a short batch would be refused or would cost several more plans, it is filled up with examples whose
    labels are ignored, or whose results the caller drops. `rows` never includes those.

    Examples that are grouped fill the batches from the longest group to the shortest, and the batches are then
    shuffled. Each has a weight for its loss, or a token among few would count for more than one among many.
    """

    examples: Examples
    size: int  # Over all ranks.
    seed: int | None = None  # None keeps the examples' order.
    is_fixed: bool = False  # The model takes no other size.
    augment_seed: int | None = None  # None reads the examples as they are.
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
        epoch, batch = divmod(step, self.per_epoch)
        if self.examples.is_grouped and self.seed is not None:
            batch = Permutation(self.per_epoch, f"{self.seed} {epoch} batches")[batch]
        return range(batch * self.size, min((batch + 1) * self.size, self.used))

    def _own_places(self, step: int) -> range:
        return self._places(step)[self.rank :: self.ranks]

    def _rows_at(self, step: int, places: range) -> Sequence[int]:
        seed = None if self.seed is None else f"{self.seed} {step // self.per_epoch}"
        if self.examples.is_grouped:
            return self._groups.take(places, seed)
        return places if seed is None else Permutation(self.examples.count, seed).take(places)

    @cached_property
    def _groups(self) -> Groups:
        rows = range(self.examples.count)
        blocks = (self.examples.sizes(rows[start : start + _SIZES_AT_ONCE]) for start in rows[::_SIZES_AT_ONCE])
        return Groups(chain.from_iterable(blocks), self.examples.scratch_dir)

    def read(self, step: int) -> dict[str, Array]:
        """A step's arrays, of at least one example. If `rows` is empty and labels count, give them no weight."""
        rows = self.rows(step)
        count = len(rows)
        if missing := self._read_size(count) - count:
            rows = array("q", rows) + array("q", self._rows_at(step, self._places(step)[:1])) * missing
        if self.augment_seed is None:
            batch = self.examples.read(rows)
        else:
            batch = self.examples.augmented(rows, f"{self.augment_seed} {step // self.per_epoch}")
        if self._can_ignore and LABELS in batch:
            batch[LABELS][count * len(batch[LABELS]) // len(rows) :] = IGNORED_LABEL  # A pair has two rows.
        if self.examples.is_grouped and self.seed is not None:
            terms = sum(each for _, each in self.examples.sizes(self.all_rows(step)))
            batch[LOSS_WEIGHT] = np.array([terms * self.per_epoch / self._groups.terms], np.float32)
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
