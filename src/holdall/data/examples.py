"""What every kind of data offers: numbered examples that stay on disk until a batch asks for them."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from holdall.base.errors import InputError
from holdall.data.order import Permutation, RowList
from holdall.data.strata import Strata
from holdall.description.signature import LABELS
from holdall.ir.types import Array, TensorType

if TYPE_CHECKING:
    from holdall.api.model import Model
    from holdall.data.label_sets import LabelSets
    from holdall.data.labels import Labels
    from holdall.data.tables.table import Table
    from holdall.data.tags.classes import Tags

BatchType: TypeAlias = dict[str, TensorType]
DEFAULT_BATCH_SIZE = 8


class Origin(NamedTuple):
    """Where an example comes from, such as a line and its number, and a few words to know it by."""

    kind: str
    place: int | str
    caption: str
    tokens: Sequence[str | None] = ()  # For a model that tags them. None is one that is no part of the text.
    # For a window of a text: where each word's first token is among the text's, and the word's two ends in the caption.
    words: Sequence[tuple[int, int, int]] | None = None
    goes_on: bool = False  # The next example is of the same text, and the last of them has the caption.


class Examples(ABC):
    """Numbered examples, which stay on disk until a batch asks for them."""

    count: int
    # The one that was asked for, or that the data implies. None for examples that are only to be run.
    loss: str | None = None
    # What each label's number stands for, where the data has names. A regression's one output has its column's name.
    class_names: tuple[str, ...] | None = None
    # Whether those are other classes than the model's, so that it needs a new head.
    has_new_classes = False
    # The columns of a table that the texts and the labels come from.
    text_columns: Sequence[str] = ()
    label_columns: Sequence[str] = ()
    # That table, if they are only run or evaluated, so that results can keep its other columns.
    table: Table | None = None
    # The token that fills a short text up.
    pad_token: int | None = None
    # The most that `read` holds while it works, beside the batch that it gives.
    reading_bytes = 0
    # What it holds on top of that for each row of the batch, where rows are lists of tokens first.
    row_bytes = 0
    # Whether they are run one at a time, each at its own length, of which `types` gives only the longest.
    is_unpadded = False
    # Whether a batch is to hold examples of one padded length, which `sizes` tells.
    is_grouped = False
    # Whether `augmented` differs from `read`.
    can_augment = False
    # The folder for any further temporary files.
    scratch_dir: str | None = None
    # How many make a batch, unless the user says.
    usual_batch_size = DEFAULT_BATCH_SIZE
    # What the user should be told about how the data was understood.
    notes: Sequence[str] = ()
    # For a held-out share, the classes that it has no example of.
    absent_classes: Sequence[str] = ()

    @abstractmethod
    def types(self, size: int) -> list[BatchType]:
        """Every type that `read` can give for so many rows, the largest first."""

    @abstractmethod
    def read(self, rows: Sequence[int]) -> dict[str, Array]:
        """Reads some rows as new arrays: the model's inputs, and the labels if there are any."""

    def augmented(self, rows: Sequence[int], seed: str) -> dict[str, Array]:
        """Reads some rows to train on, each changed at random in a way that only the seed and the row decide."""
        return self.read(rows)

    @abstractmethod
    def fingerprint(self) -> str:
        """A checksum of the content and of how it is encoded, but not of the file's name or date."""

    def labels(self, rows: Sequence[int]) -> Array:
        """The labels of some rows, one after another in a flat array."""
        return np.concatenate([self.read([row])[LABELS].reshape(-1) for row in rows])

    def unchecked(self, name: str, rows: Sequence[int]) -> tuple[Sequence[int], Array] | None:
        """Integers that come straight from the file, so that they may be out of range, and their rows in it."""
        return None

    def sizes(self, rows: Sequence[int]) -> list[tuple[int, int]]:
        """For each row, the length that it is padded to, and how many terms of the loss it has."""
        return [(1, 1)] * len(rows)

    @property
    def whole_count(self) -> int:
        """How many there are if all the windows of a text count as one."""
        return self.count

    def origin(self, row: int) -> Origin:
        """Where an example is in the data."""
        return Origin("row", row, "")

    def recorded_in(self, model: Model) -> Model:
        """A model that is to be tuned on these, with what its users need to make the same inputs."""
        return model

    def _adopt(self, labels: Labels | LabelSets | Tags) -> None:
        """Takes the loss and the classes from the labels, once those have all been seen."""
        labels.settle()
        self.loss, self.class_names, self.has_new_classes = labels.loss, labels.names, labels.are_new
        self.notes = [*self.notes, *labels.notes()]

    def split(self, share: float, *, by_class: bool = True) -> tuple[Examples, Examples]:
        """Parts the examples into those to train on and a `share` to hold out, at random but always alike.

        Args:
            by_class: Whether that is the share of each class, where the examples have classes.
        """
        if self.count < 2 or not 0 < share < 1:
            raise InputError(f"cannot hold out {share:g} of {self.count} example(s); both parts need at least one")
        held = min(max(round(self.count * share), 1), self.count - 1)
        if not by_class or (strata := self._strata()) is None:
            kept, held_out = (_Shuffled(self.count, places) for places in (range(held, self.count), range(held)))
            return Part(self, kept), Part(self, held_out)
        kept_rows, held_rows, absent = strata.parted(held)
        return Part(self, kept_rows), Part(self, held_rows, absent)

    def _strata(self) -> Strata | None:
        return Strata.of(self)


