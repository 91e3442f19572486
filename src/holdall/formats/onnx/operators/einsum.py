"""Einsum, as transposes, sums and matrix products, taking its operands from left to right."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from holdall import ops
from holdall.formats.onnx.operators.table import operator, require
from holdall.ir.primitive import broadcast_shapes
from holdall.ir.sizes import Dim
from holdall.ops.indexing import take_points
from holdall.ops.interpreter import apply
from holdall.ops.products import Matmul
from holdall.ops.tensor import Tensor, promoted

_SPARE_LABELS = "0123456789+="  # For the axes that an ellipsis stands for, counted from the right.
_MOST_OPERANDS = 256  # Each product looks at all that are still to come.


class _Term(NamedTuple):
    """An operand or a partial result, with a label for each axis."""

    tensor: Tensor
    labels: str

    def arranged(self, labels: Sequence[str]) -> Tensor:
        return ops.transpose(self.tensor, [self.labels.index(label) for label in labels])

    def without_repeats(self) -> _Term:
        """Takes the diagonal for each label that comes twice."""
        for label in self.labels:
            if (count := self.labels.count(label)) > 1:
                order = sorted(range(len(self.labels)), key=lambda axis: self.labels[axis] != label)
                x = ops.transpose(self.tensor, order)
                diagonal = take_points(x, [ops.arange(x.shape[0])] * count)
                return _Term(diagonal, label + self.labels.replace(label, "")).without_repeats()
        return self

    def summed_but(self, needed: str) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        total = ops.sum(self.tensor, axes).astype(self.tensor.dtype)
        return _Term(total, "".join(label for label in self.labels if label in needed))


def _contracted(left: _Term, right: _Term, needed: str) -> _Term:
    left, right = left.summed_but(needed + right.labels), right.summed_but(needed + left.labels)
    shared = [label for label in left.labels if label in right.labels]
    batch, terms = [label for label in shared if label in needed], [label for label in shared if label not in needed]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (left, right))
    sizes: dict[str, Dim] = {}
    for term in (left, right):
        for label, size in zip(term.labels, term.tensor.shape, strict=True):
            (sizes[label],) = broadcast_shapes("einsum", [(sizes.get(label, 1),), (size,)])
    a, b = (
        ops.broadcast_to(term.arranged(labels), [sizes[label] for label in labels])
        for term, labels in ((left, batch + rows + terms), (right, batch + terms + columns))
    )
    labels = "".join(batch + rows + columns)
    if a.dtype.kind == "f":
        return _Term(apply(Matmul(len(batch), len(rows), len(terms)), a, b), labels)
    a, b = ops.expand_dims(a, range(-len(columns), 0)), ops.expand_dims(b, range(len(batch), len(batch + rows)))
    return _Term(a * b, "".join(batch + rows + terms + columns)).summed_but(labels)


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    require(len(operands) <= _MOST_OPERANDS, f"Einsum of more than {_MOST_OPERANDS} inputs")
    sources, arrow, result = equation.replace(" ", "").partition("->")
    terms, widest = [], 0
    for x, labels in zip(promoted(*operands), sources.split(","), strict=True):
        hidden = x.ndim - len(labels.replace("...", ""))
        widest, labels = max(widest, hidden), labels.replace("...", _SPARE_LABELS[:hidden][::-1])
        if len(labels) != x.ndim:
            raise ValueError(equation)
        terms.append(_Term(x, labels).without_repeats())
    if not arrow:
        result = "..." + "".join(sorted(label for label in sources if label.isalpha() and sources.count(label) == 1))
    result = result.replace("...", _SPARE_LABELS[:widest][::-1])
    total = terms[0]
    for index, term in enumerate(terms[1:], 2):
        total = _contracted(total, term, result + "".join(later.labels for later in terms[index:]))
    return total.summed_but(result).arranged(result)
