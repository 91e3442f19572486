"""Gaps between the rows of wide temporaries, for a plan with memory to spare.

Rows that lie a multiple of a page apart crowd into a few sets of the caches, and a product must first copy them. A gap
of one cache line ends that. No loop can cut such a value into columns, so a plan that is searched for has no gaps.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping

from holdall.compiler.lowering import Lowered, Signature, Slot
from holdall.ir.layout import Layout
from holdall.ir.sizes import is_multiple
from holdall.plan.problem import Home

PAGE_BYTES = 4096
GAP_BYTES = 64
# These read and write rows that lie any distance apart.
STRIDED_KERNELS = frozenset({"matmul", "map", "reduce", "normalize", "attention", "attention_grad"})


def with_gaps(lowered: Lowered) -> Lowered | None:
    """Slots and calls keep their numbers, and what could be done in place still can. None if no slot gets gaps."""
    rows = _row_bytes(lowered)
    if not rows:
        return None
    slots, signatures, calls = [*lowered.slots], [*lowered.signatures], [*lowered.calls]
    for slot, row in rows.items():
        slots[slot.index] = dataclasses.replace(slot, nbytes=slot.nbytes // row * (row + GAP_BYTES))

    @functools.cache
    def spread_signature(number: int, *operand_rows: int) -> int:
        pairs = zip(signatures[number].layouts, operand_rows, strict=True)
        layouts = tuple(_spread(layout, row) if row else layout for layout, row in pairs)
        signatures.append(signatures[number]._replace(layouts=layouts))
        return len(signatures) - 1

    for index, call in enumerate(calls):
        if not rows.keys().isdisjoint(call.slots):
            number = spread_signature(call.signature, *(rows.get(slot, 0) for slot in call.slots))
            calls[index] = call._replace(signature=number, slots=tuple(slots[slot.index] for slot in call.slots))
    return dataclasses.replace(lowered, slots=slots, signatures=signatures, calls=calls)


def _row_bytes(lowered: Lowered) -> dict[Slot, int]:
    """The slots that get gaps, and how far apart. Those that may share memory get the same, or none of them does."""
    crowded = [[*_crowded_rows(signature)] for signature in lowered.signatures]
    wanted = {call.slots[operand]: row for call in lowered.calls for operand, row in crowded[call.signature]}
    wanted = {slot: row for slot, row in wanted.items() if slot.home == Home.TEMPORARY}
    if not wanted:
        return {}
    uses: dict[Slot, list[tuple[int, int]]] = defaultdict(list)
    partners: dict[Slot, list[Slot]] = defaultdict(list)
    for call in lowered.calls:
        signature = lowered.signatures[call.signature]
        for operand, slot in enumerate(call.slots):
            uses[slot].append((call.signature, operand))
        for write, read in signature.overwrites:
            new, old = call.slots[signature.input_count + write], call.slots[read]
            partners[new].append(old)
            partners[old].append(new)

    @functools.cache
    def use_allows(number: int, operand: int, row: int) -> bool:
        signature = lowered.signatures[number]
        return signature.kernel in STRIDED_KERNELS and _keeps_to_rows(signature.layouts[operand], row)

    def allows(slot: Slot, row: int) -> bool:
        is_rows = slot.home == Home.TEMPORARY and is_multiple(slot.nbytes, row)
        return is_rows and all(use_allows(*use, row) for use in uses[slot])

    rows: dict[Slot, int] = {}
    while wanted:
        first, row = wanted.popitem()
        group = _connected(first, partners)
        for slot in group:
            wanted.pop(slot, None)
        if all(allows(slot, row) for slot in group):
            rows.update(dict.fromkeys(group, row))
    return rows


def _connected(first: Slot, partners: Mapping[Slot, list[Slot]]) -> set[Slot]:
    found, waiting = set(), [first]
    while waiting:
        if (slot := waiting.pop()) not in found:
            found.add(slot)
            waiting += partners[slot]
    return found


def _crowded_rows(signature: Signature) -> Iterator[tuple[int, int]]:
    """The operands of a product whose rows lie whole pages apart, each with that many bytes."""
    if signature.kernel == "matmul":
        batch_axes = min(layout.rank for layout in signature.layouts) - 2
        for operand, layout in enumerate(signature.layouts):
            for stride in layout.strides[batch_axes:]:
                if isinstance(stride, int) and stride > 0 and stride * layout.dtype.itemsize % PAGE_BYTES == 0:
                    yield operand, stride * layout.dtype.itemsize


def _keeps_to_rows(layout: Layout, row_bytes: int) -> bool:
    """Whether each axis moves by whole rows or stays within one, at any sizes."""
    row = row_bytes // layout.dtype.itemsize
    if not isinstance(layout.offset, int):
        return False
    last = layout.offset % row
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        if not is_multiple(stride, row):
            if not (isinstance(size, int) and isinstance(stride, int) and stride > 0):
                return False
            last += (size - 1) * stride
    return last < row


def _spread(layout: Layout, row_bytes: int) -> Layout:
    row, gap = row_bytes // layout.dtype.itemsize, GAP_BYTES // layout.dtype.itemsize
    strides = tuple(step + step // row * gap if is_multiple(step, row) else step for step in layout.strides)
    return layout._replace(strides=strides, offset=layout.offset + layout.offset // row * gap)
