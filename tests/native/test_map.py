"""The map kernel: each instruction against NumPy, then chains against their instructions run alone."""

import numpy as np
import pytest
import torch
from kernel_harness import real, run_kernel
from native.layouts import DTYPES, LAYOUTS, assert_same_bits, random_array

from holdall import _native

pytestmark = [pytest.mark.usefixtures("isa"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

FLOATS = ["float32", "float64"]
INTEGERS = [dtype for dtype in DTYPES if "int" in dtype]


def run_chain(inputs, chain, results, outputs, **options):
    """`chain` holds (op, dtype, operands...), and `results` the value that each output takes."""
    attrs = [len(chain)]
    for op, dtype, *operands in chain:
        attrs += [_native.MAP_OPS.index(op), _native.DTYPES.index(dtype), *operands, *[0] * (3 - len(operands))]
    return run_kernel("map", inputs, outputs, attrs + list(results), **options)


def run_op(op, dtype, *inputs, **options):
    chain = [(op, dtype, *range(len(inputs)))]
    return run_chain(inputs, chain, [len(inputs)], [np.zeros(inputs[0].shape, dtype)], **options)[0]


def hard_values(dtype):
    if dtype == "bool":
        return np.array([0, 1, 2, 128, 255], np.uint8).view(bool)
    if dtype in FLOATS:
        sizes = [0, 0.3, 0.5, 0.7, 1, 1.5, 2.5, 3, 127.9, 300, 7e4, 2**23 - 0.5, 2**23 + 1, 2**31, 2**63, 1e30, np.inf]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)
    limits = np.iinfo(dtype)
    negatives = [-1, -2, -7, limits.min + 1] if limits.min else []
    return np.array([0, 1, 2, 3, 7, 100, limits.max, limits.min, *negatives], dtype)


def hard_pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(hard_values(dtype), hard_values(dtype))]


