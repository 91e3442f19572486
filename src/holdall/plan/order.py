"""The order of tasks: what frees memory runs as soon as it can, and so does each change to a weight."""

from collections import defaultdict
from collections.abc import Sequence

from holdall.plan.problem import Block, Home, Storage, Task, inputs_of, outputs_of, replaced_by

NEGLIGIBLE_BYTES = 64


def ordered(tasks: Sequence[Task]) -> list[Block]:
    return with_early_commits([*_freeing_first([task for task in tasks if not replaced_by(task)], tasks)])


def _freeing_first(tasks: Sequence[Task], everything: Sequence[Task]) -> list[Task]:
    """The tasks in program order, but each early once it would free as much as it takes. Commits come last."""
    readers: dict[Storage, dict[Task, None]] = defaultdict(dict)
    for task in everything:
        for storage in task.reads:
            readers[storage][task] = None
    unwritten = {storage for task in tasks for storage in task.writes}
    waiting = dict.fromkeys(tasks)

    def is_free(task: Task) -> bool:
        if task.recomputed or any(each.swapped for each in task.reads):
            return False  # It is there to run late.
        freed = sum(each.size for each in set(task.reads) if each.home == Home.TEMPORARY and len(readers[each]) == 1)
        return sum(each.size for each in task.writes if each.home == Home.TEMPORARY) <= freed + NEGLIGIBLE_BYTES

    order = []
    for first in [task for task in tasks if unwritten.isdisjoint(task.reads) and is_free(task)] + list(tasks):
        stack = [first]
        while stack:
            task = stack.pop()
            if task not in waiting or not unwritten.isdisjoint(task.reads) or not (task is first or is_free(task)):
                continue
            del waiting[task]
            order.append(task)
            unwritten.difference_update(task.writes)
            for storage in task.reads:
                readers[storage].pop(task, None)
            for storage in (*task.writes, *(each for each in task.reads if len(readers[each]) == 1)):
                stack.extend(reversed(readers[storage]))
    return order + [task for task in everything if replaced_by(task)]


def with_early_commits(blocks: Sequence[Block]) -> list[Block]:
    """Moves each commit to just after what it needs: its inputs, every reader of the old weight, and every check.

    A loop that commits also does other work, so it keeps its place.
    """
    commits = {block: None for block in blocks if isinstance(block, Task) and replaced_by(block)}
    others = [block for block in blocks if block not in commits]
    ready: dict[Storage, int] = {}
    last_read: dict[Storage, int] = {}
    checked = 0
    for position, block in enumerate(others, 1):
        ready.update(dict.fromkeys(outputs_of(block), position))
        last_read.update(dict.fromkeys(inputs_of(block), position))
        if block.checks_data and not (isinstance(block, Task) and block.recomputed):
            checked = position
    after: list[list[Block]] = [[], *([block] for block in others)]
    for commit in commits:
        needs = [ready.get(each, 0) for each in commit.reads] + [last_read.get(each, 0) for each in replaced_by(commit)]
        after[max(checked, *needs)].append(commit)
    return [block for group in after for block in group]
