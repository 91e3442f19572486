"""Walks over a file's nodes before any is built: their order, what they read, and how far functions expand."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from typing import Any

from holdall.formats.onnx.node_limit import MAX_NODES
from holdall.formats.onnx.schema import MAX_NESTING, pb, subgraphs
from holdall.ops.builder import GraphBuilder


class BadStructure(Exception):
    """A file's nodes have no order or no bound. The message ends a sentence that starts with the file's name."""


def sort_nodes(model: pb.ModelProto) -> None:
    """Puts each node after those that it reads. Nodes that are in order stay as they are."""
    _sort_graph(model.graph)
    for function in model.functions:
        _sort(function.node, function.input)


def _sort_graph(graph: pb.GraphProto) -> set[str]:
    """Sorts a graph's nodes, and returns the names that it takes from the graphs around it."""
    given = {each.name for each in graph.input} | {each.name for each in graph.initializer}
    outer = _sort(graph.node, given)
    made = {name for node in graph.node for name in node.output}
    return outer | ({each.name for each in graph.output} - given - made)


def _sort(nodes: MutableSequence[pb.NodeProto], given: Iterable[str]) -> set[str]:
    """Sorts nodes, and returns the names that they read and none of them makes."""
    listed = list(nodes)
    reads = [set(node.input).union(*map(_sort_graph, subgraphs(node.attribute))) for node in listed]
    known, early = {"", *given}, set()
    for node, names in zip(listed, reads, strict=True):
        early |= names - known
        known.update(node.output)
    if not early.isdisjoint(known):
        ordered = [listed[index] for index in _order(listed, reads)]
        del nodes[:]
        nodes.extend(ordered)
    return early - known


def _order(nodes: list[pb.NodeProto], reads: list[set[str]]) -> list[int]:
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, index) != index:
                raise BadStructure(f"is damaged: its nodes are out of order, and two of them make {name!r}")
    needs = [{makers[name] for name in names if name in makers} for names in reads]
    readers = defaultdict(list)
    for index, needed in enumerate(needs):
        for maker in needed:
            readers[maker].append(index)
    order, ready = [], [index for index, needed in enumerate(needs) if not needed]
    while ready:
        order.append(done := heapq.heappop(ready))
        for reader in readers[done]:
            needs[reader].remove(done)
            if not needs[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        node = nodes[_on_a_cycle(needs)]
        raise BadStructure(
            f"is damaged: its nodes form a cycle, in which {node.name or node.op_type!r} needs its own result"
        )
    return order


def _on_a_cycle(needs: list[set[int]]) -> int:
    index, seen = next(index for index, needed in enumerate(needs) if needed), set()
    while index not in seen:
        seen.add(index)
        index = min(needs[index])
    return index


def count_nodes(model: pb.ModelProto) -> int:
    """Counts the nodes as they stand in the file, with no function or loop expanded."""
    return sum(1 for each in (model.graph, *model.functions) for _ in nested_nodes(each.node))


def nested_nodes(nodes: Iterable[pb.NodeProto]) -> Iterator[pb.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node.attribute):
            yield from nested_nodes(graph.node)


def drop(entries: MutableSequence[Any], is_unwanted: Callable[[Any], bool]) -> None:
    """Deletes entries of a repeated field in place, so that references to the others stay valid."""
    for index in reversed(range(len(entries))):
        if is_unwanted(entries[index]):
            del entries[index]


def namer(graphs: Iterable[pb.GraphProto]) -> Callable[[str], str]:
    """Gives names that none of the graphs has."""
    unique, taken = GraphBuilder().unique, set[str]()
    for graph in graphs:
        taken.update(name for node in nested_nodes(graph.node) for name in (node.name, *node.input, *node.output))
        taken.update(each.name for each in (*graph.input, *graph.initializer, *graph.output))
    for name in taken:
        unique(name)
    return unique


def names_read(node: pb.NodeProto) -> Iterator[str]:
    """Yields a node's inputs, and all that its branches or its body read."""
    yield from node.input
    for graph in subgraphs(node.attribute):
        yield from names_read_in(graph)


def names_read_in(graph: pb.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield from names_read(node)
    yield from (output.name for output in graph.output)


def inputs_behind(graph: pb.GraphProto, output: int) -> set[int]:
    """The positions of the inputs on which an output depends."""
    needed = {graph.output[output].name}
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(filter(None, names_read(node)))
    return {index for index, each in enumerate(graph.input) if each.name in needed}


def require_bounded(model: pb.ModelProto) -> None:
    """Refuses functions that expand past the limit, as a few do that each call the next twice."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    counts: dict[tuple[str, str, str], int] = {}

    def expanded(nodes: Iterable[pb.NodeProto], depth: int) -> int:
        if depth > MAX_NESTING:
            raise BadStructure(f"has functions that call one another without end, or more than {MAX_NESTING} deep")
        total = 0
        for node in nodes:
            key = node.domain, node.op_type, node.overload
            if key in functions and key not in counts:
                counts[key] = expanded(functions[key].node, depth + 1)
            total += (
                1 + counts.get(key, 0) + sum(expanded(graph.node, depth + 1) for graph in subgraphs(node.attribute))
            )
        return total

    if (count := expanded(model.graph.node, 0) if functions else len(model.graph.node)) > MAX_NODES:
        raise BadStructure(f"has {count:,} nodes once its functions are expanded, and the limit is {MAX_NODES:,}")
