"""Each op's value against PyTorch, and its first and second derivatives against finite differences."""

import numpy as np
import pytest
import torch
from op_cases import CASES

import holdall as ha

STEP = 1e-6
each_case = pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])


def noise(shape, seed):
    return np.random.default_rng(seed).normal(size=shape)


def curved(function):
    """A scalar that is not linear in the result, so that the gradient rule itself gets differentiated."""

    def total(*inputs):
        result = function(*inputs)
        return ha.sum(ha.sin(result * 0.5 + noise(result.shape, 0)))

    return total


def gradients(total, inputs):
    with ha.GradientTape() as tape:
        tape.watch(inputs)
        result = total(*inputs)
    return tape.gradient(result, inputs, unconnected_gradients="zero")


def assert_gradients_match_differences(total, arrays):
    grads = gradients(total, [ha.constant(array) for array in arrays])
    for index, (array, grad) in enumerate(zip(arrays, grads, strict=True)):
        assert (grad.shape, grad.dtype) == (array.shape, array.dtype)
        for seed in (1, 2):
            direction = noise(array.shape, seed)
            ahead, behind = (
                float(total(*map(ha.constant, [*arrays[:index], array + step * direction, *arrays[index + 1 :]])))
                for step in (STEP, -STEP)
            )
            expected = (ahead - behind) / (2 * STEP)
            assert np.sum(grad.numpy() * direction) == pytest.approx(expected, rel=1e-5, abs=1e-7)


@each_case
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 2e-5)])
def test_value(case, dtype, tolerance):
    arrays = case.arrays(dtype)
    result, expected = case.ours(*map(ha.constant, arrays)), case.theirs(*map(torch.tensor, arrays))
    np.testing.assert_allclose(result.numpy(), expected.numpy(), rtol=tolerance, atol=tolerance, strict=True)


@each_case
def test_first_derivative(case):
    assert_gradients_match_differences(curved(case.ours), case.arrays())


@each_case
def test_second_derivative(case):
    def slope(*inputs):
        grads = gradients(curved(case.ours), inputs)
        return ha.add_n([ha.sum(grad * noise(grad.shape, 3 + index)) for index, grad in enumerate(grads)])

    assert_gradients_match_differences(slope, case.arrays())
