"""Kernels that combine many elements: reduce, the scans, the norms and softmax."""

import numpy as np
import pytest
import torch
from kernel_harness import KernelFault, real, run_kernel
from native.layouts import DTYPES, LAYOUTS, OUTPUT_LAYOUTS, assert_same_bits, random_array

from holdall import _native

pytestmark = [pytest.mark.usefixtures("isa"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

BLOCK = _native.SUM_BLOCK
SUM, MAX, MIN = range(3)
FLOATS = ["float32", "float64"]
LINE_SHAPES = [(1,), (0, 5), (3, 7), (2, 3, 257), (150, 601)]


def reduce(x, kind, axes, along_rows, period=2**40, total=None, **options):
    y = np.ones(x.shape[: x.ndim - axes], x.dtype) if total is None else total
    return run_kernel("reduce", [x], [y], [kind, axes, period, along_rows], first=total is None, **options)[0]


def assert_close(actual, expected):
    tolerance = 50 * np.finfo(actual.dtype).eps
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("along_rows", [0, 1])
@pytest.mark.parametrize("dtype", DTYPES)
def test_reduce_matches_numpy(dtype, along_rows):
    for shape, axes in [((), 0), ((5,), 0), ((777,), 1), ((3, 67, 5, 61), 2), ((600, 3), 1), ((0, 3), 1)]:
        x = (random_array(shape, "int32") if dtype != "bool" else random_array(shape, "float32") > -2.5).astype(dtype)
        reduced = tuple(range(x.ndim - axes, x.ndim))
        for kind, function in list(enumerate([np.add, np.maximum, np.minimum]))[dtype == "bool" :]:
            expected = np.asarray(function.reduce(x, reduced, dtype))
            for layout in LAYOUTS:
                assert_same_bits(reduce(layout(x), kind, axes, along_rows, 300, skew=1), expected)


@pytest.mark.parametrize("along_rows", [0, 1])
def test_reduce_at_the_edges(along_rows):
    for kind, identity in enumerate([0, -np.inf, np.inf]):
        assert (reduce(np.zeros((3, 0), "f4"), kind, 1, along_rows) == identity).all()
        poisoned = np.where(np.eye(300), np.nan, 1).astype("f4")
        assert np.isnan(reduce(poisoned, kind, 1, along_rows)).all()
    truths = np.array([[2, 128], [0, 4], [0, 0]], np.uint8).view(bool)
    assert_same_bits(reduce(truths, MAX, 1, along_rows), np.array([True, True, False]))
    assert_same_bits(reduce(truths, MIN, 1, along_rows), np.array([True, False, False]))


def test_a_chained_sum_adds_blocks_in_order():
    x, period = random_array((37, 1400), "float32"), 700
    expected = np.zeros(37, "f4")
    for example in np.split(x, 2, axis=1):
        for start in range(0, period, BLOCK):
            expected += example[:, start : start + BLOCK].cumsum(axis=1)[:, -1]
    assert_same_bits(reduce(x, SUM, 1, 0, period), expected)


@pytest.mark.parametrize("along_rows", [0, 1])
@pytest.mark.parametrize("shape", [(1, 5, 30011), (70, 4, 300), (600, 3, 41)])
def test_a_sum_keeps_its_bits(shape, along_rows):
    x, period = random_array(shape, "float32"), shape[-1]
    whole = reduce(x, SUM, 2, along_rows, period, workers=1)
    np.testing.assert_allclose(whole, x.sum((1, 2), "f8"), atol=1e-3)
    for index, layout in enumerate(LAYOUTS):
        assert_same_bits(reduce(layout(x), SUM, 2, along_rows, period, workers=2 + index % 2), whole)
    assert_same_bits(reduce(x[-1:], SUM, 2, along_rows, period), whole[-1:])
    head = reduce(x[:, :1], SUM, 2, along_rows, period)
    assert_same_bits(reduce(x[:, 1:], SUM, 2, along_rows, period, total=head), whole)


@pytest.mark.parametrize("dtype", DTYPES)
def test_arg_extreme_breaks_ties_as_asked(dtype):
    for shape in [(1,), (0, 5), (9, 7), (2, 5, 700)]:
        x = random_array(shape, "int32").astype(dtype)
        if dtype in FLOATS and x.ndim == 3:
            x[0, 0, [300, 301, 600]], x[0, 1], x[0, 2] = np.nan, np.inf, -np.inf
        for is_min, function in enumerate([np.argmax, np.argmin]):
            for take_last, expected in enumerate([function(x, -1), shape[-1] - 1 - function(x[..., ::-1], -1)]):
                for layout in LAYOUTS[:2]:
                    y = np.zeros(shape[:-1], "i8")
                    (actual,) = run_kernel("arg_extreme", [layout(x)], [y], [is_min, take_last], skew=1)
                    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64"])
def test_cumsum(dtype):
    for shape in [*LINE_SHAPES, (3, 0)]:
        x = random_array(shape, dtype)
        for layout in LAYOUTS:
            assert_same_bits(run_kernel("cumsum", [layout(x)], [x], skew=1)[0], x.cumsum(-1, dtype))


def run_every_way(name, x, extra_outputs=(), attrs=()):
    """Runs a kernel that maps lines to lines, asserting that layout, workers and overwriting change no bit."""
    expected = run_kernel(name, [x], [x, *extra_outputs], attrs, workers=1)
    others = [run_kernel(name, [layout(x)], [x, *extra_outputs], attrs, skew=1) for layout in LAYOUTS]
    for layout in OUTPUT_LAYOUTS:
        others.append(run_kernel(name, [layout(x)], [x, *extra_outputs], attrs, workers=3, aliases={0: 0}))
    for other in others:
        for actual, wanted in zip(other, expected, strict=True):
            assert_same_bits(actual, wanted)
    return expected


@pytest.mark.parametrize("centered", [0, 1])
@pytest.mark.parametrize("dtype", FLOATS)
def test_normalize(dtype, centered):
    for shape in LINE_SHAPES:
        x = random_array(shape, dtype) + 3
        y, inverse_std = run_every_way("normalize", x, [np.zeros((*shape[:-1], 1), dtype)], [real(1e-3), centered])
        deviation = x - centered * x.mean(-1, "f8", keepdims=True)
        expected = 1 / np.sqrt((deviation**2).mean(-1, keepdims=True) + 1e-3)
        assert_close(inverse_std, expected)
        assert_close(y, deviation * expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax(dtype):
    for shape in [*LINE_SHAPES, (3, 0)]:
        x = 30 * random_array(shape, dtype)
        if len(shape) == 3:
            x[0, 0], x[0, 1, :-1], x[0, 2, 5], x[1, 0, 5] = -np.inf, -np.inf, np.nan, np.inf
        assert_close(run_every_way("softmax", x)[0], torch.tensor(x).softmax(-1).numpy())


def softmax_stats(logits, labels, cuts=(), **options):
    count = logits.shape[-1]
    outputs = [np.ones(labels.shape, logits.dtype)] * 3
    for classes in np.split(np.arange(count, dtype="i4"), cuts):
        inputs = [logits[..., classes[0] : classes[-1] + 1], labels, classes]
        outputs = run_kernel("softmax_stats", inputs, outputs, [count, -100], first=not classes[0], **options)
    return np.array(outputs)


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_stats_resume_with_the_same_bits(dtype):
    logits = 5 * random_array((70, 1001), dtype)
    logits[0, :600], logits[1], logits[2, 3] = -np.inf, -np.inf, np.nan
    labels = np.arange(70) * 14
    labels[[3, 4, 5]] = -100, 1000, BLOCK
    whole = largest, total, picked = softmax_stats(logits, labels, workers=1)
    assert_close(largest + np.log(total), torch.tensor(logits).logsumexp(-1).numpy())
    assert_same_bits(picked, np.where(labels < 0, 0, logits[np.arange(70), labels]))
    for layout in LAYOUTS:
        assert_same_bits(softmax_stats(layout(logits), labels, [BLOCK, 3 * BLOCK], workers=3, skew=1), whole)


@pytest.mark.parametrize("label", [-1, 5, 2**62])
def test_a_label_out_of_range_is_a_fault(label):
    with pytest.raises(KernelFault) as fault:
        softmax_stats(np.zeros((2, 5), "f4"), np.array([0, label]))
    assert fault.value.args == (_native.Fault.LABEL_OUT_OF_RANGE, label, 5)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64", "uint8"])
@pytest.mark.parametrize("smallest", [False, True])
def test_top_k_agrees_with_a_stable_sort(dtype, smallest):
    for layout, (length, count) in zip(LAYOUTS, [(700, 9), (300, 300), (5, 0), (40000, 1)], strict=True):
        x = (random_array((3, 2, length), dtype) * 4).round()
        if x.dtype.kind == "f":
            x[0, :, ::50], x[1, :, 3] = np.nan, -np.inf
        expected = torch.sort(torch.tensor(x), stable=True, descending=not smallest).indices[..., :count].numpy()
        (actual,) = run_kernel("top_k", [layout(x)], [np.zeros(expected.shape, "i8")], [smallest], skew=1)
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int16", "int32", "uint16", "uint32", "uint64"])
@pytest.mark.parametrize("smallest", [False, True])
def test_top_k_orders_the_ends_of_a_type_and_both_zeros(dtype, smallest):
    is_float = np.dtype(dtype).kind == "f"
    limits = (np.finfo if is_float else np.iinfo)(dtype)
    ends = [limits.min, limits.max, 0, 1, *([-0.0, np.inf, -np.inf, np.nan, -np.nan] * is_float)]
    x = np.random.default_rng(0).choice(np.array(ends, dtype), 400)
    ranks = np.unique(x, return_inverse=True)[1]
    for count in (3, 150, 400):
        (actual,) = run_kernel("top_k", [x], [np.zeros(count, "i8")], [smallest], skew=1)
        assert_same_bits(actual, np.argsort(ranks if smallest else -ranks, kind="stable")[:count])
