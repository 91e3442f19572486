"""`Tensor` and `Variable`. Their operators only forward to the op functions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, Protocol, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import DTypeLike

from holdall import _native, ops
from holdall.base.errors import InputError, StateError
from holdall.base.settings import plain_settings
from holdall.ir.graph import Value
from holdall.ir.sizes import Dim, Shape, Size
from holdall.ir.types import BOOL, FLOAT32, INT64, Array, DType, ValueType
from holdall.ops.interpreter import current
from holdall.ops.storage import Form, borrowed

TensorLike: TypeAlias = "Operators | Array | np.generic | float | Size | Sequence[Any]"
DTYPES = tuple(map(np.dtype, _native.DTYPES))
_NATIVE = {dtype: dtype for dtype in DTYPES}
_DLPACK_CPU = (1, 0)


class Operators:
    """What tensors and variables share."""

    __slots__ = ()
    __array_priority__ = 100  # So that `array + tensor` comes here.
    type: ValueType

    @property
    def shape(self) -> Shape:
        """The size of each axis. In a capture, some may be symbolic."""
        return self.type.shape

    @property
    def dtype(self) -> DType:
        """The element type, as NumPy's."""
        return self.type.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.type.shape)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        return ops.transpose(self)

    def numpy(self) -> Array:
        """A copy of the numbers."""
        return np.array(as_tensor(self).array, order="C")

    def astype(self, dtype: DTypeLike) -> Tensor:
        """The tensor converted to another element type."""
        return ops.astype(self, dtype)

    def reshape(self, *shape: Any) -> Tensor:
        """The same elements under another shape, given as a sequence or as several sizes. One may be -1."""
        return ops.reshape(self, shape[0] if len(shape) == 1 else shape)

    def sum(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
        """The sum over the given axes, or over all."""
        return ops.sum(self, axis, keepdims)

    def mean(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
        """The mean over the given axes, or over all."""
        return ops.mean(self, axis, keepdims)

    def max(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
        """The largest entry over the given axes, or over all."""
        return ops.max(self, axis, keepdims)

    def min(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
        """The smallest entry over the given axes, or over all."""
        return ops.min(self, axis, keepdims)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(as_tensor(self).array, dtype=dtype, copy=copy)

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, copy: bool | None = None, **others: Any) -> Any:
        array = as_tensor(self).array
        # Before version 1, DLPack cannot say "read-only"; and a negative stride makes PyTorch abort.
        if copy is None and ((max_version or (0, 0)) < (1, 0) or min(array.strides, default=0) < 0):
            array = array.copy()
        return array.__dlpack__(max_version=max_version, copy=copy, **others)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def item(self) -> Any:
        """The only element, as a Python number."""
        array = as_tensor(self).array
        if array.size != 1:
            raise InputError(f"a tensor of type {self.type} is not one number; reduce it or call .numpy()")
        return array.item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            raise TypeError(f"a tensor of type {self.type} has no fixed length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Tensor:
        return ops.getitem(self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError("a tensor is immutable; make a new one with ha.where, and give it to a variable with assign")

    def __pos__(self) -> Tensor:
        return as_tensor(self)

    def __neg__(self) -> Tensor:
        return ops.negative(self)

    def __abs__(self) -> Tensor:
        return ops.abs(self)

    def __invert__(self) -> Tensor:
        return ops.logical_not(self)

    def __add__(self, other: TensorLike) -> Tensor:
        return ops.add(self, other)

    def __radd__(self, other: TensorLike) -> Tensor:
        return ops.add(other, self)

    def __sub__(self, other: TensorLike) -> Tensor:
        return ops.subtract(self, other)

    def __rsub__(self, other: TensorLike) -> Tensor:
        return ops.subtract(other, self)

    def __mul__(self, other: TensorLike) -> Tensor:
        return ops.multiply(self, other)

    def __rmul__(self, other: TensorLike) -> Tensor:
        return ops.multiply(other, self)

    def __truediv__(self, other: TensorLike) -> Tensor:
        return ops.divide(self, other)

    def __rtruediv__(self, other: TensorLike) -> Tensor:
        return ops.divide(other, self)

    def __pow__(self, other: TensorLike) -> Tensor:
        return ops.power(self, other)

    def __rpow__(self, other: TensorLike) -> Tensor:
        return ops.power(other, self)

    def __matmul__(self, other: TensorLike) -> Tensor:
        return ops.matmul(self, other)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return ops.matmul(other, self)

    def __and__(self, other: TensorLike) -> Tensor:
        return ops.logical_and(self, other)

    def __rand__(self, other: TensorLike) -> Tensor:
        return ops.logical_and(other, self)

    def __ror__(self, other: TensorLike) -> Tensor:
        return ops.logical_or(other, self)

    def __or__(self, other: TensorLike) -> Tensor:
        return ops.logical_or(self, other)

    def __lt__(self, other: TensorLike) -> Tensor:
        return ops.less(self, other)

    def __le__(self, other: TensorLike) -> Tensor:
        return ops.less_equal(self, other)

    def __gt__(self, other: TensorLike) -> Tensor:
        return ops.greater(self, other)

    def __ge__(self, other: TensorLike) -> Tensor:
        return ops.greater_equal(self, other)

    def __eq__(self, other: TensorLike) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else ops.equal(self, other)

    def __ne__(self, other: TensorLike) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else ops.not_equal(self, other)

    __hash__ = object.__hash__


class Tensor(Operators):
    """An immutable array: either numbers at hand, or a value of the graph that is being captured."""

    __slots__ = ("__weakref__", "form", "mark", "source", "step", "type")

    def __init__(self, source: _native.Buffer | Array | Value, form: Form | None = None) -> None:
        """A buffer comes with its form. An array, which nobody may change, is borrowed whenever an op reads it."""
        self.source: Any = source  # `TensorFields` in native/python/eager sets the same fields.
        self.form = form
        self.type = form.type if form else _type_of(source)
        self.mark: Any = ()  # The tapes that track it,
        self.step: Any = None  # and what they recorded of the op that made it.

    @property
    def array(self) -> Array:
        """The numbers, not copied, and not to be changed."""
        if isinstance(self.source, Value):
            raise InputError(
                f"{self.source!r} is a captured value, which has no numbers until the model runs, so Python cannot "
                "read it or branch on it; return it as an output, or choose with ha.where or ha.cond"
            )
        array: Array = self.source.array(self.form.strided) if self.form else self.source
        return array

    @property
    def value(self) -> Value:
        """The graph's value that it stands for, in a capture."""
        assert isinstance(self.source, Value)
        return self.source

    def untracked(self) -> Tensor:
        """The same numbers, as a tensor that no tape knows."""
        return FIELDS.untracked(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return constant, (self.array,)

    def __repr__(self) -> str:
        if isinstance(self.source, Value):
            return f"Tensor({self.source!r})"
        return f"Tensor({_shown(self, 'Tensor(')})"


FIELDS = _native.TensorFields(Tensor)


def _type_of(source: Any) -> ValueType:
    return source.type if isinstance(source, Value) else ValueType(source.dtype, source.shape)


def _shown(tensor: Tensor, prefix: str) -> str:
    return f"{np.array2string(tensor.array, separator=', ', prefix=prefix)}, {tensor.type}"


class Holder(Protocol):
    """What has a variable's numbers: a tensor, or the runtime once a captured function has changed them."""

    def untracked(self) -> Tensor: ...


class Variable(Operators):
    """A tensor that can be given a new value. A captured function's variables become its model's weights."""

    __slots__ = ("__weakref__", "held", "mark", "name", "trainable", "type")

    @plain_settings
    def __init__(
        self, value: TensorLike, dtype: DTypeLike | None = None, *, name: str | None = None, trainable: bool = True
    ) -> None:
        tensor = value if isinstance(value, Tensor) and value.form and dtype is None else constant(value, dtype)
        self.held: Holder = tensor.untracked()
        self.type = tensor.type
        self.name = name
        self.trainable = trainable and self.dtype.kind == "f"
        self.mark: Any = ()  # The tapes that watch it.

    def assign(self, value: TensorLike) -> Variable:
        """Gives it a new value of the same shape. What was read from it before keeps the old one."""
        tensor = as_tensor(value, self.dtype)
        if tensor.shape != self.shape or not np.can_cast(tensor.dtype, self.dtype, "same_kind"):
            raise InputError(f"variable {self.name or ''!r} is {self.type} and cannot be assigned {tensor.type}")
        current().assign(self, ops.astype(tensor, self.dtype).untracked())
        return self

    def assign_add(self, change: TensorLike) -> Variable:
        """Adds to the value, and returns this variable."""
        return self.assign(self + change)

    def assign_sub(self, change: TensorLike) -> Variable:
        """Subtracts from the value, and returns this variable."""
        return self.assign(self - change)

    def _refuse_in_place(self, other: object) -> NoReturn:
        raise StateError("an in-place operator would replace the variable with a tensor; use assign or assign_add")

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __imatmul__ = _refuse_in_place

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Variable, name=self.name, trainable=self.trainable), (self.held.untracked(),)

    def __repr__(self) -> str:
        name = "" if self.name is None else f", name={self.name!r}"
        return f"Variable({_shown(self.held.untracked(), 'Variable(')}{name})"


def checked_dtype(dtype: DTypeLike) -> DType:
    try:
        given = np.dtype(dtype)
    except TypeError:
        raise InputError(f"{dtype!r} is not an element type; tensors hold {', '.join(_native.DTYPES)}") from None
    native = _NATIVE.get(given if given.isnative else given.newbyteorder("="))
    if native is None:
        what = "strings" if given.kind in "SUT" else given
        raise InputError(f"tensors cannot hold {what}, only {', '.join(_native.DTYPES)}")
    return native


def constant(value: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor with a copy of `value`. Python floats become float32; arrays, also by DLPack, keep their type."""
    try:
        foreign = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        found = np.from_dlpack(value) if foreign else np.asarray(value)  # type: ignore[arg-type]
        is_array = foreign or hasattr(value, "dtype")
        if dtype is None or found.dtype.kind not in "biuf":
            dtype = FLOAT32 if found.dtype.kind == "f" and not is_array else found.dtype
        array = np.array(found if is_array else value, checked_dtype(dtype), order="C")
    except InputError:
        raise
    except (TypeError, ValueError, OverflowError, BufferError) as error:
        raise InputError(f"cannot make a tensor of this {type(value).__name__}: {error}") from None
    return Tensor(*borrowed(array))


def is_number(value: object) -> TypeGuard[float | Size]:
    """Whether `value` is a plain number or a symbolic size, which takes its type from the tensor beside it."""
    return type(value) in (float, int, bool, Size)


def as_tensor(value: TensorLike, beside: DType | None = None) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Variable):
        return current().read(value)
    if is_number(value):
        own = FLOAT32 if type(value) is float else BOOL if type(value) is bool else INT64
        return ops.scalar(value, own if beside is None or KIND_RANK[beside.kind] < KIND_RANK[own.kind] else beside)
    if not isinstance(value, list | tuple):
        return constant(value)
    if _holds_tensors(value):  # Copying their numbers would cut them off from their gradients.
        return ops.stack(promoted(*value))
    return constant(value, beside if beside is not None and beside.kind == "f" else None)


def _holds_tensors(items: Sequence[Any]) -> bool:
    return any(_holds_tensors(x) if isinstance(x, list | tuple) else isinstance(x, Operators) for x in items)


KIND_RANK = {"b": 0, "u": 1, "i": 1, "f": 2}


def promoted(*values: TensorLike) -> list[Tensor]:
    """The values as tensors of one type. A float beats any integer, and plain numbers widen nothing of their kind."""
    tensors: list[Any] = []
    beside = None
    for value in values:
        if not (is_number(value) or isinstance(value, list | tuple)):
            value = as_tensor(value)
            beside = value.type.dtype if beside is None else beside
        tensors.append(value)
    dtypes = set()
    for index, value in enumerate(tensors):
        tensors[index] = value = as_tensor(value, beside)
        dtypes.add(value.type.dtype)
    if len(dtypes) == 1:
        return tensors
    widest = np.result_type(*([dtype for dtype in dtypes if dtype.kind == "f"] or dtypes))
    return [ops.astype(tensor, widest) for tensor in tensors]


def promoted_pair(x1: TensorLike, x2: TensorLike) -> Sequence[Tensor]:
    """Promotes two values, by a short way for tensors of one type, which are by far the commonest."""
    if not isinstance(x1, Operators):
        return promoted(x1, x2)
    a = x1 if type(x1) is Tensor else as_tensor(x1)
    b = x2 if type(x2) is Tensor else as_tensor(x2, a.type.dtype)
    return (a, b) if a.type.dtype is b.type.dtype else promoted(a, b)


def as_shape(shape: Dim | Sequence[Dim]) -> Shape:
    sizes = shape if isinstance(shape, Iterable) else [shape]
    try:
        return tuple([size if isinstance(size, Size) else operator.index(size) for size in sizes])
    except TypeError:
        raise InputError(f"a shape holds integers, but got {shape!r}") from None


def checked_number(name: str, value: float) -> float:
    """A setting as a float. It is checked here, since otherwise only a kernel's call would read it."""
    if not hasattr(value, "__float__"):
        raise InputError(f"{name} is a number, but got {value!r}")
    return float(value)


def checked_axis(axis: int, rank: int) -> int:
    if not hasattr(axis, "__index__") or not -rank <= axis < rank:
        raise InputError(f"axis {axis!r} is out of range for a tensor of {rank} dimensions")
    return int(axis) % rank


def checked_axes(axes: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(rank))
    result = tuple([checked_axis(axis, rank) for axis in (axes if isinstance(axes, Iterable) else [axes])])
    if len(set(result)) < len(result):
        raise InputError(f"axes {axes} name one axis twice")
    return result
