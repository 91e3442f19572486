"""Standard operators where ONNX's own suite does not look: old opsets, odd settings, free sizes and gradients."""

import itertools

import numpy as np
import pytest
import torch
from onnx_harness import Fixed, assert_agrees, assert_close, assert_node_agrees, floats, loaded, one_node, run, run_peer

import holdall as ha

IMAGE, VOLUME, LINE = floats(2, 4, 7, 6), floats(2, 4, 5, 6, 4), floats(2, 4, 9)
STEPS, LENGTHS = floats(6, 3, 4), np.int32([6, 2, 4])
REPEATED = np.int64([[0, 2, 0, -1], [1, 2, 0, 3]])
BOXES = np.float32([[0.3, 1.2, 4.9, 5.5], [-3, -2, 9, 12], [2, 2, 2.2, 2.1]])


def case(op, *inputs, **options):
    return pytest.param(op, inputs, options, id=op)


def fixed(*entries, dtype="i8"):
    return Fixed(np.array(entries, dtype))


def recurrent(op, *others, **options):
    gates, sides = {"LSTM": 20, "GRU": 15, "RNN": 5}[op], 2 if options.get("direction") == "bidirectional" else 1
    weights = [Fixed(floats(sides, *shape) * 0.6) for shape in [(gates, 4), (gates, 5), (2 * gates,)]]
    return case(op, STEPS, *weights, *others, hidden_size=5, outputs=3 if op == "LSTM" else 2, **options)


