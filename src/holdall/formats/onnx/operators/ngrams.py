"""Counting n-grams of integers."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from holdall import ops
from holdall.formats.onnx.folding import known
from holdall.formats.onnx.operators.repeats import iterations
from holdall.formats.onnx.operators.table import Floats, Ints, operator, require, require_among
from holdall.ir.sizes import at_least
from holdall.ir.types import FLOAT32
from holdall.ops.indexing import scatter_add
from holdall.ops.tensor import Tensor

_MAX_SKIPS = 256


def _occurrences(rows: Tensor, grams: Tensor, skips: int) -> Tensor:
    """How often each of [grams, length] is in each row, with up to `skips` tokens between its own: [grams, rows]."""
    length, total = grams.shape[1], ops.zeros((grams.shape[0], rows.shape[0]))
    for stride in iterations(range(1, 2 if length == 1 else skips + 2)):
        starts = rows.shape[1] - (length - 1) * stride
        if not at_least(starts, 1):
            break
        found = ops.take(rows, ops.arange(starts)[:, None] + ops.arange(length) * stride, 1)
        total = total + ops.sum(ops.min(ops.equal(found, grams[:, None, None]), -1).astype(FLOAT32), -1)
    return total


@operator("TfIdfVectorizer")
def count_ngrams(
    tokens: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints,
    weights: Floats = (),
) -> Tensor:
    require_among(mode, ("TF", "IDF", "TFIDF"), "TfIdfVectorizer with mode")
    require(max_skip_count <= _MAX_SKIPS, f"TfIdfVectorizer with more than {_MAX_SKIPS} skips")
    rows, parts = tokens if tokens.ndim == 2 else tokens[None], []
    for length, (start, end) in enumerate(pairwise([*ngram_counts, len(pool_int64s)]), 1):
        grams = known(np.reshape(pool_int64s[start:end], (-1, length)))
        counted = end > start and min_gram_length <= length <= max_gram_length
        parts.append(_occurrences(rows, grams, max_skip_count) if counted else ops.zeros((len(grams), rows.shape[0])))
    counts = ops.minimum(ops.concatenate(parts), 1) if mode == "IDF" else ops.concatenate(parts)
    if weights and mode != "TF":
        counts = counts * known(np.array(weights), FLOAT32)[:, None]
    counts = ops.reshape(counts, (len(ngram_indexes), rows.shape[0]))
    placed = scatter_add(ops.zeros((max(ngram_indexes) + 1, rows.shape[0])), known(ngram_indexes), counts)
    return placed.T if tokens.ndim == 2 else placed[:, 0]
