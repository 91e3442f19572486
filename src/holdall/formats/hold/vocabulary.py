"""The operators that a .hold file may name, and how each is built from a file.

Files are kept for good, so an operator's name, attributes and meaning never change. New ones go in a new entry of
`_VOCABULARIES`. A builder checks all that the primitive's type rule takes on trust from the op functions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from holdall import ops
from holdall.base.errors import InputError
from holdall.formats.hold.sizes import decoded_size
from holdall.ir.encodings import ENCODINGS, HALF_BITS
from holdall.ir.primitive import same_shape
from holdall.ir.sizes import Dim, Shape, at_least
from holdall.ir.types import BOOL, FLOAT32, INT32, INT64, DType, ValueType
from holdall.ops import pointwise
from holdall.ops.attention import HIDDEN, Attention, Spans
from holdall.ops.compressed import CodedMatmul, IntegerMatmul
from holdall.ops.creation import Iota
from holdall.ops.experts import ExpertMatmul
from holdall.ops.functional import checked_probability
from holdall.ops.indexing import Take, scatter_add, take_rows
from holdall.ops.interpreter import apply, apply_all
from holdall.ops.normalization import Normalize, RequireFinite, Softmax, label_statistics
from holdall.ops.pointwise import Bitcast, Cast
from holdall.ops.products import Matmul
from holdall.ops.recurrent import DeltaRule, DeltaRuleGrad, ShortConv
from holdall.ops.reductions import ArgExtreme, Cumsum, Reduce
from holdall.ops.rotary import Rotate
from holdall.ops.selection import UPDATES, TopK, scatter
from holdall.ops.slicing import Concatenate, Embed, Slice, Split
from holdall.ops.tensor import DTYPES, Tensor
from holdall.ops.views import Broadcast, Reshape, StopGradient, Transpose
from holdall.ops.widening import widened
from holdall.ops.windows import Conv, ConvInputGrad, Pool, Window
from holdall.rewrite.matching import operands

CONSTANT = "constant"  # Its numbers are a tensor of the file, so the reader and the writer see to it.
STAGE_OPERATORS = ("measure", "cond", "loop")  # They hold graphs or name sizes, so `control.py` sees to them.

_UNARY = "negative abs sign floor ceil round relu sqrt exp log sin cos tanh sigmoid erf isnan isinf logical_not"
_BINARY = "add subtract multiply divide fmod power maximum minimum equal less less_equal logical_and logical_or uniform"
_DTYPES = {dtype.name: dtype for dtype in DTYPES}
_NOT_FINITE = ("inf", "-inf", "nan")


def require(condition: bool, problem: str, *shown: object) -> None:
    """Raises InputError unless the condition holds. Only then is `problem` filled in, since showing types is slow."""
    if not condition:
        raise InputError(problem.format(*shown))


class Attributes:
    """A node's attributes, each checked as it is taken. What is left at the end is unknown."""

    def __init__(self, stored: Mapping[str, Any], names: Mapping[str, Dim]) -> None:
        self.left, self._names = {**stored}, names

    def take(self, key: str, *kinds: type) -> Any:
        value = self.left.pop(key, None)
        require(type(value) in kinds, "its attribute {!r} is missing or of the wrong kind", key)
        return value

    def flag(self, key: str) -> bool:
        return bool(self.take(key, bool))

    def real(self, key: str) -> float:
        value = self.take(key, float, int, str)
        require(not isinstance(value, str) or value in _NOT_FINITE, "its attribute {!r} is not a number", key)
        return float(value)

    def size(self, key: str) -> Dim:
        return decoded_size(self.take(key, int, str, dict), self._names)

    def sizes(self, key: str) -> Shape:
        return tuple(decoded_size(each, self._names) for each in self.take(key, list))

    def integer(self, key: str) -> int:
        return self._whole(self.take(key, int))

    def integers(self, key: str) -> tuple[int, ...]:
        return tuple(map(self._whole, self.take(key, list)))

    def _whole(self, value: Any) -> int:
        require(type(value) is int and abs(value) < 2**62, "{!r} is not an integer that fits", value)
        return int(value)

    def axis(self, x: Tensor) -> int:
        axis = self.integer("axis")
        require(0 <= axis < x.ndim, "{} has no axis {}", x.type, axis)
        return axis

    def dtype(self) -> DType:
        name = self.take("dtype", str)
        require(name in _DTYPES, "{!r} is not an element type", name)
        return _DTYPES[name]

    def window(self) -> Window:
        return Window(self.integers("strides"), self.integers("dilations"), self.sizes("before"), self.sizes("after"))


