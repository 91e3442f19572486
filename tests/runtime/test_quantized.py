"""A weight in a block encoding is read where it lies, with the same bits at every budget and for a token alone."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from block_weights import decoded, random_blocks, rounded

import holdall as ha
from holdall.ir.blocks import BLOCKS
from holdall.ir.encodings import EncodedWeight
from holdall.ir.types import ValueType
from holdall.ir.weights import FileWeight, HeldWeight, OpenFile

WORDS, WIDTH, HIDDEN = 1500, 256, 2048
STORED = Path(__file__).parents[1] / "formats" / "format-2-blocks.hold"  # Of `small_model`.


def twins(model, encoding, folder):
    """The model with random matrices: in blocks in a file, and decoded."""
    shapes = {name: array.shape for name, array in model.weights.items() if array.ndim == 2}
    raws = {name: random_blocks(encoding, *shape, seed) for seed, (name, shape) in enumerate(shapes.items())}
    (folder / "blocks").write_bytes(b"".join(each.tobytes() for each in raws.values()))
    file, offset, stored = OpenFile(folder / "blocks"), 0, {}
    for name, each in raws.items():
        stored[name] = EncodedWeight(FileWeight(file, offset, ValueType(each.dtype, each.shape)), encoding)
        offset += each.nbytes
    plain = {name: HeldWeight(decoded(each, encoding)) for name, each in raws.items()}
    return replace(model, store={**model.store, **stored}), replace(model, store={**model.store, **plain})


def variables(**shapes):
    rng = np.random.default_rng(0)
    return [ha.Variable(rng.standard_normal(shape, "f4") / 8, name=name) for name, shape in shapes.items()]


@pytest.fixture(scope="module")
def language_model():
    table, up, bias, down = variables(table=(WORDS, WIDTH), up=(HIDDEN, WIDTH), bias=(HIDDEN,), down=(WIDTH, HIDDEN))

    def logits(input_ids):
        x = ha.take(table, input_ids, 0)
        x = x + ha.linear(ha.relu(ha.linear(x, up, bias)), down)
        return {"logits": ha.linear(x, table)}

    return ha.capture(logits, ha.TensorType(np.dtype("int64"), ("batch", "length")))


def tokens(*shape):
    return {"input_ids": np.random.default_rng(0).integers(0, WORDS, shape)}


@pytest.mark.parametrize("encoding", BLOCKS)
def test_a_token_has_the_same_bits_alone_and_at_any_budget(language_model, encoding, tmp_path, spill_dir):
    (quantized, plain), feed = twins(language_model, encoding, tmp_path), tokens(1, 40)
    whole, exact = (ha.compile(each, threads=1)(feed)["logits"] for each in (quantized, plain))
    assert np.linalg.norm(whole - exact) < 0.02 * np.linalg.norm(exact)
    np.testing.assert_allclose(quantized(feed)["logits"].numpy(), exact, atol=1e-4)
    stored_bytes = (tmp_path / "blocks").stat().st_size
    for budget in (None, "min"):
        compiled = ha.compile(quantized, budget=budget, spill_dir=spill_dir, threads=2)
        assert compiled(feed)["logits"].tobytes() == whole.tobytes()
        assert compiled({"input_ids": feed["input_ids"][:, 7:8]})["logits"].tobytes() == whole[:, 7].tobytes()
        plan = compiled.plan({"input_ids": (1, 1)})
        assert plan.weight_bytes == stored_bytes + 4 * HIDDEN
    assert plan.peak_bytes < stored_bytes / 2 and plan.read_bytes >= stored_bytes


USES = {
    "a left factor": lambda x, w: w @ x.T,
    "the transpose": lambda x, w: ha.relu(x[:, :8] @ w + x),
    "an addend and a factor": lambda x, w: x[:, :8] @ w + w[2],
    "a batch of factors": lambda x, w: x.reshape(2, 3, 64) @ w.reshape(2, 64, 4),
    "parts of blocks": lambda x, w: x[:, :40] @ w[:, 3:43].T,
    "every other column": lambda x, w: x[:, :32] @ w[:, ::-2].T,
    "a reduction": lambda x, w: x * ha.softmax(w, -1).sum(0),
    "rows of a part of a table": lambda x, w: x[:2, :32] * ha.take(w[1::2, 32:], np.array([3, -2]), 0),
    "columns of a table": lambda x, w: x[:, :2] @ ha.take(w, np.array([5, -1]), 1).T,
    "an output": lambda x, w: w,
    "a branch": lambda x, w: ha.cond(x.sum() > -99, lambda: x[:, :8] @ w, lambda: x * w[0]),
}


@pytest.mark.parametrize("use", USES)
def test_any_other_use_gives_the_bits_of_float32(use, tmp_path):
    [w], x = variables(w=(8, 64)), np.random.default_rng(1).standard_normal((6, 64), "f4")
    model = ha.capture(lambda x: {"y": USES[use](x, w)}, x)
    actual, expected = (ha.compile(each)({"x": x})["y"] for each in twins(model, "q5_0", tmp_path))
    assert actual.tobytes() == expected.tobytes()


def test_a_product_by_some_rows_and_blocks_rounds_its_activations(tmp_path):
    [w], x = variables(w=(8, 96)), np.random.default_rng(1).standard_normal((64, 6), "f4")
    quantized, plain = twins(ha.capture(lambda x: {"y": x.T @ w[::-3, 32:].T}, x), "q4_1", tmp_path)
    expected = rounded(x.T) @ plain.weights["w"][::-3, 32:].T
    np.testing.assert_allclose(ha.compile(quantized)({"x": x})["y"], expected, atol=1e-5)


def small_model(folder):
    table, weight = variables(table=(4, 256), weight=(3, 256))
    model = ha.capture(lambda rows: {"y": ha.linear(ha.take(table, rows, 0), weight)}, np.arange(2))
    return twins(model, "q4_k", folder)


def test_a_hold_file_keeps_the_blocks_and_onnx_their_numbers(tmp_path):
    (quantized, plain), feed = small_model(tmp_path), {"rows": np.array([3, 1])}
    for name in ("model.hold", "model.onnx"):
        quantized.save(tmp_path / name)
    for path in (tmp_path / "model.hold", STORED):
        loaded = ha.load(path)
        assert [each.encoding for each in loaded.store.values()] == ["q4_k"] * 2
        assert ha.compile(loaded)(feed)["y"].tobytes() == ha.compile(quantized)(feed)["y"].tobytes()
    [result] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)
    np.testing.assert_allclose(result, ha.compile(plain)(feed)["y"], atol=1e-5)


@pytest.mark.parametrize("layout", [b"q5_k", b"q8_0"])
def test_a_hold_file_with_broken_blocks_is_refused(layout, tmp_path):
    (tmp_path / "model.hold").write_bytes(STORED.read_bytes().replace(b"q4_k", layout))
    with pytest.raises(ha.ModelError, match="no rows of whole"):
        ha.load(tmp_path / "model.hold")


def trained(model, **settings):
    trainer = ha.Trainer(model, "causal_lm", ha.optim.AdamW(), **settings)
    losses = [trainer.step(tokens(2, 9)) for _ in range(3)]
    assert losses[2] < losses[0]
    return losses, {name: each.tobytes() for name, each in trainer.model.weights.items()}


def test_adapters_train_as_on_the_decoded_weights(language_model, tmp_path, spill_dir):
    quantized, plain = twins(language_model, "q4_k", tmp_path)
    result = trained(quantized, lora=4)
    assert result == trained(quantized, lora=4, budget="min", spill_dir=spill_dir)
    np.testing.assert_allclose(result[0], trained(plain, lora=4)[0], rtol=0.005)


def test_a_tight_step_makes_the_logits_twice_and_so_reads_a_large_head_few_times(tmp_path):
    table, inner = variables(table=(16_000, 1024), inner=(1024, 1024))
    model = ha.capture(
        lambda input_ids: {"logits": ha.linear(ha.linear(ha.take(table, input_ids, 0), inner), table)},
        ha.TensorType(np.dtype("int64"), (1, 128)),
    )
    trainer = ha.Trainer(
        twins(model, "q4_0", tmp_path)[0], "causal_lm", ha.optim.SGD(1), lora=4, budget="6MiB", spill=False
    )
    plan = trainer.plan({"input_ids": (1, 128)})
    assert plan.read_bytes < 5 * plan.weight_bytes


def test_training_without_adapters_widens_the_weights(language_model, tmp_path):
    quantized, plain = twins(language_model, "q4_0", tmp_path)
    assert trained(quantized) == trained(plain)
