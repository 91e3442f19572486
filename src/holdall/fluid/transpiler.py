"""`memory_optimize`: moves a program from the plain plan to plans that are made for each fetch list."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from holdall.base.errors import InputError
from holdall.base.units import format_size
from holdall.compiler.summary import Origin
from holdall.fluid.framework import Block, MemorySettings, Program, checked_program
from holdall.fluid.operator import EMPTY
from holdall.fluid.steps import Step, bound_types
from holdall.fluid.variable import listed, name_of
from holdall.ir.sizes import TYPICAL_SIZE
from holdall.ir.types import show_shape
from holdall.runtime import Options

__all__ = ["memory_optimize", "release_memory"]


def memory_optimize(
    input_program: Program,
    skip_opt_set: Any = None,
    print_log: bool = False,
    level: int = 0,
    skip_grads: bool = False,
    *,
    budget: int | str | None = None,
) -> None:
    """Lets the program's values share memory. No op or name changes, so any variable can still be fetched.

    Args:
        skip_opt_set: Variables, or their names, whose buffers are never shared.
        print_log: Prints each reuse and the peak, for a batch of 1 with the final results fetched.
        level: At 0, a value takes the place only of one with its element type and shape; at 1, of any that is dead.
        skip_grads: Also skips the gradients that optimizer ops read.
        budget: As for `holdall.compile`. It brings in tiling, recomputing and spilling, and overrides `level`.
    """
    if level not in (0, 1):
        raise InputError(f"level is 0 or 1, but got {level!r}")
    program = checked_program(input_program)
    block, skipped = program.global_block(), set(map(name_of, listed(skip_opt_set)))
    if skip_grads:
        grads = {name for op in block.ops if op.role == "backward" for name in op.output_arg_names}
        skipped.update(
            name for op in block.ops if op.role == "optimize" for name in op.input_arg_names if name in grads
        )
    options = Options(budget)  # What `auto` comes to is found where and when the program runs.
    memory = MemorySettings(sorted(skipped), "auto" if options.is_auto else options.budget_bytes(), int(level))
    if print_log:
        print("\n".join(_log_lines(block, memory)))
    program._memory = memory
    program._edited()


def release_memory(input_program: Program, skip_opt_set: Any = None) -> None:
    """Frees each value after its last reader. Every plan of `memory_optimize` does, and its settings are kept."""
    before = checked_program(input_program)._memory or MemorySettings()
    memory_optimize(input_program, [*before.skipped, *listed(skip_opt_set)], level=before.level, budget=before.budget)


def _batch_of_one(block: Block) -> dict[str, tuple[int, ...]]:
    """A shape for each variable that has to be fed."""
    shapes, written = {}, {EMPTY}
    for op in block.ops:
        for variable in [block.var(name) for name in op.input_arg_names if name not in written]:
            if not variable.persistable:
                sizes = (n if n >= 0 else TYPICAL_SIZE if axis else 1 for axis, n in enumerate(variable._shape))
                shapes[variable.name] = tuple(sizes)
        written.update(op.output_arg_names)
    return shapes


def _final_results(block: Block) -> list[str]:
    """What no forward op reads, less the by-products, such as batch statistics, that follow an op's first slot."""
    forward = [op for op in block.ops if op.role == "forward"]
    read = {name for op in forward for name in op.input_arg_names}
    made = (name for op in forward for name in next(iter(op.outputs.values()), ()))
    return [name for name in dict.fromkeys(made) if name not in read and not block.var(name).persistable]


def _reuses(origin: Origin) -> Iterator[tuple[str, str]]:
    """Each value that takes memory from an earlier one, in place or once that is dead, and that one."""
    sized, writes = origin.sized, origin.sized.outline.writes(origin.compiler.lowered)
    written = [[slot.name for _, slot in writes[row]] for row in sized.arena_rows.tolist() if sized.rows[row, 2]]
    earlier: list[tuple[int, int, str]] = []
    for buffer, values in sorted(zip(sized.buffers(), written, strict=True), key=lambda pair: pair[0].lower):
        start, end = buffer.offset, buffer.offset + buffer.size
        overlapped = [name for low, high, name in earlier if low < end and start < high]
        yield from ((new, old) for old, new in pairwise(overlapped[-1:] + values))
        earlier += [(start, end, name) for name in values[-1:]]


def _log_lines(block: Block, memory: MemorySettings) -> Iterator[str]:
    shapes, fetches = _batch_of_one(block), _final_results(block)
    step = Step(block, block.ops, bound_types(block, shapes), fetches, memory)
    plan, owners = step.session.plan(shapes), step.owners()
    names = {value.name: name for value, name in owners.items()}
    sizes = {value.name: f", shape {show_shape(value.type.shape)}" for value in owners}
    yield f"memory_optimize, for a batch of 1 with {', '.join(fetches) or 'nothing'} fetched:"
    for value, before in _reuses(plan.origin):
        yield f"  {names.get(value, value)} takes the place of {names.get(before, before)}{sizes.get(value, '')}"
    held = {*names.values(), *fetches, *memory.skipped}
    for op in block.ops:
        for name in next(iter(op.outputs.values()), ()) if op.role == "forward" else ():
            if name not in held and not block.var(name).persistable:
                shape = show_shape(n if axis else abs(n) for axis, n in enumerate(block.var(name)._shape))
                yield f"  {name} needs no buffer of its own, shape {shape}"
    yield f"peak before: {format_size(plan.plain_bytes)} ({plan.plain_bytes} bytes)"
    yield f"peak after: {format_size(plan.peak_bytes)} ({plan.peak_bytes} bytes)"
