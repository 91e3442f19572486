"""The recurrent kernel against PyTorch's cells."""

import numpy as np
import pytest
import torch
from kernel_harness import run_kernel
from native.layouts import LAYOUTS, assert_same_bits, random_array

pytestmark = pytest.mark.usefixtures("isa")

PEER_ORDER = {4: [0, 2, 3, 1], 3: [1, 0, 2]}  # Of the gates.


def operands(gates, steps, batch, units):
    shapes = [(steps, batch, gates * units), (gates * units, units), (gates * units,), *[(batch, units)] * (gates - 2)]
    return [random_array(shape, "float32", seed) * 0.3 for seed, shape in enumerate(shapes)]


def run_recur(projected, weight, bias, *states, layout=LAYOUTS[0], **options):
    gates = np.zeros(projected.shape[1:], "f4")
    inputs = [projected, *map(layout, (weight.T, gates + bias, *states))]
    outputs = [np.zeros((len(projected), *states[0].shape), "f4"), gates, *map(np.zeros_like, states[1:])]
    hiddens, _, *memory = run_kernel("recur", inputs, outputs, **options)
    return [hiddens, *memory]


def run_peer(projected, weight, bias, *states):
    gates = len(states) + 2
    order = np.arange(len(bias)).reshape(gates, -1)[PEER_ORDER[gates]].ravel()
    weights = [torch.eye(len(bias)), torch.tensor(weight[order]), torch.zeros(len(bias)), torch.tensor(bias[order])]
    states, hiddens = list(map(torch.tensor, states)), []
    for x in torch.tensor(projected[..., order]):
        states = torch.lstm_cell(x, states, *weights) if gates == 4 else [torch.gru_cell(x, *states, *weights)]
        hiddens.append(states[0])
    return [torch.stack(hiddens), *states[1:]]


@pytest.mark.parametrize("gates", [3, 4])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (5, 3, 19), (3, 14, 8), (2, 2, 270)])
def test_values_and_bits(gates, sizes):
    projected, weight, bias, *states = given = operands(gates, *sizes)
    results = run_recur(*given, workers=1)
    for actual, expected in zip(results, run_peer(*given), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)
    for layout in LAYOUTS:
        alone = run_recur(projected[:, -1:], weight, bias, *(x[-1:] for x in states), layout=layout, workers=3, skew=1)
        for part, whole in zip(alone, results, strict=True):
            assert_same_bits(part, whole[..., -1:, :])


@pytest.mark.parametrize("sizes", [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_with_nothing_to_do_the_memory_stays(sizes):
    given = operands(4, *sizes)
    assert_same_bits(run_recur(*given)[1], given[-1])
