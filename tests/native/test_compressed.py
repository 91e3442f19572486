import ml_dtypes
import numpy as np
import pytest
from kernel_harness import run_kernel

import holdall as ha
from holdall.ir.encodings import ENCODINGS
from holdall.ops.compressed import CODINGS
from holdall.ops.widening import widened

SIZES = [(1, 1, 1), (7, 33, 17), (3, 0, 5), (13, 1030, 150), (200, 64, 40), (2, 300, 2100)]
HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def codes_of(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


@pytest.mark.parametrize("coding", HALVES)
def test_every_half_widens_exactly(isa, coding):
    bits = np.arange(1 << 16, dtype=np.uint16)
    actual, expected = widened(ha.constant(bits), coding).numpy(), bits.view(HALVES[coding]).astype("f4")
    numbers = ~np.isnan(expected)
    assert actual[numbers].tobytes() == expected[numbers].tobytes() and np.isnan(actual[~numbers]).all()


@pytest.mark.parametrize("types", [("u1", "i1"), ("i1", "u1")])
@pytest.mark.parametrize("order", "CF")
def test_integer_products_are_exact(isa, types, order):
    rng = np.random.default_rng(0)
    for workers, (m, k, n) in enumerate(SIZES):
        a, b = (np.asarray(codes_of(rng, t, *s), order=order) for t, s in zip(types, [(m, k), (k, n)], strict=True))
        a_zero, b_zeros = codes_of(rng, types[0]).astype("i4"), codes_of(rng, types[1], n).astype("i4")
        inputs, output = [a, b, a_zero, b_zeros], np.ones((m, n + 3), "i4")[:, :n]
        (actual,) = run_kernel("integer_matmul", inputs, [output], workers=1 + workers % 3, skew=1)
        assert (actual == (a.astype(float) - a_zero) @ (b.astype(float) - b_zeros)).all()


@pytest.mark.parametrize("types", [("u1", "i1"), ("i1", "u1")])
@pytest.mark.parametrize("outlier", [64, 65, -64, -65, -128])
def test_small_weights_take_the_fast_way_only_where_it_cannot_saturate(isa, types, outlier):
    rng, middle = np.random.default_rng(0), 128 * (types[1] == "u1")
    for m, k, n in [(7, 33, 17), (11, 1030, 300)]:
        a, b = codes_of(rng, types[0], m, k), rng.integers(-64, 65, (k, n))
        a[0], b[-9:-5, -2] = np.iinfo(types[0]).max, outlier
        b, zeros = (b + middle).astype(types[1]), codes_of(rng, types[1], n).astype("i4")
        (actual,) = run_kernel("integer_matmul", [a, b, np.int32(9), zeros], [np.ones((m, n), "i4")], workers=1)
        assert (actual == (a.astype(float) - 9) @ (b.astype(float) - zeros)).all()


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize(("order", "block"), [("C", 32), ("F", 32), ("F", 5), ("F", 512)])
def test_coded_products_have_the_bits_of_plain_ones(isa, coding, order, block):
    rng = np.random.default_rng(0)
    for m, k, n in [*SIZES[:5], (5, 150, 600)]:
        whole = codes = codes_of(rng, coding.replace("4", "8"), -(-k // 2) if coding == "uint4" else k, n)
        if coding == "uint4":
            whole = np.stack([codes & 15, codes >> 4], 1).reshape(-1, n)[:k]
        steps = list(rng.standard_normal((2, -(-k // block), n), "f4"))
        scales, zeros = (each.repeat(block, 0)[:k] for each in steps)
        decoded = (whole.astype("f4") - zeros) * scales
        for transposed, plain in enumerate([decoded, decoded.T]):
            a, output = rng.standard_normal((m, len(plain)), "f4"), np.ones((m, plain.shape[1]), "f4")
            inputs = [a, *(np.asarray(x, order=order) for x in (codes, *steps))]
            (actual,) = run_kernel("coded_matmul", inputs, [output], [CODINGS.index(coding), block, transposed], skew=1)
            assert actual.tobytes() == run_kernel("matmul", [a, plain], [output], [256, 0])[0].tobytes()
            np.testing.assert_allclose(actual, a.astype(float) @ plain, atol=1e-4 * np.abs(plain).max(initial=0))


@pytest.mark.parametrize("encoding", HALVES)
@pytest.mark.parametrize("order", "CF")
def test_products_by_halves_have_the_bits_of_plain_ones(isa, encoding, order):
    rng = np.random.default_rng(0)
    thin = [(1, 576, 80), (1, 1400, 45), (4, 520, 48), (5, 1030, 53), (12, 301, 70), (1, 40, 1000)]
    for case, (m, k, n) in enumerate([*SIZES, *thin, (250, 260, 130)]):
        a, bias = rng.standard_normal((m, k), "f4"), np.broadcast_to(rng.standard_normal(n, "f4"), (m, n))
        halves = rng.standard_normal((k, n)).astype(HALVES[encoding])
        addends, attrs, output = [bias] * (case % 3), [256, case % 2], np.ones((m, n), "f4")
        inputs = [a, np.asarray(halves.view("u2"), order=order), *addends]
        options = {"workers": 1 + case % 3, "skew": case % 2}
        (actual,) = run_kernel("matmul", inputs, [output], [*attrs, ENCODINGS.index(encoding)], **options)
        (plain,) = run_kernel("matmul", [a, halves.astype("f4"), *addends], [output], attrs)
        expected = a.astype(float) @ halves.astype(float) + sum(addends)
        assert actual.tobytes() == plain.tobytes()
        np.testing.assert_allclose(actual, expected.clip(0) if case % 2 else expected, atol=1e-3)
