"""Quantised and half-precision files, made by ONNX Runtime's own tools where it has them."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from block_weights import rounded
from onnx_harness import assert_agrees, assert_close, build, floats, loaded, run, run_peer, trainable
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import holdall as ha

WORDS, WIDTH, HIDDEN = 900, 136, 1000
FEED = {"ids": np.random.default_rng(0).integers(WORDS, size=(3, 5))}
TEXT = f"""(int64[b,s] ids) => (float[b,s,{WIDTH}] y) {{
    e = Gather(table, ids)  p = MatMul(e, up)  q = Add(p, bias)  h = Tanh(q)  y = MatMul(h, down) }}"""
SHAPES = {"table": (WORDS, WIDTH), "up": (WIDTH, HIDDEN), "bias": (HIDDEN,), "down": (HIDDEN, WIDTH)}
WEIGHTS = {name: floats(*shape) / 4 for name, shape in SHAPES.items()}
MATRIX_BYTES = WEIGHTS["up"].nbytes


class Examples(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.left = [feed]

    def get_next(self):
        return self.left.pop() if self.left else None


def dynamic(source, target, feed, **options):
    quantization.quantize_dynamic(source, target, reduce_range=True, **options)  # Or the peer saturates on AVX2.


def static(source, target, feed, **options):
    quantization.quantize_static(source, target, Examples(feed), reduce_range=True, **options)


def blockwise(source, target, feed, **options):
    quantizer = MatMulNBitsQuantizer(onnx.load(source), **{"block_size": 32, **options})
    quantizer.process()
    onnx.save(quantizer.model.model, target)


def quantized(folder, model, quantize, feed, **options):
    onnx.save(model, folder / "plain.onnx")
    quantize(folder / "plain.onnx", folder / "small.onnx", feed, **options)
    return ha.load(folder / "small.onnx"), folder / "small.onnx"


def assert_keeps_its_bits(model, feed, folder):
    """Under the tightest budget, in the plain plan, op by op, and as a .hold file; and nearly so when exported."""
    expected = run(model, feed)
    model.save(folder / "copy.hold")
    model.save(folder / "copy.onnx")
    tight, plain = ha.compile(model, budget="min", threads=3, spill=False), ha.compile(model, optimize=False)
    copies = (ha.compile(ha.load(folder / name)) for name in ("copy.hold", "copy.onnx"))
    for compiled in (tight, plain, *copies):
        assert_close({name: y.astype(expected[name].dtype) for name, y in compiled(feed).items()}, expected, 0)
    assert_close({name: y.numpy().astype(expected[name].dtype) for name, y in model(feed).items()}, expected, 1e-2)
    model.with_graph(model.graph).save(folder / "exported.onnx")
    exported = run_peer(folder / "exported.onnx", feed)
    assert_close({name: y.astype(expected[name].dtype) for name, y in exported.items()}, expected, 1e-2)


def assert_stays_compressed(model, share):
    plan = ha.compile(model, threads=1).plan({"ids": (1, 2)})
    assert plan.weight_bytes < share * sum(each.nbytes for each in WEIGHTS.values())
    assert max(each.size for each in plan.buffers if each.name != "scratch") < MATRIX_BYTES / 8


@pytest.mark.parametrize(
    ("quantize", "options", "tolerance", "share"),
    [
        (dynamic, {}, 1e-3, 0.3),
        (dynamic, {"per_channel": True, "weight_type": quantization.QuantType.QUInt8}, 1e-3, 0.3),
        (static, {}, 2e-2, 0.3),
        (static, {"per_channel": True}, 2e-2, 0.3),
        (blockwise, {"is_symmetric": True}, 1e-5, 0.45),
        (blockwise, {"is_symmetric": False}, 1e-5, 0.45),
        (blockwise, {"bits": 8}, 2e-2, 0.55),
    ],
)
def test_quantised_files_agree_and_stay_compressed(tmp_path, quantize, options, tolerance, share):
    model, path = quantized(tmp_path, build(TEXT, **WEIGHTS), quantize, FEED, **options)
    assert_agrees(model, path, FEED, tolerance)
    assert_stays_compressed(model, share)
    assert_keeps_its_bits(model, FEED, tmp_path)
    assert trainable(model) <= {"table", "bias"}


@pytest.mark.parametrize("options", [{"is_symmetric": True}, {"is_symmetric": False, "block_size": 128}])
@pytest.mark.parametrize(("terms", "rounds"), [(2272, True), (200, False)])
def test_accuracy_level_4_rounds_the_input_of_whole_groups(tmp_path, options, terms, rounds):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((9, terms), "f4"), rng.standard_normal((terms, 37), "f4")
    plain = build(f"(float[rows, {terms}] x) => (float[rows, 37] y) {{ y = MatMul(x, w) }}", w=w)
    _, path = quantized(tmp_path, plain, blockwise, {}, **options)
    [expected] = onnxruntime.InferenceSession(path).run(None, {"x": rounded(x).astype("f4") if rounds else x})
    model, _ = quantized(tmp_path, plain, blockwise, {}, accuracy_level=4, **options)
    actual = run(model, {"x": x})["y"]
    np.testing.assert_allclose(actual, expected, atol=5e-4)
    assert run(model, {"x": x[5:6]})["y"].tobytes() == actual[5].tobytes()
    model.save(tmp_path / "copy.hold")
    assert ha.compile(ha.load(tmp_path / "copy.hold"), budget="min")({"x": x})["y"].tobytes() == actual.tobytes()


def test_four_bit_tensors_are_dequantised(tmp_path):
    options = {"quant_format": quantization.QuantFormat.QDQ, "is_symmetric": True}
    model, path = quantized(tmp_path, build(TEXT, opset=21, **WEIGHTS), blockwise, FEED, **options)
    assert_agrees(model, path, FEED, 2e-2)
    assert_keeps_its_bits(model, FEED, tmp_path)


@pytest.mark.parametrize(
    ("quantize", "options"),
    [
        (dynamic, {"weight_type": quantization.QuantType.QUInt8}),
        (static, {"per_channel": True}),
        (static, {"per_channel": True, "quant_format": quantization.QuantFormat.QOperator}),
    ],
)
def test_quantised_convolutions_agree(tmp_path, quantize, options):
    text = "(float[n,8,9,9] x) => (float[n,20,5,5] y) { y = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w, b) }"
    feed = {"x": floats(2, 8, 9, 9)}
    model, path = quantized(tmp_path, build(text, w=floats(20, 8, 3, 3), b=floats(20)), quantize, feed, **options)
    assert_agrees(model, path, feed, 1e-2)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_weights_give_the_bits_of_their_float32_values(tmp_path, dtype):
    halves = {name: each.astype(dtype) for name, each in WEIGHTS.items()}
    expected = run(loaded(tmp_path, build(TEXT, **{name: x.astype("f4") for name, x in halves.items()})), FEED)
    casts = " ".join(f"{name} = Cast<to=1>({name}_half)" for name in halves)
    file = build(TEXT.replace("{", "{" + casts), **{f"{name}_half": x for name, x in halves.items()})
    (tmp_path / "half").mkdir()
    model = loaded(tmp_path / "half", file)
    assert_close(run(model, FEED), expected, 0)
    assert_stays_compressed(model, 0.51)
    assert model.weights["up_half"].tobytes() == halves["up"].astype("f4").tobytes() and not trainable(model)
    assert_keeps_its_bits(model, FEED, tmp_path)


def test_a_float16_model_takes_and_gives_float16(tmp_path):
    text = "(float16[n,40] x) => (float16[n,700] y) { p = Gemm<transB=1>(x, w)  y = Relu(p) }"
    model = loaded(tmp_path, build(text, w=floats(700, 40).astype("f2")))
    assert model.inputs["x"].dtype == model.outputs["y"].dtype == np.float16
    assert_agrees(model, tmp_path / "model.onnx", {"x": floats(50, 40).astype("f2")}, 1e-3)


def test_gradients_pass_through_a_four_bit_product(tmp_path):
    model, _ = quantized(tmp_path, build(TEXT, **WEIGHTS), blockwise, FEED)
    trainer = ha.Trainer(model, loss="mse", optimizer=ha.optim.SGD(lr=1e-3))
    batch = {**FEED, "labels": np.zeros((3, 5, WIDTH), "f4")}
    before, after = trainer.step(batch), trainer.step(batch)
    # The first step moved the weights by lr * gradient, so the loss fell by about |move|^2 / lr.
    once = ha.Trainer(model, loss="mse", optimizer=ha.optim.SGD(lr=1e-3))
    once.step(batch)
    moved = sum(((once.model.weights[name] - model.weights[name]) ** 2).sum() for name in trainable(model))
    assert before - after == pytest.approx(moved / 1e-3, rel=0.05)


@pytest.mark.parametrize(("quantize", "options"), [(blockwise, {"is_symmetric": False}), (blockwise, {"bits": 8})])
def test_gradients_read_the_codes_as_they_are(tmp_path, spill_dir, quantize, options):
    model, _ = quantized(tmp_path, build(TEXT, **WEIGHTS), quantize, FEED, **options)
    model.with_graph(model.graph).save(tmp_path / "decoded.onnx")  # There, a plain product reads the decoded matrix.
    batch, tuned = {**FEED, "labels": np.zeros((3, 5, WIDTH), "f4")}, []
    for each, budget in (ha.load(tmp_path / "decoded.onnx"), None), (model, "min"), (model, None):
        trainer = ha.Trainer(each, "mse", ha.optim.SGD(lr=1.0), threads=1, budget=budget, spill_dir=spill_dir)
        trainer.step(batch)
        tuned.append({name: trainer.model.weights[name].tobytes() for name in ("table", "bias")})
    assert tuned[0] == tuned[1] == tuned[2] and tuned[0]["table"] != WEIGHTS["table"].tobytes()
    plan = trainer.plan({name: each.shape for name, each in batch.items()})
    assert not [each.name for each in plan.buffers if each.size == MATRIX_BYTES]
