"""A NumPy array in the place of one number, flag or word is an InputError, in every public function."""

import inspect
import re

import numpy as np
import pytest
import small_data
import small_models as small

import holdall as ha
from holdall import fluid, lite, ort
from holdall.api.model import with_metadata

pytestmark = pytest.mark.usefixtures("quick_collections")

X, IMAGES, CLASSES = np.ones((2, 2), "f4"), np.ones((1, 2, 4, 4), "f4"), np.zeros(2, "i8")
ARRAYS = [
    np.array([1, 2]),
    np.array([1]),
    np.array([0.5, 0.5]),
    np.array([[1, 1], [1, 1]]),
    np.array([]),
    np.array(["a"]),
]
SCALAR = re.compile(r"(int|float|bool|str|None|Dim|os.PathLike\[str\]|LossFunction| \| )+")
LISTED = re.compile(r"Pair|Axes|Sequence")  # These take several numbers, so an array may be right.
# A value for each required parameter, by name.
GIVEN = {
    **dict.fromkeys(("x", "logits", "target", "value", "query", "key"), X),
    **dict.fromkeys(("start", "shape", "normalized_shape", "indices_or_sections", "kernel_size", "embed_dim"), 2),
    **dict.fromkeys(("num_features", "in_channels", "out_channels", "in_features", "out_features"), 2),
    **dict.fromkeys(("num_embeddings", "embedding_dim"), 2),
    **dict.fromkeys(("axis", "axis1", "axis2", "seed", "fill_value", "num_heads"), 1),
    "labels": CLASSES,
    "indices": np.zeros((2, 2), "i8"),
    "arrays": [X, X],
    "weight": np.ones((2, 2, 1, 1), "f4"),
    "name": "name",
    "loss": "mse",
}


def public_callables():
    for module in (ha, ha.nn, ha.optim):
        for name in module.__all__:
            member = getattr(module, name)
            is_error = isinstance(member, type) and issubclass(member, Exception)
            if callable(member) and not is_error and member not in (ha.Model, ha.Tensor, ha.TensorType, ha.load):
                yield from ((member, each) for each in inspect.signature(member).parameters.values())


def annotation(parameter):
    return getattr(parameter.annotation, "__name__", str(parameter.annotation))


def use(function, **settings):
    """Calls it, and then what it returns, since some settings are read only then."""
    weight = ha.Variable(X)
    given = GIVEN | {"model": ha.capture(lambda x: x @ weight, X), "x": IMAGES if "2d" in function.__name__ else X}
    given |= {"shape": (2, 2) if function in (ha.reshape, ha.broadcast_to) else 2}
    given |= {"data": {"x": X, "labels": X}, "input": {"x": X}}
    if function is ha.export:
        given["output"] = "exported"
    if function is ha.TextGenerator:
        files = {"tokenizer.json": small_data.byte_tokenizer().to_str()}
        given["model"] = with_metadata(small.language_model(), files)
    required = [x.name for x in inspect.signature(function).parameters.values() if x.default is x.empty]
    required += ["loss"] * (function is ha.Trainer)
    result = function(**{name: given[name] for name in required} | settings)
    if function is ha.compile:
        result({"x": X})
    elif function is ha.Trainer:
        result.step({"x": X, "labels": X})
    elif function is ha.function:
        result(lambda x: x + 1)(X)
    elif function is ha.name_scope:
        with result:
            pass
    elif function in (ha.nn.Conv2d, ha.nn.BatchNorm2d, ha.nn.LayerNorm, ha.nn.Dropout):
        result(given["x"])


SETTINGS = [
    pytest.param(function, each.name, SCALAR.fullmatch(annotation(each)), id=f"{function.__name__}-{each.name}")
    for function, each in public_callables()
    if (SCALAR.fullmatch(annotation(each)) or LISTED.search(annotation(each))) and function is not ha.while_loop
    if "TensorLike" not in annotation(each)
]


@pytest.mark.parametrize(("function", "name", "is_scalar"), SETTINGS)
def test_an_array_is_refused_in_one_line(function, name, is_scalar, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    use(function)
    for array in ARRAYS:
        try:
            use(function, **{name: array})
        except ha.InputError as error:
            assert "\n" not in str(error)
        else:
            assert not is_scalar, f"{array!r} was taken"


@pytest.mark.parametrize("whole", [np.int64(1), np.array(1)])
def test_one_number_of_numpy_will_do(whole):
    np.testing.assert_array_equal(ha.softmax(X, axis=whole), X / 2)
    np.testing.assert_array_equal(ha.sum(X, axis=whole, keepdims=whole), [[2], [2]])
    np.testing.assert_array_equal(ha.compile(ha.capture(ha.relu, X), threads=whole)({"x": X})["output"], X)
    ha.nn.manual_seed(whole)
    first = ha.nn.Linear(2, 2).weight.numpy()
    ha.nn.manual_seed(1)
    np.testing.assert_array_equal(ha.nn.Linear(2, 2).weight.numpy(), first)


def test_the_other_front_ends_refuse_an_array_too(tmp_path):
    array, network = np.array([1, 2]), lite.Network()
    ha.capture(ha.relu, X).save(path := tmp_path / "model.onnx")
    with fluid.program_guard(fluid.Program(), fluid.Program()):
        x = fluid.layers.data("x", [2])
        for attempt in (
            lambda: ort.InferenceSession(path, ort.SessionOptions(intra_op_num_threads=array)),
            lambda: lite.Runtime.set_cpu_threads_number(network, array),
            lambda: setattr(fluid.Program(), "random_seed", array),
            lambda: fluid.layers.concat([x, x], axis=array),
        ):
            with pytest.raises(ha.InputError, match=r"single value, but got an array of int64\[2\]"):
                attempt()
