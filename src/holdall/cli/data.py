"""Array files as a model's feed, and as batches of training data."""

from __future__ import annotations

import math
import random
from array import array
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from holdall.errors import InputError
from holdall.formats.arrays import ArraySource, open_arrays
from holdall.ir.types import Array, TensorType
from holdall.model import Model
from holdall.report.terminal import say
from holdall.train.losses import LABELS, MASK

# Tokenizers and training sets hold these whether or not a model reads them. Any other stray name is a mistake.
_OFTEN_SPARE = (LABELS, MASK, "token_type_ids")


def open_feed(
    path: str, model: Model, also: Collection[str] = (), scratch_dir: str | None = None
) -> dict[str, ArraySource]:
    """The file's arrays for all the model's inputs, and for any of the names in `also`."""
    arrays, inputs = dict(open_arrays(path, scratch_dir)), model.inputs
    expected = ", ".join(f"{name!r} {each}" for name, each in inputs.items())
    if "" in arrays:
        if len(inputs) != 1:
            raise InputError(f"{path!r} holds one array, but the model takes {expected}; name each in a .npz file")
        return dict(zip(inputs, arrays.values(), strict=True))
    if missing := [name for name in inputs if name not in arrays]:
        held = ", ".join(map(repr, arrays))
        raise InputError(f"{path!r} has no array {missing[0]!r}: it holds {held}, and the model takes {expected}")
    spare = [name for name in arrays if name not in inputs and name not in also]
    if strays := [name for name in spare if name not in _OFTEN_SPARE]:
        raise InputError(f"{path!r} holds {strays[0]!r}, but the model takes {expected}; rename or remove that array")
    if spare:
        say(f"ignoring {', '.join(spare)}, which the model does not take")
    return {name: source for name, source in arrays.items() if name not in spare}


def types_of(arrays: Mapping[str, ArraySource]) -> dict[str, TensorType]:
    return {name: TensorType(source.dtype, source.shape) for name, source in arrays.items()}


@dataclass(frozen=True)
class Batches:
    """Rows are read as they are needed. `examples` of them are used in each epoch."""

    arrays: Mapping[str, ArraySource]
    size: int
    examples: int
    seed: int | None  # None keeps the file's order.

    @property
    def per_epoch(self) -> int:
        return math.ceil(self.examples / self.size)

    @property
    def order_bytes(self) -> int:
        return 0 if self.seed is None else count_examples(self.arrays) * array("q").itemsize

    def types(self, steps: int) -> list[dict[str, TensorType]]:
        """Each kind of batch that so many steps will meet: a full one, and perhaps a short last one."""
        short = self.examples % self.size if steps >= self.per_epoch else 0
        return [
            {name: TensorType(source.dtype, (size, *source.shape[1:])) for name, source in self.arrays.items()}
            for size in filter(None, (self.size, short))
        ]

    def rows(self) -> Iterator[Sequence[int]]:
        """The rows of each batch, round and round the data."""
        # NumPy's generators would take several MiB to import.
        shuffler, rows = random.Random(self.seed), range(count_examples(self.arrays))
        shuffled = array("q", () if self.seed is None else rows)
        while True:
            shuffler.shuffle(shuffled)
            for start in range(0, self.examples, self.size):
                yield (shuffled or rows)[start : min(start + self.size, self.examples)]

    def read(self, rows: Sequence[int]) -> dict[str, Array]:
        return {name: source.rows(rows) for name, source in self.arrays.items()}


def count_examples(arrays: Mapping[str, ArraySource]) -> int:
    counts = {name: source.shape[0] if source.shape else 0 for name, source in arrays.items()}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        found = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
        raise InputError(f"every array needs the same number of examples on its first axis, at least one, but {found}")
    return max(counts.values())
