"""A new output layer, for a model that predicts other classes or none."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from holdall import ops
from holdall.api.model import Model, transformed
from holdall.base.errors import InputError
from holdall.description import Kind, describe
from holdall.description.family import for_task
from holdall.description.padding import Padding, paddings
from holdall.description.signature import LOGITS, prediction_name
from holdall.formats.dispatch import family_of
from holdall.formats.metadata import Metadata
from holdall.formats.source import Head
from holdall.ir.graph import Graph, Value
from holdall.ir.sizes import Dim, symbol
from holdall.ir.types import INT64, ValueType
from holdall.ir.weights import Weights, ZeroWeight
from holdall.models.fresh import fresh_weight
from holdall.models.heads import mean_token
from holdall.models.names import PICTURES, SEQUENCES, TAGS
from holdall.ops.builder import GraphBuilder
from holdall.ops.normalization import Softmax
from holdall.ops.pointwise import ADD, Cast, Copy
from holdall.ops.products import Matmul
from holdall.ops.tensor import Tensor
from holdall.ops.views import Reshape
from holdall.rewrite.matching import either_order, operands, origin, viewed

POOLS, NO_POOL = ("mean", "cls"), "none"


class OutputLayer(NamedTuple):
    """The linear layer that makes a model's prediction. `weights` starts with its matrix."""

    features: Value
    weights: list[str]


def output_layer(graph: Graph, kind: Kind) -> OutputLayer | None:
    """Finds the linear layer that makes a graph's prediction, if it ends in one."""
    if kind == Kind.FEATURES:  # Its last layer is part of the encoder.
        return None
    prediction = value = graph.outputs[prediction_name(graph)]
    while value.node and isinstance(value.node.primitive, Reshape | Cast | Copy | Softmax):
        value = value.node.inputs[0]
    biases = []
    for product, bias in either_order(operands(value, ADD)):
        if viewed(bias).name in graph.parameters:
            value, biases = product, [bias]
    match origin(value):
        case Matmul(batch=0, terms=1, relu=False), (features, matrix, *addends):
            names = [viewed(each).name for each in (matrix, *addends, *biases)]
            if features.type.shape[:-1] == prediction.type.shape[:-1] and graph.parameters.keys() >= {*names}:
                return OutputLayer(features, names)
    return None


def head_weights(model: Model) -> list[str]:
    """The weights of the layers that make a model's class logits from its body. A language model has none."""
    kind = describe(model).kind
    if (own := family_of(model.source)) and kind != Kind.LANGUAGE:
        return own.head
    layer = output_layer(model.graph, kind)
    return layer.weights if layer and kind != Kind.LANGUAGE else []


def with_head(model: Model, classes: int, pool: str | None, key: int, files: Metadata) -> Model:
    """The model with a fresh linear layer in place of its last one, or after its output if it ends in none.

    Features of positions or pixels are pooled first, unless `pool` is "none". Without a `pool`, a model that predicted
    classes at each position still does, and any other takes the mean. A model of one of our families gets the head
    that Transformers has for it, unless `pool` is one of `POOLS`. `files` are the new metadata, with the classes.
    """
    if (own := family_of(model.source)) and pool not in POOLS:
        for_examples = PICTURES if own.architecture.family.picture else SEQUENCES
        task = TAGS if pool == NO_POOL or describe(model).kind == Kind.TAGS else for_examples
        return for_task(replace(model, metadata=files), task, key)
    graph, output, kind = model.graph, prediction_name(model.graph), describe(model).kind
    layer, features = output_layer(graph, kind), _features(graph, kind).type
    replaces = layer is not None and kind != Kind.LANGUAGE
    pool = None if features.rank <= 2 or pool == NO_POOL else pool or (None if replaces else "mean")
    has_pixels = pool is not None and features.rank == 4
    width = features.shape[1 if has_pixels else -1] if features.rank else None
    if not 2 <= features.rank <= 4 or not isinstance(width, int) or (has_pixels and (layer or pool == "cls")):
        wanted = "[batch, positions, 768]" if pool == "cls" else "[batch, 768]"
        raise InputError(f"a new head needs features such as {wanted}, but {output!r} gives {features}")
    prefix = _free_prefix(_trunk(graph, kind), layer.weights[0] if layer and replaces else "")
    added = {
        f"{prefix}.weight": fresh_weight((classes, width), features.dtype, width, key),
        f"{prefix}.bias": ZeroWeight(ValueType(features.dtype, (classes,))),
    }
    name = output if replaces else LOGITS
    signs = paddings(model) if pool == "mean" and not has_pixels else []
    padding = next((each for each in signs if graph.inputs[each.input].type.shape == features.shape[:-1]), None)
    change = partial(_headed, kind=kind, weights=added, name=name, pool=pool, padding=padding)
    headed = transformed(model, change, added)
    source = headed.source
    if source.training:  # What only training reads is still one of the model's weights.
        kept = {name: each for name, each in source.training(None).parameters.items() if name in graph.parameters}
        source = replace(source, graph=replace(source.graph, parameters=kept | dict(source.graph.parameters)))
    if source.original:
        small = _head_graph(features, width, added, name, pool, padding)
        head = Head(small, added, output, layer.weights[0] if layer else None, source.graph.outputs[name].type)
        source = replace(source, original=source.original.with_head(head))
    return replace(headed, source=source, metadata=files)


def _features(graph: Graph, kind: Kind) -> Value:
    layer = output_layer(graph, kind)
    return layer.features if layer else graph.outputs[prediction_name(graph)]


def _trunk(graph: Graph, kind: Kind) -> Graph:
    return replace(graph, outputs={"features": _features(graph, kind)}).pruned()


def _free_prefix(trunk: Graph, old_weight: str) -> str:
    """Names the new layer: as the old one if that had a name, and unlike any other weight."""
    prefix = old_weight.removesuffix(".weight") if old_weight.endswith(".weight") else "classifier"
    while any(name.startswith(f"{prefix}.") for name in trunk.parameters):
        prefix = f"{prefix}_new"
    return prefix


def _headed(graph: Graph, kind: Kind, weights: Weights, name: str, pool: str | None, padding: Padding | None) -> Graph:
    builder = GraphBuilder()
    with builder.active():
        logits = _logits(builder, builder.include(_trunk(graph, kind))["features"], weights, pool, padding)
    return builder.finish({name: logits})


def _head_graph(
    features: ValueType, width: int, weights: Weights, name: str, pool: str | None, padding: Padding | None
) -> Graph:
    """Builds the head alone, for features of this width and of any other sizes."""
    shape: list[Dim] = [symbol(f"axis_{axis}") for axis in range(features.rank)]
    shape[1 if pool and features.rank == 4 else -1] = width
    builder = GraphBuilder()
    with builder.active():
        given = builder.input(f"{padding.input if padding else ''}/features", ValueType(features.dtype, tuple(shape)))
        if padding:
            builder.input(padding.input, ValueType(INT64, given.shape[:-1]))
        logits = _logits(builder, given, weights, pool, padding)
    return builder.finish({name: logits})


def _logits(
    builder: GraphBuilder, features: Tensor, weights: Weights, pool: str | None, padding: Padding | None
) -> Tensor:
    with ops.name_scope("head"):
        if pool == "cls":
            features = features[:, 0]
        elif padding:
            features = mean_token(features, ops.not_equal(Tensor(builder.inputs[padding.input]), padding.number))
        elif pool:
            features = ops.mean(features, (2, 3) if features.ndim == 4 else 1)
        return ops.linear(features, *(builder.parameter(each, x.type, True) for each, x in weights.items()))