OLD_OPSETS = [
    case("Clip", LINE, min=-0.5, max=0.25, opset=7),
    case("Slice", IMAGE, starts=[1, -4], ends=[100, -1], axes=[1, 3], opset=9),
    case("Pad", LINE, pads=[0, 1, 2, 1, 0, -3], value=1.5, opset=7),
    case("TopK", LINE, k=3, axis=1, outputs=2, opset=9),
    case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], mode="linear", opset=7),
    case("Upsample", IMAGE, fixed(1, 1, 2.5, 3, dtype="f4"), opset=9),
    case("Resize", IMAGE, fixed(1, 1, 0.6, 1.7, dtype="f4"), opset=10),
    case("Resize", IMAGE, fixed(1, 1, 0.6, 1.7, dtype="f4"), mode="linear", opset=10),
    case("BatchNormalization", LINE, *abs(floats(4, 4, 9)), spatial=0, opset=7),
    case("Dropout", LINE, ratio=0.3, opset=7),
    case("Scatter", LINE[0], np.int64([[0, 1, 0, 3], [2, 2, 1, 0]]), floats(2, 4), opset=9),
    case("RoiAlign", IMAGE, BOXES, np.int64([1, 0, 1]), output_height=2, sampling_ratio=2, opset=10),
    case("GridSample", IMAGE, floats(2, 3, 5, 2), mode="bicubic", opset=16),
    case("DFT", floats(2, 6, 5, 2), opset=17),
]
SETTINGS = [
    case(
        "Conv",
        VOLUME,
        floats(6, 2, 3, 2, 2),
        floats(6),
        group=2,
        strides=[2, 1, 2],
        pads=[1, 0, 1, 2, 1, 0],
        dilations=[2, 1, 1],
    ),
    case("Conv", VOLUME, floats(3, 4, 2, 3, 2), auto_pad="SAME_LOWER", strides=[2, 2, 1]),
    case(
        "ConvTranspose",
        VOLUME,
        floats(4, 3, 3, 2, 2),
        floats(6),
        group=2,
        strides=[2, 1, 3],
        pads=[1, 0, 1, 2, 1, 0],
        output_padding=[1, 0, 2],
    ),
    case("ConvTranspose", LINE, floats(4, 1, 3), group=4, strides=[2], pads=[1, 1], output_padding=[1]),
    case("ConvTranspose", LINE, floats(4, 2, 2), floats(2), strides=[5], dilations=[2], output_padding=[3]),
    case("ConvTranspose", IMAGE, floats(4, 2, 4, 3), strides=[3, 2], auto_pad="SAME_LOWER"),
    case("ConvTranspose", IMAGE, floats(4, 2, 4, 3), strides=[2, 2], output_shape=[13, 14]),
    case("MaxPool", VOLUME, kernel_shape=[2, 3, 2], strides=[2, 2, 1], pads=[1, 0, 1, 0, 1, 0], ceil_mode=1, outputs=2),
    case(
        "MaxPool", IMAGE.round(), kernel_shape=[3, 2], dilations=[1, 2], pads=[1, 1, 1, 0], storage_order=1, outputs=2
    ),
    case(
        "AveragePool",
        VOLUME,
        kernel_shape=[3, 3, 2],
        strides=[3, 2, 3],
        pads=[1, 0, 1, 0, 1, 0],
        ceil_mode=1,
        count_include_pad=1,
    ),
    case("LpPool", VOLUME, kernel_shape=[2, 3, 2], pads=[1, 0, 1, 0, 1, 0], p=3),
    case("Col2Im", floats(2, 12, 12), fixed(6, 5), fixed(2, 3), strides=[2, 1], pads=[1, 0, 1, 0], dilations=[1, 1]),
    case(
        "DeformConv",
        IMAGE,
        floats(6, 2, 3, 2),
        floats(2, 24, 4, 5),
        floats(6),
        floats(2, 12, 4, 5),
        group=2,
        offset_group=2,
        strides=[2, 1],
        pads=[1, 0, 1, 0],
    ),
    case("RoiAlign", IMAGE, Fixed(BOXES), np.int64([1, 0, 1]), output_height=2, output_width=3, opset=16),
    case(
        "RoiAlign",
        IMAGE,
        BOXES,
        np.int64([1, 0, 1]),
        output_width=2,
        sampling_ratio=3,
        spatial_scale=0.7,
        mode="max",
        opset=16,
    ),
    case("Resize", IMAGE, None, None, fixed(2, 4, 3, 11), mode="cubic", antialias=1, exclude_outside=1),
    case("Resize", IMAGE, None, fixed(1, 1, 0.3, 0.5, dtype="f4"), mode="linear", antialias=1),
    case("DFT", floats(2, 1000, 2), Fixed(np.int64(1030)), inverse=1, tolerance=1e-3),
    case("DFT", floats(2, 4096, 1), onesided=1, tolerance=1e-4),
    case("STFT", floats(2, 90), Fixed(np.int64(5)), floats(20), Fixed(np.int64(20))),
    case("TopK", np.int64(LINE * 2), fixed(4), axis=-1, largest=0, outputs=2),
    case("ScatterElements", LINE[0], REPEATED, floats(2, 4)),
    *(case("ScatterElements", LINE[0], REPEATED, floats(2, 4), reduction=kind) for kind in ("mul", "max", "min")),
    case("MatMul", np.int32(LINE * 9), np.int32(floats(9, 3) * 9)),
    case("MatMul", np.int64(floats(4) * 9), np.int64(LINE * 9)),
    case("Einsum", np.int64(LINE * 9), np.int64(floats(2, 9, 3) * 9), equation="bij,bjk->kbi"),
    case("Det", floats(3, 6, 6)),
    *(case("Pad", IMAGE, fixed(0, 0, 6, 0, 0, 3, 1, 2), mode=mode) for mode in ("reflect", "edge", "wrap")),
    recurrent("LSTM", LENGTHS, floats(2, 3, 5), floats(2, 3, 5, seed=1), direction="bidirectional"),
    recurrent("LSTM", LENGTHS, None, None, floats(1, 15), direction="reverse", clip=0.8),
    recurrent(
        "LSTM",
        activations=["HardSigmoid", "LeakyRelu", "Softsign"],
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
        input_forget=1,
    ),
    recurrent("GRU", LENGTHS, floats(2, 3, 5), direction="bidirectional", linear_before_reset=1),
    recurrent("GRU", LENGTHS, direction="bidirectional", activations=["Sigmoid", "Relu", "Sigmoid", "Tanh"], clip=0.9),
    recurrent("RNN", LENGTHS, floats(2, 3, 5), direction="bidirectional", activations=["Relu", "Tanh"]),
]


@pytest.mark.parametrize(("op", "inputs", "options"), OLD_OPSETS + SETTINGS)
def test_against_onnx_runtime(tmp_path, op, inputs, options):
    assert_node_agrees(tmp_path, op, *inputs, **options)


def test_quantizing_takes_any_precision(tmp_path):
    x, half = np.float32([0.2, 1.1, 200]), 10
    proto, feed = one_node("QuantizeLinear", x, Fixed(np.array(0.5, "f4")), precision=half, opset=23)
    assert run(loaded(tmp_path, proto), feed)["out0"].tolist() == [0, 2, 255]


@pytest.mark.parametrize(
    ("mode", "padding", "corners"),
    [*itertools.product(["linear", "nearest", "cubic"], ["zeros", "border", "reflection"], [0, 1])],
)
def test_grid_sample_far_outside_the_image(tmp_path, mode, padding, corners):
    points = floats(2, 9, 8, 2) * 2
    proto, feed = one_node("GridSample", IMAGE, points, mode=mode, padding_mode=padding, align_corners=corners)
    peer_mode = mode if mode == "nearest" else f"bi{mode}"
    expected = torch.nn.functional.grid_sample(
        torch.tensor(IMAGE), torch.tensor(points), peer_mode, padding, bool(corners)
    )
    assert_close(run(loaded(tmp_path, proto), feed), {"out0": expected.numpy()})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", ["asin", "acos", "atan", "asinh", "acosh", "atanh", "log1p", "expm1"])