def canonical(array):
    return array.view(np.uint8) != 0 if array.dtype == bool else array


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_exact_arithmetic_matches_numpy(dtype):
    a, b = hard_pairs(dtype)
    unary = ["negative", "abs", "sign"] + ["floor", "ceil", "round", "sqrt", "isnan", "isinf"] * (dtype in FLOATS)
    for op in unary:
        expected = getattr(np, op)(a)
        assert_same_bits(run_op(op, expected.dtype.name, a, skew=1), expected)
    assert_same_bits(run_op("relu", dtype, a), np.where(a < 0, 0, a))
    binary = ["add", "subtract", "multiply", "fmod", "maximum", "minimum", "equal", "less", "less_equal"]
    for op in binary + ["divide"] * (dtype in FLOATS):
        expected = getattr(np, op)(a, b)
        np.testing.assert_array_equal(run_op(op, expected.dtype.name, a, b, skew=1), expected, op)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_division_and_power_never_trap(dtype):
    a, b = hard_pairs(dtype)
    pairs = list(zip(a.tolist(), b.tolist(), strict=True))
    quotients = [y and abs(x) // abs(y) * (1 if x * y > 0 else -1) for x, y in pairs]
    powers = [pow(x, abs(y), 2**64) if y >= 0 or abs(x) == 1 else 0 for x, y in pairs]
    for op, expected in (("divide", quotients), ("power", powers)):
        assert_same_bits(run_op(op, dtype, a, b), np.array([each % 2**64 for each in expected], "u8").astype(dtype))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_bitwise_and(dtype):
    a, b = hard_pairs(dtype)
    assert_same_bits(run_op("bitwise_and", dtype, a, b), a & b)


@pytest.mark.parametrize(("whole", "real_type"), [("int32", "float32"), ("uint64", "float64")])
def test_a_bitcast_keeps_subnormals_and_nans(whole, real_type):
    bits = hard_values(whole)
    assert run_op("bitcast", real_type, bits).tobytes() == bits.tobytes()
    assert_same_bits(run_op("bitcast", whole, bits.view(real_type)), bits)


def test_any_nonzero_byte_is_true():
    a, b = hard_pairs("bool")
    for op in ("logical_and", "logical_or", "maximum", "minimum", "equal", "less", "less_equal"):
        assert_same_bits(run_op(op, "bool", a, b), getattr(np, op)(canonical(a), canonical(b)))
    assert_same_bits(run_op("logical_not", "bool", a), ~canonical(a))
    for dtype in DTYPES:
        yes, no = random_array((2, a.size), dtype)
        assert_same_bits(run_op("where", dtype, a, yes, no, skew=1), np.where(canonical(a), yes, no))


@pytest.mark.parametrize("source", DTYPES)
def test_casts_wrap_integers_and_saturate_floats(source):
    x = hard_values(source)
    for target in DTYPES:
        expected = canonical(x).astype(target)
        if source in FLOATS and target in INTEGERS:
            limits = np.iinfo(target)
            expected[:] = [int(min(max(each, limits.min), limits.max)) if each == each else 0 for each in x.tolist()]
        assert_same_bits(run_op("cast", target, x, skew=1), expected)


@pytest.mark.parametrize(
    ("op", "ulps"), [("exp", 2), ("log", 2), ("tanh", 2), ("sigmoid", 3), ("erf", 2), ("sin", 1), ("cos", 1)]
)
def test_float32_functions_keep_their_error_bound(op, ulps):
    everywhere = np.arange(0, 2**32, 40009, dtype=np.uint32).view(np.float32)
    quarter_turns = np.float32(np.arange(0, 700000, 37) * np.pi / 2)
    x = np.concatenate([everywhere, quarter_turns, np.linspace(-5, 5, 50001, dtype=np.float32), hard_values("float32")])
    tiny = np.finfo(np.float32).tiny
    x = x[~(abs(x) < tiny) | (x == 0)]
    exact = getattr(torch, op)(torch.from_numpy(x.astype(np.float64))).numpy()
    actual, rounded = run_op(op, "float32", x), exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    allowed = np.where(abs(exact) < 2 * tiny, 2 * tiny, ulps * np.spacing(abs(rounded)))
    assert (abs(actual - exact) <= allowed)[finite].all()


def test_erf_ends_at_exactly_one():
    """One unit short, and GELU of a very negative number would be far from zero."""
    rising, far = np.linspace(3, 4, 100001, dtype=np.float32), np.float32([4, 4.5, 1e4, 3e38, np.inf])
    assert run_op("erf", "float32", rising).max() == 1
    assert (run_op("erf", "float32", far) == 1).all() and (run_op("erf", "float32", -far) == -1).all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_library_functions(dtype):
    x, y = abs(random_array((2, 99), dtype))
    for op in ("sin", "cos", "arctan", "exp", "log", "tanh", "sigmoid", "erf"):
        np.testing.assert_allclose(run_op(op, dtype, x), getattr(torch, op)(torch.tensor(x)), 8 * np.finfo(dtype).eps)
    np.testing.assert_allclose(run_op("power", dtype, x, y), x**y, 8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", FLOATS)
def test_uniform_numbers_are_even_and_unrelated(dtype):
    counter = np.arange(50000)
    one, other = (run_op("uniform", dtype, counter, np.broadcast_to(key, counter.shape)) for key in (0, 1))
    assert one.min() >= 0 and one.max() < 1
    assert abs(np.histogram(one, 10, (0, 1))[0] - 5000).max() < 300
    assert abs(np.corrcoef([one[1:], one[:-1], other[1:], other[:-1]]) - np.eye(4)).max() < 0.02
    assert_same_bits(run_op("uniform", dtype, counter[777:], 0 * counter[777:]), one[777:])


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (3, 700)])
def test_constants_need_no_input(shape):
    chain = [("constant", "float32", real(0.1)), ("constant", "int16", -3), ("sin", "float32", 0)]
    outputs = [np.zeros(shape, dtype) for dtype in ("float32", "int16", "float32")]
    tenth, three, sine = run_chain([], chain, [0, 1, 2], outputs)
    assert (tenth == np.float32(0.1)).all() and (three == -3).all() and np.allclose(sine, np.sin(0.1))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
def test_copies_between_any_layouts(dtype):
    for shape in [(), (1, 1), (0, 4), (67, 131), (5, 33, 3, 3), (2,) * _native.MAX_RANK]:
        x = random_array(shape, dtype)
        for layout in LAYOUTS:
            for target in (np.zeros(shape, dtype), np.zeros(shape, dtype, order="F")):
                assert_same_bits(run_chain([layout(x)], [], [0], [target], skew=1)[0], x)


def random_chain(rng, dtypes, length):
    """Appends the type of each instruction's result to `dtypes`."""
    signatures = [(op, "float32", "float32") for op in ("tanh", "negative", "sin", "abs")]
    signatures += [(op, "float32", "float32", "float32") for op in ("add", "subtract", "multiply", "maximum") * 2]
    signatures += [("less", "bool", "float32", "float32"), ("where", "float32", "bool", "float32", "float32")]
    signatures += [("cast", "int64", "float32"), ("cast", "float32", "int64"), ("add", "int64", "int64", "int64")]
    chain = []
    while len(chain) < length:
        op, result, *operands = signatures[rng.integers(len(signatures))]
        if set(operands) <= set(dtypes):
            chain.append((op, result, *(rng.choice(np.flatnonzero(np.array(dtypes) == each)) for each in operands)))
            dtypes.append(result)
    return chain


