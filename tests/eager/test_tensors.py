import copy
import operator

import numpy as np
import pytest
import torch

import holdall as ha
from holdall import _native

ARITHMETIC = ["add", "subtract", "multiply", "maximum", "minimum"]
COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]


def assert_same(tensor, expected):
    np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


@pytest.mark.parametrize("dtype", _native.DTYPES)
def test_every_element_type_follows_numpy(dtype):
    random = np.random.default_rng(0)
    a, b = (random.integers(0, 2 if dtype == "bool" else 120, shape).astype(dtype) for shape in [(3, 1, 5), (4, 5)])
    for name in ["logical_and", "logical_or", "equal"] if dtype == "bool" else ARITHMETIC + COMPARISONS:
        assert_same(getattr(ha, name)(a, b), getattr(np, name)(a, b))
    for name in ("max", "min", "argmax", "argmin"):
        for axis in (None, 0, -1):
            assert_same(getattr(ha, name)(b, axis, keepdims=True), getattr(np, name)(b, axis, keepdims=True))
    for name in ("sum", "cumsum"):
        assert getattr(ha, name)(b, 0).numpy().tolist() == getattr(np, name)(b, 0).tolist()
    for other in _native.DTYPES:
        assert_same(ha.astype(b, other), b.astype(other))
    assert_same(ha.where(a, a, b), np.where(a, a, b))
    assert_same(ha.concatenate([a[:, 0], b])[[5, 0], ::-1], np.concatenate([a[:, 0], b])[[5, 0], ::-1])


def test_special_values():
    x = np.array([np.nan, np.inf, -np.inf, -0.0, 2.5, -1.5], "float32")
    for name in ("isnan", "isinf", "round", "floor", "ceil", "abs", "sign", "negative", "max", "argmax", "argmin"):
        assert_same(getattr(ha, name)(x), getattr(np, name)(x))
    assert np.signbit((ha.ones(1) * -0.0).numpy()) and not np.signbit((ha.ones(1) * 0.0).numpy())
    assert ha.logsumexp(np.array([[-np.inf, -np.inf], [1e4, 1e4]]), 1).numpy().tolist() == [-np.inf, 1e4 + np.log(2)]


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda: ha.constant([1.5]), "float32"),
        (lambda: ha.constant(1), "int64"),
        (lambda: ha.constant(np.ones(1, ">f8")), "float64"),
        (lambda: ha.ones(1, "float64") * 2.0, "float64"),
        (lambda: 2 * ha.ones(1, "uint8"), "uint8"),
        (lambda: ha.ones(1, "int64") * 0.5, "float32"),
        (lambda: ha.ones(1, "int64") / 2, "float32"),
        (lambda: ha.ones(1, "int64") + ha.ones(1), "float32"),
        (lambda: np.ones(1) + ha.ones(1), "float64"),
        (lambda: np.float32(2) * ha.ones(1), "float32"),
        (lambda: ha.exp(ha.arange(np.int32(2))), "float32"),
        (lambda: ha.full(2, 7, "int8"), "int8"),
    ],
)
def test_result_types(make, dtype):
    assert (type(make()), make().dtype) == (ha.Tensor, dtype)


def random_key(random, shape):
    def end():
        return None if random.random() < 0.4 else int(random.integers(-6, 6))

    def item(size):
        return [
            int(random.integers(-size, size)),
            slice(end(), end(), [None, 1, 2, -1, -3][random.integers(5)]),
            slice(None),
            random.integers(-size, size, [(2,), (3, 1), ()][random.integers(3)]),
            ha.constant(random.integers(size, size=2), "int32"),
            np.arange(size) < 2,
        ][random.integers(6)]

    key = [item(size) for size in shape]
    cut = slice(*sorted(random.integers(len(shape) + 1, size=2)))
    key[cut] = [[...], key[cut], [None, *key[cut]]][random.integers(3)]
    return tuple(key)


