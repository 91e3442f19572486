import numpy as np
import pytest
from onnx_harness import assert_agrees, build, floats, loaded, run

import holdall as ha
from holdall.api.model import bound_graph

X = {"x": [(2, 6, 4), (1, 1, 4), (3, 64, 4), (1, 9, 4)]}
IMAGES = {"x": [(2, 4, 9, 12), (1, 4, 8, 7)]}
SEQUENCE, IMAGE = "(float[b,s,4] x) => (float[] y)", "(float[b,4,h,w] x) => (float[] y)"

# Each is a graph, its constants and the shapes to try. ONNX Runtime gives the answers.
SYMBOLIC = {
    "heads": (
        f"""{SEQUENCE} {{ n = Shape<end=2>(x)  t = Concat<axis=0>(n, tail)  r = Reshape(x, t)
                         y = Transpose<perm=[0,2,1,3]>(r) }}""",
        {"tail": [2, -1]},
        X,
    ),
    "legacy expand": (
        f"""{SEQUENCE} {{ n = Shape(x)  c = Equal(n, minus)  t = Where(c, one, n)
                         e = Expand(k, t)  y = Add(x, e) }}""",
        {"minus": -1, "one": 1, "k": np.float32(2)},
        X,
    ),
    "positions": (
        f"""{SEQUENCE} {{ n = Shape(x)  s = Gather(n, one)  f = Cast<to=1>(s)  r = Range(zero, f, step)
                         u = Unsqueeze(r, last)  y = Add(x, u) }}""",
        {"one": 1, "zero": np.float32(0), "step": np.float32(1), "last": [-1]},
        X,
    ),
    "size as a number": (
        f"{SEQUENCE} {{ n = Size(x)  f = Cast<to=1>(n)  r = Sqrt(f)  y = Div(x, r) }}",
        {},
        X,
    ),
    "pad to a multiple": (
        f"""{SEQUENCE} {{ s = Shape<start=1, end=2>(x)  m = Mod(s, four)  d = Sub(four, m)
                         p = Concat<axis=0>(zeros, d, zero)  y = Pad(x, p) }}""",
        {"four": [4], "zeros": [0] * 4, "zero": [0]},
        X,
    ),
    "slices that clamp": (
        f"{SEQUENCE} {{ a = Slice(x, two, eight, axis)  y = Slice(a, minus, far, axis, minus) }}",
        {"two": [0], "eight": [8], "axis": [1], "minus": [-1], "far": [-(2**63)]},
        X,
    ),
    "a branch on a size": (
        f"""{SEQUENCE} {{ s = Shape<start=1, end=2>(x)  c = Equal(s, one)
             y = If(c) <then_branch = a () => (float[] t) {{ t = Squeeze(x, one) }},
                        else_branch = b () => (float[] e) {{ e = Neg(x) }}> }}""",
        {"one": [1]},
        X,
    ),
    "float arithmetic on sizes": (
        f"""{SEQUENCE} {{ s = Shape<start=1, end=2>(x)  f = Cast<to=1>(s)  m = Mul(f, part)  c = Ceil(m)
                         e = Cast<to=7>(c)  y = Slice(x, zero, e, one) }}""",
        {"part": np.float32(0.3), "zero": [0], "one": [1]},
        X,
    ),
    "einsum": (f'{SEQUENCE} {{ y = Einsum<equation="bqd,bkd,de->bqke">(x, x, w) }}', {"w": floats(4, 3)}, X),
    "lstm": (
        f"""{SEQUENCE} {{ t = Transpose<perm=[1,0,2]>(x)
                         y = LSTM<hidden_size=3, direction="bidirectional">(t, w, r, b) }}""",
        {"w": floats(2, 12, 4), "r": floats(2, 12, 3), "b": floats(2, 24)},
        {"x": [(2, 3, 4)]},
    ),
    "gru": (
        f"{SEQUENCE} {{ y = GRU<hidden_size=3, linear_before_reset=1>(x, w, r, b) }}",
        {"w": floats(1, 9, 4), "r": floats(1, 9, 3), "b": floats(1, 18)},
        X,
    ),
    "conv1d": (
        "(float[b,4,s] x) => (float[] y) { y = Conv<strides=[2], pads=[2,1], group=2>(x, w, c) }",
        {"w": floats(6, 2, 3), "c": floats(6)},
        {"x": [(2, 4, 9), (1, 4, 2)]},
    ),
    "same padding": (
        f'{IMAGE} {{ y = Conv<strides=[2,3], auto_pad="SAME_UPPER">(x, w) }}',
        {"w": floats(5, 4, 3, 3)},
        IMAGES,
    ),
    "transposed conv": (
        f"{IMAGE} {{ y = ConvTranspose<strides=[2,2], pads=[1,0,1,1], output_padding=[1,0], group=2>(x, w) }}",
        {"w": floats(4, 3, 3, 2)},
        IMAGES,
    ),
    "pools that round up": (
        f"""{IMAGE} {{ m, unread = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)
                      y = AveragePool<kernel_shape=[2,3], strides=[2,2], pads=[1,1,0,1], ceil_mode=1>(m) }}""",
        {},
        IMAGES,
    ),
    "resize": (
        f"""{IMAGE} {{ u = Resize<mode="linear">(x, "", scales)  n = Shape(x)
                      y = Resize<mode="nearest">(u, "", "", n) }}""",
        {"scales": np.float32([1, 1, 2, 1.5])},
        IMAGES,
    ),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_sizes_serve_every_shape(tmp_path, name):
    text, constants, shapes = SYMBOLIC[name]
    model = loaded(tmp_path, build(text, **constants))
    assert model.inputs["x"].shape[0] == "b"
    for shape in shapes["x"]:
        assert_agrees(model, tmp_path / "model.onnx", {"x": floats(*shape)})


def test_shape_arithmetic_leaves_no_nodes(tmp_path):
    text, constants, _ = SYMBOLIC["heads"]
    model = loaded(tmp_path, build(text, **constants))
    assert [(node.name, node.op) for node in model.graph.nodes] == [("Reshape", "reshape"), ("Transpose", "transpose")]
    assert model.outputs["y"] == ha.TensorType(np.dtype("f4"), ("b", 2, "s", 2))
    assert not model.graph.assumptions


def test_the_larger_of_two_sizes_may_equal_the_smaller_in_a_hold_file(tmp_path):
    text = """(float[n] x) => (float[] y) { n = Shape(x)  start = Max(one, n)  stop = Min(most, n)
                                           short = Sub(start, one)  y = Slice(table, short, stop) }"""
    model = loaded(tmp_path, build(text, one=np.int64([1]), most=np.int64([99]), table=floats(99)))
    model.save(tmp_path / "model.hold")
    for size in (1, 99):
        assert_agrees(ha.load(tmp_path / "model.hold"), tmp_path / "model.onnx", {"x": floats(size)})


def test_sizes_that_must_agree_get_one_name(tmp_path):
    model = loaded(tmp_path, build("(float[b,s] x, float[n,?] m) => (float[] y) { y = Add(x, m) }"))
    assert [x.type.public().shape for x in model.graph.nodes[-1].inputs] == [("b", "s")] * 2
    assert model.inputs["m"].shape == ("n", "m_1")
    for rows in (2, 1):
        assert_agrees(model, tmp_path / "model.onnx", {"x": floats(2, 3), "m": floats(rows, 3)})
    with pytest.raises(ha.InputError, match="do not broadcast"):
        run(model, {"x": floats(2, 3), "m": floats(3, 2)})


def test_shapes_that_cannot_work_are_explained(tmp_path):
    text = f"{SEQUENCE} {{ s = Shape<start=1, end=2>(x)  p = Slice(table, zero, s)  y = Add(x, p) }}"
    model = loaded(tmp_path, build(text, table=floats(100, 4), zero=[0]))
    assert bound_graph(model, {"x": (1, 100, 4)}).parameters.keys() == model.graph.parameters.keys()
    with pytest.raises(ha.InputError, match=r"x \[1,101,4\].*'Add'.*\[100,4\]"):
        bound_graph(model, {"x": (1, 101, 4)})
    with pytest.raises(ha.InputError, match=r"must be float32\[b,s,4\]"):
        bound_graph(model, {"x": (1, 3, 5)})


def test_sizes_that_each_allow_one_unusual_number(tmp_path):
    text = "(float[a,b] x) => (float[] y) { s = Mul(x, w)  p = ReduceProd(x)  y = Add(s, p) }"
    model, x = loaded(tmp_path, build(text, w=floats(7, 13))), floats(7, 13)
    assert_agrees(model, tmp_path / "model.onnx", {"x": x})
    assert np.isfinite(ha.Trainer(model, loss="mse").step({"x": x, "labels": x}))


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("p = ReduceProd<keepdims=0>(x, none)  q = Mul(x, p)  r = Reshape(q, rows)  y = MatMul(r, w)", (7, 13)),
        ("t = Gather(x, far)  y = Mul(t, w)", (5001, 13)),
    ],
)
def test_sizes_that_no_trial_finds_are_left_to_the_run(tmp_path, nodes, shape):
    constants = {"none": np.int64([]), "rows": [7, 13], "far": 5000, "w": floats(13, 13)}
    model = loaded(tmp_path, build(f"(float[a,b] x) => (float[c,13] y) {{ {nodes} }}", **constants))
    feed = {"x": np.sign(floats(*shape))}
    assert_agrees(model, tmp_path / "model.onnx", feed)
    assert ha.compile(model).plan({"x": shape}).flops > 0
    with pytest.raises(ha.InputError, match="node"):
        run(model, {"x": floats(2, 3)})


