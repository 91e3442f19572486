"""How a model computes while it trains, with dropout and batch statistics, kept in the file's `training_info`.

Other runtimes ignore that field. Its nodes read the inputs and initializers of the graph and make each output again,
under `PREFIX`. Its `update_binding` gives the new values of buffers.
"""

from __future__ import annotations

from dataclasses import replace

from holdall.formats.onnx.schema import as_dict, pb
from holdall.ir.graph import Graph

DOMAIN, STOP_GRADIENT = "holdall", "StopGradient"
GRAPH_NAME = "holdall.training"
PREFIX = "training/"


def training_info(model: pb.ModelProto) -> pb.TrainingInfoProto | None:
    return next((each for each in model.training_info if each.algorithm.name == GRAPH_NAME), None)


def drop_stale_training(model: pb.ModelProto) -> None:
    """Removes a training graph whose weights are gone. A quantiser replaces them, and knows only the other graph."""
    if info := training_info(model):
        known = {"", *(each.name for each in (*model.graph.input, *model.graph.initializer))}
        known.update(name for node in info.algorithm.node for name in node.output)
        if not known.issuperset(name for node in info.algorithm.node for name in node.input):
            model.training_info.remove(info)


def in_training_mode(model: pb.ModelProto, info: pb.TrainingInfoProto) -> pb.ModelProto:
    """A model whose outputs include the new values of buffers."""
    graph = pb.GraphProto(
        node=info.algorithm.node,
        input=model.graph.input,
        initializer=model.graph.initializer,
        output=info.algorithm.output,
    )
    return pb.ModelProto(graph=graph, opset_import=model.opset_import, functions=model.functions)


def with_updates(imported: Graph, info: pb.TrainingInfoProto, inference: Graph) -> Graph:
    """The graph of `in_training_mode`, with the outputs of `inference`. Raises KeyError if the two do not belong."""
    updates = {name: imported.outputs[new] for name, new in as_dict(info.update_binding).items()}
    parameters = {**{name: inference.parameters[name] for name in updates}, **imported.parameters}
    for name, new in updates.items():
        if new.type != parameters[name].value.type or parameters[name].trainable:
            raise KeyError(name)
    outputs = {name: imported.outputs[PREFIX + name] for name in inference.outputs}
    return replace(imported, parameters=parameters, outputs=outputs, updates={**imported.updates, **updates}).pruned()
