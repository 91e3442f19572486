"""A budget kept without a plan: results are evicted when room is needed, and recomputed when they are.

This is dynamic tensor rematerialization (Kirisame and others, 2021). The victim is the result whose loss leaves the
cheapest chain of evicted results for each byte freed, so the survivors end up evenly spaced, as checkpoints.
"""

from __future__ import annotations

import heapq
import operator
import threading
import weakref
from collections.abc import Sequence

from holdall import _native
from holdall.base.errors import BudgetError
from holdall.base.units import format_size
from holdall.ops.storage import guard

RECENT_OPS = 12
SWEEP_CELLS = 1024  # So many may die before their traces are cleared away.
SMALL_BYTES = 64  # A result no larger stays, and so holds on to nothing that it was made from.

Buffer = _native.Buffer
_serial = operator.attrgetter("serial")


class _Chain:
    """Neighbouring evicted results, as a union-find set, with what it costs to recompute them all."""

    __slots__ = ("cost", "merged")

    def __init__(self, cost: int) -> None:
        self.cost = cost
        self.merged: _Chain | None = None

    def whole(self) -> _Chain:
        chain = self
        while chain.merged:
            chain.merged, chain = chain.merged.merged or chain.merged, chain.merged
        return chain


class _Recipe:
    """A kernel call that can be repeated. It refers to results by their cells, so that it is no user of theirs."""

    __slots__ = ("cost", "launch", "operands", "parents")

    def __init__(self, evictor: Evictor, launch: _native.Launch, cost: int, inputs: Sequence[Buffer]) -> None:
        self.launch, self.cost = launch, cost
        self.operands: list[tuple[_Cell, int] | Buffer] = []
        self.parents: list[_Cell] = []
        for buffer in inputs:
            cell = buffer.keeper
            if type(cell) is _Cell and cell.evictor is evictor:
                self.parents.append(cell)
                self.operands.append((cell, buffer.offset))
            else:
                self.operands.append(buffer)

    def inputs(self) -> list[Buffer]:
        return [each[0].memory.view(each[1], each[0]) if isinstance(each, tuple) else each for each in self.operands]


class _Cell:
    """One result. Tensors hold views of its memory, and each view holds the cell."""

    __slots__ = ("__weakref__", "chain", "children", "evictor", "locks", "memory", "output", "recipe", "serial", "used")

    def __init__(self, evictor: Evictor, memory: Buffer, recipe: _Recipe, output: int) -> None:
        self.evictor, self.memory, self.recipe, self.output = evictor, memory, recipe, output
        self.serial = self.used = evictor.clock
        self.children: list[weakref.ref[_Cell]] = []
        self.chain: _Chain | None = None
        self.locks = 0

    def restore(self) -> None:
        self.evictor.bring_back([self])

    def chains_beside(self) -> set[_Chain]:
        chains = set()
        for cell in (*self.recipe.parents, *map(operator.call, self.children)):
            if cell and cell.chain:
                chains.add(cell.chain.whole())
        return chains

    def regret(self, chains: set[_Chain]) -> float:
        """The flops at stake for each byte that evicting it frees."""
        flops = self.recipe.cost if self.memory.views else 0
        for chain in chains:
            flops += chain.cost
        return flops / self.memory.nbytes

    def evict(self, chains: set[_Chain]) -> bool:
        if self.locks or not self.memory.evict():
            return False
        self.chain = _Chain(self.recipe.cost)
        for chain in chains:
            self.chain.cost += chain.cost
            chain.merged = self.chain
        return True

    def leave_chain(self) -> None:
        """Takes its cost out of its chain. That is not split, which errs towards keeping the other neighbours."""
        if self.chain:
            self.chain.whole().cost -= self.recipe.cost
            self.chain = None


class Evictor:
    """Keeps `memory_stats().live_bytes` within a budget."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.keeps_recipes = True  # Whether new results get recipes, and so can be evicted.
        self.rewinds = False  # Whether this is the last backward pass.
        self.clock = 0
        self._closed = False
        self._unpassed: list[weakref.ref[_Cell]] | None = None  # The cells that the backward pass has yet to reach.
        self._cells: list[weakref.ref[_Cell]] = []  # In the order that they were made. Some may have died.
        # A heap of resident cells, by their regret when last looked at, and then by age.
        self._queue: list[tuple[float, int, weakref.ref[_Cell]]] = []
        self._next_sweep = SWEEP_CELLS
        self._lock = threading.RLock()

    def run(self, launch: _native.Launch, cost: int, inputs: list[Buffer]) -> list[Buffer]:
        with self._lock:
            recipe = _Recipe(self, launch, cost, inputs)
            for parent in recipe.parents:
                if not parent.memory.resident:
                    self.bring_back(recipe.parents)
            outputs = self._compute(recipe, inputs)
            if self._closed or not self.keeps_recipes:
                return outputs
            for output, memory in enumerate(outputs):
                outputs[output] = self._adopt(memory, recipe, output)
            return outputs

    def make_room(self, nbytes: int, spared: Sequence[_Cell] = ()) -> None:
        with self._lock:
            while (needed := _native.memory_counts()[1] + nbytes) > self.budget:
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
                        latest = max(missing, key=_serial)  # Its way may lead past the others.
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
        """Frees the results made after `moment` that no tensor holds, once the backward pass is back there."""
        with self._lock:
            if self._unpassed is None:
                self._unpassed = [*self._cells]
            while self._unpassed and ((cell := self._unpassed[-1]()) is None or cell.serial > moment):
                self._unpassed.pop()
                if cell and not cell.memory.views:
                    cell.memory.evict()
                    cell.leave_chain()

    def close(self) -> None:
        """Stops evicting, and drops the recipes of all results but those that are missing."""
        with self._lock:
            self._closed = True
            self._queue.clear()
            for cell in map(operator.call, self._cells):
                if cell and cell.memory.resident:
                    del cell.recipe
            self._cells.clear()

    def _evict_one(self, spared: Sequence[_Cell], recent: int) -> bool:
        queue, passed = self._queue, []
        try:
            while queue:
                _, serial, reference = entry = heapq.heappop(queue)
                cell = reference()
                if cell is None or not cell.memory.resident:
                    continue
                if cell in spared or (self.clock - cell.used < recent and cell.memory.views):
                    passed.append(entry)
                    continue
                chains = cell.chains_beside()
                entry = cell.regret(chains), serial, reference
                if queue and entry > queue[0]:
                    heapq.heappush(queue, entry)
                elif cell.evict(chains):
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
        reference = weakref.ref(cell := _Cell(self, memory, recipe, output))
        for parent in recipe.parents:
            parent.used = self.clock
            parent.children.append(reference)
        self._cells.append(reference)
        heapq.heappush(self._queue, (0, cell.serial, reference))
        if len(self._cells) > self._next_sweep:
            self._cells = [each for each in self._cells if each()]
            self._queue = sorted(entry for entry in self._queue if entry[2]())
            self._next_sweep = 2 * len(self._cells) + SWEEP_CELLS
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
        cell.leave_chain()
        if self._closed:
            del cell.recipe
        else:
            heapq.heappush(self._queue, (0, cell.serial, weakref.ref(cell)))


def _unlock(cells: Sequence[_Cell]) -> None:
    for cell in cells:
        cell.locks -= 1
