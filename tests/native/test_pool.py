"""Pooling and its gradient, against PyTorch."""

import numpy as np
import pytest
import torch
from kernel_harness import run_kernel
from native.layouts import assert_same_bits, backwards, dense, random_array
from torch.nn import functional

pytestmark = pytest.mark.usefixtures("isa")

MAX, SUM = range(2)

# The shape of x, then kernel, stride, padding and dilation.
CASES = [
    ((2, 35, 70, 19), (3, 3), (2, 2), (1, 1), (1, 1)),
    ((1, 16, 9, 8), (2, 2), (2, 2), (0, 0), (1, 1)),
    ((2, 3, 67, 11), (3, 2), (1, 3), (1, 0), (2, 3)),
    ((1, 17, 40, 5), (1, 1), (7, 2), (0, 0), (1, 1)),
    ((2, 5, 6, 77), (5, 5), (1, 1), (2, 2), (1, 1)),
    ((1, 1, 9, 23), (3, 3), (2, 1), (1, 1), (1, 2)),
    ((1, 70, 4, 3), (3, 5), (1, 1), (1, 2), (1, 1)),
    ((0, 4, 5, 5), (2, 2), (1, 1), (0, 0), (1, 1)),
]


def channels_last(array):
    return array.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)


def reference(kind, x, kernel, stride, padding, dilation):
    if kind == MAX:
        return functional.max_pool2d(x, kernel, stride, padding, dilation)
    channels = x.shape[1]
    return functional.conv2d(x, x.new_ones(channels, 1, *kernel), None, stride, padding, dilation, channels)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", [MAX, SUM])
@pytest.mark.parametrize("case", CASES)
def test_pool_and_its_gradient(case, kind, dtype):
    shape, *geometry = case
    x = random_array(shape, dtype).round()  # Rounding makes ties.
    x.flat[::97] = np.nan
    leaf = torch.tensor(x, requires_grad=True)
    expected = reference(kind, leaf, *geometry)
    g = random_array(expected.shape, dtype, seed=1)
    expected.backward(torch.tensor(g))
    attrs = [kind, *np.ravel(geometry)]
    gradients = []
    for workers, (read, written) in enumerate([(channels_last,) * 2, (dense, dense), (backwards, channels_last)], 1):
        (y,) = run_kernel("pool", [read(x)], [written(g)], attrs, workers=workers, skew=1)
        np.testing.assert_array_equal(y, expected.detach().numpy())
        gradients += run_kernel("pool_grad", [read(x), read(g)], [written(x)], attrs, workers=workers, skew=1)
        assert_same_bits(gradients[-1], gradients[0])
    np.testing.assert_allclose(gradients[0], leaf.grad.numpy(), atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_layouts_change_no_bit_of_a_sum(seed):
    rng = np.random.default_rng(seed)
    channels, width, kernel, stride, pad, dilation = rng.integers([1, 1, 1, 1, 0, 1], [40, 90, 8, 3, 9, 3]).tolist()
    x = random_array((2, channels, 3, width), "float32")
    y = np.zeros((2, channels, 3, rng.integers(1, width + 9)), "f4")  # Some windows have no taps.
    attrs = [SUM, 2, kernel, 1, stride, 1, pad, 1, dilation]
    (expected,) = run_kernel("pool", [backwards(x)], [backwards(y)], attrs)
    for layout in (dense, channels_last):
        assert_same_bits(run_kernel("pool", [layout(x)], [layout(y)], attrs, skew=1)[0], expected)


@pytest.mark.parametrize(("kind", "identity"), [(MAX, -np.inf), (SUM, 0)])
def test_a_window_without_taps_gives_the_identity(kind, identity):
    x, y = np.ones((1, 1, 1, 1), "f4"), np.ones((1, 1, 1, 3), "f4")
    attrs = [kind, 1, 1, 1, 1, 0, 1, 1, 1]
    assert run_kernel("pool", [x], [y], attrs)[0].ravel().tolist() == [identity, 1, identity]
    assert run_kernel("pool_grad", [x, y], [x], attrs)[0] == 1
