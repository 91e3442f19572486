"""What a network is told before it is loaded."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from holdall.lite.tensor import Layout


class LiteTensorPhase(IntEnum):
    """Where a tensor's name is looked up: among the inputs, the outputs, or both."""

    LITE_IO = 0
    LITE_INPUT = 1
    LITE_OUTPUT = 2


class LiteIOType(IntEnum):
    """Whether an output gets its values, or only its layout."""

    LITE_IO_VALUE = 0
    LITE_IO_SHAPE = 1


@dataclass(slots=True)
class Options:
    """A network's switches, none of which changes a bit of an output. Setting any other raises AttributeError.

    Attributes:
        const_shape: The first shapes that can be planned are the only ones that the network takes.
        fake_next_exec: The first `forward` plans and sets the outputs' layouts, but computes nothing.
        force_dynamic_alloc: The arena is freed after each run.
        force_output_dynamic_alloc: Each run writes to new memory, so views of earlier outputs keep their numbers.
        force_output_use_user_specified_memory: A run is refused unless each output shares an array that fits it.
        graph_opt_level: 0 gives the plain plan, with a buffer for each value.
    """

    const_shape: bool = False
    fake_next_exec: bool = False
    force_dynamic_alloc: bool = False
    force_output_dynamic_alloc: bool = False
    force_output_use_user_specified_memory: bool = False
    graph_opt_level: int = 2


@dataclass(slots=True)
class Config:
    """A network's options and memory budget.

    `budget`, `spill` and `spill_dir` are those of `holdall.compile`. With no budget, it takes `$HOLDALL_BUDGET`.
    """

    options: Options = field(default_factory=Options)
    budget: int | str | None = None
    spill: bool = True
    spill_dir: str | os.PathLike[str] | None = None


@dataclass(slots=True)
class IO:
    """An input, which starts with `config_layout`; or an output, which as LITE_IO_SHAPE gets a layout and no values."""

    name: str
    io_type: LiteIOType = field(default=LiteIOType.LITE_IO_VALUE, kw_only=True)
    config_layout: Layout = field(default_factory=Layout, kw_only=True)


@dataclass(slots=True)
class NetworkIO:
    """The inputs and outputs that a network is configured with. Any others are added when it is loaded."""

    inputs: list[IO] = field(default_factory=list)
    outputs: list[IO] = field(default_factory=list)

    def add_input(self, io: IO | str, **fields: Any) -> None:
        """Adds an input, given as an `IO`, or as a name and the other fields of one."""
        self.inputs.append(io if isinstance(io, IO) else IO(io, **fields))

    def add_output(self, io: IO | str, **fields: Any) -> None:
        """Adds an output, given as an `IO`, or as a name and the other fields of one."""
        self.outputs.append(io if isinstance(io, IO) else IO(io, **fields))
