"""Edits to a sized graph. None changes a bit of any result, and none depends on the budget."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from holdall.torch.backend.joint import SizedGraph, TensorLayout, layouts_of

aten = torch.ops.aten
ROW_GROUP = 16  # So many rows of any type end on a boundary that the kernels treat alike.
PIECES = 32
SMALLEST_PIECE_BYTES = 1 << 20


def is_random(node: fx.Node) -> bool:
    """Whether a node may draw random numbers. Custom and higher-order operators do not say, so they may."""
    is_foreign = getattr(node.target, "namespace", "aten") not in ("aten", "prims")
    return is_foreign or torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def has_effect(node: fx.Node) -> bool:
    """Whether a node is there for something besides its value: a check, or a print."""
    return node.op == "call_function" and bool(node.is_impure(impure_random=False))


def drop_tangents(sized: SizedGraph, absent: Collection[int]) -> None:
    """Drops the work for outputs that the loss does not use. As in eager mode, what only they reach gets None."""
    dead, live = {sized.tangents[index] for index in absent}, set(sized.tangents)
    live -= dead
    for node in list(sized.graph.nodes):
        zeros = [each for each in node.all_input_nodes if each in dead]
        if node.op == "output":
            node.args = fx.map_arg(node.args, lambda each: None if each in dead else each)
        elif len(zeros) == 1 and (other := _other_term(node, zeros[0])):
            node.replace_all_uses_with(other)
        elif live.isdisjoint(node.all_input_nodes) and not has_effect(node):
            dead.update([node] * bool(zeros))
        else:
            live.add(node)
            for zero in zeros:
                with sized.graph.inserting_before(node):
                    made = sized.graph.call_function(layouts_of(zero)[0].zeros)
                made.meta["layouts"] = layouts_of(zero)
                node.replace_input_with(zero, made)
    for node in reversed(sized.graph.nodes):
        if node.op == "call_function" and not dead.isdisjoint(node.all_input_nodes):
            sized.graph.erase_node(node)


def _other_term(node: fx.Node, zero: fx.Node) -> fx.Node | None:
    if node.target is not aten.add.Tensor or node.kwargs:
        return None
    other = node.args[node.args[0] is zero]
    return other if isinstance(other, fx.Node) and other is not zero and layouts_of(other) == layouts_of(node) else None


def drop_outputs(sized: SizedGraph) -> None:
    """Leaves of the forward pass only what the backward pass needs."""
    sized.graph.output_node().args = (sized.gradients,)
    sized.output_count = 0


def fuse_cross_entropy(sized: SizedGraph) -> None:
    """Makes the backward pass of a language model's loss hold one tensor of the logits' size, and not three."""
    for node in sized.graph.find_nodes(op="call_function", target=aten._log_softmax_backward_data.default):
        loss, log_probs, axis, _ = node.args
        (layout,) = layouts_of(node)
        if loss.target is not aten.nll_loss_backward.default or len(loss.users) > 1 or len(layout.shape) != 2:
            continue
        if axis % 2 == 1 and layouts_of(log_probs) == [layout] and rows_at_once(layout) < layout.shape[0]:
            gradient, _, *rest = loss.args
            node.target, node.args = cross_entropy_backward, (log_probs, gradient, *rest)


def rows_at_once(log_probs: TensorLayout) -> int:
    pieces = max(min(PIECES, log_probs.dense_bytes // SMALLEST_PIECE_BYTES), 1)
    return -(-log_probs.shape[0] // (pieces * ROW_GROUP)) * ROW_GROUP


def cross_entropy_backward(
    log_probs: torch.Tensor, gradient: torch.Tensor, labels: torch.Tensor, *rest: Any, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Runs PyTorch's own two kernels on some rows at a time. `out` may be `log_probs`."""
    out = torch.empty_like(log_probs) if out is None else out
    count = rows_at_once(TensorLayout(tuple(log_probs.shape), log_probs.stride(), log_probs.dtype, log_probs.device))
    for start in range(0, len(log_probs), count):
        rows = slice(start, start + count)
        picked = aten.nll_loss_backward(
            gradient[rows] if gradient.ndim else gradient, log_probs[rows], labels[rows], *rest
        )
        out[rows] = aten._log_softmax_backward_data(picked, log_probs[rows], 1, log_probs.dtype)
        del picked
    return out


def prune(sized: SizedGraph, keeps_effects: bool) -> None:
    """Drops what no result needs, and gives each item of a tuple one node. Draws count as effects."""
    items: dict[tuple[Any, ...], fx.Node] = {}
    for node in sized.graph.find_nodes(op="call_function", target=operator.getitem):
        if (first := items.setdefault(node.args, node)) is not node:
            node.replace_all_uses_with(first)
    for node in reversed(sized.graph.nodes):
        needed = node.users or node.op in ("placeholder", "output")
        if not needed and not (keeps_effects and (has_effect(node) or is_random(node))):
            sized.graph.erase_node(node)
