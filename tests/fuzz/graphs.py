"""Random valid ONNX graphs at awkward sizes. A node is valid if ONNX Runtime runs it, and that gives its values."""

import numpy as np
from onnx import helper, numpy_helper
from onnx_harness import run_peer
from onnxruntime.capi import onnxruntime_pybind11_state as peer

PEER_REFUSALS = (peer.Fail, peer.InvalidArgument, peer.InvalidGraph, peer.NotImplemented, peer.RuntimeException)
SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 17, 33]
SMOOTH = ["Abs", "Neg", "Relu", "Sigmoid", "Tanh", "Erf", "Softsign", "HardSigmoid", "LeakyRelu", "Elu", "Identity"]
REDUCTIONS = ["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare"]


def model_of(nodes, feed, constants, outputs, shapes=None):
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), (shapes or {}).get(name, x.shape))
        for name, x in feed.items()
    ]
    stored = [numpy_helper.from_array(x, name) for name, x in constants.items()]
    graph = helper.make_graph(nodes, "random", inputs, list(map(helper.make_empty_tensor_value_info, outputs)), stored)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])


class RandomGraph:
    def __init__(self, rng, folder):
        self.rng, self.path = rng, folder / "model.onnx"
        shape = [rng.choice(SIZES) for _ in range(rng.choice([0, 1, 2, 2, 3, 3, 4, 4, 4]))]
        self.feed = {"x": self.numbers(*shape)}
        self.values, self.nodes, self.constants = dict(self.feed), [], {}
        for _ in range(rng.randint(1, 10)):
            self.grow()
        self.outputs = {name: self.values[name] for name in list(self.values)[:0:-2]}
        shapes = {"x": [rng.choice([size, f"d{axis}"]) for axis, size in enumerate(shape)]}
        self.model = model_of(self.nodes, self.feed, self.constants, self.outputs, shapes)
        self.path.write_bytes(self.model.SerializeToString())

    def numbers(self, *shape):
        """Quarters, whose sums and products are exact."""
        quarters = np.random.default_rng(self.rng.getrandbits(32)).integers(-8, 9, shape)
        return np.asarray(quarters / 4, "f4")

    def grow(self):
        name = self.rng.choice(list(self.values)[-3:])
        x = self.values[name]
        recipes = [self.pointwise, *([self.along_axis] * 3 + [self.reshaped] * 2) * (x.ndim > 0)]
        op, operands, attributes = self.rng.choice(recipes + [self.windowed] * 3 * (x.ndim in (3, 4)))(x)
        result = f"v{len(self.nodes)}"
        constants = {f"{result}_{at}": np.asarray(y) for at, y in enumerate(operands) if not isinstance(y, str)}
        inputs = [name, *(y if isinstance(y, str) else f"{result}_{at}" for at, y in enumerate(operands))]
        node, feed = (
            helper.make_node(op, inputs, [result], **attributes),
            {key: self.values[key] for key in inputs if key in self.values},
        )
        self.path.write_bytes(model_of([node], feed, constants, [result]).SerializeToString())
        try:
            y = run_peer(self.path, feed)[result]
        except PEER_REFUSALS:
            return
        if y.size < 50_000 and y.ndim <= 6 and np.abs(y).max(initial=0) < 1000:
            self.nodes.append(node)
            self.constants |= constants
            self.values[result] = y

    def like(self, x):
        """An earlier value, or a constant that broadcasts against `x`."""
        if self.rng.random() < 0.5:
            return self.rng.choice(list(self.values))
        return self.numbers(*(self.rng.choice([1, size]) for size in x.shape[self.rng.randint(0, x.ndim) :]))

    def pointwise(self, x):
        choose = self.rng.choice
        return choose(
            [
                (choose(SMOOTH), [], {}),
                (choose(["Add", "Sub", "Mul", "Max", "Min"]), [self.like(x)], {}),
                ("Clip", [choose(["", np.float32(-1)]), np.float32(1)], {}),
                ("Expand", [[choose([1, 2]), *(choose([size, 3]) for size in x.shape)]], {}),
            ]
        )

    def along_axis(self, x):
        choose, between = self.rng.choice, self.rng.randint
        axis = between(-x.ndim, x.ndim - 1)
        size, axes = x.shape[axis], self.rng.sample(range(x.ndim), between(1, x.ndim))
        ends = [[choose([between(-size - 1, size + 1), 2**63 - 1, -(2**63)])] for _ in range(2)]
        indices = np.int64([between(-size, size - 1) for _ in range(between(0, 5) if size else 0)])
        filled = [
            (f"Reduce{choose(REDUCTIONS)}", [axes], {"keepdims": between(0, 1)}),
            (choose(["Softmax", "LogSoftmax"]), [], {"axis": axis}),
            ("LayerNormalization", [self.numbers(*x.shape[axis:])], {"axis": axis, "epsilon": 0.1}),
            ("Pad", [[between(0, 2), between(0, 2)], "", [axis]], {"mode": choose(["constant", "edge", "reflect"])}),
        ]
        return choose(
            [
                ("Slice", [*ends, [axis], [choose([1, 1, 2, 3])]], {}),
                ("Slice", [[between(-1, size)], [-(2**63)], [axis], [choose([-1, -2])]], {}),
                ("Gather", [choose([indices, indices[None], np.int64(-1)])], {"axis": axis}),
                ("Concat", [choose(list(self.values)) for _ in range(between(0, 2))], {"axis": axis}),
                ("CumSum", [axis], {"exclusive": between(0, 1), "reverse": between(0, 1)}),
                ("MatMul", [self.numbers(x.shape[-1], *choose([(), (choose(SIZES),)]))], {}),
                ("MatMul", [choose(list(self.values))], {}),
                *filled * (x.size > 0),  # The standard says little about these on an empty tensor.
            ]
        )

    def reshaped(self, x):
        order = self.rng.sample(range(x.ndim), x.ndim)
        return self.rng.choice(
            [
                ("Transpose", [], {"perm": order}),
                ("Reshape", [[-1, *(x.shape[axis] for axis in order[self.rng.randint(1, 2) :])]], {"allowzero": 1}),
                ("Flatten", [], {"axis": self.rng.randint(0, x.ndim)}),
                ("Unsqueeze", [[self.rng.randint(-x.ndim - 1, x.ndim)]], {}),
                ("Squeeze", [[order[0]]], {}),
                ("Tile", [[self.rng.choice([1, 1, 2, 3]) for _ in order]], {}),
                ("Trilu", [self.rng.randint(-3, 3)], {"upper": self.rng.randint(0, 1)}),
            ]
        )

    def windowed(self, x):
        if x.size == 0:
            return self.pointwise(x)
        choose, between, channels = self.rng.choice, self.rng.randint, x.shape[1]
        kernel = [between(1, min(size, 4)) for size in x.shape[2:]]
        window = {"strides": [between(1, 3) for _ in kernel], "pads": [between(0, taps - 1) for taps in kernel * 2]}
        groups, width = choose([1, channels]), choose([1, 2, 9])
        grouped = {**window, "group": groups, "dilations": [choose([1, 1, 2]) for _ in kernel]}
        return choose(
            [
                ("Conv", [self.numbers(groups * width, channels // groups, *kernel)], grouped),
                ("ConvTranspose", [self.numbers(channels, width, *kernel)], grouped),
                ("MaxPool", [], {**window, "kernel_shape": kernel}),
                ("AveragePool", [], {**window, "kernel_shape": kernel, "count_include_pad": between(0, 1)}),
                ("Resize", ["", np.float32([1, 1, *(choose([1, 2, 4]) for _ in kernel)])], {"mode": "linear"}),
                (choose(["GlobalAveragePool", "GlobalMaxPool"]), [], {}),
            ]
        )