Builder = Callable[..., Tensor | Sequence[Tensor]]


def _function(name: str, arity: int) -> Builder:
    function = getattr(pointwise, name.upper())

    def build(given: Attributes, *operands: Tensor) -> Tensor:
        dtypes = [x.dtype for x in operands]
        require(len(dtypes) == arity, "it takes {} input(s)", arity)
        condition, alike = (dtypes[0], dtypes[1:]) if name == "where" else (BOOL, dtypes)
        require(condition == BOOL and len(set(alike)) == 1, "its inputs' element types do not agree")
        return apply(function, *operands)

    return build


def _scalar(given: Attributes) -> Tensor:
    dtype = given.dtype()
    return ops.scalar(given.real("value") if dtype.kind == "f" else given.take("value", int, bool), dtype)


def _range(given: Attributes) -> Tensor:
    count, dtype = given.size("count"), given.dtype()
    require(at_least(count, 0) and dtype in (INT32, INT64), "it needs a count from 0 on, and int32 or int64")
    return apply(Iota(count, dtype))


def _transpose(given: Attributes, x: Tensor) -> Tensor:
    axes = given.integers("axes")
    require(sorted(axes) == list(range(x.ndim)), "{} is no order of the axes of {}", axes, x.type)
    return apply(Transpose(axes), x)


def _require_inside(start: Dim, count: Dim, step: int, size: Dim) -> None:
    lowest, highest = (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]
    inside = count == 0 or (at_least(lowest, 0) and at_least(size, highest + 1))
    sound = step != 0 and at_least(count, 0) and at_least(size, 0)
    require(sound and inside, "{} steps of {} from {} leave an axis of {}", count, step, start, size)


def _slice(given: Attributes, x: Tensor) -> Tensor:
    cut = Slice(given.axis(x), given.size("start"), given.size("count"), given.integer("step"))
    _require_inside(cut.start, cut.count, cut.step, x.shape[cut.axis])
    return apply(cut, x)


def _spread(given: Attributes, x: Tensor) -> Tensor:
    embed = Embed(given.axis(x), given.size("start"), given.integer("step"), given.size("size"))
    _require_inside(embed.start, x.shape[embed.axis], embed.step, embed.size)
    return apply(embed, x)


def _concatenate(given: Attributes, *parts: Tensor) -> Tensor:
    require(len({x.dtype for x in parts}) == 1, "it needs inputs of one element type")
    return apply(Concatenate(given.axis(parts[0])), *parts)


def _with_rows(x: Tensor) -> Tensor:
    require(x.ndim > 0, "it takes no scalar")
    return x


def _require_rows(table: Tensor, indices: Tensor, updates: Tensor) -> None:
    (rows,) = Take().infer([_with_rows(table).type, indices.type, indices.type])
    require(updates.dtype == rows.dtype and same_shape(updates.shape, rows.shape), "the updates must be {}", rows)