def test_local_functions_take_attributes_and_omitted_inputs(tmp_path):
    functions = """
        <domain: "local", opset_import: ["": 20]>
        Layer <slope> (x, w, top) => (y) { m = MatMul(x, w)  r = LeakyRelu<alpha: float = @slope>(m)
                                           y = Clip(r, "", top) }"""
    text = f"{SEQUENCE} {{ a = local.Layer<slope=0.5>(x, w, top)  y = local.Layer(a, w) }}"
    model = loaded(tmp_path, build(text, functions=functions, w=floats(4, 4), top=np.float32(1)))
    assert_agrees(model, tmp_path / "model.onnx", {"x": floats(2, 3, 4)})


def test_softmax_flattens_before_opset_13(tmp_path):
    model = loaded(tmp_path, build(f"{SEQUENCE} {{ y = Softmax(x) }}", opset=11))
    assert_agrees(model, tmp_path / "model.onnx", {"x": floats(2, 3, 4)})


GRID = np.arange(12, dtype="f4").reshape(3, 4)


@pytest.mark.parametrize(
    ("node", "x", "constant", "expected"),
    [
        ("ReduceSum(x)", np.zeros(0), None, [0]),
        ("ReduceSum<keepdims=0>(x, c)", np.zeros((3, 0)), [1], [0, 0, 0]),
        ("ReduceSum<noop_with_empty_axes=1>(x)", [[1, 2], [3, 4]], None, [[1, 2], [3, 4]]),
        ("ReduceSum<noop_with_empty_axes=1>(x, c)", [[1, 2], [3, 4]], np.int64([]), [[1, 2], [3, 4]]),
        ("ReduceSum(x, c)", [[1, 2], [3, 4]], np.int64([]), [[10]]),
        ("ReduceSum(x)", [[1, 2], [3, 4]], None, [[10]]),
        ("OneHot(x, c, x)", [-2, 1], 3, [[-2, 1, -2], [-2, 1, -2]]),
        ("Unsqueeze(x, c)", np.zeros((2, 3, 4)), [-1], np.zeros((2, 3, 4, 1))),
        ("Unsqueeze(x, c)", np.zeros((2, 3, 4)), [-1, 0], np.zeros((1, 2, 3, 4, 1))),
        ("GatherElements<axis=1>(x, c)", GRID, [[-1]] * 3, [[3], [7], [11]]),
        ("GatherND(x, c)", GRID, [[-1, -1], [0, -2]], [11, 2]),
        ("ScatterND(x, c, x)", [1, 2, 3], [[-1], [0], [-2]], [2, 3, 1]),
        ('Clip(x, "", c)', [-9, 3, 9], np.float32(6), [-9, 3, 6]),
    ],
)
def test_edge_cases_worked_out_by_hand(tmp_path, node, x, constant, expected):
    x, constants = np.float32(x), {} if constant is None else {"c": constant}
    model = loaded(tmp_path, build(f"(float{list(x.shape)} x) => (float[] y) {{ y = {node} }}", **constants))
    np.testing.assert_array_equal(run(model, {"x": x})["y"], np.float32(expected), strict=True)


