"""Verified plans for a problem, as steps that say when each tensor is let go."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from holdall import _native
from holdall.compiler.binding import DTYPE_NUMBERS
from holdall.compiler.encoding import step_words
from holdall.ir.types import Array
from holdall.plan.problem import Storage, Task
from holdall.plan.schedule import CallStep, Place, Schedule, Step, TransferStep
from holdall.plan.scheduler import Solution
from holdall.plan.search import Search
from holdall.plan.unbudgeted import unbudgeted
from holdall.torch.backend.costs import HOST_LINK
from holdall.torch.backend.problem import Problem

CACHED_SEARCHES = 8
FOREIGN_KERNEL = UNLABELLED = -1


class Action(NamedTuple):
    step: Step
    frees: list[int]  # The buffers that no later step uses.


class RegionPlan:
    """A region's verified steps. PyTorch's allocator places the tensors, and the packed arena bounds their bytes."""

    def __init__(self, problem: Problem, found: Solution) -> None:
        self.problem, self.buffers, steps = problem, found.schedule.buffers, found.schedule.steps
        self.peak_bytes, self.seconds = found.peak_bytes + problem.state_bytes, found.residency.seconds
        own = {each.owner: each.index for each in found.schedule.at(Place.MEMORY)}
        self.given = {node: own[problem.storages[node]] for node in problem.given if node in problem.storages}
        tangents = set(problem.sized.tangents)
        _verify(problem.tasks, found.schedule, [index for node, index in self.given.items() if node not in tangents])

        actions = [Action(step, []) for step in steps]
        for buffer, position in {each: at for at, step in enumerate(steps) for each in _used(step)}.items():
            actions[position].frees.append(buffer)
        is_handover = (isinstance(step, CallStep) and not problem.calls[step.task.call].node for step in steps)
        pause = list(is_handover).index(True) + 1
        self.forward, self.backward = actions[:pause], actions[pause:]
        self.read_backward = {each for step in steps[pause:] for each in _used(step)}
        # What is held between the passes, besides the outputs. A buffer's times count calls.
        calls = sum(isinstance(step, CallStep) for step in steps[:pause])
        waiting = (each.size for each in found.schedule.at(Place.ARENA) if each.lower <= calls <= each.upper)
        self.waiting_bytes = sum(waiting) + problem.state_bytes


def _used(step: Step) -> list[int]:
    return step.buffers[:-1] if isinstance(step, CallStep) else list(step) if isinstance(step, TransferStep) else []


class Planner:
    """Finds the fastest plan of a problem within so many bytes, and remembers the last few."""

    def __init__(self, problem: Problem, swaps: bool) -> None:
        self.problem = problem
        self._link, self._swaps = problem.device.link or HOST_LINK, swaps and problem.device.link is not None
        self.fastest = RegionPlan(problem, unbudgeted(problem.tasks, self._link, optimize=True, effort=0))
        self._searched = functools.lru_cache(CACHED_SEARCHES)(self._searched_within)

    @functools.cached_property
    def _search(self) -> Search:
        return Search(self.problem.tasks, None, self._link, self._swaps)

    @functools.cached_property
    def smallest(self) -> RegionPlan:
        return min(self.fastest, RegionPlan(self.problem, self._search.smallest()), key=lambda plan: plan.peak_bytes)

    def within(self, room: int) -> RegionPlan | None:
        return self.fastest if self.fastest.peak_bytes <= room else self._searched(room)

    def _searched_within(self, room: int) -> RegionPlan | None:
        if found := self._search.fastest(room - self.problem.state_bytes):
            return RegionPlan(self.problem, found)
        return self.smallest if self.smallest.peak_bytes <= room else None


def _verify(tasks: list[Task], schedule: Schedule, given: list[int]) -> None:
    """Verifies a schedule, with host memory as its spill file and each of the caller's storages as its own space."""
    spaces = [(schedule.arena_bytes, False, True, False), (schedule.spill_bytes, True, True, False)]
    rows = []
    for buffer in schedule.buffers:
        if buffer.place == Place.MEMORY:
            spaces.append((buffer.size, False, buffer.index not in given, False))
        space = {Place.ARENA: 0, Place.SPILL: 1}.get(buffer.place, len(spaces) - 1)
        rows.append((space, buffer.offset, buffer.size))
    owners = ((index, schedule.buffers[index].owner) for index in given)
    before = [word for index, owner in owners if isinstance(owner, Storage) for word in (index, owner.value)]
    # No result has a place at the end: the last task reads them all.
    plan = [len(given), *before, 0, *step_words(schedule.steps)]
    calls = [word for task in tasks for word in _call_words(task)]
    _native.Program(_words(calls), _words(plan), _words(rows), _words(spaces), 1)


def _words(numbers: object) -> Array:
    return np.array(numbers, np.int64)


def _call_words(task: Task) -> Iterator[int]:
    """Encodes a task for `read_reference` in native/runtime/program.cpp. Each operand is a whole storage, as bytes."""
    yield from (FOREIGN_KERNEL, 0, False, 0, len(task.overwrites))
    for write, read in task.overwrites:
        yield from (len(task.reads) + write, read)
    yield from (len(task.reads), len(task.writes))
    for storage in task.reads + task.writes:
        yield from (storage.value, 0, DTYPE_NUMBERS[np.dtype(np.uint8)], 1, storage.size, 1, UNLABELLED)
