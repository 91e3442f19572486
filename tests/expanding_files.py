"""Small ONNX files that would become millions of nodes, each with the words that refuse it."""

import numpy as np
from onnx_harness import build

HEADER = '<domain: "local", opset_import: ["": 20, "local": 1]>'
TOO_MANY, UNCOUNTED = "more than 1,000,000 nodes", "more than 30,000 nodes that cannot be counted ahead"


def copies(inputs, node, count, **constants):
    """So many of a node, whose output is written `{y}`, and the last of which is the model's."""
    nodes = " ".join(node.replace("{y}", f"y{index}") for index in range(count))
    return build(f"({inputs}) => (float[] y{count - 1}) {{ {nodes} }}", **constants)


def chain(inputs, link, count, end="y = Identity({x})", **constants):
    """Each link makes `{y}` of the `{x}` before it, starting from the input `x0`."""
    links = [link.replace("{x}", f"x{index}").replace("{y}", f"x{index + 1}") for index in range(count)]
    return build(f"({inputs}) => (float[] y) {{ {' '.join(links)} {end.replace('{x}', f'x{count}')} }}", **constants)


def doubling(levels, leaf, shape="4", start="Identity(x)"):
    """Functions that each call the next twice. The last makes `b` of `a`."""
    calls = (f"{HEADER} F{i} (a) => (c) {{ b = local.F{i + 1}(a)  c = local.F{i + 1}(b) }}" for i in range(levels))
    functions = f"{' '.join(calls)} {HEADER} F{levels} (a) => (b) {{ {leaf} }}"
    return build(f"(float[{shape}] x) => (float[] y) {{ a = {start}  y = local.F0(a) }}", functions=functions)


def appending(depth, turns, work="v = Neg(x)", condition="Identity(going{i})", shape="4", **constants):
    """Nested loops that carry a sequence, and so have to be spelt out."""
    body = f"{work}  after0 = SequenceInsert(before0, v)"
    for i in range(depth):
        ports = f"(int64 turn{i}, bool going{i}, seq(float[]) before{i}) => (bool on{i}, seq(float[]) after{i})"
        graph = f"b{i} {ports} {{ on{i} = {condition.format(i=i)}  {body} }}"
        body = f"after{i + 1} = Loop<body={graph}>(turns, yes, before{i + 1})"
    nodes = f"before{depth} = SequenceEmpty()  {body}  y = ConcatFromSequence<axis=0, new_axis=1>(after{depth})"
    return build(f"(float[{shape}] x) => (float[] y) {{ {nodes} }}", turns=turns, yes=True, **constants)


def widening(depth):
    """Nested loops whose value changes shape, so that each traces the next twice."""
    body = "after0 = Concat<axis=0>(before0, x)"
    for i in range(depth):
        ports = f"(int64 turn{i}, bool going{i}, float[] before{i}) => (bool on{i}, float[] after{i})"
        body = f"after{i + 1} = Loop<body=b{i} {ports} {{ on{i} = Identity(going{i})  {body} }}>(turns, yes, x)"
    return build(f"(float[4] x, int64 turns) => (float[] after{depth}) {{ {body} }}", yes=True)


NGRAMS = """{y} = TfIdfVectorizer<max_gram_length=2, min_gram_length=2, max_skip_count=256, mode="TF",
    ngram_counts=[0, 0], ngram_indexes=[0], pool_int64s=[1, 2]>(x)"""
SCAN = "{y} = Scan<num_scan_inputs=1, body=b (float a) => (float c) { c = Neg(a) }>"
MAPPED = "s{y} = SplitToSequence(x)  m{y} = SequenceMap<body=b (float[] a) => (float[] c) { c = Det(w) }>(s{y})"
SQUARED = "t{y} = Transpose({x})  m{y} = Mul({x}, t{y})  {y} = Flatten<axis=2>(m{y})"
EINSUM = f'{{y}} = Einsum<equation="{"i," * 999}i">({"x," * 999}x)'
RECURRENT = "float[4096,1,2] x, float[1,{0},2] w"
IMAGE = "1,1,1024,1024,1024,1024"


def scan_of_opset_8():
    model = copies("float[65536,2] x", f"{SCAN}(x)", 1)
    model.graph.node[0].input.insert(0, "")  # The oldest parser cannot spell an omitted input.
    model.opset_import[0].version = 8
    return model