def _scatter_add(given: Attributes, table: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    _require_rows(table, indices, updates)
    return scatter_add(table, indices, updates)


def _scatter(given: Attributes, table: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    update = given.take("update", str)
    require(update in UPDATES, "{!r} is no way to update a row", update)
    _require_rows(table, indices, updates)
    return scatter(update, table, indices, updates)


def _recurrence(cell: Any) -> Builder:
    def build(given: Attributes, *operands: Tensor) -> list[Tensor]:
        from holdall.control.recurrence import Recur

        hiddens, _, *memory = apply_all(Recur(cell), *operands)
        return [hiddens, *memory]

    return build


def _reduction(kind: Any) -> Builder:
    def build(given: Attributes, x: Tensor) -> Tensor:
        axes = given.integers("axes")
        require(bool(axes) and list(axes) == sorted({*axes} & {*range(x.ndim)}), "{} has no axes {}", x.type, axes)
        return apply(Reduce(kind, axes), x)

    return build


def _matmul(given: Attributes, a: Tensor, b: Tensor) -> Tensor:
    batch, terms = given.integer("batch"), given.integer("terms")
    require(min(batch, terms) >= 0 and batch + terms <= min(a.ndim, b.ndim), "its inputs have too few axes")
    return apply(Matmul(batch, a.ndim - batch - terms, terms), a, b)


def _coded_matmul(given: Attributes, a: Tensor, codes: Tensor, *steps: Tensor) -> Tensor:
    coding, block = given.take("coding", str), given.integer("block")
    if coding in ENCODINGS:
        require(not steps and codes.ndim == 2 and a.dtype == FLOAT32, "it multiplies float32 by a matrix of halves")
        return a @ widened(codes, coding)
    return apply(CodedMatmul(coding, block), a, codes, *steps)


def _rounding_matmul(given: Attributes, a: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return apply(CodedMatmul(given.take("coding", str), given.integer("block"), rounds=True), a, codes, scales, zeros)


def _widen(given: Attributes, bits: Tensor) -> Tensor:
    """Looks through the cast that made the int32, so that products read a weight's bits where they lie."""
    require(bits.dtype == INT32, "it needs a half's bits as int32")
    [source] = operands(bits.value, Cast(INT32)) or [bits.value]
    halves = Tensor(source) if source.type.dtype == HALF_BITS else bits.astype(HALF_BITS)
    return widened(halves, given.take("coding", str))


def _conv_transpose(given: Attributes, x: Tensor, weight: Tensor) -> Tensor:
    window, groups, shape = given.window(), given.integer("groups"), given.sizes("shape")
    (back,) = Conv(window, groups).infer([ValueType(x.dtype, shape), weight.type])
    require(same_shape(back.shape, x.shape) and all(at_least(size, 0) for size in shape), "its shape does not fit")
    return apply(ConvInputGrad(window, groups, shape), x, weight)


def _pooling(kind: Any) -> Builder:
    return lambda given, x: apply(Pool(kind, given.integers("kernel"), given.window()), x)


def _softmax_statistics(given: Attributes, logits: Tensor, labels: Tensor) -> list[Tensor]:
    require(labels.dtype == INT64, "its labels must be int64")
    return label_statistics(logits, labels, given.integer("ignored"))


def _attention(given: Attributes, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    operands = [query, key, value] if mask is None else [query, key, value, mask]
    fits = all(x.ndim == 4 and same_shape(x.shape[:2], query.shape[:2]) for x in operands)
    fits = fits and (mask is None or same_shape(mask.shape[2:], (query.shape[2], key.shape[2])))
    require(fits, "its inputs must have four axes, and agree in batch, heads and positions")
    return apply(Attention(given.real("scale"), given.flag("zero_empty_rows")), *operands)


def _positional_attention(given: Attributes, query: Tensor, key: Tensor, value: Tensor, *rest: Tensor) -> Tensor:
    spans, dropout = None, checked_probability(given.real("dropout"))
    if given.flag("spans"):
        spans = Spans(given.flag("causal"), given.integer("width") or None, given.real("outside"))
        require(spans.outside <= HIDDEN and (spans.width or 0) >= 0, "its `outside` or `width` is out of range")
    count = 2 * bool(spans) + bool(dropout)
    require(len(rest) - count in (0, 1), "it takes {} inputs, and perhaps a mask", 3 + count)
    fits = all(x.ndim == 4 and same_shape(x.shape[:1], query.shape[:1]) for x in (query, key, value))
    fits = fits and all(x.dtype == INT64 and same_shape(x.shape, query.shape[:3]) for x in rest[:count])
    fits = fits and all(same_shape(x.shape, (*query.shape[:3], key.shape[2])) for x in rest[count:])
    require(fits, "its inputs must agree in batch, heads and positions, and its spans and seeds be int64")
    attention = Attention(given.real("scale"), given.flag("zero_empty_rows"), spans, dropout)
    return apply(attention, query, key, value, *rest)


def _rotate(given: Attributes, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return apply(Rotate(given.flag("interleaved"), given.flag("backwards")), x, cos, sin)


_FIRST_BUILDERS: dict[str, Builder] = {
    **{name: _function(name, 1) for name in _UNARY.split()},
    **{name: _function(name, 2) for name in _BINARY.split()},
    "where": _function("where", 3),
    **{kind: _reduction(kind) for kind in ("sum", "max", "min")},
    "scalar": _scalar,
    "size": lambda given: ops.scalar(given.size("value"), INT64),
    "range": _range,
    "identity": lambda given, x: x,
    "cast": lambda given, x: apply(Cast(given.dtype()), x),
    "stop_gradient": lambda given, x: apply(StopGradient(), x),
    "require_finite": lambda given, x: apply(RequireFinite(), x),
    "reshape": lambda given, x: apply(Reshape(given.sizes("shape")), x),
    "broadcast": lambda given, x: apply(Broadcast(given.sizes("shape")), x),
    "transpose": _transpose,
    "slice": _slice,
    "spread": _spread,
    "split": lambda given, x: apply_all(Split(given.axis(x), given.sizes("counts")), x),
    "concatenate": _concatenate,
    "take": lambda given, table, indices: take_rows(_with_rows(table), indices),
    "scatter_add": _scatter_add,
    "argmax": lambda given, x: apply(ArgExtreme(False, given.flag("last")), _with_rows(x)),
    "argmin": lambda given, x: apply(ArgExtreme(True, given.flag("last")), _with_rows(x)),
    "cumsum": lambda given, x: apply(Cumsum(), _with_rows(x)),
    "softmax": lambda given, x: apply(Softmax(), _with_rows(x)),
    "softmax_statistics": _softmax_statistics,
    "normalize": lambda given, x: apply_all(Normalize(given.real("eps"), given.flag("centered")), _with_rows(x)),
    "matmul": _matmul,
    "widen": _widen,
    "integer_matmul": lambda given, a, b, a_zero, b_zeros: apply(IntegerMatmul(), a, b, a_zero, b_zeros),
    "coded_matmul": _coded_matmul,
    "attention": _attention,
    "conv": lambda given, x, weight: apply(Conv(given.window(), given.integer("groups")), x, weight),
    "conv_transpose": _conv_transpose,
    "max_pool": _pooling("max"),
    "sum_pool": _pooling("sum"),
}
_SECOND_BUILDERS: dict[str, Builder] = {
    "arctan": _function("arctan", 1),
    "bitwise_and": _function("bitwise_and", 2),
    "bitcast": lambda given, x: apply(Bitcast(given.dtype()), x),
    "top_k": lambda given, x: apply(TopK(given.size("count"), given.flag("smallest")), _with_rows(x)),
    "scatter": _scatter,
    "lstm": _recurrence("lstm"),
    "gru": _recurrence("gru"),
}
_THIRD_BUILDERS: dict[str, Builder] = {
    "positional_attention": _positional_attention,
    "rotate": _rotate,
    "expert_matmul": lambda given, x, stack, chosen: apply(ExpertMatmul(given.flag("backwards")), x, stack, chosen),
    "delta_rule": lambda given, *operands: apply_all(DeltaRule(), *operands),
    "delta_rule_grad": lambda given, *operands: apply_all(DeltaRuleGrad(), *operands),
    "short_conv": lambda given, x, weight: apply(ShortConv(given.flag("backwards")), x, weight),
    "rounding_matmul": _rounding_matmul,
    "widen_halves": lambda given, bits: widened(bits, given.take("coding", str)),
}
_VOCABULARIES = (_FIRST_BUILDERS, _SECOND_BUILDERS, _THIRD_BUILDERS)  # What each version added, from 1 on.
VOCABULARY_VERSION = len(_VOCABULARIES)
BUILDERS = {name: builder for added in _VOCABULARIES for name, builder in added.items()}
_VERSIONS = {name: version for version, added in enumerate(_VOCABULARIES, 1) for name in added}
_VERSIONS |= {CONSTANT: 1, **dict.fromkeys(STAGE_OPERATORS, 2)}


def oldest_vocabulary(operators: Iterable[str]) -> int:
    """The first version that has all these operators. A file states it, so that an earlier Holdall may read it."""
    return max((_VERSIONS[name] for name in operators), default=1)