def test_indexing_follows_numpy():
    random, array = np.random.default_rng(0), np.arange(120).reshape(2, 3, 4, 5)
    for _ in range(600):
        key = random_key(random, array.shape)
        assert_same(ha.constant(array)[key], array[tuple(k.numpy() if isinstance(k, ha.Tensor) else k for k in key)])
    tensor = ha.constant(array)
    assert_same(tensor[tensor > 100], array[array > 100])
    assert_same(tensor[:, array[0, :, :, 0] > 30], array[:, array[0, :, :, 0] > 30])
    assert_same(tensor[[]], array[[]])
    assert [row.shape for row in tensor[0]] == [(4, 5)] * 3


@pytest.mark.parametrize("skew", [0, 1])
def test_a_tensor_never_aliases_an_array_that_can_change(skew):
    array = np.zeros(81, np.uint8)[skew : skew + 80].view("int64")
    array[:] = np.arange(10)
    tensor, variable, view = ha.constant(array), ha.Variable(array), ha.reshape(array, (10,))
    array[3] = 42
    tensor.numpy()[3] = 43
    assert [int(each[3]) for each in (tensor, variable, view)] == [3, 3, 3]
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(tensor)[3] = 44
    with pytest.raises(TypeError, match="immutable"):
        tensor[3] = 45


def test_variables():
    v = ha.Variable([1, 2], "float64", name="v")
    before = v[:]
    assert v.assign([3, 4]).assign_add(1).assign_sub([0.1, 0.1]) is v
    assert_same(v, np.array([3.9, 4.9]))
    assert_same(before, np.array([1.0, 2.0]))
    with pytest.raises(ValueError, match=r"'v' is float64\[2\] and cannot be assigned float64\[3\]"):
        v.assign([1.0, 2.0, 3.0])
    with pytest.raises(RuntimeError, match="assign_add"):
        v += 1
    twin = copy.deepcopy(v)
    v.assign([0, 0])
    assert (twin.name, twin.numpy().tolist()) == ("v", [3.9, 4.9])


def test_text():
    assert repr(ha.constant([[1.5, 2], [3, 4]])) == "Tensor([[1.5, 2. ],\n        [3. , 4. ]], float32[2,2])"
    assert repr(ha.Variable(3, name="n")) == "Variable(3, int64[], name='n')"
    assert f"{ha.constant(0.126):.2f}" == "0.13"
    assert len(repr(ha.zeros((10_000, 10_000)))) < 400


def test_dlpack_both_ways():
    tensor = ha.constant(np.arange(6.0).reshape(2, 3)) * 1
    shared = np.from_dlpack(tensor.T)
    assert np.shares_memory(shared, np.asarray(tensor)) and not shared.flags.writeable
    for view in (tensor, tensor[:, ::-1], tensor[1] > 3, ha.Variable(2.0), ha.zeros((0, 2))):
        assert_same(view, torch.from_dlpack(view).numpy())
        assert_same(view, torch.utils.dlpack.from_dlpack(view.__dlpack__()).numpy())

    class Producer:
        __dlpack__, __dlpack_device__ = shared.__dlpack__, shared.__dlpack_device__

    assert_same(ha.constant(Producer()), shared)
    assert_same(ha.constant(torch.arange(3, dtype=torch.int16)), np.arange(3, dtype="int16"))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: ha.constant("3"), "cannot hold strings"),
        (lambda: ha.constant(["3"], "float32"), "cannot hold strings"),
        (lambda: ha.ones(2) + "3", "cannot hold strings"),
        (lambda: ha.constant(None), "cannot hold object"),
        (lambda: ha.constant(1j), "cannot hold complex"),
        (lambda: ha.constant([[1], [1, 2]]), "cannot make a tensor of this list"),
        (lambda: ha.constant(1, "real"), "not an element type"),
        (lambda: ha.ones(2, "uint8") + 300, "300 does not fit in uint8"),
        (lambda: ha.ones((2, 3)) + ha.ones(4), r"add: shapes \[2,3\] and \[4\] do not broadcast"),
        (lambda: ha.ones((2, 3)) @ ha.ones((4, 5)), r"matmul: .* float32\[2,3\], float32\[4,5\]"),
        (lambda: ha.ones(6).reshape(4), r"reshape: .*\[4\].*float32\[6\]"),
        (lambda: ha.ones(6).reshape(2.0, 3), "a shape holds integers"),
        (lambda: ha.ones(-1), "broadcast"),
        (lambda: ha.ones((1,) * 13), "more than 12 dimensions"),
        (lambda: ha.ones((1 << 40, 1 << 40)) + 1, "larger than any machine"),
        (lambda: ha.ones(3).sum(1), "axis 1 is out of range"),
        (lambda: ha.ones(3)[3], r"index 3 is out of range for axis 0 of float32\[3\]"),
        (lambda: ha.ones(3)[[-4]], "index -4 is out of range"),
        (lambda: ha.ones(3)[0, 0], "too many indices"),
        (lambda: ha.ones(3)[0.5], "integer indices"),
        (lambda: ha.ones(3)[0.5:], "slice"),
        (lambda: ha.ones(3)[[True, False]], "mask"),
        (lambda: bool(ha.ones(3)), "is not one number"),
        (lambda: ha.max(ha.ones(0)), "nothing to choose from"),
        (lambda: ha.conv2d(ha.ones((1, 2, 3, 3)), ha.ones((1, 3, 1, 1))), "channels must agree"),
        (lambda: ha.max_pool2d(ha.ones((1, 1, 3, 3)), 2, padding="same"), "an integer or a pair"),
        (lambda: ha.cross_entropy(ha.ones((1, 3)), [3]), "label 3 is out of range"),
    ],
)
def test_errors_say_what_is_wrong(misuse, message):
    with pytest.raises(ha.InputError, match=message):
        misuse()


