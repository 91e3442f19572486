"""What the ops that own sub-blocks mean: a branch or a loop of Holdall's, around those blocks' ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from holdall import ops
from holdall.base.errors import InputError
from holdall.control.branches import branched
from holdall.control.loops import looped
from holdall.control.tracing import Inner
from holdall.fluid.operator import Operator
from holdall.ops.tensor import Tensor

if TYPE_CHECKING:
    from holdall.fluid.framework import Block

OWNERS = ("cond", "while")
Applier: TypeAlias = Callable[[Operator, Sequence[Tensor]], list[Tensor]]


def controlled(op: Operator, inputs: Sequence[Tensor], applied: Applier) -> list[Tensor]:
    """The outputs of a branch or loop op. `applied` gives those of each op inside."""
    outside, written = dict(zip(op.input_arg_names, inputs, strict=True)), op.output("Written")
    blocks, (condition,) = [*map(op.block.program.block, op.attr("sub_blocks"))], op.input("Cond")
    if any(block.parent_idx != op.block.idx or block.idx <= op.block.idx for block in blocks):
        raise InputError(f"{op.type} names a block that is not one of its own")

    def branch(block: Block, results: Sequence[str], inner: Inner, _: list[Tensor]) -> list[Tensor]:
        return _run(block, outside, [*results, *written], applied)

    def body(inner: Inner, carried: list[Tensor]) -> list[Tensor]:
        return _run(blocks[0], outside | dict(zip(written, carried, strict=True)), [condition, *written], applied)

    if op.type == "while":
        return looped(outside[condition], body, [outside[name] for name in written])
    return branched(
        outside[condition], [partial(branch, *each) for each in zip(blocks, op.attr("results"), strict=True)]
    )


def _run(block: Block, given: Mapping[str, Tensor], wanted: Sequence[str], applied: Applier) -> list[Tensor]:
    values = dict(given)

    def read(name: str) -> Tensor:
        if name not in values:
            raise InputError(f"variable {name!r} has no value in block {block.idx}: no op writes it first")
        is_stopped = name in block.vars and block.vars[name].stop_gradient
        return ops.stop_gradient(values[name]) if is_stopped else values[name]

    for op in block.ops:
        values.update(zip(op.output_arg_names, applied(op, [*map(read, op.input_arg_names)]), strict=True))
    return [*map(read, wanted)]
