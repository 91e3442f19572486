"""A model with another graph and some more weights, for every shape that the original takes."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import replace

from holdall.ir.graph import Graph, Parameter
from holdall.ir.types import DType
from holdall.ir.weights import HeldWeight, Weight, Weights
from holdall.model import Model
from holdall.ops.functional import keyed_uniform
from holdall.ops.interpreter import at_once
from holdall.ops.tensor import constant


def variant(model: Model, change: Callable[[Graph], Graph], added: Weights) -> Model:
    changed = copy.copy(model)
    changed._graph, changed._store = change(model.graph), {**model._store, **added}
    rebuild, training = model._rebuild, model._training
    changed._rebuild = (lambda shapes: change(rebuild(shapes))) if rebuild else None
    changed._training = (lambda shapes: change(training(shapes))) if training else None
    return changed


def training_only(names: set[str], graph: Graph) -> Graph:
    parameters = {name: Parameter(each.value, name in names) for name, each in graph.parameters.items()}
    return replace(graph, parameters=parameters)


def fresh_weight(shape: tuple[int, int], dtype: DType, inputs: int, key: int) -> Weight:
    """As PyTorch starts a linear layer with so many inputs."""
    with at_once():
        draws = keyed_uniform(shape, constant(key, "int64"))
        return HeldWeight(((draws * 2 - 1) / math.sqrt(inputs)).astype(dtype).numpy())
