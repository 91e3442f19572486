from typing import NamedTuple

import numpy as np
import pytest
from kernel_harness import real, run_kernel

from holdall import _native

pytestmark = pytest.mark.usefixtures("isa")

SCALE = 0.3
LOWEST = np.finfo(np.float32).min

# Each takes the index of the query as a column and that of the key as a row.
MASKS = {
    "none": None,
    "causal": lambda query, key: np.where(key <= query, 0, -np.inf),
    "padding": lambda query, key: np.where(key <= key.size // 2, 0, LOWEST),
    "band": lambda query, key: np.where(abs(key - 3 * query) < 20, np.sin(key + query), LOWEST),
    "whole rows": lambda query, key: np.where(query % 5 == 1, LOWEST, np.cos(query)),
    "empty rows": lambda query, key: np.where((key <= query) & (query % 50 != 1), 0, -np.inf),
    "transposed": lambda query, key: np.asfortranarray(np.where(key >= query - 9, 0.5, LOWEST)),
}


# Each takes the index of the query and the number of keys, and gives the first key and the end.
SPANS = {
    "none": None,
    "causal": lambda query, keys: (0 * query, query + 1),
    "window": lambda query, keys: (2 * query - 21, 2 * query + 9),
    "packed": lambda query, keys: (query // 37 * 37, query + query % 7 - 2),
    "wild": lambda query, keys: np.random.default_rng(0).choice([-(2**63), 3, keys // 2, 2**63 - 1], (2, query.size)),
}


class Problem(NamedTuple):
    """Two examples with two heads of keys. `rows` are the spans, the seeds and the mask, as far as there are any."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    g: np.ndarray
    rows: dict
    outside: float = -np.inf
    dropout: float = 0
    zero_empty_rows: bool = True

    @property
    def attrs(self):
        return [real(SCALE), self.zero_empty_rows, "firsts" in self.rows, real(self.outside), real(self.dropout)]

    def mapped(self, of_rows, of_keys=None):
        of_keys, rows = of_keys or of_rows, {name: of_rows(array) for name, array in self.rows.items()}
        return self._replace(q=of_rows(self.q), k=of_keys(self.k), v=of_keys(self.v), g=of_rows(self.g), rows=rows)


def heads_inside(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, -2, 1)), 1, -2)


def problem(sizes, mask="none", spans="none", dtype=np.float32, sharers=1, **settings):
    queries, keys, depth, width = sizes
    random, leading, rows = np.random.default_rng(queries), (2, 2, sharers, queries), {}
    shapes = (*leading, depth), (2, 2, keys, depth), (2, 2, keys, width), (*leading, width)
    if make := SPANS[spans]:
        rows["firsts"], rows["ends"] = (np.broadcast_to(each, leading) for each in make(np.arange(queries), keys))
    if settings.get("dropout"):
        rows["seeds"] = random.integers(-(2**63), 2**63, leading)
    if make := MASKS[mask]:
        biases = make(np.arange(queries)[:, None], np.arange(keys)[None]).astype(dtype)
        rows["mask"] = np.broadcast_to(biases, (*leading, keys))
    return Problem(*(heads_inside(random.standard_normal(shape).astype(dtype)) for shape in shapes), rows, **settings)


def forward(case, **options):
    outputs = [heads_inside(np.full_like(case.g, np.nan)), np.ones((*case.q.shape[:4], 2), case.q.dtype)]
    return run_kernel("attention", [*case[:3], *case.rows.values()], outputs, case.attrs, **options)


def backward(case, out, stats, totals=None, starts=(0, 0), **options):
    numbers = [start + np.arange(array.shape[-2]) for start, array in zip(starts, case[:2], strict=True)]
    totals = [heads_inside(array) for array in totals or case[:3]]
    inputs = [*case[:3], out, stats, case.g, *numbers, *case.rows.values()]
    return run_kernel("attention_grad", inputs, totals, case.attrs, **options)


def attend(case, **options):
    """out, stats, dq, dk, dv."""
    results = forward(case, **options)
    return [*results, *backward(case, *results, **options)]


def uniform(counters, seeds):
    """SplitMix64, as its authors give it."""

    def mix(bits):
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
        return bits ^ bits >> 31

    return (mix(mix(seeds.astype("u8")) + (counters.astype("u8") + 1) * 0x9E3779B97F4A7C15) >> 40) / 2**24


def reference(case):
    q, k, v, g = (array.astype("f8") for array in (case.q, case.k[:, :, None], case.v[:, :, None], case.g))
    key, bias, kept = np.arange(k.shape[3]), case.rows.get("mask", 0), 1
    if "firsts" in case.rows:
        inside = (key >= case.rows["firsts"][..., None]) & (key < case.rows["ends"][..., None])
        bias = np.where(inside, bias, case.outside)
    if case.dropout:
        kept = (uniform(key, case.rows["seeds"][..., None]) >= case.dropout) / (1 - case.dropout)
    scores = SCALE * q @ k.swapaxes(3, 4) + bias
    highest = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(np.isinf(highest), 0, highest))
    total = weights.sum(-1, keepdims=True)
    weights /= np.where(total == 0, 1, total)
    out = (weights * kept) @ v
    slopes = SCALE * weights * (g @ v.swapaxes(3, 4) * kept - (g * out).sum(-1, keepdims=True))
    dk, dv = ((factors.swapaxes(3, 4) @ terms).sum(2) for factors, terms in ((slopes, q), (weights * kept, g)))
    return [out, np.concatenate([highest, total], -1), slopes @ k, dk, dv]


def assert_matches_numpy(case):
    tolerance = 1000 * np.finfo(case.q.dtype).eps
    for actual, expected in zip(attend(case, skew=1), reference(case), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_bits(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert one.tobytes() == other.tobytes()


SIZES = [(1, 1, 1, 1), (64, 64, 32, 32), (101, 291, 19, 70), (3, 9, 270, 5), (0, 4, 3, 2), (4, 0, 3, 2), (4, 5, 0, 2)]
LIMITS = [
    {"spans": "causal", "sharers": 3},
    {"spans": "window", "mask": "band", "dropout": 0.25},
    {"spans": "packed", "mask": "padding", "sharers": 2},
    {"spans": "wild", "mask": "transposed"},
    {"spans": "packed", "mask": "whole rows", "outside": float(LOWEST)},
    {"spans": "window", "outside": float(LOWEST), "sharers": 2},
    {"mask": "padding", "sharers": 2, "dropout": 0.5},
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("sizes", SIZES)
def test_result_and_gradients_match_numpy(sizes, mask, dtype):
    assert_matches_numpy(problem(sizes, mask, dtype=dtype))


@pytest.mark.parametrize("limits", LIMITS, ids=str)
def test_spans_shared_heads_and_dropout_match_numpy(limits):
    for sizes in [*SIZES, (270, 530, 5, 3), (1, 600, 16, 16)]:
        assert_matches_numpy(problem(sizes, **limits))
    assert_matches_numpy(problem((70, 300, 3, 5), dtype=np.float64, **limits))


@pytest.mark.parametrize("limits", [{"mask": mask} for mask in MASKS] + LIMITS, ids=str)
def test_threads_strides_and_pieces_change_no_bit(limits):
    case = problem((290, 540, 19, 35), **limits)
    whole = attend(case, workers=1)
    assert_same_bits(attend(case, workers=3), whole)
    assert_same_bits(attend(case.mapped(np.asfortranarray), skew=2), whole)
    assert_same_bits(attend(case.mapped(lambda x: x[1:, :1]), workers=3), [array[1:, :1] for array in whole])
    for rows in (slice(0, 1), slice(7, 70), slice(275, 290), slice(280, 284), slice(130, 141)):
        piece = forward(case.mapped(lambda x, rows=rows: x[:, :, :, rows], lambda x: x))
        assert_same_bits(piece, [array[:, :, :, rows] for array in whole[:2]])

    dq, dk, dv = (np.full_like(array, np.nan) for array in case[:3])
    for query, key in [(0, 0), (0, 256), (256, 0), (256, 256)]:
        rows, keys = np.s_[:, :, :, query : query + 256], np.s_[:, :, key : 3 * key + 256]
        piece = case.mapped(lambda x, rows=rows: x[rows], lambda x, keys=keys: x[keys])
        if "mask" in piece.rows:
            piece.rows["mask"] = piece.rows["mask"][..., keys[2]]
        totals = dq[rows], dk[keys], dv[keys]
        dq[rows], dk[keys], dv[keys] = backward(piece, whole[0][rows], whole[1][rows], totals, (query, key))
    assert_same_bits([dq, dk, dv], whole[2:])


def test_threads_share_the_gradient_of_one_long_head():
    case = problem((70, 70 * 256, 2, 2)).mapped(lambda x: x[:1, :1])
    assert_same_bits(attend(case, workers=3), attend(case, workers=1))


def test_scratch_does_not_grow_with_the_length():
    def scratch(length):
        case = problem((1, 1, 64, 64)).mapped(lambda x: np.broadcast_to(x, (*x.shape[:-2], length, 64)))
        numbers = [np.arange(length)] * 2
        calls = {
            "attention": ([*case[:3]], [case.g, case.g[..., :2]]),
            "attention_grad": ([*case[:3], case.g, case.g[..., :2], case.g, *numbers], [*case[:3]]),
        }
        return [_native.scratch_bytes(_native.KERNELS.index(name), *each, case.attrs) for name, each in calls.items()]

    assert scratch(256) == scratch(32768)
    assert max(scratch(256)) < 1 << 20


def test_an_empty_row_is_nan_unless_zeros_are_asked_for():
    out, _, dq, _, _ = attend(problem((4, 40, 8, 8), "empty rows", zero_empty_rows=False))
    for result in (out, dq):
        assert np.isnan(result[:, :, :, 1]).all()
        assert np.isfinite(result[:, :, :, [0, 2, 3]]).all()


def test_a_nan_in_the_mask_is_not_skipped():
    case = problem((4, 100, 8, 8), "causal")
    case.rows["mask"] = case.rows["mask"].copy()
    case.rows["mask"][..., 2, 70] = np.nan
    assert np.isnan(forward(case)[0]).all(axis=(0, 1, 2, 4)).tolist() == [False, False, True, False]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("features", "pairs"), [(64, 32), (45, 19), (3, 0), (2, 1)])
def test_rotate_multiplies_complex_numbers(features, pairs, interleaved, dtype):
    random = np.random.default_rng(pairs)
    x, angles = random.standard_normal((2, 300, 3, features)).astype(dtype), random.random((1, 300, 1, pairs))
    cos, sin = (np.broadcast_to(each(angles).astype(dtype), (2, 300, 3, pairs)) for each in (np.cos, np.sin))
    a, b = (np.s_[..., 0 : 2 * pairs : 2], np.s_[..., 1 : 2 * pairs : 2])
    a, b = (a, b) if interleaved else (np.s_[..., :pairs], np.s_[..., pairs : 2 * pairs])
    for backwards in (False, True):
        expected, turned = x.copy(), (x[a] + 1j * x[b]) * np.exp((-1j if backwards else 1j) * angles)
        expected[a], expected[b] = turned.real, turned.imag
        attrs = [interleaved, backwards]
        [y] = run_kernel("rotate", [np.asfortranarray(x), cos, sin], [x * 0], attrs, skew=1, workers=3)
        np.testing.assert_allclose(y, expected, atol=20 * np.finfo(dtype).eps)
        assert_same_bits(run_kernel("rotate", [x, cos, sin], [x], attrs, aliases={0: 0}, workers=1), [y])