class _Shuffled:
    """The rows at some places of a shuffled order."""

    def __init__(self, count: int, places: range) -> None:
        self._order, self.identity = Permutation(count, "held out"), places

    def __len__(self) -> int:
        return len(self.identity)

    def take(self, places: Sequence[int]) -> Sequence[int]:
        return self._order.take(places, self.identity.start)


class Part(Examples):
    """Some rows of other examples."""

    def __init__(self, whole: Examples, rows: _Shuffled | RowList, absent_classes: Sequence[str] = ()) -> None:
        self._whole, self._chosen, self.absent_classes = whole, rows, absent_classes
        self.count, self.loss, self.reading_bytes = len(rows), whole.loss, whole.reading_bytes
        self.row_bytes, self.usual_batch_size = whole.row_bytes, whole.usual_batch_size
        self.class_names, self.has_new_classes = whole.class_names, whole.has_new_classes
        self.pad_token, self.text_columns = whole.pad_token, whole.text_columns
        self.is_grouped, self.can_augment, self.scratch_dir = whole.is_grouped, whole.can_augment, whole.scratch_dir

    def _rows(self, rows: Sequence[int]) -> Sequence[int]:
        return self._chosen.take(rows)

    def types(self, size: int) -> list[BatchType]:
        return self._whole.types(size)

    def read(self, rows: Sequence[int]) -> dict[str, Array]:
        return self._whole.read(self._rows(rows))

    def augmented(self, rows: Sequence[int], seed: str) -> dict[str, Array]:
        return self._whole.augmented(self._rows(rows), seed)

    def labels(self, rows: Sequence[int]) -> Array:
        return self._whole.labels(self._rows(rows))

    def unchecked(self, name: str, rows: Sequence[int]) -> tuple[Sequence[int], Array] | None:
        return self._whole.unchecked(name, self._rows(rows))

    def sizes(self, rows: Sequence[int]) -> list[tuple[int, int]]:
        return self._whole.sizes(self._rows(rows))

    def origin(self, row: int) -> Origin:
        return self._whole.origin(*self._rows([row]))

    def recorded_in(self, model: Model) -> Model:
        return self._whole.recorded_in(model)

    def fingerprint(self) -> str:
        return digest(self._whole.fingerprint(), self._chosen.identity)


def digest(*facts: object) -> str:
    """A short checksum of some facts. That is enough to notice an accident, and hashlib would take 3 MiB."""
    return f"{zlib.crc32(ascii(facts).encode()):08x}"
