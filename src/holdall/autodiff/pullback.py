"""A primitive's gradient rule, traced once for given types. The trace shows which tensors the rule reads."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from holdall.base.errors import InputError
from holdall.ir.primitive import Backward, Gradients, Primitive
from holdall.ir.types import ValueType
from holdall.ops.builder import GraphBuilder
from holdall.ops.replay import Replay
from holdall.ops.tensor import Tensor


class Pullback:
    """A primitive's traced gradient for given input types, wanted inputs, and outputs whose gradient is `absent`.

    `kept` are the positions, among the inputs and then the outputs, of the tensors that the gradient needs.
    """

    def __init__(
        self, primitive: Primitive, types: tuple[ValueType, ...], wanted: tuple[bool, ...], absent: tuple[int, ...]
    ) -> None:
        self._primitive, self._types, self._wanted, self._absent = primitive, types, wanted, absent
        self._refusal = ""
        builder = GraphBuilder()
        with builder.active():
            results = primitive.infer(types)
            tensors = [builder.input(f"in{index}", each) for index, each in enumerate([*types, *results, *results])]
            self._first_grad = len(types) + len(results)
            parts = self._trace(tensors) if any(each.dtype.kind == "f" for each in results) else {}
        graph = builder.finish({str(index): part for index, part in parts.items()})
        self._replay = Replay(graph, [tensor.value for tensor in tensors])
        numbers = dict(zip(parts, self._replay.results, strict=True))
        self._parts = [numbers.get(index, -1) for index in range(len(types))]
        self.flows = bool(parts or self._refusal)
        self.kept = [index for index in range(self._first_grad) if self._refusal or index in self._replay.reads]
        for node in builder.nodes:
            node.outputs = ()  # A node and its values form a cycle, and the collector may be off.

    def _trace(self, tensors: Sequence[Tensor]) -> dict[int, Tensor]:
        inputs, outputs = tensors[: len(self._types)], tensors[len(self._types) : self._first_grad]
        grads = [
            grad if grad.dtype.kind == "f" and index not in self._absent else None
            for index, grad in enumerate(tensors[self._first_grad :])
        ]
        try:
            parts = self._primitive.gradient(Backward(grads, inputs, outputs, self._wanted))
        except InputError as error:  # No fault unless this gradient is asked for.
            self._refusal, parts = str(error), []
        return {index: part for index, part in enumerate(parts) if part is not None and self._wanted[index]}

    def apply(self, saved: Mapping[int, Tensor], grads: Gradients, wanted: tuple[bool, ...]) -> Gradients:
        absent = tuple(index for index, grad in enumerate(grads) if grad is None) if len(grads) > 1 else ()
        if wanted != self._wanted or absent != self._absent:
            return pullback(self._primitive, self._types, wanted, absent).apply(saved, grads, wanted)
        if self._refusal:
            raise InputError(self._refusal)
        held: dict[int, Any] = {**saved, self._first_grad: grads[0]}
        if len(grads) > 1:
            held.update(enumerate(grads, self._first_grad))
        self._replay.run(held)
        return [*map(held.get, self._parts)]


pullback = functools.lru_cache(maxsize=1024)(Pullback)
