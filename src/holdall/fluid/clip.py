"""Bounds on gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from holdall.base.errors import InputError
from holdall.fluid.framework import Program, checked_program
from holdall.fluid.layers import math, tensor
from holdall.fluid.variable import Parameter, Setting, Variable, listed, name_of

__all__ = [
    "ErrorClipByValue",
    "GradientClipByGlobalNorm",
    "GradientClipByNorm",
    "GradientClipByValue",
    "set_gradient_clip",
]


class GradientClip(Setting):
    """The base of what an optimizer's `grad_clip` and a parameter's `gradient_clip` take."""

    def _clipped(self, grads: Sequence[Variable]) -> list[Variable]:
        """Clips the gradients of all the parameters that have an equal clip."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Bounds(Setting):
    max: float
    min: float | None = None

    def __post_init__(self) -> None:
        if self.min is None:
            object.__setattr__(self, "min", -self.max)
        if self.min is None or not self.min <= self.max:
            raise InputError(f"a clip needs min <= max, but got {self.min} and {self.max}")


class ErrorClipByValue(_Bounds):
    """Bounds a variable's gradient before that flows further back. Set it as the variable's `error_clip`."""


class GradientClipByValue(_Bounds, GradientClip):
    """Holds each element between `min`, which is by default `-max`, and `max`."""

    def _clipped(self, grads: Sequence[Variable]) -> list[Variable]:
        return [grad._result("clip", {"X": grad}, min=self.min, max=self.max) for grad in grads]


@dataclass(frozen=True)
class _Norm(GradientClip):
    clip_norm: float

    def __post_init__(self) -> None:
        if not self.clip_norm > 0:
            raise InputError(f"clip_norm must be above 0, but got {self.clip_norm}")

    def _shrunk_together(self, grads: Sequence[Variable]) -> list[Variable]:
        norm = math.sqrt(tensor.sums([math.reduce_sum(math.square(grad)) for grad in grads]))
        factor = self.clip_norm / norm._binary("elementwise_max", self.clip_norm)
        return [grad * factor.astype(grad.dtype) for grad in grads]


class GradientClipByNorm(_Norm):
    """Shrinks each gradient whose own norm is above `clip_norm`."""

    def _clipped(self, grads: Sequence[Variable]) -> list[Variable]:
        return [self._shrunk_together([grad])[0] for grad in grads]


@dataclass(frozen=True)
class GradientClipByGlobalNorm(_Norm):
    """Shrinks the gradients of a group alike, if their norm together is above `clip_norm`."""

    group_name: str = "default_group"

    def _clipped(self, grads: Sequence[Variable]) -> list[Variable]:
        return self._shrunk_together(grads)


def checked_clip(clip: Any) -> GradientClip:
    if not isinstance(clip, GradientClip):
        raise TypeError(f"expected one of fluid.clip's GradientClip classes, but got {clip!r}")
    return clip


def set_gradient_clip(clip: GradientClip, param_list: Any = None, program: Program | None = None) -> None:
    """Gives the clip to the listed parameters, or to all that the program has so far. Call it before `minimize`."""
    block = checked_program(program).global_block()
    names = map(name_of, block.all_parameters() if param_list is None else listed(param_list))
    for parameter in [block.var(name) for name in names]:
        if not isinstance(parameter, Parameter):
            raise TypeError(f"only a parameter takes a gradient clip, and {parameter.name!r} is none")
        parameter.gradient_clip_attr = checked_clip(clip)
