"""Fluid's layers. Each appends ops to the default main program, and any parameters to the startup program too."""

from typing import NoReturn

from holdall.fluid.layers import control_flow, losses, math, nn, sequence, tensor
from holdall.fluid.layers.control_flow import *  # noqa: F403
from holdall.fluid.layers.losses import *  # noqa: F403
from holdall.fluid.layers.math import *  # noqa: F403
from holdall.fluid.layers.nn import *  # noqa: F403
from holdall.fluid.layers.sequence import *  # noqa: F403
from holdall.fluid.layers.tensor import *  # noqa: F403

__all__ = [*control_flow.__all__, *losses.__all__, *math.__all__, *nn.__all__, *sequence.__all__, *tensor.__all__]


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"holdall.fluid.layers has no {name!r}; docs/fluid.md lists the layers")
