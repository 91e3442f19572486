"""Reverse-mode gradients, written in ops, so that they serve any interpreter."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from holdall import ops
from holdall.ops.builder import GraphBuilder
from holdall.ops.primitive import Backward, Primitive
from holdall.ops.tensor import Tensor


class Record(NamedTuple):
    """One applied primitive. The keys say which tensors are the same value."""

    primitive: Primitive
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    input_keys: Sequence[Hashable]
    output_keys: Sequence[Hashable]
    scope: str = ""


def backpropagate(
    records: Sequence[Record], seeds: Iterable[tuple[Hashable, Tensor]], sources: Iterable[Hashable]
) -> Mapping[Hashable, Tensor]:
    """The gradient of each source that the seeded values depend on. A value's parts are added as they arrive."""
    sources = set(sources)
    varying = set(sources)
    for record in records:
        if not varying.isdisjoint(record.input_keys):
            varying.update(
                key for key, y in zip(record.output_keys, record.outputs, strict=True) if y.dtype.kind == "f"
            )

    grads: dict[Hashable, Tensor] = {}

    def accumulate(key: Hashable, part: Tensor) -> None:
        grads[key] = grads[key] + part if key in grads else part

    for key, seed in seeds:
        accumulate(key, seed)
    for record in reversed(records):
        incoming = [grads.get(key) if key in sources else grads.pop(key, None) for key in record.output_keys]
        wanted = [key in varying for key in record.input_keys]
        if any(wanted) and any(grad is not None for grad in incoming):
            with ops.name_scope(record.scope):
                parts = record.primitive.gradient(Backward(incoming, record.inputs, record.outputs, wanted))
                for key, part in zip(record.input_keys, parts, strict=False):
                    if part is not None and key in varying:
                        accumulate(key, part)
    return grads


def gradients(builder: GraphBuilder, target: Tensor, sources: Sequence[Tensor]) -> list[Tensor | None]:
    """Adds to the active builder the gradient of `sum(target)` for each source, or None where it has no effect."""
    records = [
        Record(
            node.primitive,
            [*map(Tensor, node.inputs)],
            [*map(Tensor, node.outputs)],
            node.inputs,
            node.outputs,
            node.name,
        )
        for node in builder.nodes
    ]
    with ops.name_scope("gradients"):
        grads = backpropagate(records, [(target.value, ops.ones_like(target))], [source.value for source in sources])
    return [grads.get(source.value) for source in sources]
