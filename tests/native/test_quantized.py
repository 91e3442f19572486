"""The kernels that read block encodings, against the `gguf` package and NumPy."""

import numpy as np
import pytest
from block_weights import decoded, random_blocks, rounded
from kernel_harness import run_kernel
from native.layouts import assert_same_bits, backwards, random_array, spaced

from holdall.ir.blocks import BLOCKS
from holdall.ops.blocks import ROUNDED_GROUP_BYTES


@pytest.fixture(params=BLOCKS)
def encoding(request):
    return request.param


def in_runs(array, run):
    return array.reshape(len(array), array.shape[1] // run, run)


def with_gaps(array):
    """With room after each row."""
    return np.concatenate([array, array[:, :3]], 1)[:, : array.shape[1]]


def product(encoding, a, raw, *addends, relu=False, total=None, **settings):
    number, (weights, nbytes) = [*BLOCKS].index(encoding), BLOCKS[encoding]
    room = np.zeros((len(a), a.shape[1] // 32, ROUNDED_GROUP_BYTES), "u1")
    [groups] = run_kernel("round_groups", [in_runs(a, 32)], [room], [number], skew=1)
    groups = groups.reshape(len(a), a.shape[1] // weights, weights // 32 * ROUNDED_GROUP_BYTES)
    total = with_gaps(np.ones((len(a), len(raw)), "f4") if total is None else total)
    inputs = [groups, with_gaps(in_runs(raw, nbytes)), *addends]
    return run_kernel("quantized_matmul", inputs, [total], [number, relu], **{"skew": 1, **settings})[0]


def assert_is_product(actual, a, weight):
    left, right = rounded(a), weight.astype(float).T
    assert (np.abs(actual - left @ right) <= 2e-6 * (np.abs(left) @ np.abs(right))).all()


def test_decoding_is_exact(isa, encoding):
    weights, nbytes = BLOCKS[encoding]
    for rows, largest in [(1, 1), (37, 1e-4), (0, 1)]:  # Small scales are subnormal in float16.
        raw = random_blocks(encoding, rows + 1, 768, largest=largest)
        expected = in_runs(decoded(raw, encoding), weights)[:rows]
        inputs, outputs = [with_gaps(in_runs(raw[:rows], nbytes))], [with_gaps(np.ones_like(expected))]
        assert_same_bits(run_kernel("decode_blocks", inputs, outputs, [[*BLOCKS].index(encoding)], skew=1)[0], expected)


def test_a_product_is_that_of_the_rounded_activations(isa, encoding):
    for workers, (m, k, n) in enumerate([(1, 256, 1), (1, 768, 150), (2, 2304, 19), (7, 2304, 37), (261, 256, 70)]):
        a, raw = random_array((m, k), "f4") * np.geomspace(1e-3, 1e3, k, dtype="f4"), random_blocks(encoding, n, k)
        a[0, 32:64] = 0
        assert_is_product(product(encoding, a, raw, workers=1 + workers % 3), a, decoded(raw, encoding))
    assert not any(product(encoding, a[:rows, :0], raw[:, :0]).any() for rows in (1, 5, 261))


@pytest.mark.parametrize("rows", [1, 4, 8, 17])
def test_the_largest_codes_do_not_overflow(isa, encoding, rows):
    raw = np.repeat(np.array([0, 0x7F, 0x80, 0xFF] * 4, "u1")[:, None], random_blocks(encoding, 1, 256).size, 1)
    blocks = in_runs(raw, BLOCKS[encoding].nbytes)
    for start in {"q6_k": [208], "q8_0": [0], "q4_0": [0], "q5_0": [0]}.get(encoding, [0, 2]):
        blocks[..., start : start + 2] = np.array([0.5], "f2").view("u1")
    for signs in ([1], [-1], [1, 1, -1, -1], [-1, -1, 1, 1]):
        a = np.resize(np.array(signs, "f4"), (rows, 256))
        assert_is_product(product(encoding, a, raw), a, decoded(raw, encoding))


def test_rows_columns_threads_and_cuts_change_no_bit(isa, encoding):
    a, raw = random_array((19, 1536), "f4"), random_blocks(encoding, 53, 1536)
    addends = random_array((19, 53), "f4", 1), np.broadcast_to(random_array(53, "f4", 2), (19, 53))
    whole = product(encoding, a, raw, *addends, relu=True, workers=1, skew=0)
    assert_same_bits(whole, np.maximum(product(encoding, spaced(a), raw) + addends[0] + addends[1], 0))
    thin = [(slice(4, 5), slice(3, None)), (slice(1, 4), slice(17, 22))]
    for rows, columns in [*thin, *((slice(top, 19), slice(None)) for top in (16, 15, 14, 3, 2))]:
        parts, cut = [backwards(each[rows, columns]) for each in addends], raw.shape[1] // 3
        begun = product(encoding, a[rows, :512], raw[columns, :cut], *parts, relu=True, last=False, workers=3)
        ended = product(encoding, a[rows, 512:], raw[columns, cut:], *parts, relu=True, total=begun, first=False)
        assert_same_bits(ended, whole[rows, columns])


@pytest.mark.parametrize("doublings", [0, 2])
def test_a_product_by_the_nibbles_of_onnx(isa, doublings):
    rng, attrs, terms, block = np.random.default_rng(0), [len(BLOCKS), False, doublings], 2144, 32 << doublings
    a, codes = random_array((17, terms), "f4"), rng.integers(0, 16, (37, terms), np.uint8)
    scales, zeros = rng.uniform(-1, 8, (2, 37, -(-terms // block))).astype("f4")
    weight = (codes - zeros.repeat(block, 1)[:, :terms]) * scales.repeat(block, 1)[:, :terms]
    [groups] = run_kernel("round_groups", [in_runs(a, 32)], [np.zeros((17, 67, ROUNDED_GROUP_BYTES), "u1")], attrs)
    factors = with_gaps(in_runs(codes[:, ::2] | codes[:, 1::2] << 4, 16)), scales, spaced(zeros)
    many, few, thin = (
        run_kernel("quantized_matmul", [groups[:rows], *factors], [np.ones((rows, 37), "f4")], attrs, skew=1)[0]
        for rows in (17, 9, 2)
    )
    assert_is_product(many, a, weight)
    assert_same_bits(few, many[:9])
    assert_same_bits(thin, many[:2])


def test_a_number_that_is_not_finite_spoils_its_own_row_only(isa, encoding):
    a = random_array((4, 256), "f4")
    a[0, 5], a[1, 200], a[2] = np.nan, -np.inf, 1e-37
    result = product(encoding, a, random_blocks(encoding, 9, 256))
    assert not np.isfinite(result[:2]).any() and np.isfinite(result[2:]).all()


def test_the_product_by_the_transpose_has_the_bits_of_float32(isa, encoding):
    (weights, nbytes), attrs = BLOCKS[encoding], [[*BLOCKS].index(encoding), True]
    for workers, (m, k, n) in enumerate([(1, 1, 256), (7, 300, 768), (250, 200, 256), (20, 515, 5 * weights)]):
        a, raw, addend = random_array((m, k), "f4"), random_blocks(encoding, k, n), random_array((m, n), "f4", 1)
        [expected] = run_kernel("matmul", [a, decoded(raw, encoding), addend], [np.ones((m, n), "f4")], [256, True])
        total, blocks = in_runs(np.ones((m, n), "f4"), weights), with_gaps(in_runs(raw, nbytes))
        for terms in [slice(0, 256), slice(256, None)][: 1 + (k > 256)]:
            inputs = [a[:, terms], blocks[terms], in_runs(addend, weights)]
            ends = {"first": terms.start == 0, "last": terms.start > 0 or k <= 256}
            [total] = run_kernel("decoding_matmul", inputs, [total], attrs, workers=1 + workers % 3, skew=1, **ends)
        assert_same_bits(total.reshape(m, n), expected)