EXPANDING = {
    "functions": (lambda: doubling(18, "b = Softsign(a)"), TOO_MANY),
    "functions of Det": (lambda: doubling(10, "d = Det(a)  b = Add(a, d)", "256,256"), TOO_MANY),
    "functions of known numbers": (
        lambda: doubling(17, "s = Shape(a)  t = Add(s, s)  u = Sub(t, s)  b = Reshape(a, u)"),
        TOO_MANY,
    ),
    "functions that count": (
        lambda: doubling(17, "one = Constant<value_int=1>()  b = Add(a, one)", start="Size(x)"),
        UNCOUNTED,
    ),
    "loop": (lambda: appending(1, 2**40, shape="n"), "more than 10000 iterations"),
    "loops": (lambda: appending(3, 1000), TOO_MANY),
    "loop of Det": (lambda: appending(1, 1000, "v = Det(x)", shape="256,256"), TOO_MANY),
    "loops that may end": (lambda: appending(2, 9000, condition="Less(turn{i}, turns)"), UNCOUNTED),
    "loops that widen": (lambda: widening(25), UNCOUNTED),
    "Scan": (scan_of_opset_8, TOO_MANY),
    "Det": (lambda: copies("float[256,256] x", "{y} = Det(x)", 200), TOO_MANY),
    "LRN": (lambda: copies("float[1,2,2,2] x", "{y} = LRN<size=1024>(x)", 1000), TOO_MANY),
    "Unique": (lambda: copies("float[2,65536] x", "{y} = Unique<axis=0>(x)", 5), TOO_MANY),
    "TfIdfVectorizer": (lambda: copies("int64[1000] x", NGRAMS, 400), TOO_MANY),
    "RNN": (lambda: copies(RECURRENT.format(2), "{y} = RNN(x, w, w)", 100), TOO_MANY),
    "LSTM": (lambda: copies(RECURRENT.format(8), "{y} = LSTM<clip=1.0>(x, w, w)", 20), TOO_MANY),
    "Conv": (lambda: copies(f"float[{IMAGE}] x", "{y} = Conv(x, x)", 1), TOO_MANY),
    "ConvTranspose": (lambda: copies(f"float[{IMAGE}] x", "{y} = ConvTranspose(x, x)", 1), TOO_MANY),
    "Col2Im": (
        lambda: copies(f"float[1,{2**20},1] x", "{y} = Col2Im(x, n, n)", 200, n=[1024, 1024]),
        TOO_MANY,
    ),
    "MaxPool": (lambda: copies("float[1,1,32,32] x", "{y}, i{y} = MaxPool<kernel_shape=[32,32]>(x)", 200), TOO_MANY),
    "Resize": (
        lambda: copies("float[512,512] x", '{y} = Resize<mode="linear", antialias=1>(x, "", "", n)', 50, n=[1, 1]),
        TOO_MANY,
    ),
    "GridSample": (
        lambda: copies("float[1,1,2,2,2,2,2] x, float[1,1,1,1,1,1,5] g", '{y} = GridSample<mode="cubic">(x, g)', 30),
        TOO_MANY,
    ),
    "SplitToSequence": (
        lambda: copies("float[65536] x", "s{y} = SplitToSequence(x)  {y} = ConcatFromSequence<axis=0>(s{y})", 30),
        TOO_MANY,
    ),
    "SequenceMap": (
        lambda: copies("float[60000] x, float[9,9] w", MAPPED + " {y} = SequenceAt(m{y}, zero)", 1, zero=0),
        TOO_MANY,
    ),
    "Einsum": (lambda: copies("float[2] x", EINSUM, 1), "256 inputs"),
    "Slice": (lambda: copies(f"float[4] x, int64[{2**40}] n", "{y} = Slice(x, n, n)", 1), "axes of"),
    "Pad": (
        lambda: copies("float[4] x", '{y} = Pad(x, n, "", axes)', 1, n=np.ones(1024, "i8"), axes=np.zeros(512, "i8")),
        "names 512 axes",
    ),
    "a shape that doubles": (
        lambda: chain("int64[1] x0", "{y} = Concat<axis=0>({x}, {x})", 40, "y = ConstantOfShape({x})"),
        "up to 4096",
    ),
    "a size that is squared": (lambda: chain("float[3,1] x0", SQUARED, 40), "4,096 bits"),
    "a name that is squared": (
        lambda: chain("float[n,1] x0", SQUARED, 40, "y = MatMul({x}, w)", w=np.ones((2, 2), "f4")),
        "20,000 symbols",
    ),
}
