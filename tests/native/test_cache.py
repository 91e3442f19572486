"""Attention over a paged cache has the bits of attention over the whole text, and storing changes only its own rows."""

import numpy as np
import pytest
from kernel_harness import real, run_kernel

from holdall._native import PAGE_KEYS

ATTRS = [real(0.3), 1, 1, real(-np.inf), real(0)]


def attend(name, query, operands, positions, window, workers=2):
    ends = np.ascontiguousarray(np.broadcast_to(positions[:, None, None] + 1, query.shape[:4]))
    outputs = [np.zeros((*query.shape[:4], last), np.float32) for last in (operands[1].shape[3], 2)]
    return run_kernel(name, [query, *operands, ends - window, ends], outputs, ATTRS, workers=workers)[0]


def store(entries, in_place=True):
    return run_kernel("cache_store", entries, [np.zeros_like(entries[2])], aliases={0: 2} if in_place else None)[0]


@pytest.mark.parametrize("seed", range(12))
def test_any_cuts_of_a_text_give_the_bits_of_plain_attention(isa, seed):
    rng = np.random.default_rng(seed)
    texts, heads, sharers, length = 2, rng.integers(1, 4), rng.choice([1, 3, 4, 7]), rng.choice([20, 90, 300])
    (depth, width), window = rng.choice([5, 16, 40, 64, 72], 2), rng.choice([1, 7, 33, 70, 1000])
    is_half, count = seed % 2, min(-(-length // PAGE_KEYS), -(-(window - 1) // PAGE_KEYS) + 1)
    query = rng.standard_normal((texts, heads, sharers, length, depth), np.float32)
    new = [rng.standard_normal((texts, heads, length, each), np.float32) for each in (depth, width)]
    kept = [each.astype(np.float16).astype(np.float32) for each in new] if is_half else new
    expected = attend("attention", query, kept, np.tile(np.arange(length), (texts, 1)), window)

    pages = np.zeros((texts * count, heads, PAGE_KEYS * (depth + width)), np.uint16 if is_half else np.float32)
    table, start = rng.permutation(len(pages)).reshape(texts, count), -rng.integers(3)
    while start < length:
        positions = np.arange(start, min(start + rng.choice([1, 1, 2, 30, 100]), length))
        entries = [*(each[:, :, positions] for each in new), pages, table, np.full(texts, start)]
        given = query[:, :, :, positions], entries, np.tile(positions, (texts, 1)), window
        result, real_rows = attend("cached_attention", *given, workers=rng.integers(1, 4)), positions >= 0
        assert result[:, :, :, real_rows].tobytes() == expected[:, :, :, positions[real_rows]].tobytes()
        assert not result[:, :, :, ~real_rows].any()
        pages, start = store(entries, rng.random() < 0.7), positions[-1] + 1


def test_values_are_rounded_to_the_nearest_finite_float16(isa):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    numbers = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [7e4, np.inf, np.nan]])
    values = np.concatenate([numbers, -numbers]).astype(np.float32).reshape(1, 1, 2, -1)
    pages = np.ones((1, 1, PAGE_KEYS * (1 + values.shape[3])), np.uint16)
    pages = store([values[..., :1], values, pages, np.zeros((1, 1), np.int64), np.array([3])])
    rows = pages[0, 0, PAGE_KEYS:].reshape(PAGE_KEYS, -1)
    np.testing.assert_array_equal(rows[3:5].view(np.float16), values[0, 0].clip(-65504, 65504).astype(np.float16))
    assert (np.delete(rows, [3, 4], 0) == 1).all()


@pytest.mark.parametrize("start", [-(2**63), -1, 70, 2**63 - 1])
def test_no_table_or_start_reaches_outside_the_pages(isa, start):
    rows, pages = np.ones((1, 1, 3, 4), np.float32), np.zeros((2, 1, PAGE_KEYS * 8), np.float32)
    entries = [rows, rows, pages, np.array([[-1, 2**62, 2]]), np.array([start])]
    assert np.isfinite(attend("cached_attention", rows[:, None], entries, np.array([[0, 50, 72]]), 40)).all()
    assert store(entries).sum() == {-(2**63): 0, -1: 16}.get(start, 24)
