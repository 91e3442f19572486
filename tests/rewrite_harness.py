"""Building small graphs, and running them node by node through the eager interpreter."""

import numpy as np

import holdall as ha
from holdall.autodiff import gradients
from holdall.ir.primitive import View
from holdall.ir.types import TensorType, ValueType
from holdall.ops.builder import GraphBuilder
from holdall.ops.creation import Scalar
from holdall.ops.interpreter import apply_all
from holdall.rewrite import RewriterConfig

TOGGLES = ("layout_optimizer", "constant_folding", "arithmetic_optimization", "dependency_optimization", "remapping")


def only(**fields):
    """A configuration with every other pass off."""
    off = dict.fromkeys(TOGGLES, RewriterConfig.OFF) | {"memory_optimization": RewriterConfig.NO_MEM_OPT}
    return RewriterConfig(**{"disable_model_pruning": True, **off, **fields})


def value_type(shape, dtype="float32"):
    return ValueType.of(TensorType(np.dtype(dtype), shape))


def traced(function, **types):
    """The graph of a function. Each input is given as a shape, or as a ValueType."""
    builder = GraphBuilder()
    with builder.active():
        inputs = {
            name: builder.input(name, each if isinstance(each, ValueType) else value_type(each))
            for name, each in types.items()
        }
        results = function(**inputs)
    results = results if isinstance(results, list) else [results]
    return builder.finish({f"y{index}": result for index, result in enumerate(results)})


def differentiated(graph):
    """With one more output for each float input: the gradient of a weighted sum of the outputs."""
    builder = GraphBuilder()
    with builder.active():
        outputs = builder.include(graph)
        floats = [y for y in outputs.values() if y.dtype.kind == "f"]
        weights = [np.cos(np.arange(np.prod(y.shape, dtype=int))).reshape(y.shape).astype(y.dtype) for y in floats]
        target = ha.add_n([ha.sum(y * weight) for y, weight in zip(floats, weights, strict=True)])
        sources = {name: ha.Tensor(x) for name, x in builder.inputs.items() if x.type.dtype.kind == "f"}
        for name, grad in zip(sources, gradients(builder, target, list(sources.values())), strict=True):
            outputs[f"d{name}"] = ha.zeros_like(sources[name]) if grad is None else grad
    return builder.finish(outputs)


def random_feed(graph, seed=0):
    rng = np.random.default_rng(seed)
    sources = {**graph.inputs, **{name: each.value for name, each in graph.parameters.items()}}
    return {
        name: (
            rng.standard_normal(x.type.shape) if x.type.dtype.kind == "f" else rng.integers(2, size=x.type.shape)
        ).astype(x.type.dtype)
        for name, x in sources.items()
    }


def evaluate(graph, feed):
    values = {x: ha.constant(feed[name]) for name, x in graph.inputs.items()}
    values |= {each.value: ha.constant(feed[name]) for name, each in graph.parameters.items()}
    for node in graph.nodes:
        results = apply_all(node.primitive, *(values[x] for x in node.inputs))
        assert [result.type for result in results] == [y.type for y in node.outputs]
        values.update(zip(node.outputs, results, strict=True))
    return {name: values[y].numpy() for name, y in {**graph.outputs, **graph.updates}.items()}


def kernels(graph):
    """The nodes that do work."""
    return [node for node in graph.nodes if not isinstance(node.primitive, View | Scalar)]


def kernel_names(graph):
    return [node.op for node in kernels(graph)]


def assert_same_bits(before, after, feed=None):
    feed = feed or random_feed(before)
    expected, actual = evaluate(before, feed), evaluate(after, feed)
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True, err_msg=name)
        np.testing.assert_array_equal(np.signbit(actual[name]) & (array == 0), np.signbit(array) & (array == 0))


def assert_close_with_gradients(before, after, feed=None):
    feed = feed or random_feed(before)
    expected, actual = evaluate(differentiated(before), feed), evaluate(differentiated(after), feed)
    for name, array in expected.items():
        tolerance = 2e-5 * max(1, np.abs(array.astype(float)).max(initial=0))
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=tolerance, equal_nan=False, err_msg=name)
