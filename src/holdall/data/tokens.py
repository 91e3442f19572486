"""What a text model takes: which inputs, how many tokens, and how large their numbers may be."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from holdall.data.examples import BatchType
from holdall.data.request import Request
from holdall.data.tokenizer import Tokenizer
from holdall.errors import InputError
from holdall.ir.graph import Graph, Value
from holdall.ir.sizes import TYPICAL_SIZE, symbol_name
from holdall.ir.types import INT64, Array, TensorType, show_types
from holdall.ops.functional import IGNORED_LABEL
from holdall.ops.indexing import Take
from holdall.ops.views import Reshape
from holdall.train.losses import LABELS
from holdall.train.padding import MASKS

DEFAULT_LENGTH = 512
_BEYOND_ANY_LENGTH = 1 << 24
_BYTES_FOR_EACH_BYTE = 400  # While a text is encoded, if each of its bytes is a token.
_BYTES_FOR_EACH_TOKEN = 48  # In the lists that a batch is made from.
_ROLES = dict.fromkeys(MASKS, "mask") | {"token_type_ids": "types", "segment_ids": "types", "position_ids": "positions"}

Encoded = tuple[list[int], list[int]]  # Tokens, and their types.


def _lookups(graph: Graph) -> Iterator[tuple[int, Value, Value]]:
    """The rows, the table and the indices of each place where rows are looked up."""
    for node in graph.nodes:
        if isinstance(node.primitive, Take) and isinstance(rows := node.inputs[0].type.shape[0], int):
            indices = node.inputs[1]
            while indices.node and isinstance(indices.node.primitive, Reshape):
                indices = indices.node.inputs[0]
            yield rows, node.inputs[0], indices


def table_rows(graph: Graph) -> dict[str, int]:
    """For each input that picks rows of a table, how many there are."""
    return {indices.name: rows for rows, _, indices in _lookups(graph) if graph.inputs.get(indices.name) is indices}


def _positions(graph: Graph, tokens: str) -> int | None:
    """The longest text that the graph has positions for, where it shows that."""
    length = graph.inputs[tokens].type.shape[1]
    sizes = {symbol_name(size) or "": TYPICAL_SIZE for x in graph.inputs.values() for size in x.type.shape}
    bounds = [each for each in graph.assumptions if each.relation == ">="]

    def is_too_long(tried: int) -> bool:
        return not all(each.holds(sizes | {symbol_name(length) or "": tried}) for each in bounds)

    fed = set(graph.inputs.values())
    for node in graph.nodes:
        if not fed.isdisjoint(node.inputs):
            fed.update(node.outputs)
    limits = [
        rows
        for rows, table, indices in _lookups(graph)
        if table.name in graph.parameters
        and (indices.name == "position_ids" or (indices not in fed and indices.type.shape[-1:] == (length,)))
    ]
    limits.append(bisect.bisect_left(range(_BEYOND_ANY_LENGTH), True, TYPICAL_SIZE, key=is_too_long) - 1)
    return min(limits) if min(limits) < _BEYOND_ANY_LENGTH - 1 else None


class TokenInputs:
    """Makes a model's inputs from tokens, padded on the right."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None = None) -> None:
        model = request.model
        self._inputs, graph = model.inputs, model.graph
        is_integer = all(each.dtype.kind in "iub" and len(each.shape) == 2 for each in self._inputs.values())
        others = [name for name in self._inputs if name not in _ROLES]
        if not is_integer or len(others) != 1:
            expected = show_types(self._inputs)
            raise InputError(f"{request.path!r} is text, but the model takes {expected}; give it arrays in a .npz file")
        self._roles, self.tokenizer = _ROLES | {others[0]: "tokens"}, tokenizer or Tokenizer(model)
        rows = table_rows(graph).get(others[0], self.tokenizer.size)
        if self.tokenizer.size > rows:
            raise InputError(
                f"{self.tokenizer.where} has {self.tokenizer.size:,} tokens, but the model has only {rows:,}; "
                "name the model's own with --tokenizer"
            )
        fixed, asked = self._inputs[others[0]].shape[1], request.max_length
        self.fixed_length = fixed if isinstance(fixed, int) else None
        self.has_mask = any(name in self._inputs for name in MASKS)
        limit = self.fixed_length or _positions(graph, others[0])
        if asked and asked > (most := limit or self.tokenizer.max_length or asked):
            raise InputError(f"--max-length is {asked}, but the model takes at most {most} tokens")
        if asked and asked < (least := len(self.tokenizer.encode_example(["", ""], None)[0]) + 2):
            raise InputError(f"--max-length is {asked}, but an example needs at least {least} tokens")
        usual = min(DEFAULT_LENGTH, limit or DEFAULT_LENGTH, self.tokenizer.max_length or DEFAULT_LENGTH)
        self.max_length = asked or self.fixed_length or usual

    def _width(self, length: int) -> int:
        """Of a batch whose longest example may have this length."""
        return self.fixed_length or length

    def reading_bytes(self, text_bytes: int) -> int:
        """For texts of up to this size."""
        return self.tokenizer.cache_bytes + _BYTES_FOR_EACH_BYTE * text_bytes + _BYTES_FOR_EACH_TOKEN * self.max_length

    def type(self, size: int, length: int, *, continued: bool = False) -> BatchType:
        shape = (size, self._width(length))
        types = {name: TensorType(each.dtype, shape) for name, each in self._inputs.items()}
        return types | ({LABELS: TensorType(INT64, shape)} if continued else {})

    def batch(self, examples: Sequence[Encoded], length: int, *, continued: bool = False) -> dict[str, Array]:
        """With `continued`, each token is also its own label."""
        shape = (len(examples), self._width(length))
        tokens, types = np.full(shape, self.tokenizer.pad_id, INT64), np.zeros(shape, INT64)
        for row, (numbers, kinds) in enumerate(examples):
            tokens[row, : len(numbers)], types[row, : len(kinds)] = numbers, kinds
        positions = np.broadcast_to(np.arange(shape[1]), shape)
        mask = positions < np.array([[len(numbers)] for numbers, _ in examples])
        arrays = {"tokens": tokens, "types": types, "mask": mask, "positions": positions}
        batch = {name: arrays[self._roles[name]].astype(each.dtype, "C") for name, each in self._inputs.items()}
        return batch | ({LABELS: np.where(mask, tokens, IGNORED_LABEL)} if continued else {})