@pytest.mark.parametrize("seed", range(60))
def test_fusion_layout_and_overwriting_change_no_bit(seed):
    rng = np.random.default_rng(seed)
    shapes = [(7,), (1100,), (3, 1024), (70, 64), (5, 320), (3, 37, 32), (2, 45, 50), (4, 19, 3, 3), (3, 90, 256)]
    shape = shapes[seed % len(shapes)]
    inputs = []
    for index in range(rng.integers(2, 7)):
        if rng.random() < 0.5:
            x = random_array(shape, "float32", index)
        else:
            x = random_array([size if rng.random() < 0.5 else 1 for size in shape], "float32", index)
        inputs.append(np.broadcast_to(rng.choice(LAYOUTS)(x) if rng.random() < 0.2 else x, shape))
    dtypes = ["float32"] * len(inputs)
    chain = random_chain(rng, dtypes, rng.integers(0, 20))
    values = [x.copy() for x in inputs]
    for op, dtype, *operands in chain:
        values.append(run_op(op, dtype, *(values[operand] for operand in operands)))

    results = [len(values) - 1, *rng.integers(len(values), size=rng.integers(4))]
    outputs = [np.zeros(shape, dtypes[value], order="F" if rng.random() < 0.15 else "C") for value in results]
    writable = [index for index, x in enumerate(inputs) if min(x.strides) > 0]
    floats = [output for output, value in enumerate(results) if dtypes[value] == "float32"]
    for workers, aliases in ((1, {}), (2, {}), (3, dict(zip(floats, writable, strict=False)))):
        actual = run_chain(inputs, chain, results, outputs, workers=workers, skew=workers - 1, aliases=aliases)
        for output, value in zip(actual, results, strict=True):
            assert_same_bits(output, values[value])


@pytest.mark.parametrize("results", [[7], [4, 7, 6]])
def test_a_comparison_may_be_absorbed_by_its_choice(results):
    a, b = (np.resize(x, 3000) for x in hard_pairs("float32"))
    c, d = random_array((2, 3000), "float32")
    chain = [("less", "bool", 0, 1), ("negative", "float32", 2), ("abs", "float32", 3), ("where", "float32", 4, 5, 6)]
    values = [a, b, c, d, a < b, -c, abs(d), np.where(a < b, -c, abs(d))]
    outputs = [np.zeros_like(values[value]) for value in results]
    actual = run_chain([a, b, c, d], chain, results, outputs, aliases={len(results) - 1: 0})
    for output, value in zip(actual, results, strict=True):
        assert_same_bits(output, values[value])


@pytest.mark.parametrize("inner", ["add", "subtract", "multiply"])
@pytest.mark.parametrize("outer", ["add", "subtract", "multiply"])
@pytest.mark.parametrize("operands", [(3, 2), (2, 3), (3, 3), (3, 4)])
def test_paired_arithmetic_rounds_each_step(operands, outer, inner):
    a, b, c = random_array((3, 3000), "float32")
    values = [a, b, c, getattr(np, inner)(a, b), -a]
    chain = [(inner, "float32", 0, 1), ("negative", "float32", 0), (outer, "float32", *operands)]
    expected = getattr(np, outer)(*(values[operand] for operand in operands))
    # The negation overwrites an input that the pair reads later than its first half would have.
    actual = run_chain([a, b, c], chain, [4, 5], [a, b], aliases={0: 0, 1: 1})
    assert_same_bits(np.array(actual), np.array([-a, expected]))


def test_outputs_may_swap_the_inputs_they_overwrite():
    a, b = random_array((2, 2048), "float32")
    assert_same_bits(np.array(run_chain([a, b], [], [1, 0], [a, b], aliases={0: 0, 1: 1})), np.array([b, a]))


def test_the_longest_chain_on_the_most_operands():
    inputs = list(random_array((_native.MAX_MAP_OPERANDS - 1, 1500), "float64"))
    values, chain = list(inputs), []
    for index in range(_native.MAX_MAP_INSTRUCTIONS):
        chain.append(("add", "float64", index, len(values) - 1))
        values.append(values[index] + values[-1])
    assert_same_bits(run_chain(inputs, chain, [len(values) - 1], [inputs[0]])[0], values[-1])
