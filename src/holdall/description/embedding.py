"""One vector for each example, written in ops, so that a run and a loss make it alike."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from holdall import ops
from holdall.api.model import Model, transformed
from holdall.base.errors import InputError
from holdall.description import describe
from holdall.description.padding import paddings
from holdall.description.pipeline import SENTENCE_EMBEDDING, Dense, Pipeline, declared_pipeline, normalized
from holdall.description.signature import output_shapes, prediction_name
from holdall.ir.graph import Graph
from holdall.ir.primitive import same_shape
from holdall.ir.types import FLOAT32
from holdall.ops.builder import GraphBuilder
from holdall.ops.tensor import Tensor
from holdall.runtime.feeds import Shapes

EMBEDDINGS = "embeddings"


class Embedder:
    """Gives each example one vector: as the model declares, or by `pool` from a vector for each token."""

    def __init__(self, model: Model, pool: str | None = None, normalize: bool = False) -> None:
        has_own = not pool and SENTENCE_EMBEDDING in model.outputs
        self._model, self._output = model, SENTENCE_EMBEDDING if has_own else prediction_name(model.graph)
        output = model.outputs[self._output]
        if len(output.shape) != 3 and (pool or len(output.shape) != 2):
            way_out = "leave out --pool" if len(output.shape) == 2 else "leave out --pool and --normalize"
            raise InputError(f"{self._output!r} is {output}, which is no vector for each token; {way_out}")
        if len(output.shape) == 2:
            pipeline = Pipeline(())
        elif pool or not describe(model).gives_embeddings:
            pipeline = Pipeline((pool or "mean",))
        else:
            pipeline = declared_pipeline(model.metadata) or Pipeline()
        if normalize and pipeline.steps[-1:] != (normalized,):
            pipeline = pipeline._replace(steps=(*pipeline.steps, normalized))
        self._pipeline, self._paddings = pipeline, paddings(model)

    def __str__(self) -> str:
        poolings, steps = self._pipeline
        first = f"{' and '.join(poolings)} pooling (--pool)" if poolings else f"the output {self._output!r}"
        return ", ".join([first, *("a dense layer" if isinstance(each, Dense) else "normalized" for each in steps)])

    def width(self, shapes: Shapes) -> int:
        """The length of each vector, for inputs of these shapes."""
        return output_shapes(self.model, shapes)[EMBEDDINGS][-1]

    def __call__(self, outputs: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> Tensor:
        vectors = outputs[self._output]
        with ops.name_scope(EMBEDDINGS):
            if poolings := self._pipeline.poolings:
                rows, vectors = vectors.shape[:2], vectors.astype(FLOAT32)
                masks = (ops.not_equal(inputs[x], y) for x, y in self._paddings if same_shape(inputs[x].shape, rows))
                mask = next(masks, ops.ones(rows, "bool"))
                parts = [_pooled(vectors, mask, mode) for mode in poolings]
                vectors = ops.concatenate(parts, 1) if parts[1:] else parts[0]
            for step in self._pipeline.steps:
                vectors = step(vectors)
        return vectors

    @cached_property
    def model(self) -> Model:
        """The model whose graph has the embeddings as its only output."""
        return transformed(self._model, self._appended_to)

    def _appended_to(self, graph: Graph) -> Graph:
        builder = GraphBuilder()
        with builder.active():
            outputs = builder.include(replace(graph, outputs={self._output: graph.outputs[self._output]}))
            vectors = self(outputs, {name: Tensor(value) for name, value in builder.inputs.items()})
        return builder.finish({EMBEDDINGS: vectors})


def _pooled(vectors: Tensor, mask: Tensor, mode: str) -> Tensor:
    if mode == "max":
        return ops.max(ops.where(mask[..., None], vectors, -float("inf")), 1)
    weights = mask.astype(FLOAT32)
    counts = ops.sum(weights, 1, keepdims=True)
    if mode in ("cls", "lasttoken", "weightedmean"):
        places = ops.cumsum(weights, 1) * weights
        if mode != "weightedmean":  # Unlike a lookup, a sum can be cut between examples.
            return ops.sum(ops.where(ops.equal(places, 1 if mode == "cls" else counts)[..., None], vectors, 0), 1)
        vectors, counts = vectors * places[..., None], ops.sum(places, 1, keepdims=True)
    counts = ops.maximum(counts, 1)
    total = ops.sum(ops.where(mask[..., None], vectors, 0), 1)
    return total / (ops.sqrt(counts) if mode == "mean_sqrt_len_tokens" else counts)
