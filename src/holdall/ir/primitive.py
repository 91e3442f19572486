"""What a primitive states: its types, gradient, placement, kernel, loop axes and cost."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, NoReturn, TypeAlias

from holdall import _native
from holdall.base.errors import InputError
from holdall.ir.graph import Graph, Origin
from holdall.ir.layout import Layout
from holdall.ir.sizes import Dim, Shape, must_equal, product, typical
from holdall.ir.types import ValueType, show_shape

if TYPE_CHECKING:
    from holdall.ops.tensor import Tensor

Gradients: TypeAlias = "Sequence[Tensor | None]"
Labels: TypeAlias = Sequence[Hashable]
WHOLE = None  # The label of a dimension that cannot be cut.
CHANNELS_LAST = (0, 2, 3, 1)


class KernelCall(NamedTuple):
    """A kernel with its attributes, its loop axes, and a layout for each of its node's operands, in order.

    `axes` reads like an einsum: a label for each dimension of each operand, inputs first. An output is summed
    over each label that it lacks. That may be cut only between blocks, which restart at each multiple of `period`.
    Dimensions of one operand that share a label form one axis.
    """

    kernel: str
    inputs: Sequence[Layout]
    outputs: Sequence[Layout]
    attrs: Sequence[Dim] = ()
    axes: Sequence[Labels] = ()
    period: Dim = 1
    flops: Dim = 0


@dataclass(frozen=True)
class Backward:
    """What a gradient rule is given. An output that reaches no target has the gradient None."""

    grads: Gradients
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    wanted: Sequence[bool]

    @property
    def grad(self) -> Tensor:
        """The gradient of the only output."""
        assert self.grads[0] is not None
        return self.grads[0]

    def each(self, *rules: Callable[[], Tensor] | None) -> Gradients:
        """Takes a rule for each input, and runs those that are wanted."""
        return [rule() if rule and wanted else None for rule, wanted in zip(rules, self.wanted, strict=False)]


class Primitive:
    """An op that is not made of others, with all that eager mode, gradients and the planner need to know of it.

    A subclass is a frozen dataclass whose fields are the op's attributes. One that adds no field to another dataclass
    needs no decorator, each of which adds half a millisecond to `import holdall`.
    """

    checks_data: ClassVar[bool] = False  # Its kernel can refuse its input, so it runs before any weight changes.
    repeatable: ClassVar[bool] = True  # It may be run again, in place of keeping its results.
    ends_stage: ClassVar[bool] = False  # It has no kernel: the runtime sees to it between two plans.
    measures: Shape = ()  # The named sizes that are known once it has run.
    graphs: tuple[Graph, ...] = ()  # Its branches, or its body.
    origins: tuple[Origin, ...] = ()  # Of a fused primitive: one for each op, in order.

    @property
    def name(self) -> str:
        return _snake_case(type(self).__name__)

    @property
    def settings(self) -> str:
        """The attributes, for a graph's text."""
        return _shown(self)

    def infer(self, inputs: Sequence[ValueType]) -> list[ValueType]:
        """The output types. Raises InputError if the inputs do not fit."""
        raise NotImplementedError

    def gradient(self, back: Backward) -> Gradients:
        """The inputs' gradients, written in ops. Trailing Nones may be left out."""
        raise InputError(f"{self.name} has no gradient; wrap its result in stop_gradient")

    def accepts(self, index: int, layout: Layout) -> bool:
        """Whether the kernel can read an input in this layout. If not, it is given a dense copy."""
        return True

    def place(self, inputs: Sequence[Layout], outputs: Sequence[ValueType]) -> list[Layout]:
        """A contiguous layout for each output."""
        return [Layout.dense(output) for output in outputs]

    def place_results(
        self, inputs: Sequence[Layout], outputs: Sequence[ValueType], delivered: Sequence[bool]
    ) -> list[Layout]:
        """Places the outputs, knowing which are `delivered` to the caller, who needs them row-major or copied."""
        return self.place(inputs, outputs)

    def overwrites(self, output: int, index: int) -> bool:
        """Whether an output may be the memory of an input that is laid out exactly like it."""
        return False

    def call(self, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> KernelCall:
        raise NotImplementedError

    def require(self, condition: bool, problem: str, inputs: Sequence[ValueType]) -> None:
        if not condition:
            self.refuse(problem, inputs)

    def refuse(self, problem: str, inputs: Sequence[ValueType]) -> NoReturn:
        raise InputError(f"{self.name}: {problem}, but got {', '.join(map(str, inputs))}")

    def require_floats(self, inputs: Sequence[ValueType]) -> None:
        dtype = inputs[0].dtype
        self.require(dtype.kind == "f" and all(x.dtype == dtype for x in inputs), "needs one float type", inputs)


class View(Primitive):
    """A primitive that moves no data: its outputs are its input's storage under other layouts."""

    def view(self, layout: Layout) -> list[Layout]:
        raise NotImplementedError


@functools.cache
def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


def _shown(setting: object) -> str:
    if is_dataclass(setting):
        shown = [f"{each.name}={_shown(getattr(setting, each.name))}" for each in fields(setting) if each.repr]
        return f"({', '.join(shown)})" if shown else ""
    return show_shape(setting) if isinstance(setting, tuple) else str(setting)


def real(number: float) -> int:
    """A float as a kernel attribute."""
    bits: int = struct.unpack("q", struct.pack("d", number))[0]
    return bits


def same_shape(left: Shape, right: Shape) -> bool:
    return left == right or (len(left) == len(right) and all(map(must_equal, left, right)))


def broadcast_shapes(op: str, shapes: Sequence[Shape]) -> Shape:
    if shapes and shapes.count(shapes[0]) == len(shapes):
        return tuple(shapes[0])
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1 and result[axis] != 1 and not must_equal(result[axis], size):
                raise InputError(f"{op}: shapes {' and '.join(map(show_shape, shapes))} do not broadcast")
            if result[axis] == 1:
                result[axis] = size
    return tuple(result)


def like_widest(inputs: Sequence[Layout], output: ValueType) -> Layout:
    """A dense layout in the axis order of the input that is broadcast least. Channels-last data wins a tie."""
    orders = [(each.strides.count(0), tuple(each.order())) for each in inputs if each.rank == output.rank]
    best = min(((repeats, order != CHANNELS_LAST, order) for repeats, order in orders), default=None)
    return Layout.dense(output, best and best[-1])


def sum_period(summed: Shape) -> Dim:
    """Where the blocks of a sum over these axes restart: at each example, or each group of very short ones."""
    example = product(summed[1:])
    if not isinstance(example, int) or example >= 32:
        return example if typical(example) > 0 else _native.SUM_BLOCK
    return _native.SUM_BLOCK // example * example if example else 1
