"""`GradientTape`: gradients of ops that run at once, or that are being captured."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from holdall import ops
from holdall.autodiff import Record, backpropagate
from holdall.base.errors import InputError, StateError
from holdall.base.settings import plain_settings
from holdall.base.units import parse_size
from holdall.eager import nests, recording
from holdall.eager.eviction import Evictor
from holdall.eager.memory import memory_stats
from holdall.eager.recording import Log, Step, key_of
from holdall.ops.builder import capturing
from holdall.ops.storage import guard, numbers
from holdall.ops.tensor import Operators, Tensor, Variable, as_tensor
from holdall.system.limits import auto_budget

Watchable = Tensor | Variable
_NO_SCOPE = nullcontext()


class GradientTape:
    """Records the ops that this thread runs inside `with tape:`, and gives gradients.

    With a `budget`, `memory_stats().live_bytes` stays within it while the tape records and differentiates:
    results are evicted and recomputed as needed, to the same bits. In a captured function, the plan does that.
    """

    _log: Log | None = None  # None once a tape that is not persistent has answered.

    @plain_settings
    def __init__(
        self, persistent: bool = False, budget: int | str | None = None, *, watch_accessed_variables: bool = True
    ) -> None:
        self._persistent, self._watches_variables = persistent, watch_accessed_variables
        self._budget = None if budget is None else _budget_bytes(budget)
        self._entered = self._recording = self._warned = False
        self._begin()

    def __enter__(self) -> GradientTape:
        if self._entered:
            raise InputError("this tape is already recording; for a second derivative, nest another tape")
        log = self._open_log()
        if log.evictor:
            if guard.get():
                raise InputError("a tape with a budget is already recording; one budget covers the tapes inside it")
            guard.set(log.evictor)
        self._entered, self._guards = True, log.evictor is not None
        self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered = False
        if self._guards:
            guard.set(None)
        self._stop()

    def __del__(self) -> None:
        self._end()

    def watch(self, tensor: Any) -> None:
        """Tracks a tensor, a variable or a nest of them from now on. Trainable variables are watched when read."""
        log = self._open_log()
        for source in _sources(tensor, "watch"):
            if source.dtype.kind == "f":
                log.watch(source)
            else:
                warnings.warn(f"a tensor of type {source.type} has no gradient; only floats do", stacklevel=2)

    def watched_variables(self) -> tuple[Variable, ...]:
        """The variables that the tape tracks, in the order that they were first read or watched."""
        return tuple(self._log.variables) if self._log else ()

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """Pauses this tape for a `with` block. Other tapes go on recording."""
        self._require_recording("stop_recording")
        self._stop()
        try:
            yield
        finally:
            if self._log:
                self._start()

    def reset(self) -> None:
        """Forgets what was recorded and watched, and goes on recording."""
        self._require_recording("reset")
        self._stop()
        self._end()
        if evictor := self._begin().evictor:
            guard.set(evictor)
        self._start()

    @plain_settings
    def gradient(
        self, target: Any, sources: Any, output_gradients: Any = None, unconnected_gradients: str = "none"
    ) -> Any:
        """The gradient of the total of the targets for each source, nested as `sources` are.

        `output_gradients` weighs the targets. A source that they do not depend on gets None, or zeros with `"zero"`.
        """
        log, flat = self._open_log(), _checked_sources(sources, unconnected_gradients)
        keys = [key_of(source, log) for source in flat]
        targets = _sources(target, "gradient")
        weights = _checked_weights(target, targets, output_gradients)
        with self._backward_pass(log, last=not self._persistent):
            seeds = [(key_of(y, log), _seed(y, weights[index])) for index, y in enumerate(targets)]
            _steps, records = self._hand_over(log)
            results = [*map(backpropagate(records, seeds, keys).get, keys)]
            if unconnected_gradients == "zero":
                results = [_zeros(x) if grad is None else grad for grad, x in zip(results, flat, strict=True)]
        return results[0] if isinstance(sources, Operators) else nests.refilled(sources, results)

    @plain_settings
    def jacobian(self, target: Watchable, sources: Any, unconnected_gradients: str = "none") -> Any:
        """The gradient of each element of `target`, in the shape `target.shape + source.shape`."""
        log, flat = self._open_log(), _checked_sources(sources, unconnected_gradients)
        if not isinstance(target, Watchable) or not all(isinstance(size, int) for size in target.shape):
            raise InputError(f"jacobian takes one tensor of a fixed shape as its target, but got {target!r}")
        keys, target_key = [key_of(source, log) for source in flat], key_of(target, log)
        count = math.prod(numbers(target.shape))
        with self._backward_pass(log, last=False):
            _steps, records = self._hand_over(log)
            positions = ops.reshape(ops.arange(count), target.shape)
            rows = [
                backpropagate([*records], [(target_key, ops.equal(positions, index).astype(target.dtype))], keys)
                for index in range(max(count, 1))
            ]
            results: list[Tensor | None] = []
            for key, x in zip(keys, flat, strict=True):
                shape = target.shape + x.shape
                if key in rows[0] and count:
                    results.append(ops.reshape(ops.stack([row[key] for row in rows]), shape))
                else:
                    connected = key in rows[0] or unconnected_gradients == "zero"
                    results.append(ops.zeros(shape, x.dtype) if connected else None)
        return nests.refilled(sources, results)

    def _backward_pass(self, log: Log, *, last: bool) -> AbstractContextManager[None]:
        if log.evictor:
            is_recorded = any(other is not log or self._persistent for other in recording.recording()[1])
            return _under_budget(log.evictor, is_recorded, last, closes=not self._persistent)
        return ops.name_scope("gradients") if capturing() else _NO_SCOPE

    def _hand_over(self, log: Log) -> tuple[list[Step], list[Record]]:
        """The steps, to be held for the tapes that record the gradient, and the records.

        Unless the tape is persistent, nothing else holds the records from now on.
        """
        steps = log.live_steps()
        records: list[Record] = [step[log] for step in steps]
        if not self._persistent:
            self._stop()
            self._log = None
            log.release(steps)
        elif self._recording and not self._warned:
            self._warned = True
            warnings.warn(
                "a persistent tape that is asked inside its block records its own gradient, which costs memory",
                stacklevel=4,
            )
        return steps, records

    def _begin(self) -> Log:
        evictor = None if self._budget is None or capturing() else Evictor(self._budget)
        self._log = Log(self._watches_variables, evictor)
        return self._log

    def _end(self) -> None:
        if log := self._log:
            self._log = None
            log.release(log.live_steps())
            if log.evictor:
                log.evictor.close()

    def _start(self) -> None:
        recording.start(self._open_log())
        self._recording = True

    def _stop(self) -> None:
        if self._recording:
            recording.stop(self._open_log())
            self._recording = False

    def _open_log(self) -> Log:
        if self._log is None:
            raise StateError("this tape has given its gradient and freed its record; use GradientTape(persistent=True)")
        return self._log

    def _require_recording(self, method: str) -> None:
        if not self._recording:
            raise InputError(f"{method} needs a tape that is recording; call it inside the tape's `with` block")


@contextmanager
def _under_budget(evictor: Evictor, is_recorded: bool, last: bool, closes: bool) -> Iterator[None]:
    token = guard.set(evictor)
    evictor.keeps_recipes = is_recorded  # Gradients are evicted only if a tape is keeping them.
    evictor.rewinds = last and not is_recorded
    try:
        yield
    finally:
        evictor.keeps_recipes, evictor.rewinds = True, False
        guard.reset(token)
        if closes:
            evictor.close()


def _budget_bytes(budget: int | str) -> int:
    if budget == "min":
        raise InputError("a tape sees no op ahead, so it has no smallest budget; give a size, or use ha.function")
    return auto_budget() + memory_stats().live_bytes if budget == "auto" else parse_size(budget)


def _sources(nest: Any, method: str) -> list[Watchable]:
    if isinstance(nest, Watchable):
        return [nest]
    flat = nests.leaves(nest)
    for each in flat:
        if not isinstance(each, Watchable):
            raise InputError(f"{method} takes tensors and variables, or nests of them, but got a {type(each).__name__}")
    return flat


def _checked_sources(sources: Any, unconnected_gradients: str) -> list[Watchable]:
    if unconnected_gradients not in ("none", "zero"):
        raise InputError(f"unconnected_gradients is 'none' or 'zero', not {unconnected_gradients!r}")
    return _sources(sources, "gradient")


def _checked_weights(target: Any, targets: Sequence[Watchable], given: Any) -> Sequence[Tensor | None]:
    if given is None:
        return [None] * len(targets)
    if isinstance(target, Mapping) and isinstance(given, Mapping):
        given = [given.get(key) for key in target]
    flat = nests.leaves(given)
    if isinstance(target, Watchable) and not (len(flat) == 1 and (flat[0] is None or hasattr(flat[0], "shape"))):
        flat = [given]  # A list of numbers is one weight.
    if len(flat) != len(targets):
        raise InputError(f"there are {len(targets)} target(s), but {len(flat)} output_gradients")
    weights = [None if each is None else as_tensor(each, y.dtype) for each, y in zip(flat, targets, strict=True)]
    for weight, y in zip(weights, targets, strict=True):
        if weight is not None and weight.shape not in (y.shape, ()):
            raise InputError(f"a target of type {y.type} cannot take an output gradient of type {weight.type}")
    return weights


def _seed(target: Watchable, weight: Tensor | None) -> Tensor:
    seed = ops.scalar(1, target.dtype) if weight is None else weight.astype(target.dtype)
    return ops.broadcast_to(seed, target.shape) if target.shape else seed


def _zeros(source: Watchable) -> Tensor:
    return ops.zeros(source.shape, source.dtype)
