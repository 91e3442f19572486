"""A budget kept without a plan: results are evicted when room is needed, and recomputed when they are.

This is dynamic tensor rematerialization (Kirisame and others, 2021). The victim is the result whose loss leaves the
cheapest stretch of evicted results for each byte freed, so the survivors end up evenly spaced, as checkpoints.
"""

from __future__ import annotations

import heapq
import threading
import weakref
from collections.abc import Sequence

from holdall import _native
from holdall.budget import format_size
from holdall.eager.memory import memory_stats
from holdall.errors import BudgetError
from holdall.ops.storage import guard

RECENT_OPS = 12
SMALL_BYTES = 64  # A result no larger stays, and so holds on to nothing that it was made from.

Buffer = _native.Buffer


class _Gap:
    """Neighbouring evicted results, as a set that can be merged, with what it costs to recompute them all."""

    __slots__ = ("cost", "merged")

    def __init__(self, cost: int) -> None:
        self.cost = cost
        self.merged: _Gap | None = None

    def whole(self) -> _Gap:
        gap = self
        while gap.merged:
            gap.merged, gap = gap.merged.merged or gap.merged, gap.merged
        return gap


class _Recipe:
    """A kernel call that can be repeated. It refers to results by their cells, so that it is no user of theirs."""

    __slots__ = ("cost", "launch", "operands", "parents")

    def __init__(self, evictor: Evictor, launch: _native.Launch, cost: int, inputs: Sequence[Buffer]) -> None:
        self.launch, self.cost = launch, cost
        self.operands = [
            (x.keeper, x.offset) if isinstance(x.keeper, _Cell) and x.keeper.evictor is evictor else x for x in inputs
        ]
        self.parents = [operand[0] for operand in self.operands if isinstance(operand, tuple)]

    def inputs(self) -> list[Buffer]:
        return [each[0].memory.view(each[1], each[0]) if isinstance(each, tuple) else each for each in self.operands]


class _Cell:
    """One result. Tensors hold views of its memory, and each view holds the cell."""

    __slots__ = ("__weakref__", "children", "evictor", "gap", "locks", "memory", "output", "recipe", "serial", "used")

    def __init__(self, evictor: Evictor, memory: Buffer, recipe: _Recipe, output: int) -> None:
        self.evictor, self.memory, self.recipe, self.output = evictor, memory, recipe, output
        self.serial = self.used = evictor.clock
        self.children: list[weakref.ref[_Cell]] = []
        self.gap: _Gap | None = None
        self.locks = 0

    def restore(self) -> None:
        self.evictor.bring_back([self])

    def gaps_beside(self) -> set[_Gap]:
        neighbours = [*self.recipe.parents, *[child() for child in self.children]]
        return {cell.gap.whole() for cell in neighbours if cell and cell.gap}

    def regret(self) -> float:
        """The flops at stake for each byte that evicting it frees."""
        own = self.recipe.cost if self.memory.views else 0
        return (own + sum([gap.cost for gap in self.gaps_beside()])) / self.memory.nbytes

    def evict(self) -> bool:
        if self.locks or not self.memory.evict():
            return False
        gaps, self.gap = self.gaps_beside(), _Gap(self.recipe.cost)
        for gap in gaps:
            self.gap.cost += gap.cost
            gap.merged = self.gap
        return True

    def leave_gap(self) -> None:
        """The gap is not split again, which errs towards keeping its other neighbours."""
        if self.gap:
            self.gap.whole().cost -= self.recipe.cost
            self.gap = None


