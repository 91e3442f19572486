"""What lowering makes of a graph: storages, the places of values in them, and kernel calls."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from holdall.ir import sizes
from holdall.ir.blocks import BLOCKS
from holdall.ir.encodings import HALF_BITS, decoded_type
from holdall.ir.layout import Layout
from holdall.ir.panels import Panels
from holdall.ir.sizes import Dim
from holdall.ir.stacks import Band
from holdall.ir.types import FLOAT32, Array, ValueType
from holdall.plan.problem import Home


@dataclass(eq=False, slots=True)
class Slot:
    """A storage of symbolic size. One that is not a temporary has the `name` by which the caller knows it."""

    index: int
    name: str
    type: ValueType
    nbytes: Dim
    home: Home
    replaces: Slot | None = None
    constant: Array | None = None
    swapped: bool = False
    panels: Panels | None = None  # Its views are still those of a plain matrix, until a call reads one.
    is_on_demand: bool = False  # It stays in its file, and each call reads what the data chooses.
    # Only for a stack of experts that is read so, whose type is then bytes: the bands of an expert's matrix.
    bands: tuple[Band, ...] = ()


class Signature(NamedTuple):
    """All of a call but its storages. The layers of a model repeat a few of these."""

    kernel: str
    attrs: tuple[Dim, ...]
    layouts: tuple[Layout, ...]
    labels: tuple[tuple[int, ...], ...]
    input_count: int
    period: Dim
    flops: Dim
    overwrites: tuple[tuple[int, int], ...]
    checks_data: bool
    repeatable: bool


class Call(NamedTuple):
    """One kernel call: the number of its signature, and the slots that it reads and then those that it writes."""

    name: str
    signature: int
    slots: tuple[Slot, ...]
    is_recomputed: bool


class Located(NamedTuple):
    """Where a value is. With an `encoding`, it is float32 and its slot holds that encoding's bits."""

    slot: Slot
    layout: Layout
    encoding: str | None = None

    @property
    def stored(self) -> Located:
        """A value of halves, or with no encoding, as its slot holds it."""
        return Located(self.slot, self.layout._replace(dtype=HALF_BITS)) if self.encoding else self

    @property
    def is_whole(self) -> bool:
        """Whether the value is its slot's own, in row-major order."""
        return self.layout == Layout.dense(self.slot.type)

    def decoded(self, encoding: str) -> Located:
        """The float32 value that these bits encode, or the blocks that fill this slot."""
        if encoding in BLOCKS:
            return Located(self.slot, Layout.dense(decoded_type(self.layout.type, encoding)), encoding)
        return Located(self.slot, self.layout._replace(dtype=FLOAT32), encoding)


@dataclass(eq=False, slots=True)
class Lowered:
    """A graph as kernel calls on slots, in an order that can run and with symbolic sizes."""

    inputs: dict[str, ValueType]
    outputs: dict[str, ValueType]
    assumptions: dict[sizes.Assumption, None]
    slots: list[Slot] = field(default_factory=list)
    signatures: list[Signature] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
