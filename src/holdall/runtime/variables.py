"""Runs a session on variables, which it changes in place. Between runs the variables own their numbers."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from holdall.base.errors import HoldallError
from holdall.ir.types import Array
from holdall.ir.weights import HeldWeight, Weight, ZeroWeight
from holdall.ops.functional import RANDOM_KEY
from holdall.ops.storage import borrowed
from holdall.ops.tensor import Tensor, Variable
from holdall.runtime.session import Session
from holdall.runtime.state import InMemory, Spilled
from holdall.system.forks import Lock

_wrapping = Lock()


class _SharedRead:
    """The memory that reads of a `WeightHolder` share. It lives as long as any tensor that was read."""

    def __init__(self, array: Array) -> None:
        self.memory, self.form = borrowed(array)


class WeightHolder:
    """Holds a variable's numbers in the runtime's own form, in memory or in a spill file.

    A read shares the memory. If it is still alive at the next run, that run gets a copy to change.
    """

    def __init__(self, weight: Weight) -> None:
        self.lock = Lock()
        self.weight: Weight | None = weight
        self._reading: weakref.ref[_SharedRead] | None = None

    def untracked(self) -> Tensor:
        with self.lock:
            reading = self._reading() if self._reading else None
            if reading is None:
                reading = _SharedRead(self.intact().array())
                self._reading = weakref.ref(reading)
            return Tensor(reading.memory.view(0, reading), reading.form)

    def intact(self) -> Weight:
        if self.weight is None:
            raise HoldallError("a step was cut off while it changed this variable, so it is lost; assign it again")
        return self.weight

    def take(self) -> Weight:
        """Hands the weight to a run, which must put it back."""
        weight, shared = self.intact(), self._reading and self._reading()
        weight = InMemory(weight) if shared and isinstance(weight, InMemory) else weight
        self.weight = self._reading = None
        return weight


def _weight_of(variable: Variable) -> Weight:
    array = variable.held.untracked().array
    if array.size > 1 and not any(array.strides) and not any(array.flat[0].tobytes()):
        return ZeroWeight(variable.type)
    return HeldWeight(array)


def _holder_of(variable: Variable) -> WeightHolder:
    with _wrapping:
        if not isinstance(variable.held, WeightHolder):
            variable.held = WeightHolder(_weight_of(variable))
        return variable.held


def run_with_variables(
    session: Session, feed: Mapping[str, Any], read: Mapping[str, Variable], changed: Mapping[str, Variable]
) -> dict[str, Array]:
    """Runs a session with the variables as its weights of those names."""
    state, holders = session.weights, {name: _holder_of(variable) for name, variable in changed.items()}
    weights = {name: _weight_of(variable) for name, variable in read.items()}
    with session.locked(feed), ExitStack() as stack:
        for holder in sorted(holders.values(), key=id):
            stack.enter_context(holder.lock)
        stand_ins, taken = dict(state.current), {}
        try:
            state.current.update(weights)
            for name, holder in holders.items():
                state.current[name], taken[name] = holder.take(), holder
            return session.run(feed)
        finally:
            for name, holder in taken.items():
                holder.weight = None if state.torn else state.current[name]
                # The key outlives every function, and would keep a whole spill file open.
                if changed[name] is RANDOM_KEY and isinstance(holder.weight, Spilled):
                    holder.weight = InMemory(holder.weight)
            state.current, state.torn = stand_ins, False
            state.release()
