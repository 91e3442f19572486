"""`holdall plan --explain`: what each pass of the rewriter did."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from holdall.api.model import Model, bound_graph
from holdall.base.units import format_size
from holdall.cli.result import Result
from holdall.ir.graph import Graph
from holdall.rewrite.explanation import Effect, effects
from holdall.runtime.feeds import Shapes, bindings_of
from holdall.train.training import Training

_COLUMNS: tuple[tuple[str, Callable[[int], str]], ...] = (
    ("nodes", str),
    ("all values", format_size),
    ("most live", format_size),
)


def explained(result: Result, model: Model, shapes: Shapes, training: Training | None = None) -> Result:
    """A plan's result with a table of what each pass did. `shapes` are those of the session's inputs."""
    model = training.model if training else model
    graph, targets = model.graph, training.targets if training else {}
    if not all(each.holds(_bindings(graph, shapes)) for each in graph.assumptions):
        graph = bound_graph(model, {name: shapes[name] for name in model.inputs})
        targets = {name: target.bound(shapes[name]) for name, target in targets.items()}
    bindings = _bindings(graph, shapes)
    rows = [Effect.of("model", graph, bindings), *effects(graph, bindings, memory=training is None)]
    if training:
        step = training.build_step(graph, targets).graph
        bindings = _bindings(step, shapes)
        rows += [Effect.of("gradients", step, bindings), *effects(step, bindings)]
    figures: dict[str, Any] = {**result.figures, "passes": [row._asdict() for row in rows]}
    return Result(figures, [*result.lines, "", *_table(rows)])


def _bindings(graph: Graph, shapes: Shapes) -> dict[str, int]:
    return bindings_of(shapes, {name: value.type for name, value in graph.inputs.items()})


def _table(rows: Sequence[Effect]) -> list[str]:
    lines = [f"{'after the pass':<16}" + "".join(f"{title:>12}{'':14}" for title, _ in _COLUMNS)]
    for before, row in zip([rows[0], *rows], rows, strict=False):
        cells = (_cell(old, new, show) for old, new, (_, show) in zip(before[1:], row[1:], _COLUMNS, strict=True))
        lines.append(f"{row.name:<16}{''.join(cells)}")
    return [line.rstrip() for line in lines]


def _cell(old: int, new: int, show: Callable[[int], str]) -> str:
    change = f"({'+' if new > old else '-'}{show(abs(new - old))})" if new != old else ""
    return f"{show(new):>12} {change:<13}"
