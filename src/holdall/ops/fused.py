"""A chain of pointwise primitives that runs as one call of the map kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from holdall.ir.graph import Origin
from holdall.ir.primitive import Backward, Gradients, broadcast_shapes
from holdall.ir.sizes import Dim
from holdall.ir.types import DType, ValueType
from holdall.ops.interpreter import apply
from holdall.ops.pointwise import Mapped, Pointwise
from holdall.ops.tensor import Tensor


class Step(NamedTuple):
    primitive: Pointwise
    dtype: DType
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Fused(Mapped):
    """A chain of pointwise steps. Values are numbered, inputs first and then steps, and `results` picks the outputs."""

    steps: tuple[Step, ...] = field(repr=False)
    results: tuple[int, ...] = field(repr=False)
    origins: tuple[Origin, ...] = field(default=(), compare=False, repr=False)

    @property
    def name(self) -> str:
        names = dict.fromkeys(step.primitive.name for step in self.steps if step.arguments)
        return "+".join(names)

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        shape = broadcast_shapes(self.name, [x.shape for x in inputs])
        return [ValueType(self.steps[result - len(inputs)].dtype, shape) for result in self.results]

    def program(self, inputs: int, outputs: Sequence[DType]) -> list[Dim]:
        words = (word for step in self.steps for word in step.primitive.instruction(step.dtype, step.arguments))
        return [len(self.steps), *words, *self.results]

    def gradient(self, back: Backward) -> Gradients:
        """Computes the chain again, so that the backward pass keeps nothing from inside it."""
        values, varying = list(back.inputs), list(back.wanted)
        outputs = dict(zip(self.results, back.outputs, strict=True))
        for number, (primitive, dtype, arguments) in enumerate(self.steps, len(values)):
            values.append(outputs[number] if number in outputs else apply(primitive, *(values[i] for i in arguments)))
            varying.append(dtype.kind == "f" and any(varying[i] for i in arguments))

        grads: dict[int, Tensor | None] = dict(zip(self.results, back.grads, strict=True))
        for number, (primitive, _, arguments) in reversed(list(enumerate(self.steps, len(back.inputs)))):
            if varying[number] and grads.get(number) is not None:
                operands, wanted = [values[i] for i in arguments], [varying[i] for i in arguments]
                parts = primitive.gradient(Backward([grads[number]], operands, [values[number]], wanted))
                for argument, part in zip(arguments, parts, strict=False):
                    if part is not None:
                        total = grads.get(argument)
                        grads[argument] = part if total is None else total + part
        return [grads.get(number) for number in range(len(back.inputs))]
