"""`Executor`: runs a program on a feed, in a scope."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from holdall.api.plan import Plan, public_plan
from holdall.base.errors import InputError, StateError
from holdall.base.recent import Recent
from holdall.fluid.framework import Block, Program, checked_program
from holdall.fluid.lod import LENGTHS_SUFFIX, as_rows, fed_lengths, lengths_name
from holdall.fluid.operator import needed_for
from holdall.fluid.scope import CPUPlace, LoDTensor, Scope, global_scope, scope_guard
from holdall.fluid.steps import Step, bound_types, feed_types
from holdall.fluid.variable import listed, name_of
from holdall.ir.types import Array, ValueType, show_shape
from holdall.runtime.arena import Arena
from holdall.runtime.feeds import Shapes, checked_shapes
from holdall.system.forks import Lock

__all__ = ["Executor", "global_scope", "scope_guard"]

CACHED_STEPS = 16


class Executor:
    """Runs programs. It keeps the latest that it has compiled, and they share one arena."""

    def __init__(self, place: CPUPlace | None = None) -> None:
        if not isinstance(place, CPUPlace | None):
            raise TypeError(f"Executor takes fluid.CPUPlace(), but got {place!r}")
        self.place = place or CPUPlace()
        self._steps = Recent[Hashable, Step](CACHED_STEPS)
        self._calls = Recent[Hashable, Step](4 * CACHED_STEPS)  # A short cut to the steps, by a call's exact shapes.
        self._arena, self._lock, self._closed = Arena(), Lock(), False

    def run(
        self,
        program: Program | None = None,
        feed: Mapping[str, Any] | None = None,
        fetch_list: Any = None,
        feed_var_name: str = "feed",
        fetch_var_name: str = "fetch",
        scope: Scope | None = None,
        return_numpy: bool = True,
        use_program_cache: bool = False,
        *,
        use_prune: bool = False,
    ) -> list[Any]:
        """Runs the program, and returns a new array for each variable or name in `fetch_list`.

        Every op has its effect, whatever is fetched, unless `use_prune` asks for only those that the fetches need.
        Sequences come as their rows, or with `return_numpy=False` as a `LoDTensor` that has their lengths.
        """
        program = checked_program(program)
        arrays, fetches = _arrays(program.blocks[0], feed), tuple(map(name_of, listed(fetch_list)))
        outputs = self._step(program, arrays, fetches, use_prune).run(arrays, scope or global_scope())
        results = [outputs[name] for name in fetches]
        if len(set(fetches)) < len(results):
            results = [x.copy() if fetches.index(fetches[i]) < i else x for i, x in enumerate(results)]
        if return_numpy:
            return results
        return [_tensor(program.blocks[0], name, x, feed or {}) for name, x in zip(fetches, results, strict=True)]

    def plan(
        self, program: Program | None = None, feed: Mapping[str, Any] | None = None, fetch_list: Any = None
    ) -> Plan:
        """Returns what `run` will hold and do. It runs nothing, needs no scope, and takes shapes for arrays."""
        program = checked_program(program)
        block = program.global_block()
        if isinstance(feed, Mapping):
            feed = {name: _stand_in(block, name, x) if isinstance(x, tuple | list) else x for name, x in feed.items()}
        arrays = _arrays(block, feed)
        step = self._step(program, arrays, tuple(map(name_of, listed(fetch_list))), False)
        return public_plan(step.session.plan({name: array.shape for name, array in arrays.items()}))

    def close(self) -> None:
        """Frees what was compiled. The scopes keep their values."""
        with self._lock:
            self._closed = True
            self._steps.clear()
            self._calls.clear()
            self._arena.free()

    def _step(self, program: Program, arrays: Mapping[str, Array], fetches: tuple[str, ...], prune: bool) -> Step:
        block = program.blocks[0]
        purpose = program._version, len(block.ops), fetches, prune
        call = (purpose, *[(name, array.shape) for name, array in arrays.items()])
        if step := self._calls.get(call):
            return step
        with self._lock:
            if self._closed:
                raise StateError("this executor has been closed; make a new one")
            ops = needed_for(block.ops, fetches, arrays) if prune else block.ops
            shapes: Shapes = {name: arrays[name].shape for name in sorted(arrays)}
            types = feed_types(block, shapes)
            key = purpose, *types.items()
            try:
                step = self._steps.get(key) or Step(block, ops, types, fetches, program._memory, self._arena)
            except InputError:  # The ops may need numbers for their sizes. If not, this is the clearer error.
                types = bound_types(block, shapes)
                key, step = (purpose, *types.items()), Step(block, ops, types, fetches, program._memory, self._arena)
            self._steps[key] = self._calls[call] = step
            self._steps.use(key)
            for stale in [each for each, kept in self._calls.items() if kept not in self._steps.values()]:
                del self._calls[stale]
            return self._calls.use(call)


def _tensor(block: Block, name: str, result: Array, feed: Mapping[str, Any]) -> LoDTensor:
    """A fetched array, with the lengths of the fed sequences that it comes from."""
    tensor = LoDTensor()._adopt(result)
    if block.var(name).lod_level:
        source = feed.get(lengths_name(block.var(name)).removesuffix(LENGTHS_SUFFIX))
        tensor.set_lod(source.lod() if isinstance(source, LoDTensor) else None)
    return tensor


def _stand_in(block: Block, name: str, shape: Sequence[int]) -> Array:
    """An array of that shape that takes no memory."""
    declared = {name: ValueType(block.var(name).dtype, ())}
    return np.broadcast_to(np.zeros((), declared[name].dtype), checked_shapes({name: shape}, declared)[name])


def _arrays(block: Block, feed: Mapping[str, Any] | None) -> dict[str, Array]:
    if feed is None:
        return {}
    if type(feed) is not dict and not isinstance(feed, Mapping):
        raise TypeError(f"feed is a dictionary from names to arrays, but got a {type(feed).__name__}")
    arrays = {}
    for name, value in feed.items():
        variable = block.vars.get(name)
        if variable is None:
            warnings.warn(
                f"the feed has {name_of(name)!r}, which is not the name of a variable of the program", stacklevel=3
            )
            continue
        if not isinstance(value, np.ndarray):
            if not hasattr(value, "__array__"):
                raise TypeError(f"the feed for {name!r} must be an array, but got a {type(value).__name__}")
            value = np.asarray(value)
        if variable.lod_level:
            value, lengths = as_rows(variable, value), lengths_name(variable)
            if lengths in block.vars and lengths not in feed:
                arrays[lengths] = fed_lengths(name, feed[name])
        if variable.need_check_feed and not variable._allows(value.dtype, value.shape):
            raise InputError(f"the feed of {value.dtype}{show_shape(value.shape)} does not fit {variable}")
        arrays[name] = value
    return arrays
