"""`ParamAttr`: how a layer is to make a parameter."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from holdall.fluid.initializer import Initializer
from holdall.fluid.regularizer import WeightDecayRegularizer


@dataclass
class ParamAttr:
    """How a layer makes a parameter. Layers share one of a name, and `learning_rate` scales the optimizer's."""

    name: str | None = None
    initializer: Any = None
    learning_rate: float = 1.0
    regularizer: Any = None
    trainable: bool = True
    do_model_average: bool | None = True
    _: KW_ONLY
    gradient_clip: Any = None


def as_attr(given: Any) -> ParamAttr | None:
    """The attribute that any of Fluid's shorthands means. False asks for no parameter."""
    match given:
        case None | True:
            return ParamAttr()
        case False:
            return None
        case ParamAttr():
            return given
        case str():
            return ParamAttr(name=given)
        case Initializer():
            return ParamAttr(initializer=given)
        case WeightDecayRegularizer():
            return ParamAttr(regularizer=given)
        case [only]:
            return as_attr(only)
    raise TypeError(f"expected a ParamAttr, a name, an initializer, a regularizer or a bool, but got {given!r}")
