"""Which passes run, in what order. They work on symbolic sizes, before any budget is looked at."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from holdall.ir.graph import Graph
from holdall.rewrite.config import RewriterConfig
from holdall.rewrite.epilogues import fuse_clips
from holdall.rewrite.fusion import fuse
from holdall.rewrite.memory import optimize_memory
from holdall.rewrite.narrowing import narrow
from holdall.rewrite.patterns import replace_patterns
from holdall.rewrite.pruning import dead_ends, prune
from holdall.rewrite.simplify import RULE_SETS, simplify
from holdall.rewrite.unmerge import unmerge_leading_axes

Stage = tuple[str, ...]  # One pass, or sets of local rules that share one walk over the graph.

_RULES: Stage = tuple(RULE_SETS)
# A name starts with that of the optimizer that turns it on. Remapping is split, since what changes rounding comes
# before any hint is looked at, and fusion after.
_ORDER: tuple[Stage, ...] = (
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
_BEFORE_GRADIENTS: dict[Stage, list[Stage]] = {
    ("memory",): [],
    ("remap/fusion",): [("remap/absorption",), ("remap/chains",)],
}
_PLAIN_PASSES: dict[str, Callable[[Graph], Graph]] = {
    "pruning": prune,
    "pruning/rows": narrow,
    "layout/unmerge": unmerge_leading_axes,
    "remap/patterns": replace_patterns,
    "remap/chains": fuse,
    "remap/fusion": lambda graph: fuse_clips(fuse(graph)),
}


def run_passes(graph: Graph, config: RewriterConfig, *, memory: bool) -> Graph:
    stages = stages_of(config, memory=memory)
    outputs = graph.outputs
    if (replicas := config._replicas()) > 1:  # First, since it finds the gradients by their names.
        from holdall.rewrite.parallel import replicated

        graph = replicated(graph, replicas)
    if ("pruning",) not in stages:  # Any pass drops what no result needs, so these pose as results.
        graph = replace(graph, outputs={**dead_ends(graph), **outputs})
    for stage in stages:
        graph = run_stage(stage, config, graph)
    return replace(graph, outputs={name: graph.outputs[name] for name in outputs})


def run_stage(stage: Stage, config: RewriterConfig, graph: Graph) -> Graph:
    if stage[0] in RULE_SETS:
        return simplify(graph, stage, aggressive=config.arithmetic_optimization == config.AGGRESSIVE)
    if stage[0] == "memory":
        return optimize_memory(
            graph, RewriterConfig(memory_optimization=config.MANUAL) if config.optimizers else config
        )
    if stage[0] == "remap/absorption":
        from holdall.rewrite.absorption import absorb_projections

        return absorb_projections(graph)
    return _PLAIN_PASSES[stage[0]](graph)


def stages_of(config: RewriterConfig, *, memory: bool) -> list[Stage]:
    stages = _listed_stages(config) if config.optimizers else _toggled_stages(config)
    return stages if memory else [each for stage in stages for each in _BEFORE_GRADIENTS.get(stage, [stage])]


def _listed_stages(config: RewriterConfig) -> list[Stage]:
    every = dict.fromkeys(name for stage in _ORDER for name in stage)
    first = [name for optimizer in config.optimizers for name in every if _optimizer_of(name) == optimizer]
    again = [name for name in first if name in RULE_SETS and config.meta_optimizer_iterations != config.ONE]
    return [(name,) for name in first + again]


def _toggled_stages(config: RewriterConfig) -> list[Stage]:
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
    stages = (tuple(name for name in stage if is_on[_optimizer_of(name)]) for stage in order)
    return list(filter(None, stages))


def _optimizer_of(name: str) -> str:
    return name.partition("/")[0]
