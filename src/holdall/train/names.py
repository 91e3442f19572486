"""Picking weights by the names that people know from PyTorch, whatever the exporter called them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import TypeAlias

from holdall.api.model import Model
from holdall.base.errors import InputError
from holdall.ir.graph import Graph, Node
from holdall.ops.pointwise import ADD
from holdall.rewrite.matching import either_order, viewed

Patterns: TypeAlias = str | Iterable[str] | None


def known_names(model: Model) -> dict[str, list[str]]:
    """For each trainable weight, the names that it goes by, the most familiar first."""
    guessed, tied = _guessed_names(model.graph), model.source.original.tied_names() if model.source.original else {}
    names = {}
    for name, parameter in model.graph.parameters.items():
        if parameter.trainable:
            others = tied.get(name, []) + guessed[name]
            is_familiar = name.endswith((".weight", ".bias"))
            names[name] = list(dict.fromkeys([name, *others] if is_familiar else [*others, name]))
    return names


def _guessed_names(graph: Graph) -> defaultdict[str, list[str]]:
    """Names each weight after the module that reads it, or else after the bias that is added to its product."""
    names: defaultdict[str, list[str]] = defaultdict(list)
    for node in graph.nodes:
        if module := _module_of(node):
            for value in map(viewed, node.inputs):
                if value.name in graph.parameters and (value.type.rank > 1 or not value.name.endswith(".weight")):
                    names[value.name].append(f"{module}.{'weight' if value.type.rank > 1 else 'bias'}")
        for product, bias in either_order(node.inputs if node.primitive == ADD else ()):
            maker = viewed(product).node
            if maker and maker.op == "matmul" and bias.name in graph.parameters and bias.name.endswith(".bias"):
                weight = viewed(maker.inputs[1]).name
                names[weight] = names[weight] or [f"{bias.name.removesuffix('bias')}weight"]
    return names


def _module_of(node: Node) -> str:
    """The module of a node of PyTorch's older exporter: `/layer1/layer1.0/conv1/Conv` is in `layer1.0.conv1`."""
    parts = node.name.split("/")
    operator = next((index for index in reversed(range(len(parts))) if parts[index][:1].isupper()), 0)
    if parts[0] or not parts[operator].startswith(("MatMul", "Gemm", "Conv", "Gather", "Transpose")):
        return ""
    return ".".join(part for part, inner in pairwise(parts[1 : operator + 1]) if not inner.startswith(f"{part}."))


def matching(names: Mapping[str, Sequence[str]], patterns: Patterns, option: str) -> set[str]:
    """The weights in one of whose names a pattern matches a run of whole parts. Each pattern must match something."""
    found: set[str] = set()
    for pattern in _listed(patterns, option):
        matches = {weight for weight, known in names.items() if any(_matches(name, pattern) for name in known)}
        if not matches:
            raise InputError(f"{option} {pattern!r} matches no trainable weight; {_suggestion(names, pattern)}")
        found |= matches
    return found


def _listed(patterns: Patterns, option: str) -> list[str]:
    if patterns is None:
        return []
    given = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    if not all(isinstance(each, str) for each in given):
        raise InputError(f"{option} is a pattern or a list of them, such as ['embeddings'], but got {patterns!r}")
    return [part.strip() for each in given for part in each.split(",")]


def _matches(name: str, pattern: str) -> bool:
    dotted, run = name.replace("/", "."), pattern.replace("/", ".").strip(".")
    return name == pattern or fnmatchcase(f".{dotted}.", f"*.{run}.*")


def _suggestion(names: Mapping[str, Sequence[str]], pattern: str) -> str:
    from difflib import get_close_matches

    familiar = [known[0] for known in names.values()]
    parts = list(dict.fromkeys(part for name in familiar for part in name.split(".")))
    if pattern not in parts and (close := get_close_matches(pattern, parts)):
        return f"did you mean {' or '.join(map(repr, close))}?"
    return f"their names are like {', '.join(map(repr, dict.fromkeys(familiar[:1] + familiar[-1:])))}"
