"""Which passes run, in what order. They work on symbolic sizes, before any budget is looked at."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from holdall.base.errors import InputError
from holdall.ir.graph import Graph
from holdall.rewrite.absorption import absorb_projections
from holdall.rewrite.config import RewriterConfig, checked_config
from holdall.rewrite.epilogues import fuse_clips
from holdall.rewrite.fusion import fuse
from holdall.rewrite.memory import optimize_memory
from holdall.rewrite.narrowing import narrow
from holdall.rewrite.patterns import replace_patterns
from holdall.rewrite.pruning import dead_ends, prune
from holdall.rewrite.simplify import RULE_SETS, simplify
from holdall.rewrite.unmerge import unmerge_leading_axes

Pass = tuple[str, ...]  # One pass, or sets of local rules that share one walk over the graph.

_RULES: Pass = tuple(RULE_SETS)
# A name starts with that of the optimizer that turns it on. Remapping is split, since what changes rounding comes
# before any hint is looked at, and fusion after.
_ORDER: tuple[Pass, ...] = (
    ("pruning",),
    ("layout/unmerge",),
    _RULES,
    ("remap/patterns",),
    _RULES,
    ("pruning/rows",),
    ("memory",),
    ("remap/fusion",),
)
# A graph that still lacks its gradient gets no memory pass, and keeps the results that a clip's gradient reads.
# Absorbing reads a weight by heads, so it is left out of inference, where the weight may lie in panels.
_BEFORE_GRADIENTS: dict[Pass, list[Pass]] = {
    ("memory",): [],
    ("remap/fusion",): [("remap/absorption",), ("remap/chains",)],
}
_PLAIN_PASSES: dict[str, Callable[[Graph], Graph]] = {
    "pruning": prune,
    "pruning/rows": narrow,
    "layout/unmerge": unmerge_leading_axes,
    "remap/patterns": replace_patterns,
    "remap/absorption": absorb_projections,
    "remap/chains": fuse,
    "remap/fusion": lambda graph: fuse_clips(fuse(graph)),
}


def optimize_graph(config: RewriterConfig, graph: Graph) -> Graph:
    """Rewrites a graph into one with the same inputs, weights, outputs and updates, for `model.with_graph`."""
    config = checked_config(config)
    if not isinstance(graph, Graph):
        raise InputError(f"optimize_graph takes a graph, such as model.graph, but got a {type(graph).__name__}")
    return replace(optimized(graph, config))


def optimized(graph: Graph, config: RewriterConfig | None = None, *, memory: bool = True) -> Graph:
    """The graph after the passes. One that is yet to be differentiated wants no `memory` pass."""
    if graph.is_staged:  # Each stage is rewritten by itself, when it is compiled.
        return graph
    config = config or RewriterConfig()
    passes, outputs = passes_of(config, memory=memory), graph.outputs
    if (replicas := config._replicas()) > 1:  # First, since it finds the gradients by their names.
        from holdall.rewrite.parallel import replicated  # Late, since it brings in the MPI job.

        graph = replicated(graph, replicas)
    if ("pruning",) not in passes:  # Any pass drops what no result needs, so these pose as results.
        graph = replace(graph, outputs={**dead_ends(graph), **outputs})
    for names in passes:
        graph = run_pass(names, config, graph)
    return replace(graph, outputs={name: graph.outputs[name] for name in outputs})


def run_pass(names: Pass, config: RewriterConfig, graph: Graph) -> Graph:
    if names[0] in RULE_SETS:
        return simplify(graph, names, aggressive=config.arithmetic_optimization == config.AGGRESSIVE)
    if names[0] == "memory":
        settings = RewriterConfig(memory_optimization=config.MANUAL) if config.optimizers else config
        return optimize_memory(graph, settings)
    return _PLAIN_PASSES[names[0]](graph)


def passes_of(config: RewriterConfig, *, memory: bool) -> list[Pass]:
    passes = _listed_passes(config) if config.optimizers else _toggled_passes(config)
    return passes if memory else [each for names in passes for each in _BEFORE_GRADIENTS.get(names, [names])]


def _listed_passes(config: RewriterConfig) -> list[Pass]:
    every = dict.fromkeys(name for names in _ORDER for name in names)
    first = [name for optimizer in config.optimizers for name in every if _optimizer_of(name) == optimizer]
    again = [name for name in first if name in RULE_SETS and config.meta_optimizer_iterations != config.ONE]
    return [(name,) for name in first + again]


def _toggled_passes(config: RewriterConfig) -> list[Pass]:
    is_on = {
        "pruning": not config.disable_model_pruning,
        "layout": config.layout_optimizer != config.OFF,
        "constfold": config.constant_folding != config.OFF,
        "arithmetic": config.arithmetic_optimization != config.OFF,
        "dependency": config.dependency_optimization != config.OFF,
        "remap": config.remapping != config.OFF,
        "memory": config.memory_optimization != config.NO_MEM_OPT,
    }
    order = dict.fromkeys(_ORDER) if config.meta_optimizer_iterations == config.ONE else _ORDER
    passes = (tuple(name for name in names if is_on[_optimizer_of(name)]) for names in order)
    return list(filter(None, passes))


def _optimizer_of(name: str) -> str:
    return name.partition("/")[0]