def test_functions_keep_their_digits_over_the_whole_range(tmp_path, name, dtype):
    sizes = np.concatenate(
        [np.geomspace(1e-30, 1e30, 301), 1 + np.geomspace(1e-6, 1), 1 - np.geomspace(1e-6, 1), [np.inf]]
    )
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    proto, feed = one_node(name.capitalize(), x, opset=29)
    expected = getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_allclose(run(loaded(tmp_path, proto), feed)["out0"], expected, 6 * np.finfo(dtype).eps)


FREE = [
    recurrent("LSTM", direction="bidirectional", free="tb"),
    recurrent("GRU", direction="reverse", linear_before_reset=1, free="tb"),
    case("ConvTranspose", LINE, Fixed(floats(4, 3, 8)), strides=[4], pads=[2, 2], free=["b", 4, "t"]),
    case("Conv", VOLUME, Fixed(floats(3, 4, 3, 3, 3)), pads=[1] * 6, free=["b", 4, "d", "h"]),
    case("MaxPool", VOLUME, kernel_shape=[2, 2, 2], outputs=2, free=["b", 4, "d", "h"]),
    case("STFT", floats(2, 40, 1), Fixed(np.int64(4)), Fixed(floats(8)), free="bt"),
    case("Pad", LINE, fixed(0, 0, 3, 0, 0, 1), mode="reflect", free=["b", 4, "t"]),
    case("Resize", IMAGE, None, fixed(1, 1, 2, 0.5, dtype="f4"), mode="cubic", free=["b", 4, "h", "w"]),
    case("TopK", LINE, fixed(2), outputs=2, free=["b", 4, "t"]),
]


@pytest.mark.parametrize(("op", "inputs", "options"), FREE)
def test_one_graph_serves_every_size_and_survives_both_formats(tmp_path, op, inputs, options):
    proto, _ = one_node(op, *inputs, **options)
    loaded(tmp_path, proto).save(tmp_path / "model.hold")
    model = ha.load(tmp_path / "model.hold")
    model.save(tmp_path / "again.onnx")
    for extra in (0, 3):
        feed = {
            "in0": floats(
                *(
                    size + extra * isinstance(named, str)
                    for size, named in zip(inputs[0].shape, model.inputs["in0"].shape, strict=True)
                )
            )
        }
        assert_agrees(model, tmp_path / "model.onnx", feed)
        assert_agrees(model, tmp_path / "again.onnx", feed)


DIFFERENTIABLE = [
    recurrent("LSTM", Fixed(LENGTHS), floats(2, 3, 5), floats(2, 3, 5, seed=1), direction="bidirectional"),
    recurrent("GRU", None, floats(1, 3, 5), linear_before_reset=1, free="t"),
    *(
        case("ScatterElements", LINE[0], Fixed(REPEATED), floats(2, 4), reduction=kind)
        for kind in ("none", "mul", "max")
    ),
    case("ScatterElements", LINE[0], Fixed(REPEATED), floats(2, 4) * np.float32([1, 0, 0, 1]), reduction="mul"),
    case("TopK", LINE, fixed(3), outputs=2),
    case("GridSample", IMAGE, floats(2, 3, 2, 2), mode="cubic"),
    case("DFT", floats(2, 6, 2)),
    case("Det", floats(2, 3, 3)),
    case("LogSoftmax", np.float32([[1, 3, 3, -2], [0.5, 0, 1, 2]])),
    case("Asinh", np.float32([-2, 0, 0.5])),
]


@pytest.mark.parametrize(("op", "inputs", "options"), DIFFERENTIABLE)
def test_gradients_match_differences(tmp_path, op, inputs, options):
    """With respect to every input, stored or fed, that is a float."""
    inputs = [x.array if isinstance(x, Fixed) and x.array.dtype.kind == "f" else x for x in inputs]
    proto, feed = one_node(op, *inputs, **options)
    model = loaded(tmp_path, proto)

    def total(arrays):
        return ha.add_n([ha.sum(y * floats(*y.shape)) for y in model(arrays).values() if y.dtype.kind == "f"])

    tensors = {name: ha.constant(x) for name, x in feed.items()}
    with ha.GradientTape() as tape:
        tape.watch(tensors)
        result = total(tensors)
    for name, grad in tape.gradient(result, tensors).items():
        step = floats(*grad.shape, seed=5) * 1e-3
        ahead, behind = (float(total({**feed, name: feed[name] + sign * step})) for sign in (1, -1))
        assert np.sum(grad.numpy() * step) == pytest.approx((ahead - behind) / 2, rel=0.01, abs=5e-6)


