"""A session whose inputs grow from one run to the next, as a key-value cache does, and which plans only once."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from holdall import _native
from holdall.compiler.binding import Bound
from holdall.compiler.compiler import Compiler, Executable
from holdall.compiler.encoding import SPILL
from holdall.ir.graph import Graph
from holdall.ir.weights import Weights
from holdall.runtime.feeds import Shapes, bindings_of
from holdall.runtime.options import Options
from holdall.runtime.staging import StagedRuns
from holdall.runtime.streaming import StreamingSession


class GrowingSession(StreamingSession):
    """A session whose plan for the `largest` shapes serves all smaller ones, with the same steps and offsets.

    That plan writes nothing to disk and cuts no call whose sizes vary, so its loops and transfers hold for any sizes.
    It is verified again for each.
    """

    def __init__(
        self, graph: Graph, store: Weights, options: Options, graph_for: Callable[[Shapes], Graph], largest: Shapes
    ) -> None:
        super().__init__(graph, store, options, graph_for)
        self.largest = largest
        self._ceiling: tuple[Executable, Bound] | None = None

    def _executable(self, shapes: Shapes) -> Executable | StagedRuns:
        compiler = self._compiler
        bindings, most = (bindings_of(each, self.inputs) for each in (shapes, self.largest))
        if isinstance(compiler, Compiler) and compiler.accepts(bindings) and compiler.accepts(most):
            (ceiling, largest), bound = self._planned(compiler, most), compiler.bind(bindings)
            if (bound.sizes <= largest.sizes).all() and (bound.scratch <= largest.scratch).all():
                return _shrunk(ceiling, bound)
        return super()._executable(shapes)

    def _planned(self, compiler: Compiler, bindings: dict[str, int]) -> tuple[Executable, Bound]:
        key = tuple(self.largest.values())
        if self._ceiling is None or self._executables.get(key) is not self._ceiling[0]:  # A new budget drops all plans.
            growing = compiler.with_settings(compiler.settings._replace(spill=False, growing=True))
            self._executables[key] = executable = growing.executable(bindings, self._budget)
            self._ceiling = executable, growing.bind(bindings)
        return self._ceiling


def _shrunk(ceiling: Executable, bound: Bound) -> Executable:
    words = ceiling.plan.origin.sized.words(bound)
    rows = words.buffers.copy()
    is_external = rows[:, 0] > SPILL
    rows[is_external, 2] = np.minimum(rows[is_external, 2], words.spaces[rows[is_external, 0], 0])
    shapes = {name: tuple(map(bound.number, each.shape)) for name, each in ceiling.lowered.outputs.items()}
    return ceiling._replace(program=_native.Program(*words._replace(buffers=rows)), output_shapes=shapes)
