"""Which storages take over the memory of another, because a task writes them in place."""

from collections.abc import Sequence

from holdall.plan.problem import Block, Home, Loop, Storage, Task, outputs_of


class Roots(dict[Storage, Storage]):
    """Maps each storage to its root: the first of those that use its memory one after the other."""

    def __missing__(self, storage: Storage) -> Storage:
        return storage


def weight_roots(blocks: Sequence[Block]) -> Roots:
    """The roots that every plan has: a weight's new value takes the old one's place."""
    return Roots({each: each.replaces for block in blocks for each in outputs_of(block) if each.replaces})


def in_place_roots(blocks: Sequence[Block]) -> Roots:
    last_reader: dict[Storage, Block] = {}
    owner: dict[Storage, Loop] = {}  # The loop that a tile belongs to.
    nested: list[tuple[Task, tuple[Loop, ...]]] = []

    def walk(body: Sequence[Block], loops: tuple[Loop, ...]) -> None:
        for block in body:
            if isinstance(block, Task):
                last_reader.update(dict.fromkeys(block.reads, block))
                nested.append((block, loops))
                continue
            walk(block.body, (*loops, block))
            whole = {*block.reads, *block.writes}
            for each in (storage for inner in block.body for storage in inner.reads + inner.writes):
                if each not in whole:
                    owner.setdefault(each, block)
            for stream in block.streams:
                last_reader[stream.tile if stream.stores else stream.whole] = block

    walk(blocks, ())
    roots = weight_roots(blocks)
    for task, loops in nested:
        taken = set()
        for write, read in task.overwrites:
            new, old = task.writes[write], task.reads[read]
            if new in roots or old in taken or last_reader[old] is not task or owner.get(new) is not owner.get(old):
                continue
            if any(cuts[len(task.reads) + write].axis < 0 for cuts in task.cuts):
                continue  # It is a sum over a loop's iterations, each of which is given the old value too.
            passing = loops[loops.index(owner[old]) + 1 :] if old in owner else loops
            if new.home == old.home == Home.TEMPORARY and all(old in loop.steady for loop in passing):
                roots[new] = roots[old]
                taken.add(old)
    return roots
