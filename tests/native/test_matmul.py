import numpy as np
import pytest
from kernel_harness import run_kernel

pytestmark = pytest.mark.usefixtures("isa")

LAYOUTS = {
    "dense": np.ascontiguousarray,
    "transposed": lambda x: np.ascontiguousarray(x.swapaxes(-1, -2)).swapaxes(-1, -2),
    "spaced": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "reversed": lambda x: np.ascontiguousarray(x[..., ::-1, ::-1])[..., ::-1, ::-1],
}


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def matmul(a, b, *addends, period=1 << 40, relu=False, total=None, **options):
    shape = (*a.shape[:-1], b.shape[-1])
    output = np.full(shape, np.nan, a.dtype) if total is None else total
    inputs = [a, b, *(np.broadcast_to(addend, shape) for addend in addends)]
    return run_kernel("matmul", inputs, [output], [period, relu], **options)[0]


def assert_close(actual, expected):
    tolerance = 1000 * np.finfo(actual.dtype).eps
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_bits(actual, expected):
    assert actual.shape == expected.shape
    assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1),
        (1, 530, 900),
        (3, 77, 131),
        (7, 257, 1),
        (13, 600, 64),
        (301, 35, 83),
        (5, 0, 19),
        (0, 3, 4),
        (4, 3, 0),
    ],
)
def test_product_and_epilogue_match_numpy(sizes, dtype):
    rows, depth, columns = sizes
    a, b = normal(rows, depth, dtype=dtype), normal(depth, columns, dtype=dtype)
    bias, residual = normal(columns, dtype=dtype), normal(rows, columns, dtype=dtype)
    plain = matmul(a, b, skew=1)
    assert_close(plain, a.astype("f8") @ b.astype("f8"))
    assert_same_bits(matmul(a, b, bias, residual, relu=True, skew=3), np.maximum(plain + bias + residual, 0))


@pytest.mark.parametrize("rows", [2, 37])
@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_strides_change_no_bit(rows, left, right):
    a, b, addend, per_row = normal(rows, 300), normal(300, 85), normal(rows, 85), normal(rows, 1)
    spaced_rows = np.zeros((rows, 100), np.float32)[::-1, :85]
    actual = matmul(LAYOUTS[left](a), LAYOUTS[right](b), LAYOUTS[right](addend), per_row, total=spaced_rows, skew=2)
    assert_same_bits(actual, matmul(a, b) + addend + per_row)


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("left_batch", [(2, 3), (1, 3), (2, 1)])
@pytest.mark.parametrize("right_batch", [(2, 3), (1, 1), (2, 1)])
def test_batches_broadcast(rows, left_batch, right_batch):
    a = np.broadcast_to(normal(*left_batch, rows, 20), (2, 3, rows, 20))
    b = np.broadcast_to(normal(*right_batch, 20, 33), (2, 3, 20, 33))
    addend = normal(3, rows, 33)
    expected = np.array([[matmul(a[i, j], b[i, j], addend[j]) for j in range(3)] for i in range(2)])
    assert_same_bits(matmul(a, b, addend), expected)


@pytest.mark.parametrize("right", ["dense", "transposed"])
@pytest.mark.parametrize("period", [49, 1000])
def test_threads_and_pieces_change_no_bit(right, period):
    a, b = normal(310, 530), LAYOUTS[right](normal(530, 210))
    whole = matmul(a, b, period=period, workers=1)
    for workers in (2, 3):
        assert_same_bits(matmul(a, b, period=period, workers=workers), whole)
    for rows in (slice(0, 1), slice(5, 8), slice(7, 13), slice(3, 19), slice(100, 201)):
        assert_same_bits(matmul(a[rows], b, period=period), whole[rows])
    for columns in (slice(0, 1), slice(3, 40), slice(64, 192)):
        assert_same_bits(matmul(a, b[:, columns], period=period), whole[:, columns])


@pytest.mark.parametrize(("rows", "depth", "columns"), [(50, 1100, 1999), (250, 200, 1999), (500, 700, 601)])
def test_columns_that_change_hands_keep_their_bits(rows, depth, columns):
    """A worker that finishes early takes columns from another. Where it cuts depends on timing, so this repeats."""
    a, b, addend = normal(rows, depth), normal(depth, columns), normal(rows, columns)
    whole = matmul(a, b, addend, period=300, relu=True, workers=1)
    assert_close(whole, np.maximum(a.astype("f8") @ b.astype("f8") + addend, 0))
    for workers in (2, 3, 3, 3):
        assert_same_bits(matmul(a, b, addend, period=300, relu=True, workers=workers), whole)


