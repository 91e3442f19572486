"""What a model's file format gives to `Model`, whichever format it is."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from holdall.ir.graph import Graph, Value
from holdall.ir.sizes import Shape
from holdall.ir.types import Array, TensorType, ValueType
from holdall.ir.weights import OpenFile, Weights


@dataclass(frozen=True, eq=False)
class Source:
    """A model's graphs, and where they came from.

    Attributes:
        graph: The graph that runs, on symbolic sizes.
        rebuild: Builds it for an empty batch, or for shapes that break its assumptions. It may raise InputError.
        training: Builds a separate graph for training, with dropout and batch statistics, if the model has one.
            Given None for the shapes, that graph takes the inputs that `graph` does.
        files: The files that the model was read from, which are never saved over.
        revision: The commit, for a model from the hub.
        defaults: The inputs that may be given or left out. Those that the graph takes are among `inputs` too.
        original: The file's own form of the model, for a format that says more than a graph does.
    """

    graph: Graph
    rebuild: Callable[[Mapping[str, Shape]], Graph] | None = None
    training: Callable[[Mapping[str, Shape] | None], Graph] | None = None
    files: tuple[OpenFile, ...] = ()
    revision: str | None = None
    defaults: Mapping[str, TensorType] = field(default_factory=dict)
    original: Original | None = None

    @property
    def inputs(self) -> dict[str, TensorType]:
        return dict(self.original.inputs) if self.original else _public_types(self.graph.inputs)

    @property
    def outputs(self) -> dict[str, TensorType]:
        return dict(self.original.outputs) if self.original else _public_types(self.graph.outputs)

    def transformed(self, change: Callable[[Graph], Graph]) -> Source:
        """Applies `change` to each of the graphs: at any shape, and for training."""
        rebuild, training = self.rebuild, self.training
        return replace(
            self,
            graph=change(self.graph),
            rebuild=(lambda shapes: change(rebuild(shapes))) if rebuild else None,
            training=(lambda shapes: change(training(shapes))) if training else None,
            defaults={},
        )

    def for_training(self) -> Source:
        """Puts the graph that trains in the place of the one that runs."""
        graph = self.training(None) if self.training else self.graph.pruned()
        return replace(self, graph=graph, rebuild=self.training or self.rebuild, training=None, defaults={})


class Origin(NamedTuple):
    """Where a model that came as safetensors can be had again: a hub name with its commit, or a folder."""

    name: str
    revision: str | None = None


class Loaded(NamedTuple):
    """What a format reads from a file. The weights, by the names of the graph's parameters, stay on disk."""

    source: Source
    weights: Weights
    metadata: Mapping[str, str]


class Head(NamedTuple):
    """A new output layer, as a small graph of its own.

    Attributes:
        graph: Its first input is the features, and any other is the model's input of that name. It has one output.
        weights: The graph's parameters.
        old_output: The output that it takes the place of.
        old_matrix: The weight whose product makes that output. The features are what it multiplies, or without one,
            that output itself.
        type: That of the new output, in the model's own sizes.
    """

    graph: Graph
    weights: Weights
    old_output: str
    old_matrix: str | None
    type: ValueType


class Original(Protocol):
    """A model in its file's own terms, so that saving it in that format changes only what was changed."""

    inputs: Mapping[str, TensorType]  # As the file declares them, which may be narrower than the graph computes.
    metadata: Mapping[str, str]  # Without that of the files beside it.
    buffers: set[str]  # The stored tensors that look like weights, but must not train.

    @property
    def outputs(self) -> Mapping[str, TensorType]: ...

    def header(self) -> tuple[str, str, str, str, str, int]:
        """The producer, the graph's name, the domain, the model's and the graph's descriptions, and the version."""

    def tied_names(self) -> Mapping[str, list[str]]:
        """The further names that each weight has in the file."""

    def graph_for(self, shapes: Mapping[str, Shape], fixed: Mapping[str, Array] | None = None) -> Graph:
        """Builds the graph for these shapes. The inputs in `fixed` become constants, so a branch on one is taken."""

    def feeding(self, names: Collection[str]) -> Loaded:
        """Reads the model again, with these of its defaults as inputs."""

    def with_head(self, head: Head) -> Original | None:
        """Makes the head's output the only one. It gives None if the file's nodes do not show the old layer."""

    def writer(self, store: Weights, metadata: Mapping[str, str]) -> Writer:
        """Prepares to write the file's own nodes, with the numbers of `store` and this metadata."""


class Writer(Protocol):
    """A model that is ready to be written. One that the format cannot hold has raised InputError by now."""

    def check(self, path: str) -> None:
        """Raises InputError if `write` would be refused, and changes nothing."""

    def write(self, path: str) -> None:
        """Writes the file through `atomic_write`, so that it is whole or absent."""


def _public_types(values: Mapping[str, Value]) -> dict[str, TensorType]:
    return {name: value.type.public() for name, value in values.items()}