def test_operators_work_from_either_side():
    array = np.array([[1.0, 2.0], [3.0, 0.5]])
    for name in ("add", "sub", "mul", "truediv", "pow", "matmul", "lt", "le", "gt", "ge", "eq", "ne"):
        op = getattr(operator, name)
        for left, right in [(ha.Variable(array), array.T), (array, ha.constant(array.T))]:
            np.testing.assert_allclose(op(left, right).numpy(), op(array, array.T), rtol=1e-12, strict=True)
    assert_same(~(ha.constant(array) > 1) | (array > 2) & True, ~(array > 1) | (array > 2))


@pytest.mark.parametrize(
    "call",
    [
        lambda lib, x: lib.concatenate(x),
        lambda lib, x: lib.expand_dims(x, (0, -1) if lib is np else np.array([0, -1])),
        lambda lib, x: lib.split(x, [1, -1], 1)[1],
        lambda lib, x: lib.arange(3, dtype=None),
    ],
)
def test_numpys_rarer_arguments_mean_the_same(call):
    x = np.arange(10, dtype=np.float32).reshape(2, 5)
    np.testing.assert_array_equal(call(ha, x).numpy(), call(np, x), strict=True)


def test_none_asks_for_the_default():
    x = ha.constant([[1.0, 2.0]])
    assert ha.zeros(2, None).dtype == ha.ones(2, None).dtype == np.float32
    np.testing.assert_array_equal(ha.rms_norm(x, 2, eps=None), ha.rms_norm(x, 2))


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: ha.layer_norm(x, 2, eps=None), "eps"),
        (lambda x: ha.dropout(x, None), "dropout: p"),
        (lambda x: ha.scaled_dot_product_attention(x, x, x, scale="1"), "scale"),
        (lambda x: ha.cross_entropy(x, [0], ignore_index=None), "ignore_index"),
        (lambda x: ha.cross_entropy(x, [0], ignore_index=2**63), "ignore_index"),
        (lambda x: ha.add_n(each for each in ()), "add_n"),
        (lambda x: ha.nn.BatchNorm2d(2, momentum=None), "momentum"),
        (lambda x: ha.nn.Conv2d(2, 2, 3, padding="same"), "padding"),
    ],
)
def test_a_setting_of_the_wrong_kind_is_refused_at_once_in_a_capture_too(call, named):
    with pytest.raises(ha.InputError, match=named):
        ha.capture(call, ha.ones((1, 2)))
