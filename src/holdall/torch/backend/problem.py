"""A sized graph as the planner's tasks. A view is no task: each kernel takes its own views of what it reads."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from holdall.plan.problem import Home, Storage, Task
from holdall.torch.backend.costs import Device, is_pointwise
from holdall.torch.backend.joint import SizedGraph, is_view, layouts_of
from holdall.torch.backend.passes import cross_entropy_backward, has_effect, is_random

GENERATOR_STATE_BYTES = 5120  # On a CPU, where one is kept for each draw.


@dataclass(eq=False)
class Call:
    """What a task does. `reads` and `writes` match the task's storages, but for those that only order it."""

    node: fx.Node | None  # None hands `results` to the caller.
    reads: list[fx.Node]
    writes: list[fx.Node]
    results: Sequence[Any] = ()
    overwritable: Sequence[fx.Node] = ()  # For each of the task's `overwrites`, the operand that becomes the result.


class Problem:
    """The forward pass, a task at which the caller takes its outputs and brings tangents, and the backward pass.

    Args:
        counted: The inputs whose gradients the budget counts.
    """

    def __init__(self, sized: SizedGraph, device: Device, counted: Collection[int]) -> None:
        self.sized, self.device = sized, device
        self.calls: list[Call] = []
        self.tasks: list[Task] = []
        self.storages: dict[fx.Node, Storage] = {}
        self._value_count = 0
        self._roots: dict[fx.Node, list[fx.Node]] = {}
        self._order_token: tuple[Storage, ...] = ()  # Passed from each draw or effect to the next, to keep their order.
        for node in sized.graph.nodes:
            is_item = any(each.meta.get("is_tuple") and not is_view(each) for each in node.all_input_nodes[:1])
            self._roots[node] = self._roots_of(node.all_input_nodes) if is_view(node) and not is_item else [node]
        left_out = (each for index, each in enumerate(sized.gradients) if index not in counted)
        self._homes = dict.fromkeys(self._filled_by(left_out), Home.FEED)
        self._homes |= dict.fromkeys(self._roots_of(sized.outputs), Home.OUTPUT)
        self.given = [node for node in sized.graph.nodes if node.op in ("placeholder", "get_attr")]
        self._homes |= dict.fromkeys(self.given, Home.FEED)

        forward, backward = self._passes()
        for node in forward:
            self._add_kernel(node)
        self.forward_seconds = sum(task.seconds for task in self.tasks)
        self._add_handover(sized.outputs, sized.tangents)
        for node in backward:
            self._add_kernel(node)
        self._add_handover(sized.gradients, [])
        self.output_bytes = sum(each.size for each in self.storages.values() if each.home == Home.OUTPUT)
        draws = sum(map(is_random, forward + backward)) + 1
        self.state_bytes = draws * GENERATOR_STATE_BYTES if device.place.type == "cpu" and draws > 1 else 0

    def _roots_of(self, values: Iterable[Any]) -> list[fx.Node]:
        return list({root: None for each in values if isinstance(each, fx.Node) for root in self._roots[each]})

    def _filled_by(self, values: Iterable[Any]) -> list[fx.Node]:
        """The roots of these values, but for any that they are only a part of."""
        filled: Counter[fx.Node] = Counter()
        for value in values:
            for root in self._roots_of([value]):
                filled[root] += sum(each.dense_bytes for each in layouts_of(value))
        return [root for root, size in filled.items() if size >= sum(each.dense_bytes for each in layouts_of(root))]

    def _passes(self) -> tuple[list[fx.Node], list[fx.Node]]:
        """The kernels of each pass. Forward has all that an output needs, and all before a tangent is read."""
        nodes = [node for node in self.sized.graph.nodes if node.op == "call_function"]
        tangents = set(self.sized.tangents)
        first = next((i for i, node in enumerate(nodes) if not tangents.isdisjoint(node.all_input_nodes)), len(nodes))
        forward = {*nodes[:first], *(each for each in self.sized.outputs if isinstance(each, fx.Node))}
        for node in reversed(nodes):
            forward.update(node.all_input_nodes if node in forward else ())
        items = {item for node in nodes if node.meta.get("is_tuple") for item in node.users}
        kernels = [node for node in nodes if not is_view(node) and node not in items]
        return [node for node in kernels if node in forward], [node for node in kernels if node not in forward]

    def _new_storage(self, name: str, size: int, home: Home = Home.TEMPORARY) -> Storage:
        self._value_count += 1
        return Storage(name, self._value_count, size, home)

    def _storage(self, node: fx.Node) -> Storage:
        if node not in self.storages:
            size = max(self.device.bytes_of(layouts_of(node)), 1)  # The verifier would not follow an empty one.
            self.storages[node] = self._new_storage(node.name, size, self._homes.get(node, Home.TEMPORARY))
        return self.storages[node]

    def _add(self, call: Call, ordered: bool, scratch: int = 0, seconds: float = 0.0) -> Task:
        reads, writes = tuple(map(self._storage, call.reads)), tuple(map(self._storage, call.writes))
        if ordered or not writes:
            reads, self._order_token = reads + self._order_token, (self._new_storage("order", 0),)
            writes += self._order_token
        self.tasks.append(Task(len(self.calls), reads, writes, scratch, seconds))
        self.calls.append(call)
        return self.tasks[-1]

    def _add_handover(self, results: Sequence[Any], brought: list[fx.Node]) -> None:
        self._add(Call(None, self._roots_of(results), brought, results), ordered=True).repeatable = False

    def _add_kernel(self, node: fx.Node) -> None:
        call = Call(
            node, self._roots_of(node.all_input_nodes), list(node.users) if node.meta.get("is_tuple") else [node]
        )
        call.overwritable = [each for each in node.all_input_nodes if self._may_overwrite(node, each)]
        unused = self.device.bytes_of(layouts_of(node)) - sum(self.device.bytes_of(layouts_of(x)) for x in call.writes)
        scratch = self.device.scratch_bytes(node) + unused
        task = self._add(call, is_random(node) or has_effect(node), scratch, self.device.seconds(node))
        task.repeatable = not has_effect(node)
        task.overwrites = tuple((0, call.reads.index(self._roots[each][0])) for each in call.overwritable)

    def _may_overwrite(self, node: fx.Node, operand: fx.Node) -> bool:
        """Whether an operand is laid out as the result is, covers its storage, and is the kernel's only view of it."""
        if layouts_of(operand) != layouts_of(node) or len(layouts_of(node)) != 1 or not writing_form(node):
            return False
        (layout,), (root, *others) = layouts_of(node), self._roots[operand]
        is_whole = [each.spanned_bytes for each in layouts_of(root)] == [layout.spanned_bytes] == [layout.dense_bytes]
        rest = (each for each in node.all_input_nodes if each is not operand)
        return is_whole and not others and root not in self._roots_of(rest)


def writing_form(node: fx.Node) -> tuple[Callable[..., Any], str] | None:
    """The form of a kernel that may write over an operand, and the name under which it takes that."""
    if node.target is cross_entropy_backward:
        return cross_entropy_backward, "out"
    return _out_overload(node.target) if is_pointwise(node) and not is_random(node) else None


@functools.cache
def _out_overload(kernel: Any) -> tuple[Callable[..., Any], str] | None:
    wanted = [(each.name, each.type) for each in kernel._schema.arguments]
    for overload in (getattr(kernel.overloadpacket, name) for name in kernel.overloadpacket.overloads()):
        *arguments, last = overload._schema.arguments
        # A generated form computes elsewhere and then copies.
        if last.is_out and torch.Tag.generated not in overload.tags and [(x.name, x.type) for x in arguments] == wanted:
            return overload, last.name
    return None
