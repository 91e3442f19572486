"""`Variable` and `Parameter`: what a program declares. Their values are in a `Scope`."""

from __future__ import annotations

import numbers
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from holdall.base.errors import InputError
from holdall.ir.sizes import symbol
from holdall.ir.types import FLOAT32, DType, ValueType, show_shape
from holdall.ops.tensor import checked_dtype

if TYPE_CHECKING:
    from holdall.fluid.framework import Block
    from holdall.fluid.operator import Operator

LOD_TENSOR = "LOD_TENSOR"
_SEVERAL = (list, tuple, set, frozenset)


class Setting:
    """An initializer, regularizer or clip. Ours never change, so clones share them."""

    def __deepcopy__(self, memo: object) -> Setting:
        return self


@dataclass(eq=False, repr=False)
class Variable:
    """A named tensor of a program, in whose shape -1 is unknown. Python's arithmetic on it appends ops.

    With `lod_level` 1, its rows are the steps of a batch of sequences, end to end.
    """

    __array_priority__ = 100

    block: Block
    name: str
    shape: tuple[int, ...] | None = None
    dtype: DType = FLOAT32
    lod_level: int = 0
    type: str = LOD_TENSOR
    persistable: bool = False
    stop_gradient: bool = False
    is_data: bool = False
    need_check_feed: bool = False
    _: KW_ONLY  # The details.
    error_clip: Any = None
    initializer: Any = None

    def __post_init__(self) -> None:
        self.lod_level = self.lod_level or 0
        if self.lod_level not in (0, 1) or self.type != LOD_TENSOR:
            raise InputError(
                f"variable {self.name!r} has lod_level {self.lod_level} and type {self.type}, but there are only "
                f"{LOD_TENSOR}s of level 0 or 1; pad the inner sequences to one length, and feed a mask"
            )
        self.dtype = checked_dtype(self.dtype)
        if self.shape is not None:
            if not all(size is None or isinstance(size, numbers.Integral) for size in self.shape):
                raise InputError(f"the shape of {self.name!r} must be integers, but got {self.shape!r}")
            self.shape = tuple(-1 if size is None or size < 0 else int(size) for size in self.shape)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            self.block.program._edited()
        super().__setattr__(name, value)

    @property
    def op(self) -> Operator | None:
        """The last op that writes it."""
        return next((op for op in reversed(self.block.ops) if self.name in op.output_arg_names), None)

    @property
    def _shape(self) -> tuple[int, ...]:
        if self.shape is None:
            raise InputError(f"variable {self.name!r} has no shape yet; declare one, or write to it first")
        return self.shape

    @property
    def _symbolic_type(self) -> ValueType:
        """Its type with named sizes. Unknown sizes on one axis are taken to be the same, but for sequences' rows."""
        first = f"rows_of_{self.name}" if self.lod_level else "batch"
        sizes = (symbol(f"axis_{axis}" if axis else first) if n < 0 else n for axis, n in enumerate(self._shape))
        return ValueType(self.dtype, tuple(sizes))

    def _allows(self, dtype: DType, shape: tuple[int, ...]) -> bool:
        declared = shape if self.shape is None else self.shape
        fits = len(declared) == len(shape) and all(n in (-1, size) for n, size in zip(declared, shape, strict=True))
        return fits and dtype == self.dtype

    def to_string(self, throw_on_error: bool = True, with_details: bool = False) -> str:
        """Its name, type and flags. `with_details` adds its initializer, clips and the like."""
        shape = "[?]" if self.shape is None else show_shape(self.shape)
        flags = [flag for flag in ("persistable", "stop_gradient", "is_data") if getattr(self, flag)]
        flags += ["lod_level=1"] * self.lod_level
        details = [f"{x.name}={getattr(self, x.name)!r}" for x in fields(self) if x.kw_only and with_details]
        return " ".join([type(self).__name__.lower(), f"{self.name}: {self.dtype}{shape}", *flags, *details])

    def __repr__(self) -> str:
        return self.to_string()

    def astype(self, dtype: DTypeLike) -> Variable:
        """Appends a cast to another element type, and returns its result."""
        return self._result("cast", {"X": self}, out_dtype=checked_dtype(dtype).name)

    def _result(self, op_type: str, inputs: dict[str, Variable], **attrs: Any) -> Variable:
        block = self.block.program.current_block()
        return block._append_new(op_type, inputs, attrs, {"Out": [block._free_name("tmp")]})[0]

    def _binary(self, op_type: str, other: Any, swapped: bool = False) -> Variable:
        if isinstance(other, numbers.Real):
            dtype = self.dtype if self.dtype.kind == "f" or float(other).is_integer() else FLOAT32
            other = self._result("fill_constant", {}, shape=[1], dtype=dtype.name, value=other)
            other.stop_gradient = True
        if not isinstance(other, Variable):
            raise TypeError(f"{self.name!r} can be combined with a number or a Variable, not a {type(other).__name__}")
        return self._result(op_type, {"X": other, "Y": self} if swapped else {"X": self, "Y": other})

    def __neg__(self) -> Variable:
        return self._result("scale", {"X": self}, scale=-1.0)

    def __add__(self, other: Variable | float) -> Variable:
        return self._binary("elementwise_add", other)

    def __sub__(self, other: Variable | float) -> Variable:
        return self._binary("elementwise_sub", other)

    def __rsub__(self, other: float) -> Variable:
        return self._binary("elementwise_sub", other, swapped=True)

    def __mul__(self, other: Variable | float) -> Variable:
        return self._binary("elementwise_mul", other)

    def __truediv__(self, other: Variable | float) -> Variable:
        return self._binary("elementwise_div", other)

    def __rtruediv__(self, other: float) -> Variable:
        return self._binary("elementwise_div", other, swapped=True)

    def __pow__(self, other: Variable | float) -> Variable:
        return self._binary("elementwise_pow", other)

    def __rpow__(self, other: float) -> Variable:
        return self._binary("elementwise_pow", other, swapped=True)

    def __lt__(self, other: Variable | float) -> Variable:
        return self._binary("less_than", other)

    def __le__(self, other: Variable | float) -> Variable:
        return self._binary("less_equal", other)

    def __gt__(self, other: Variable | float) -> Variable:
        return self._binary("less_than", other, swapped=True)

    def __ge__(self, other: Variable | float) -> Variable:
        return self._binary("less_equal", other, swapped=True)

    __radd__, __rmul__ = __add__, __mul__


@dataclass(eq=False, repr=False, kw_only=True)
class Parameter(Variable):
    """A variable that an optimizer may train."""

    trainable: bool = True
    optimize_attr: dict[str, Any] = field(default_factory=lambda: {"learning_rate": 1.0})
    regularizer: Any = None
    gradient_clip_attr: Any = None
    do_model_average: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.shape or min(self.shape) < 0:
            raise InputError(f"parameter {self.name!r} needs a shape with every size known, but got {self.shape}")
        self.persistable = True


def name_of(variable: Variable | str) -> str:
    if isinstance(variable, Variable):
        return variable.name
    if not isinstance(variable, str):
        raise TypeError(f"expected a Variable or its name, but got a {type(variable).__name__}")
    return variable


def listed(items: Any) -> list[Any]:
    """A list of what was given as one, as several or as None."""
    return [] if items is None else list(items) if isinstance(items, _SEVERAL) else [items]
