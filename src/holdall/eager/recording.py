"""What tapes record, and the interpreter that does the recording.

A tensor holds the step that made it, and a step holds the steps before it, while a tape only refers to them weakly.
So a branch whose results have all died goes at once, and nothing forms a cycle.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Protocol, TypeAlias

from holdall.autodiff.pullback import pullback
from holdall.eager.eviction import Evictor
from holdall.ir.graph import Value
from holdall.ir.primitive import Gradients, Primitive
from holdall.ir.types import ValueType
from holdall.ops.interpreter import Interpreter, Layer, current, switch_to
from holdall.ops.tensor import FIELDS, Tensor, Variable

_marking = threading.Lock()

# For each input of an op: its type, whether a tape tracks it, its key on that tape, and the step that made it.
Seen: TypeAlias = "tuple[tuple[ValueType, ...], tuple[bool, ...], tuple[Mark | None, ...], tuple[Step | None, ...]]"


class Mark(list["Log"]):
    """The tapes that track a tensor or variable. It is also the key that stands for it on them."""

    __slots__ = ()
    __eq__ = object.__eq__
    __hash__ = object.__hash__  # type: ignore[assignment]


class Rule(Protocol):
    @property
    def kept(self) -> Sequence[int]:
        """The positions, among the inputs and then the outputs, of the tensors that it needs."""

    def apply(self, saved: Mapping[int, Tensor], grads: Gradients, wanted: tuple[bool, ...]) -> Gradients: ...


class Step(dict["Log", "Entry"]):
    """One applied op, with an entry for each tape that recorded it."""

    __slots__ = ("__weakref__",)
    __eq__ = object.__eq__
    __hash__ = object.__hash__  # type: ignore[assignment]


class Entry:
    """One tape's note of an op. `parents` keeps the steps before it alive."""

    __slots__ = ("evictor", "input_keys", "moment", "output_keys", "parents", "rule", "saved", "scope", "step")

    def __init__(self, log: Log, rule: Rule, seen: Seen, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        _, _, self.input_keys, self.parents = seen
        self.output_keys: list[Mark] = []
        for y in outputs:
            self.output_keys.append(y.mark)
            if y.type.dtype.kind == "f":
                y.mark.append(log)
        self.step, self.rule = weakref.ref(y.step), rule
        self.saved = {}
        for position in rule.kept:  # An output holds this entry, so the entry must not hold that output.
            count = len(inputs)
            self.saved[position] = inputs[position] if position < count else outputs[position - count].untracked()
        self.scope = y.source.name if type(y.source) is Value else ""
        self.evictor = log.evictor
        self.moment = log.evictor.clock if log.evictor else 0

    def gradient(self, grads: Gradients, wanted: tuple[bool, ...]) -> Gradients:
        saved = self.saved
        if self.evictor and self.evictor.rewinds:
            self.evictor.rewind(self.moment)
        if saved and isinstance(current(), Recorder):  # A recorded gradient flows on through saved outputs.
            saved = {**saved}
            for position, mark in enumerate(self.output_keys, len(self.input_keys)):
                if position in saved:
                    saved[position] = twin = saved[position].untracked()
                    twin.mark, twin.step = mark, self.step()
        return self.rule.apply(saved, grads, wanted)


class Log:
    """What one tape has recorded."""

    __slots__ = ("evictor", "steps", "variables", "watched", "watches_variables")

    def __init__(self, watches_variables: bool, evictor: Evictor | None) -> None:
        self.watches_variables, self.evictor = watches_variables, evictor
        self.steps: dict[weakref.ref[Step], None] = {}  # In order of recording.
        self.watched: list[Mark] = []
        self.variables: list[Variable] = []

    def watch(self, source: Tensor | Variable) -> None:
        if self not in source.mark:
            with _marking:
                if not isinstance(source.mark, Mark):
                    source.mark = Mark()
            source.mark.append(self)
            self.watched.append(source.mark)
            if isinstance(source, Variable):
                self.variables.append(source)

    def live_steps(self) -> list[Step]:
        return [step for ref in [*self.steps] if (step := ref()) is not None]

    def release(self, steps: Sequence[Step]) -> None:
        """Takes the entries from the live steps, and stops watching."""
        for step in steps:
            del step[self]
        self.steps.clear()
        for mark in self.watched:
            mark.remove(self)
        self.watched.clear()
        self.variables.clear()


def key_of(source: Tensor | Variable, log: Log) -> Hashable:
    """The key of a tensor or variable on a tape. One that is not tracked is connected to nothing but itself."""
    return source.mark if log in source.mark else id(source)


class Recorder(Layer):
    """The current interpreter while any tape records. Variables are read through it as snapshots that share a key."""

    def __init__(self, inner: Interpreter, logs: Sequence[Log]) -> None:
        self.inner, self.logs = inner, logs

    def apply(self, primitive: Primitive, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = self.inner.apply(primitive, inputs)
        for log in self.logs:
            types, wanted, _, _ = seen = FIELDS.on_tape(inputs, log)
            if True in wanted and (rule := pullback(primitive, types, wanted, ())).flows:
                record(log, rule, seen, inputs, outputs)
        return outputs

    def read(self, variable: Variable) -> Tensor:
        tensor = self.inner.read(variable).untracked()
        if variable.trainable:
            for log in self.logs:
                if log.watches_variables:
                    log.watch(variable)
        tensor.mark = variable.mark
        return tensor


def record(log: Log, rule: Rule, seen: Seen, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Notes on one tape that the new tensors `outputs` came from `inputs`."""
    step = outputs[0].step
    if step is None:
        step = Step()
        for y in outputs:
            y.mark, y.step = Mark(), step
    step[log] = Entry(log, rule, seen, inputs, outputs)
    log.steps[weakref.ref(step, log.steps.pop)] = None


def recording() -> tuple[Interpreter, Sequence[Log]]:
    """The current interpreter without its tapes, and the tapes."""
    interpreter = current()
    return (interpreter.inner, interpreter.logs) if isinstance(interpreter, Recorder) else (interpreter, ())


def with_tapes(inner: Interpreter, logs: Sequence[Log]) -> Interpreter:
    return Recorder(inner, logs) if logs else inner


def start(log: Log) -> None:
    inner, logs = recording()
    switch_to(Recorder(inner, [*logs, log]))


def stop(log: Log) -> None:
    inner, logs = recording()
    switch_to(with_tapes(inner, [other for other in logs if other is not log]))
