"""`Operator`: one line of a program. It knows its variables by name only."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from holdall.base.errors import InputError

if TYPE_CHECKING:
    from holdall.fluid.framework import Block

Role: TypeAlias = Literal["initialize", "forward", "backward", "optimize"]
EMPTY = "@EMPTY@"  # Holds the place of a gradient that is absent or not wanted.
FORWARD_OP = "forward_op"  # The attribute by which a backward op gives the `serial` of the op that it goes back to.
RECOMPUTED = "recomputed"  # The attribute of a forward op that is to run again for the backward pass.


@dataclass(eq=False, repr=False)
class Operator:
    """One op of a program, with variables' names in each slot. `serial` identifies it, also in clones."""

    block: Block
    type: str
    inputs: dict[str, list[str]]
    outputs: dict[str, list[str]]
    attrs: dict[str, Any]
    role: Role
    serial: int

    def input(self, name: str) -> list[str]:
        """The variables' names in this input slot."""
        return list(self.inputs.get(name, ()))

    def output(self, name: str) -> list[str]:
        """The variables' names in this output slot."""
        return list(self.outputs.get(name, ()))

    @property
    def input_names(self) -> list[str]:
        """The input slots, such as `X`."""
        return list(self.inputs)

    @property
    def output_names(self) -> list[str]:
        """The output slots, such as `Out`."""
        return list(self.outputs)

    @property
    def input_arg_names(self) -> list[str]:
        """The names of the variables that it reads, slot by slot."""
        return [name for names in self.inputs.values() for name in names]

    @property
    def output_arg_names(self) -> list[str]:
        """The names of the variables that it writes, slot by slot."""
        return [name for names in self.outputs.values() for name in names]

    @property
    def attr_names(self) -> list[str]:
        """The names that `attr` takes."""
        return list(self.attrs)

    def has_attr(self, name: str) -> bool:
        """Whether `attr` takes this name."""
        return name in self.attrs

    def attr(self, name: str) -> Any:
        """An attribute's value."""
        if name not in self.attrs:
            raise InputError(f"{self.type} has no attribute {name!r}, only {self.attr_names}")
        return self.attrs[name]

    def all_attrs(self) -> dict[str, Any]:
        """The attributes, in a new dictionary."""
        return dict(self.attrs)

    def _set_attr(self, name: str, value: Any) -> None:
        self.attrs[name] = value
        self.block.program._edited()

    def __repr__(self) -> str:
        slots = [f"{slot}=[{', '.join(names)}]" for slot, names in self.inputs.items()]
        attrs = [f"{name}={' '.join(str(value).split())}" for name, value in self.attrs.items()]
        return f"{', '.join(self.output_arg_names)} = {self.type}({', '.join(slots + attrs)})"


def needed_for(ops: Sequence[Operator], targets: Iterable[str], given: Collection[str]) -> list[Operator]:
    """The ops that lead to the targets from the `given` variables."""
    wanted, serials, kept = set(targets) - set(given), set(), []
    for op in reversed(ops):
        if op.serial in serials or not wanted.isdisjoint(op.output_arg_names):
            kept.append(op)
            serials.add(op.attrs.get(FORWARD_OP))
            wanted.difference_update(op.output_arg_names)
            wanted.update(name for name in op.input_arg_names if name != EMPTY and name not in given)
    return kept[::-1]
