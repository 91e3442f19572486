"""Our quantiser's blocks, as the `gguf` package decodes them."""

import gguf
import numpy as np
import pytest

from holdall import _native
from holdall.ir.blocks import BLOCKS

# For the K types, which the package cannot encode: llama.cpp's mean squared error on these very numbers.
K_ERRORS = {"q4_k": 0.009633, "q5_k": 0.002476, "q6_k": 0.0006354}


def kind(encoding):
    return gguf.GGMLQuantizationType[encoding.upper()]


def blocks(numbers, encoding, key=None, threads=1):
    weights, nbytes = BLOCKS[encoding]
    raw = np.empty(numbers.size // weights * nbytes, np.uint8)
    return raw if _native.quantize(_native.Team(threads), encoding, numbers, raw, key) else None


def rounded(numbers, encoding, key=None):
    return gguf.dequantize(blocks(numbers, encoding, key), kind(encoding))


def weights(count=1 << 16):
    return np.random.default_rng(0).standard_t(6, count).astype(np.float32)


@pytest.mark.parametrize("encoding", BLOCKS)
def test_the_error_is_below_llama_cpps(encoding):
    numbers = weights()
    theirs = K_ERRORS.get(encoding)
    if theirs is None:
        theirs = np.square(gguf.dequantize(gguf.quantize(numbers, kind(encoding)), kind(encoding)) - numbers).mean()
    assert np.square(rounded(numbers, encoding) - numbers).mean() < theirs


@pytest.mark.parametrize("encoding", BLOCKS)
def test_a_block_depends_on_nothing_but_its_numbers(encoding):
    size = BLOCKS[encoding].weights
    numbers, cut = weights(171 * size), 3 * size
    for first, second in ((None, None), (7, 7 + cut)):
        parts = [blocks(numbers[:cut], encoding, first), blocks(numbers[cut:], encoding, second)]
        np.testing.assert_array_equal(blocks(numbers, encoding, first, threads=3), np.concatenate(parts))


@pytest.mark.parametrize("encoding", BLOCKS)
def test_odd_blocks_come_back_close(encoding):
    numbers = weights(256)
    spike = np.where(np.arange(256) % 32, 0, numbers)
    rows = [0 * numbers, *(np.full(256, each) for each in (0.3, -0.3, 65504)), spike, abs(numbers), -1 - abs(numbers)]
    for row in map(np.float32, [*rows, *(numbers * scale for scale in (1e-3, 1e-6, 1e-20, 1e-40, 1e4))]):
        np.testing.assert_allclose(rounded(row, encoding), row, rtol=0, atol=0.14 * abs(row).max() + 4e-6)


@pytest.mark.parametrize("encoding", BLOCKS)
def test_what_no_block_holds_is_told(encoding):
    for number in (np.nan, np.inf, -7e4):
        numbers = weights(8192)
        numbers[5000] = number
        assert blocks(numbers, encoding, threads=2) is None
    with pytest.raises(ValueError, match="do not fill"):
        _native.quantize(_native.Team(1), encoding, weights(256), np.empty(100, np.uint8), None)


@pytest.mark.parametrize("encoding", ["q4_0", "q4_k", "q5_0", "q6_k"])
def test_rounding_at_random_keeps_a_small_change_that_the_nearest_codes_undo(encoding):
    base = rounded(numbers := weights(), encoding)
    change = np.random.default_rng(1).normal(0, 0.2 * np.std(base - numbers), base.shape).astype(np.float32)
    kept = [(rounded(base + change, encoding, key) - base) @ change / (change @ change) for key in (None, 1)]
    assert kept[0] < 0.7 and 0.85 < kept[1] < 1.1