class Evictor:
    """Keeps `memory_stats().live_bytes` within a budget."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.remembers = True  # Whether new results get recipes, and so can be evicted.
        self.rewinds = False  # Whether this is the last backward pass.
        self.clock = 0
        self._closed = False
        self._rewound: int | None = None
        self._cells: weakref.WeakValueDictionary[int, _Cell] = weakref.WeakValueDictionary()
        self._queue: list[tuple[float, int]] = []  # A heap of resident cells, by their regret when last looked at.
        self._lock = threading.RLock()

    def run(self, launch: _native.Launch, cost: int, inputs: list[Buffer]) -> list[Buffer]:
        with self._lock:
            recipe = _Recipe(self, launch, cost, inputs)
            self.bring_back(recipe.parents)
            outputs = self._compute(recipe, inputs)
            if self._closed or not self.remembers:
                return outputs
            return [self._adopt(memory, recipe, output) for output, memory in enumerate(outputs)]

    def make_room(self, nbytes: int, spared: Sequence[_Cell] = ()) -> None:
        with self._lock:
            while (needed := memory_stats().live_bytes + nbytes) > self.budget:
                # What the program has just used, and still holds, it will probably use again.
                recent = 0 if self.rewinds else min(RECENT_OPS, len(self._queue) // 2)
                if not (self._evict_one(spared, recent) or self._evict_one(spared, 0)):
                    raise BudgetError(
                        f"the tape's budget is {format_size(self.budget)}, but the next op needs "
                        f"{format_size(needed)} with the live tensors that cannot be recomputed (variables, "
                        "inputs, gradients); raise the budget above that, or use a smaller batch",
                        needed,
                    )

    def bring_back(self, cells: Sequence[_Cell]) -> None:
        """Makes the cells resident together. It keeps its own stack, since a chain may be of any length."""
        with self._lock:
            stack: list[tuple[_Cell | None, Sequence[_Cell], list[_Cell]]] = [(None, cells, [])]
            try:
                while stack:
                    cell, parents, locked = stack[-1]
                    if missing := [parent for parent in parents if not parent.memory.resident]:
                        latest = max(missing, key=lambda parent: parent.serial)  # Its way may lead past the others.
                        for parent in missing:
                            parent.locks += 1
                        locked += missing
                        stack.append((latest, latest.recipe.parents, []))
                        continue
                    if cell:
                        self._refill(cell)
                    _unlock(stack.pop()[2])
            finally:
                for _, _, locked in stack:
                    _unlock(locked)

    def rewind(self, moment: int) -> None:
        """The backward pass is back at `moment`, so later results that no tensor holds are of no more use."""
        with self._lock:
            for serial in range(moment + 1, (self.clock if self._rewound is None else self._rewound) + 1):
                if (cell := self._cells.get(serial)) and not cell.memory.views:
                    cell.memory.evict()
                    cell.leave_gap()
            self._rewound = moment

    def close(self) -> None:
        """Nothing is evicted from now on, so only the results that are missing need their recipes."""
        with self._lock:
            self._closed = True
            self._queue.clear()
            for cell in list(self._cells.values()):
                if cell.memory.resident:
                    del cell.recipe

    def _evict_one(self, spared: Sequence[_Cell], recent: int) -> bool:
        queue, passed = self._queue, []
        try:
            while queue:
                _, serial = entry = heapq.heappop(queue)
                cell = self._cells.get(serial)
                if cell is None or not cell.memory.resident:
                    continue
                if cell in spared or (self.clock - cell.used < recent and cell.memory.views):
                    passed.append(entry)
                elif (entry := (cell.regret(), serial)) > (queue[0] if queue else entry):
                    heapq.heappush(queue, entry)
                elif cell.evict():
                    return True
                else:
                    passed.append(entry)
            return False
        finally:
            for entry in passed:
                heapq.heappush(queue, entry)

    def _adopt(self, memory: Buffer, recipe: _Recipe, output: int) -> Buffer:
        if memory.nbytes <= SMALL_BYTES:
            return memory
        self.clock += 1
        cell = self._cells[self.clock] = _Cell(self, memory, recipe, output)
        for parent in recipe.parents:
            parent.used = self.clock
            parent.children.append(weakref.ref(cell))
        if len(self._queue) > 2 * len(self._cells):
            self._queue = sorted(entry for entry in self._queue if entry[1] in self._cells)
        heapq.heappush(self._queue, (0, cell.serial))
        return memory.view(0, cell)

    def _compute(self, recipe: _Recipe, inputs: list[Buffer]) -> list[Buffer]:
        for buffer in inputs:
            if not buffer.resident and isinstance(buffer.keeper, _Cell):  # An earlier tape evicted it.
                buffer.keeper.restore()
        keeper = guard.get()
        if keeper and keeper is not self:
            keeper.make_room(recipe.launch.nbytes)
        elif keeper or not self._closed:
            self.make_room(recipe.launch.nbytes, recipe.parents)
        return recipe.launch.run(inputs)

    def _refill(self, cell: _Cell) -> None:
        cell.memory.refill(self._compute(cell.recipe, cell.recipe.inputs())[cell.output])
        cell.leave_gap()
        if self._closed:
            del cell.recipe
        else:
            heapq.heappush(self._queue, (0, cell.serial))


def _unlock(cells: Sequence[_Cell]) -> None:
    for cell in cells:
        cell.locks -= 1