def test_all_that_is_unsupported_comes_in_one_error(tmp_path):
    text = """(float[2,3] x, int64[2] n, complex64[2] h) => (float[] y) {
        a = ImageDecoder(x)  b = local.Mystery(a)  c = Relu<novel=1>(b)  d = Reshape(x, n)  e = Pad<mode="odd">(x, p)
        f = MatMul(x, x)  g = ImageDecoder(f)  y = Sum(c, d, e, g) }"""
    with pytest.raises(ha.ModelError) as caught:
        loaded(tmp_path, build(text, p=[0] * 4))
    assert str(caught.value).partition("support: ")[2].split("; ") == [
        "ImageDecoder",
        "Pad with mode 'odd'",
        "Relu with novel",
        "element type complex64",
        "local.Mystery",
    ]


SQUARINGS = " ".join(f"n{i + 1} = Mul(n{i}, n{i})" for i in range(60))
LOOPING = '<domain: "local", opset_import: ["": 20, "local": 1]> F (x) => (y) { y = local.F(x) }'


@pytest.mark.parametrize(
    ("nodes", "options", "problem"),
    [
        ("y = Relu(x)", {"opset": 5}, "opset 5"),
        ("y = Relu(z)", {}, "reads 'z'"),
        ("y = Relu(x, x)", {}, "no valid Relu"),
        ('y = Softmax<axis="last">(x)', {}, "no valid Softmax"),
        ("y = Transpose<perm=[0.5, 1.0, 2.0]>(x)", {}, "no valid Transpose"),
        ("y = MatMul(x, w)", {"w": floats(5, 5)}, "inner sizes"),
        ("y = local.F(x)", {"functions": LOOPING}, "without end"),
        (f"s = Shape(x) n0 = Add(s, c) {SQUARINGS} y = Reshape<allowzero=1>(x, n60)", {"c": [2]}, "grow without bound"),
    ],
)
def test_invalid_models_get_one_line(tmp_path, nodes, options, problem):
    with pytest.raises(ha.ModelError, match=problem) as caught:
        loaded(tmp_path, build(f"{SEQUENCE} {{ {nodes} }}", **options))
    assert "\n" not in str(caught.value)
