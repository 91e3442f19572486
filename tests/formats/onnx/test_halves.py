"""A cast to float16 or bfloat16 rounds, though the graph computes in float32."""

import ml_dtypes
import numpy as np
import pytest
from onnx_harness import assert_agrees, build, floats, loaded, run, run_peer

import holdall as ha

CODES = {np.float16: 10, ml_dtypes.bfloat16: 16}
EDGES, ROUNDED = np.float32([2049, 1e5, 1e-9]), np.float32([2048, np.inf, 0])


def there_and_back(folder, code, kind="float"):
    return loaded(folder, build(f"({kind}[n] x) => (float[n] y) {{ h = Cast<to={code}>(x)  y = Cast<to=1>(h) }}"))


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(*(np.signbit(each[~np.isnan(each)]) for each in (actual, expected)))


def test_a_cast_to_float16_and_back_rounds(tmp_path):
    model = there_and_back(tmp_path, 10)
    model.save(tmp_path / "copy.hold")
    model.with_graph(model.graph).save(tmp_path / "exported.onnx")
    feed = {"x": EDGES}
    for outputs in (run(model, feed), model(feed), run(ha.load(tmp_path / "copy.hold"), feed)):
        np.testing.assert_array_equal(outputs["y"], ROUNDED)
    np.testing.assert_array_equal(run_peer(tmp_path / "exported.onnx", feed)["y"], ROUNDED)


@pytest.mark.parametrize("half", CODES)
def test_every_half_and_every_tie_rounds_as_in_numpy(tmp_path, half):
    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(half).astype("f8")
        beyond = float(ml_dtypes.finfo(half).max) + np.diff(every[np.isfinite(every) & (every > 0)])[-1] / 2
        ties = np.float32([*(every[1:] + every[:-1]) / 2, beyond, -beyond])
        drawn = np.random.default_rng(0).integers(2**32, size=100_000, dtype=np.uint32).view("f4")
        x = np.concatenate([every.astype("f4"), ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), drawn])
        x = x[~(np.abs(x) < np.finfo("f4").tiny) | (x == 0)]  # Kernels take float32's own subnormals for zero.
        expected = x.astype(half).astype("f4")
    assert_same_bits(run(there_and_back(tmp_path, CODES[half]), {"x": x})["y"], expected)


@pytest.mark.parametrize(
    ("kind", "x"),
    [("double", np.float64([2049 + 1e-9, 2049, -1e300, 1e-300])), ("int64", np.int64([2049, 2051, -70000, 2**40]))],
)
def test_other_types_round_once(tmp_path, kind, x):
    with np.errstate(over="ignore"):
        assert_same_bits(run(there_and_back(tmp_path, 10, kind), {"x": x})["y"], x.astype("f2").astype("f4"))


@pytest.mark.parametrize(
    ("nodes", "rounds"),
    [
        ("h = CastLike(x, like)", True),
        ("h = CastLike(x, stored)", True),
        ("h = Cast<to=10>(known)", True),
        ("a = Relu(like)  b = Add(a, stored)  h = CastLike(x, b)", True),
        ("h = local.Like(x, like)", True),
        ("a = Constant<value=float16[1] {0}>()  h = CastLike(x, a)", True),
        (
            "h = If(c) <then_branch=t () => (float16[3] p) { p = CastLike(x, like) },"
            "           else_branch=e () => (float16[3] q) { q = Cast<to=10>(x) }>",
            True,
        ),
        ("a = Cast<to=1>(like)  h = CastLike(x, a)", False),
        ("a = Cast<to=10>(x)  h = CastLike(x, x)", False),
        ("a = Pow(x, like)  h = CastLike(x, a)", False),
    ],
)
def test_cast_like_follows_the_types_of_the_file(tmp_path, nodes, rounds):
    text = f"(float[3] x, float16[3] like, bool c) => (float[3] y) {{ {nodes}  y = Cast<to=1>(h) }}"
    function = '<domain: "local", opset_import: ["": 20]> Like (a, b) => (c) { c = CastLike(a, b) }'
    model = loaded(tmp_path, build(text, functions=function, stored=np.ones(3, "f2"), known=EDGES))
    outputs = run(model, {"x": EDGES, "like": np.ones(3, "f2"), "c": True})
    np.testing.assert_array_equal(outputs["y"], ROUNDED if rounds else EDGES)


@pytest.mark.parametrize("code", CODES.values())
def test_the_gradient_passes_through_the_rounding(tmp_path, code):
    model, x, weights = there_and_back(tmp_path, code), ha.Variable([0.0, -0.0, 1e-9, -0.3, 2049]), floats(5)
    with ha.GradientTape() as tape:
        loss = ha.sum(model(x)["y"] * weights)
    np.testing.assert_array_equal(tape.gradient(loss, x), weights)


@pytest.mark.parametrize(
    "node",
    ["Identity(h)", "Transpose(h)", "Max(h, zeros)", "Concat<axis=0>(h)", "Add(h, zeros)", "Mul(h, zeros)", "Sqrt(h)"],
)
def test_what_reads_a_cast_sees_what_it_does_in_onnx_runtime(tmp_path, node):
    text = f"(float[3] x, float16[3] zeros) => (float[3] y) {{ h = Cast<to=10>(x)  g = {node}  y = Cast<to=1>(g) }}"
    model, feed = loaded(tmp_path, build(text)), {"x": EDGES, "zeros": np.zeros(3, "f2")}
    np.testing.assert_allclose(run(model, feed)["y"], run_peer(tmp_path / "model.onnx", feed)["y"], rtol=1e-6)


def test_attention_in_a_half_precision_file_is_still_fused(tmp_path):
    text = """(float16[1,2,n,8] q, float16[1,2,8,n] k, float16[1,2,n,8] v) => (float16[1,2,n,8] y) {
        s = MatMul(q, k)  wide = Cast<to=1>(s)  p = Softmax(wide)  h = Cast<to=10>(p)  y = MatMul(h, v) }"""
    model = loaded(tmp_path, build(text))
    assert "attention" in {node.op for node in ha.compile(model).graph.nodes}
    feed = {"q": floats(1, 2, 9, 8), "k": floats(1, 2, 8, 9), "v": floats(1, 2, 9, 8, seed=1)}
    assert_agrees(model, tmp_path / "model.onnx", {name: x.astype("f2") for name, x in feed.items()}, 3e-3)
