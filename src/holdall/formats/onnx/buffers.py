"""Tells a module's buffers from its parameters, in a file whose exporter did not record which is which."""

from __future__ import annotations

import re
from collections import defaultdict

import numpy as np

from holdall.formats.onnx.schema import pb
from holdall.io.payloads import elements, is_filled_with
from holdall.ir.sizes import typical
from holdall.ir.weights import Weight

# Words in the last part of a tensor's name. The first kind wins, as in `log_std`.
_LEARNED_WORDS = re.compile(
    r"weights?|bias(es)?|kernel|gamma|beta|alpha|gain|log\w*|temp\w*|tau|\w*emb\w*|pos\w*|\w*tokens?|cls|[wb]"
)
_FIXED_WORDS = re.compile(
    r"means?|stds?|stdd?ev|var|variance|running|moving|pe|mask|tril|triu|freqs?|window|anchors?|grid|strides?"
    r"|mel|fb|filterbank|eps|epsilon|buffer"
)
_VIEWS = frozenset(("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice"))
_AFFINE = frozenset(("Add", "Sub", "Mul", "Div"))
_SAMPLED_ELEMENTS = 1 << 16


class Buffers:
    """Judges an initializer by its numbers, then by its name, and last by what the graph does with it."""

    def __init__(self, model: pb.ModelProto) -> None:
        graph, self._is_exported = model.graph, bool(model.producer_name)
        stored = {tensor.name for tensor in graph.initializer}
        shown = {name: name for name in stored}  # The initializer of which a value is a view.
        fixed = {name for node in graph.node if node.op_type == "Constant" for name in node.output}
        raw = {each.name for each in graph.input} - stored  # Inputs that are at most moved, shifted and scaled.
        self._roles: defaultdict[str, set[str]] = defaultdict(set)
        for node in graph.node:
            inputs = [*node.input]
            if node.op_type in _VIEWS and inputs:
                raw.update(node.output if inputs[0] in raw else ())
                fixed.update(node.output if inputs[0] in fixed else ())
                shown |= {name: shown[inputs[0]] for name in node.output if inputs[0] in shown}
            elif node.op_type != "Shape":
                is_early = node.op_type in _AFFINE and not raw.isdisjoint(inputs)
                is_early &= all(name in raw or name in shown or name in fixed for name in inputs)
                raw.update(node.output if is_early else ())
                for index, name in enumerate(inputs):
                    if name in shown:
                        self._roles[shown[name]].add(_role(node.op_type, index, is_early))

    def has(self, name: str, weight: Weight) -> bool:
        roles = self._roles[name]
        if _is_sinusoidal(weight) or _is_binary_mask(weight):
            return True
        words = [] if "::" in name else re.findall(r"[a-z]+", re.split(r"[./]", name)[-1].lower())
        if any(map(_LEARNED_WORDS.fullmatch, words)):
            return False
        if any(map(_FIXED_WORDS.fullmatch, words)):
            return True
        is_per_channel = sum(size != 1 for size in weight.type.shape) <= 1
        if not is_per_channel or is_filled_with(weight, 0) or is_filled_with(weight, 1):
            return False
        return bool(roles) and roles <= ({"statistic", "input scaling"} if self._is_exported else {"statistic"})


def _role(op_type: str, index: int, is_early: bool) -> str:
    """What a node uses an operand as. Layers add and multiply; what is subtracted or divided by is a statistic."""
    if op_type in ("Sub", "Div") and index == 1:
        return "statistic"
    return "input scaling" if is_early else "layer"


def _is_sinusoidal(weight: Weight) -> bool:
    """Whether a weight is a table of the sines and cosines of positions, side by side or interleaved."""
    width = typical(weight.type.shape[-1])
    if width % 2 or not 4 <= width <= _SAMPLED_ELEMENTS or weight.nbytes < 4 * width * weight.type.dtype.itemsize:
        return False
    rows = elements(weight, 0, 4 * width).reshape(4, width)[2:]  # One of the first two may be for padding.
    if not (np.abs(rows) <= 1).all():
        return False
    squares = np.square(rows)
    sums = squares.reshape(2, -1, 2).sum(2), squares.reshape(2, 2, -1).sum(1)
    return any(np.allclose(each, 1, atol=1e-4) for each in sums) and not np.isin(squares, (0, 1)).all()


def _is_binary_mask(weight: Weight) -> bool:
    """Whether a weight is a triangle of ones. Training may start from other such patterns, as from the identity."""
    *_, rows, columns = 1, 1, *map(typical, weight.type.shape)
    if rows != columns or not 2 < rows <= _SAMPLED_ELEMENTS:
        return False
    top = elements(weight, 0, 3 * columns).reshape(3, columns)
    return any(
        np.array_equal(top, each) for k in (-1, 0) for each in (np.tri(3, columns, k), 1 - np.tri(3, columns, k))
    )