@pytest.mark.parametrize("right", ["dense", "transposed"])
@pytest.mark.parametrize(("depth", "columns"), [(531, 77), (19, 6203)])
def test_few_rows_have_the_bits_of_many(right, depth, columns):
    a, b = normal(25, depth), LAYOUTS[right](normal(depth, columns))
    addends = normal(25, 1), normal(25, columns)
    whole = matmul(a, b, *addends, period=300, relu=True)
    for rows in range(1, 14):
        options = {"period": 300, "relu": True, "skew": rows % 4, "workers": 1 + rows % 3}
        assert_same_bits(matmul(a[:rows], b, *(addend[:rows] for addend in addends), **options), whole[:rows])


@pytest.mark.parametrize("depth", [40, 1024])
def test_many_rows_match_numpy(depth):
    a, b = normal(1201, 1024)[:, :depth], normal(depth, 270)  # The rows of `a` lie a page apart.
    assert_close(matmul(a, b), a.astype("f8") @ b.astype("f8"))


@pytest.mark.parametrize("left", ["dense", "transposed", "reversed"])
@pytest.mark.parametrize("rows", range(240, 246))
def test_tall_products_have_the_bits_of_short_ones(rows, left):
    a, b = LAYOUTS[left](normal(rows, 403)), normal(403, 240)
    addends = [normal(240), normal(rows, 240), normal(rows, 1)][rows % 3 :][: 1 + rows % 2]
    options = {"period": [49, 128, 300][rows % 3], "relu": rows > 242, "workers": 1}
    expected = matmul(a[:0], b)
    for top in range(0, rows, 100):
        parts = (np.broadcast_to(addend, (rows, 240))[top : top + 100] for addend in addends)
        expected = np.concatenate([expected, matmul(a[top : top + 100], b, *parts, **options)])
    assert_same_bits(matmul(a, b, *addends, skew=rows % 4, **options), expected)


def test_a_product_too_long_for_one_task_has_the_bits_of_its_pieces():
    a, b, bias = normal(380, 16400), normal(16400, 750), normal(750)
    whole = matmul(a, b, bias, period=1000, relu=True, workers=1)
    assert_same_bits(matmul(a, b, bias, period=1000, relu=True, workers=2), whole)
    for rows in (slice(0, 20), slice(365, 380)):
        assert_same_bits(matmul(a[rows], b, bias, period=1000, relu=True), whole[rows])


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("period", [1, 49, 128, 197, 300, 512, 5000])
def test_a_sum_may_be_cut_between_any_two_blocks(rows, period):
    depth = 40 if period == 1 else 700
    a, b, bias = normal(rows, depth), normal(depth, 170), normal(170)
    starts = [term for term in range(depth) if term % period % 256 == 0]
    total = None
    for begin, end in zip(starts, [*starts[1:], depth], strict=True):
        flags = {"first": begin == 0, "last": end == depth}
        total = matmul(a[:, begin:end], b[begin:end], bias, relu=True, total=total, **flags)
    assert_same_bits(total, matmul(a, b, bias, period=period, relu=True))


def stored_panels(matrix):
    """As [terms, panel, place], with each panel dense in memory."""
    return np.ascontiguousarray(in_sixteens(matrix).swapaxes(0, 1)).swapaxes(0, 1)


def in_sixteens(matrix):
    return matrix.reshape(len(matrix), matrix.shape[1] // 16, 16)


@pytest.mark.parametrize("left", ["dense", "transposed"])
@pytest.mark.parametrize(("depth", "columns"), [(1, 16), (1030, 16), (531, 112), (19, 1648)])
@pytest.mark.parametrize("rows", [0, 1, 2, 5, 6, 7, 17, 131, 243])
def test_stored_panels_and_their_transpose_change_no_bit(rows, depth, columns, left):
    a, b, grad = LAYOUTS[left](normal(rows, depth)), normal(depth, columns), LAYOUTS[left](normal(rows, columns))
    attrs, options = [300, True], {"skew": rows % 4, "workers": 1 + rows % 3}
    for addends in [normal(columns), normal(rows, columns)], [normal(rows, 1)]:
        inputs = [a, stored_panels(b), *(in_sixteens(np.broadcast_to(x, (rows, columns))) for x in addends)]
        [actual] = run_kernel("matmul", inputs, [in_sixteens(np.empty((rows, columns), "f4"))], attrs, **options)
        assert_same_bits(actual, in_sixteens(matmul(a, b, *addends, period=300, relu=True)))
    inputs = [in_sixteens(grad), stored_panels(b).transpose(1, 2, 0), a]
    [actual] = run_kernel("matmul", inputs, [np.empty((rows, depth), "f4")], attrs, **options)
    assert_same_bits(actual, matmul(grad, b.T, a, period=300, relu=True))


def test_relu_keeps_nan():
    a = np.array([[np.nan], [-1], [2]], np.float32)
    np.testing.assert_array_equal(matmul(a, np.ones((1, 64), np.float32), relu=True)[:, 0], [np.nan, 0, 2])
