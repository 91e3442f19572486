"""Counting the classes of some examples, and holding out the same share of each. Neither keeps a number a row."""

from __future__ import annotations

import heapq
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from holdall.data.order import RowList
from holdall.description.signature import LABELS
from holdall.ir.types import INT64, Array
from holdall.ops.functional import IGNORED_LABEL

if TYPE_CHECKING:
    from holdall.data.examples import Examples

_BLOCK = 4096  # So many labels are read at a time.
_MOST_STRATA = 50_000


def _row_blocks(examples: Examples) -> Iterator[range]:
    rows, size = range(examples.count), max(_BLOCK // math.prod(map(int, examples.types(1)[0][LABELS].shape)), 1)
    return (rows[start : start + size] for start in rows[::size])


def label_blocks(examples: Examples) -> Iterator[Array]:
    """All the labels in their order, flat, and a few examples' at a time."""
    return map(examples.labels, _row_blocks(examples))


class Strata:
    """The class of each example. One with several labels goes by its rarest, and one with none by that.

    Args:
        has: For examples with several labels: whether each of some rows has each label.
    """

    def __init__(self, examples: Examples, has: Callable[[Sequence[int]], Array] | None = None) -> None:
        self._examples, self._has, self.sizes = examples, has, Counter[int]()
        if has:
            self._positives = sum(has(rows).sum(0) for rows in _row_blocks(examples))

    @classmethod
    def of(cls, examples: Examples) -> Strata | None:
        """None unless whole examples have classes."""
        labels = examples.types(1)[0].get(LABELS)
        if labels is None or labels.shape[0] != 1 or len(labels.shape) > 2:
            return None
        if examples.loss == "bce":
            strata = cls(examples, lambda rows: examples.labels(rows).reshape(-1, int(labels.shape[-1])) >= 0.5)
        elif examples.loss == "cross_entropy" and labels.shape[-1] == 1 and labels.dtype.kind in "iub":
            strata = cls(examples)
        else:
            return None
        return strata.counted()

    def counted(self) -> Strata | None:
        """These, with their `sizes`. None if there are too many, or if none has an example to spare."""
        for stratum in self:
            self.sizes[stratum] += 1
            if len(self.sizes) > _MOST_STRATA:
                return None
        return self if len(self.sizes) < self._examples.count else None

    def __iter__(self) -> Iterator[int]:
        for rows in _row_blocks(self._examples):
            if self._has:
                has = self._has(rows)
                labels = np.where(has.any(1), np.where(has, self._positives, np.inf).argmin(1), IGNORED_LABEL)
            else:
                labels = self._examples.labels(rows)
            yield from labels.astype(INT64).tolist()

    def parted(self, held: int) -> tuple[RowList, RowList, list[str]]:
        """The rows to train on, and `held` to hold out, at random but always alike. Then the classes left out."""
        quotas, unseen, generator = _quotas(self.sizes, held), self.sizes.copy(), random.Random("held out")
        names = dict(enumerate(self._examples.class_names or ()))
        absent = [names.get(x, str(x)) for x in sorted(quotas) if not quotas[x] and x != IGNORED_LABEL]
        kept, held_out = (RowList("the held-out share", self._examples.scratch_dir) for _ in range(2))
        for row, stratum in enumerate(self):
            is_held = generator.random() * unseen[stratum] < quotas[stratum]
            (held_out if is_held else kept).append(row)
            quotas[stratum] -= is_held
            unseen[stratum] -= 1
        return kept, held_out, [] if self._has else absent


def _quotas(sizes: Mapping[int, int], held: int) -> dict[int, int]:
    """How many of each class to hold out: never all, one at least if there are places enough, and then in proportion.

    The places go as seats do by Sainte-Laguë's method, which favours neither large classes nor small ones.
    """
    least = sum(size > 1 for size in sizes.values()) <= held
    quotas = {stratum: int(least and size > 1) for stratum, size in sizes.items()}
    claims = sorted((-size / (quotas[stratum] + 0.5), stratum) for stratum, size in sizes.items())
    left = held - sum(quotas.values())
    while left and claims:
        _, stratum = heapq.heappop(claims)
        if quotas[stratum] < sizes[stratum] - 1:
            quotas[stratum], left = quotas[stratum] + 1, left - 1
            heapq.heappush(claims, (-sizes[stratum] / (quotas[stratum] + 0.5), stratum))
    return quotas