def test_a_recurrent_layer_trains_on_any_length_with_the_same_bits_at_the_least_budget(tmp_path, spill_dir):
    _, inputs, options = recurrent("LSTM", free="tb").values
    model = loaded(tmp_path, one_node("LSTM", *inputs, **{**options, "outputs": 1})[0])
    batches = [{"in0": floats(steps, 40, 4), "labels": floats(steps, 1, 40, 5)} for steps in (3, 5, 3)]
    trainers = [
        ha.Trainer(model, loss="mse", optimizer=ha.optim.SGD(lr=0.5), budget=budget, spill_dir=spill_dir)
        for budget in (None, "min")
    ]
    free, least = ([trainer.step(batch) for batch in batches] for trainer in trainers)
    assert free == least
    assert free[2] < free[0]
    assert [node.op for node in trainers[0].graph.nodes].count("recur_grad") == 1


@pytest.mark.parametrize(("op", "inputs", "options"), [recurrent("LSTM"), recurrent("GRU", linear_before_reset=1)])
def test_a_recurrent_gradient_can_be_saved_and_differentiated(tmp_path, op, inputs, options):
    model = loaded(tmp_path, one_node(op, *inputs, **options)[0])

    def slope(x):
        with ha.GradientTape() as tape:
            tape.watch(x)
            total = ha.add_n([ha.sum(y * y) for y in model(x).values()])
        return tape.gradient(total, x)

    x, step = ha.constant(STEPS), floats(*STEPS.shape, seed=5)
    ha.capture(slope, x).save(tmp_path / "slope.onnx")
    assert_close({"output": slope(x).numpy()}, run_peer(tmp_path / "slope.onnx", {"x": STEPS}))
    with ha.GradientTape() as tape:
        tape.watch(x)
        along = ha.sum(slope(x) * step)
    differences = (slope(x + step * 1e-3) - slope(x - step * 1e-3)) / 2e-3
    assert_close({"x": tape.gradient(along, x).numpy()}, {"x": differences.numpy()}, 0.01)


@pytest.mark.parametrize(
    ("op", "inputs", "options", "mean", "deviation"),
    [
        ("RandomNormal", [], {"shape": [200, 100], "mean": 3.0, "scale": 2.0}, 3, 2),
        ("RandomNormalLike", [np.zeros(20000)], {}, 0, 1),
        ("RandomUniform", [], {"shape": [20000], "low": -1.0, "high": 5.0}, 2, 3**0.5),
        ("Bernoulli", [np.full(20000, 0.1, "f4")], {}, 0.1, 0.3),
        ("Multinomial", [np.log(np.float32([[1, 2, 1]]))], {"sample_size": 20000}, 1, 0.5**0.5),
    ],
)
def test_draws_have_their_distribution_and_follow_the_seed(tmp_path, op, inputs, options, mean, deviation):
    def two_runs(seed):
        proto, feed = one_node(op, *inputs, seed=seed, **options)
        compiled = ha.compile(loaded(tmp_path, proto))
        return [compiled(feed)["out0"] for _ in range(2)]

    (first, second), again, other = map(two_runs, (1.0, 1.0, 2.0))
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.03 * deviation)
    assert np.array_equal([first, second], again)
    assert not np.array_equal(first, second)
    assert not np.array_equal(first, other[0])


@pytest.mark.parametrize(
    ("op", "inputs", "options", "problem"),
    [
        ("Conv", [IMAGE, floats(2, 4, 3, 3)], {"kernel_shape": [2, 2]}, "kernel_shape of"),
        ("Conv", [IMAGE, floats(2, 4, 3, 3)], {"strides": [2]}, "for each of its 2 spatial axes"),
        ("DepthToSpace", [IMAGE], {"blocksize": 2, "mode": "RCD"}, "mode 'RCD'"),
        ("TopK", [LINE, fixed(10)], {"outputs": 2}, "10 numbers to choose from"),
        ("HannWindow", [Fixed(np.int64(5))], {"novel": 1}, "HannWindow with novel"),
        ("SoftmaxCrossEntropyLoss", [LINE], {}, "not those of the operator"),
        ("PRelu", [LINE, floats(4)], {"opset": 6}, "opset 6"),
    ],
)
def test_settings_are_never_ignored(tmp_path, op, inputs, options, problem):
    with pytest.raises(ha.ModelError, match=problem):
        loaded(tmp_path, one_node(op, *inputs, **options)[0])
