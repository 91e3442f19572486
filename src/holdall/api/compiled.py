"""`compile`: a model that runs inside a budget."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from holdall.api.model import Model, compile_session, feeding
from holdall.api.plan import Plan, public_plan
from holdall.base.errors import InputError
from holdall.ir.graph import Graph
from holdall.ir.types import Array
from holdall.rewrite.config import RewriterConfig
from holdall.rewrite.passes import optimized
from holdall.runtime import Options, Session
from holdall.system.forks import Lock

_NARROWED_AT_ONCE = 1 << 14


class Compiled:
    """A model that is ready to run, from arrays by input name to arrays by output name, one call at a time."""

    def __init__(self, model: Model, options: Options) -> None:
        if not isinstance(model, Model):
            raise InputError(f"compile takes a Model, from ha.load or ha.capture, but got a {type(model).__name__}")
        self._session = compile_session(model, options)
        self._halves = [name for name, each in model.outputs.items() if each.dtype == np.float16]
        self._model, self._options = model, options
        self._fed, self._switching = frozenset(model.source.defaults.keys() & model.inputs.keys()), Lock()

    @property
    def graph(self) -> Graph:
        """The graph that runs. It is rewritten again when asked for, so as to take no room."""
        return optimized(self._model.graph, self._options.rewriter)

    def __call__(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        return run_into(self, feed, {})

    def plan(self, shapes: Mapping[str, Sequence[int]]) -> Plan:
        """Returns what a call with inputs of these shapes will hold and do. It runs nothing."""
        with self._switching:
            return public_plan(self._session_for(shapes).plan(shapes))

    def _session_for(self, given: Mapping[str, Any]) -> Session:
        """The session for these inputs. A fed initializer makes another, which replaces it, for the budget."""
        defaults = self._model.source.defaults
        if defaults and isinstance(given, Mapping) and (fed := frozenset(defaults.keys() & given)) != self._fed:
            model = feeding(self._model, fed)
            before, self._session, self._fed = self._session, compile_session(model, self._options), fed
            before.close()
        return self._session


def run_into(compiled: Compiled, feed: Mapping[str, Any], into: Mapping[str, Array]) -> dict[str, Array]:
    """Runs a compiled model. An output is written straight to its array in `into` where it can be, and is else new."""
    with compiled._switching:
        outputs = compiled._session_for(feed).run(feed, {x: into[x] for x in into if x not in compiled._halves})
    return outputs | {name: _narrowed(outputs[name]) for name in compiled._halves}


def _narrowed(output: Array) -> Array:
    """Converts an output to float16 in its own memory, so that the budget holds."""
    wide = output.reshape(-1)
    narrow = wide.view(np.float16)[: wide.size]
    with np.errstate(over="ignore"):
        for start in range(0, wide.size, _NARROWED_AT_ONCE):
            narrow[start : start + _NARROWED_AT_ONCE] = wide[start : start + _NARROWED_AT_ONCE].astype(np.float16)
    return narrow.reshape(output.shape)


def compile(
    model: Model,
    *,
    budget: int | str | None = None,
    threads: int | None = None,
    spill: bool = True,
    spill_dir: str | os.PathLike[str] | None = None,
    rewriter: RewriterConfig | None = None,
    optimize: bool = True,
) -> Compiled:
    """Prepares a model to run. No option but `rewriter` changes any bit of its outputs.

    Args:
        budget: The most that Holdall holds for this model: bytes, a size such as "256MiB", "min" or "auto".
            None gives the fastest plan. A budget that cannot be met raises BudgetError, before any work.
        threads: By default, the cores that the process may use.
        spill: Whether values may be written to a file in `spill_dir`, which is by default the user's cache folder.
        rewriter: The passes that rewrite the graph before it is planned. None is `RewriterConfig()`.
        optimize: False gives the plain plan, with a buffer for each value.
    """
    return Compiled(model, Options(budget, threads, spill, spill_dir, optimize, rewriter))
