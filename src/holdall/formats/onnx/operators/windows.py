"""How a kernel slides along each spatial axis, which convolutions and pools state alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from holdall import ops
from holdall.base.errors import InputError
from holdall.formats.onnx.operators.repeats import iterations, repeated
from holdall.formats.onnx.operators.table import Ints, numbers, require, require_among
from holdall.ir.sizes import Dim, Shape
from holdall.ops.interpreter import apply
from holdall.ops.slicing import Slice, cropped, pad_constant
from holdall.ops.tensor import Tensor
from holdall.ops.windows import Window

MAX_TAPS = 1024  # Along one axis, where each is a node of the graph.


@dataclass(frozen=True)
class AxisWindow:
    """A kernel's taps, stride, dilation and padding along one spatial axis."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def positions(self, size: Dim) -> Dim:
        return window_of([self]).positions((1, size), (1, self.taps))[1]

    def covered(self, positions: Dim) -> Dim:
        """The size of the smallest axis with so many positions."""
        return (positions - 1) * self.stride + self.span - self.before - self.after

    def padded_to_same(self, size: Dim, odd_one_first: bool) -> AxisWindow:
        same = window_of([self]).padded_to_same((1, size), (1, self.taps))
        return self.padded_by(same.before[1] + same.after[1], odd_one_first)

    def padded_by(self, total: Dim, odd_one_first: bool) -> AxisWindow:
        before = total - total // 2 if odd_one_first else total // 2
        return replace(self, before=before, after=total - before)

    def rounded_up(self, size: Dim) -> AxisWindow:
        return replace(self, after=window_of([self]).rounded_up((1, size), (1, self.taps)).after[1])

    def seen(self, x: Tensor, axis: int, fill: Tensor) -> list[Tensor]:
        """For each tap, what it meets at each position."""
        count, padded = self.positions(x.shape[axis]), pad_constant(x, axis, self.before, self.after, fill)
        return repeated(lambda start: apply(Slice(axis, start, count, self.stride), padded), self._starts())

    def overlapped(self, parts: Sequence[Tensor], axis: int, size: Dim) -> Tensor:
        """The transpose of `seen`: the sum of the parts, each put back where it was taken from."""
        padded = size + self.before + self.after
        placed = [*zip(parts, self._starts(), strict=True)]
        spread = [ops.embed(x, axis, at, self.stride, padded) for x, at in iterations(placed)]
        return cropped(ops.add_n(spread), axis, -self.before, -self.after)

    def by_tap(self, x: Tensor, axis: int) -> list[Tensor]:
        """The slices of an axis that has an entry for each tap."""
        taps_first = ops.moveaxis(x, axis, 0)
        return repeated(lambda tap: taps_first[tap], range(len(self._starts())))

    def _starts(self) -> range:
        require(self.taps <= MAX_TAPS, f"such a kernel with more than {MAX_TAPS} taps along an axis")
        return range(0, self.span, self.dilation)


def window_of(windows: Sequence[AxisWindow]) -> Window:
    """Joins one or two axes into a `Window`. A line is treated as an image of height 1."""
    down, across = [AxisWindow(), *windows][-2:]
    return Window(*((getattr(down, key), getattr(across, key)) for key in ("stride", "dilation", "before", "after")))


def as_image(x: Tensor) -> Tensor:
    return x if x.ndim == 4 else ops.expand_dims(x, 2)


def like(image: Tensor, x: Tensor) -> Tensor:
    return image if x.ndim == 4 else ops.squeeze(image, 2)


def stated_windows(
    kernel: Shape, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str = "NOTSET"
) -> list[AxisWindow]:
    """Reads a node's window on each axis, without the padding that `auto_pad` asks for, which needs the image."""
    require_among(auto_pad, ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"), "auto_pad")
    rank = len(kernel)
    pads = pads if pads and auto_pad in ("NOTSET", "") else (0,) * 2 * rank
    columns = numbers(kernel), strides or (1,) * rank, dilations or (1,) * rank, pads[:rank], pads[rank:]
    if {len(column) for column in columns} != {rank} or rank == 0:
        raise InputError(f"needs strides, dilations and pads for each of its {rank} spatial axes, and at least one")
    windows = list(map(AxisWindow, *columns))
    for along in windows:
        window_of([along])  # Which checks the numbers.
    return windows


def windows_over(
    x: Tensor, kernel: Shape, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
) -> list[AxisWindow]:
    if len(kernel) != x.ndim - 2:
        raise InputError(f"a kernel of {len(kernel)} dimensions does not fit {x.type}")
    windows = stated_windows(kernel, strides, dilations, pads, auto_pad)
    if not auto_pad.startswith("SAME"):
        return windows
    return [along.padded_to_same(size, "LOWER" in auto_pad) for along, size in zip(windows, x.shape[2:], strict=True)]
