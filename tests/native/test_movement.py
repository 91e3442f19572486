"""Kernels that move elements: concat, embed, take, scatter_add and their kin."""

import numpy as np
import pytest
from kernel_harness import KernelFault, run_kernel
from native.layouts import LAYOUTS, OUTPUT_LAYOUTS, assert_same_bits, random_array

from holdall import _native

pytestmark = pytest.mark.usefixtures("isa")

ONE_OF_EACH_SIZE = ["uint8", "int16", "float32", "float64"]
TABLES_AND_INDICES = [
    ((7,), (50,)),
    ((7, 3), ()),
    ((5, 3, 4, 2), (2, 9)),
    ((40, 101), (3, 300)),
    ((2, 140000), (3,)),
    ((4, 0), (3,)),
    ((0, 3), (0,)),
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_require_finite(dtype):
    for shape in [(), (0,), (3, 7), (300, 257)]:
        x = random_array(shape, dtype)
        x.flat[:1] = np.finfo(dtype).max
        for layout in LAYOUTS:
            assert_same_bits(run_kernel("require_finite", [layout(x)], [np.zeros_like(x)], skew=1)[0], x)
        for bad in [np.nan, np.inf, -np.inf] if x.size else []:
            x.flat[-1] = bad
            with pytest.raises(KernelFault) as fault:
                run_kernel("require_finite", [x], [x], aliases={0: 0})
            assert fault.value.args[0] == _native.Fault.NOT_FINITE


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_iota(dtype):
    for count in (0, 5, 70001):
        for layout in OUTPUT_LAYOUTS:
            assert_same_bits(run_kernel("iota", [], [layout(np.ones(count, dtype))])[0], np.arange(count, dtype=dtype))


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize("axis", range(3))
def test_concat(dtype, axis):
    whole = random_array((20, 21, 45), dtype)
    parts = [layout(part) for layout, part in zip(LAYOUTS, np.split(whole, [9, 10, 10], axis), strict=True)]
    for layout in OUTPUT_LAYOUTS:
        assert_same_bits(run_kernel("concat", parts, [layout(np.zeros_like(whole))], [axis], skew=1)[0], whole)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
def test_embed(dtype):
    shape = (9, 40)
    for where in [np.s_[:, :], np.s_[::-1, ::-1], np.s_[1:-2, 3:-1], np.s_[7:0:-3, 1::2], np.s_[2:2, :]]:
        expected = np.zeros(shape, dtype)
        expected[where] = x = random_array(expected[where].shape, dtype)
        attrs = [attr for part, size in zip(where, shape, strict=True) for attr in part.indices(size)[::2]]
        for layout in OUTPUT_LAYOUTS:
            assert_same_bits(run_kernel("embed", [x], [layout(np.ones(shape, dtype))], attrs, skew=1)[0], expected)


def random_indices(shape, rows, dtype):
    return np.random.default_rng(0).integers(-rows, max(rows, 1), shape, dtype)


def run_on_rows(name, inputs, output, strip=slice(None), attrs=(), **options):
    """Runs take or a scatter on a strip of the table, which is the first input."""
    table, *others = inputs
    rows = np.arange(len(table), dtype=np.int32)
    return run_kernel(name, [table[strip], *others, rows[strip]], [output], [len(table), *attrs], **options)[0]


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
def test_take(dtype):
    for table_shape, index_shape in TABLES_AND_INDICES:
        table = random_array(table_shape, dtype)
        for layout, index_type in zip(LAYOUTS, ["int32", "int64"] * 2, strict=True):
            indices = random_indices(index_shape, len(table), index_type)
            expected = np.asarray(table[indices])
            actual = run_on_rows("take", [layout(table), layout(indices)], np.zeros_like(expected), skew=1)
            assert_same_bits(actual, expected)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize(("shape", "count"), [((70, 9, 1), 1100), ((700, 6, 5), 30), ((3, 5, 300), 2)])
def test_take_along_an_inner_axis_whole_and_in_strips(dtype, shape, count):
    x, indices = random_array(shape, dtype), random_indices((count,), shape[1], "int64")
    table, expected = x.swapaxes(0, 1), np.take(x, indices, 1).swapaxes(0, 1)
    for strips in ([slice(None)], [slice(0, 2), slice(2, None)]):
        picked = np.zeros((shape[0], count, shape[2]), dtype).swapaxes(0, 1)
        for strip in strips:
            picked[...] = run_on_rows("take", [table, indices], picked, strip, first=not strip.start, skew=1)
        assert_same_bits(picked, expected)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
def test_scatter_add_keeps_the_order_of_its_updates(dtype):
    for table_shape, index_shape in TABLES_AND_INDICES:
        base = random_array(table_shape, dtype)
        indices = random_indices(index_shape, len(base), "int64")
        updates = random_array(index_shape + table_shape[1:], dtype, seed=1)
        expected = base.copy()
        np.add.at(expected, indices, updates)
        for index, layout in enumerate(LAYOUTS):
            inputs = [base, layout(indices), layout(updates)]
            options = {"workers": 3 - index % 3, "skew": 1, "aliases": {0: 0} if index % 2 else {}}
            assert_same_bits(run_on_rows("scatter_add", inputs, np.zeros_like(base), **options), expected)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
@pytest.mark.parametrize(("update", "function"), list(enumerate([None, np.multiply, np.maximum, np.minimum])))
def test_the_other_scatters_take_their_updates_in_order(dtype, update, function):
    for index, (table_shape, index_shape) in enumerate(TABLES_AND_INDICES):
        base, layout = random_array(table_shape, dtype), LAYOUTS[index % len(LAYOUTS)]
        indices = random_indices(index_shape, len(base), "int64")
        updates = random_array(index_shape + table_shape[1:], dtype, seed=1)
        expected = base.copy()
        function.at(expected, indices, updates) if function else expected.__setitem__(indices, updates)
        inputs = [base, layout(indices), layout(updates)]
        assert_same_bits(run_on_rows("scatter", inputs, np.zeros_like(base), attrs=[update], skew=1), expected)


@pytest.mark.parametrize(("table_shape", "index_shape"), TABLES_AND_INDICES)
def test_strips_of_a_table_give_the_whole(table_shape, index_shape):
    table, indices = random_array(table_shape, "float32"), random_indices(index_shape, table_shape[0], "int32")
    updates = random_array(index_shape + table_shape[1:], "float32", seed=1)
    picked, added = np.full_like(updates, np.nan), table.copy()
    np.add.at(added, indices, updates)
    for strip in (slice(1, 4), slice(0, 1), slice(4, 4), slice(4, None)):
        picked = run_on_rows("take", [table, indices], picked, strip, first=strip.start == 1, skew=1)
        actual = run_on_rows("scatter_add", [table, indices, updates], table[strip], strip, aliases={0: 0})
        assert_same_bits(actual, added[strip])
    assert_same_bits(picked, np.asarray(table[indices]))


@pytest.mark.parametrize("index", [4, -5, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("width", [0, 1, 3])
def test_an_index_out_of_range_is_a_fault(index, width):
    table, indices, rows = np.zeros((4, width), "f4"), np.array([0, index]), np.zeros((2, width), "f4")
    for name, inputs, output in (("take", [table, indices], rows), ("scatter_add", [table, indices, rows], table[:1])):
        with pytest.raises(KernelFault) as fault:
            run_on_rows(name, inputs, output, slice(1, 2))
        assert fault.value.args == (_native.Fault.INDEX_OUT_OF_RANGE, index, 4)
