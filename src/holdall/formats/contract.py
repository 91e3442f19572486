"""What `load` and `Model.save` ask of a model's file format."""

from collections.abc import Mapping
from typing import Protocol

from holdall.ir.graph import Graph
from holdall.ir.sizes import Shape
from holdall.ir.weights import Weights


class Source(Protocol):
    """An open model file. One that cannot be used raises ModelError as it is opened."""

    @property
    def graph(self) -> Graph:
        """On symbolic sizes."""

    @property
    def optimized(self) -> Graph | None:
        """What the default passes make of `graph`, if the file has that too."""

    @property
    def weights(self) -> Weights:
        """By the names of the graph's parameters. As a `FileWeight`, each stays on disk."""

    @property
    def metadata(self) -> Mapping[str, str]: ...

    @property
    def training(self) -> object:
        """None, unless the file has a graph of its own for training."""

    def graph_for(self, shapes: Mapping[str, Shape]) -> Graph:
        """For an empty batch, and for any shapes that break what `graph` assumed. It may raise InputError."""

    def training_graph(self, shapes: Mapping[str, Shape] | None = None) -> Graph: ...


class Writer(Protocol):
    """A model that is ready to be written. One that the format cannot hold has raised InputError by now."""

    def check(self, path: str) -> None:
        """Raises InputError if `write` would be refused, and changes nothing."""

    def write(self, path: str) -> None:
        """Through `atomic_write`, so that the file is whole or absent."""
