import numpy as np
import pytest
from kernel_harness import real, run_kernel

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


def heads_inside(array):
    return np.ascontiguousarray(array.swapaxes(1, 2)).swapaxes(1, 2)


def operands(queries, keys, depth, width, mask_name, dtype=np.float32):
    """q, k, v, the gradient of out, and the mask if there is one."""
    random = np.random.default_rng(queries)
    shapes = (queries, depth), (keys, depth), (keys, width), (queries, width)
    arrays = [heads_inside(random.standard_normal((2, 2, *shape)).astype(dtype)) for shape in shapes]
    if make := MASKS[mask_name]:
        mask = make(np.arange(queries)[:, None], np.arange(keys)[None]).astype(dtype)
        arrays.append(np.broadcast_to(mask, (2, 2, queries, keys)))
    return arrays


def attend(q, k, v, g, *mask, zero_empty_rows=True, **options):
    """out, stats, dq, dk, dv."""
    attrs = [real(SCALE), zero_empty_rows]
    outputs = [heads_inside(g), np.ones((*q.shape[:3], 2), q.dtype)]
    out, stats = run_kernel("attention", [q, k, v, *mask], outputs, attrs, **options)
    gradients = [heads_inside(array) for array in (q, k, v)]
    return [out, stats, *run_kernel("attention_grad", [q, k, v, out, stats, g, *mask], gradients, attrs, **options)]


def reference(*arrays):
    q, k, v, g, *mask = (array.astype("f8") for array in arrays)
    scores = SCALE * q @ k.swapaxes(2, 3) + sum(mask)
    highest = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(np.isinf(highest), 0, highest))
    total = weights.sum(-1, keepdims=True)
    weights /= np.where(total == 0, 1, total)
    out = weights @ v
    slopes = SCALE * weights * (g @ v.swapaxes(2, 3) - (g * out).sum(-1, keepdims=True))
    stats = np.concatenate([highest, total], -1)
    return [out, stats, slopes @ k, slopes.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ g]


def assert_same_bits(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert one.tobytes() == other.tobytes()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1, 1), (64, 64, 32, 32), (101, 291, 19, 70), (3, 9, 270, 5), (0, 4, 3, 2), (4, 0, 3, 2), (4, 5, 0, 2)],
)
def test_result_and_gradients_match_numpy(sizes, mask, dtype):
    arrays = operands(*sizes, mask, dtype)
    tolerance = 1000 * np.finfo(dtype).eps
    for actual, expected in zip(attend(*arrays, skew=1), reference(*arrays), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("mask", MASKS)
def test_threads_strides_and_pieces_change_no_bit(mask):
    arrays = operands(110, 300, 24, 20, mask)
    whole = attend(*arrays, workers=1)
    assert_same_bits(attend(*arrays, workers=3), whole)
    assert_same_bits(attend(*map(np.asfortranarray, arrays), skew=2), whole)
    assert_same_bits(attend(*(array[1:, :1] for array in arrays), workers=3), [array[1:, :1] for array in whole])
    q, k, v, *rest = arrays
    for rows in (slice(0, 1), slice(7, 70), slice(95, 110)):
        piece = attend(q[:, :, rows], k, v, *(array[:, :, rows] for array in rest))
        assert_same_bits(piece[:3], [array[:, :, rows] for array in whole[:3]])


def test_an_empty_row_is_nan_unless_zeros_are_asked_for():
    out, _, dq, _, _ = attend(*operands(4, 40, 8, 8, "empty rows"), zero_empty_rows=False)
    for result in (out, dq):
        assert np.isnan(result[:, :, 1]).all()
        assert np.isfinite(result[:, :, [0, 2, 3]]).all()


def test_a_nan_in_the_mask_is_not_skipped():
    *arrays, mask = operands(4, 100, 8, 8, "causal")
    mask = mask.copy()
    mask[:, :, 2, 70] = np.nan
    assert np.isnan(attend(*arrays, mask)[0]).all(axis=(0, 1, 3)).tolist() == [False, False, True, False]
