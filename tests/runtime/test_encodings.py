"""A weight that is stored in 16 bits gives the bits of the same numbers in float32, and is never widened whole."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import holdall as ha
from holdall.ir.encodings import EncodedWeight
from holdall.ir.types import ValueType
from holdall.ir.weights import FileWeight, HeldWeight, OpenFile

HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
WORDS, WIDTH, HIDDEN = 1500, 128, 1024


def twins(model, encoding, folder):
    """The model with its weights rounded to the encoding: stored so in a file, and as float32."""
    halves = {name: np.asarray(array).astype(HALVES[encoding]) for name, array in model.weights.items()}
    (folder / "halves").write_bytes(b"".join(each.tobytes() for each in halves.values()))
    file, offset, narrow = OpenFile(folder / "halves"), 0, {}
    for name, each in halves.items():
        narrow[name] = EncodedWeight(FileWeight(file, offset, ValueType(np.dtype("uint16"), each.shape)), encoding)
        offset += each.nbytes
    plain = {name: HeldWeight(each.astype("f4")) for name, each in halves.items()}
    return replace(model, store=narrow), replace(model, store=plain)


def variables(**shapes):
    rng = np.random.default_rng(0)
    return [ha.Variable(rng.standard_normal(shape, "f4") / 8, name=name) for name, shape in shapes.items()]


@pytest.fixture(scope="module")
def language_model():
    table, scale, up, bias, down = variables(
        table=(WORDS, WIDTH), scale=(WIDTH,), up=(HIDDEN, WIDTH), bias=(HIDDEN,), down=(HIDDEN, WIDTH)
    )

    def logits(input_ids):
        x = ha.take(table, input_ids, 0)
        x = x + ha.relu(ha.linear(x * scale, up, bias)) @ down
        return {"logits": ha.linear(x, table)}

    return ha.capture(logits, ha.TensorType(np.dtype("int64"), ("batch", "length")))


@pytest.mark.parametrize("encoding", HALVES)
@pytest.mark.parametrize("length", [1, 20])
def test_a_run_reads_the_stored_bytes_at_any_budget(language_model, encoding, length, tmp_path, spill_dir):
    narrow, plain = twins(language_model, encoding, tmp_path)
    feed = {"input_ids": np.random.default_rng(0).integers(0, WORDS, (1, length))}
    expected, stored_bytes = ha.compile(plain)(feed)["logits"], (tmp_path / "halves").stat().st_size
    for budget in (None, "min"):
        compiled = ha.compile(narrow, budget=budget, spill_dir=spill_dir)
        plan = compiled.plan({"input_ids": (1, length)})
        assert compiled(feed)["logits"].tobytes() == expected.tobytes()
        assert plan.weight_bytes == stored_bytes and plan.arena_bytes < 4 * HIDDEN * WIDTH
    assert plan.peak_bytes < stored_bytes and plan.read_bytes >= stored_bytes
    assert narrow(feed)["logits"].numpy().tobytes() == plain(feed)["logits"].numpy().tobytes()


USES = {
    "a left factor": lambda x, w: w @ x.T,
    "a batch of factors": lambda x, w: x.reshape(2, 3, 8) @ w.reshape(2, 8, 4),
    "every other column": lambda x, w: x @ w[:, ::-2],
    "an addend and a factor": lambda x, w: x @ w + w[2],
    "a reshape that copies": lambda x, w: x.reshape(-1) + w.T.reshape(-1)[:48],
    "a reduction": lambda x, w: x * ha.softmax(w, -1).sum(0),
    "columns of a table": lambda x, w: x[:, :2] @ ha.take(w, np.array([5, -1]), 1).T,
    "a filter": lambda x, w: ha.conv2d(x.reshape(1, 2, 4, 6), w.reshape(8, 2, 2, 2)),
    "a long chain": lambda x, w: sum((ha.tanh(x * w[row] + row) * w[0] for row in [*range(8)] * 3), x),
    "an output": lambda x, w: w,
    "a branch": lambda x, w: ha.cond(x.sum() > -99, lambda: x @ w, lambda: x * w[0]),
}


@pytest.mark.parametrize("use", USES)
def test_any_use_gives_the_same_bits(use, tmp_path):
    [w], x = variables(w=(8, 8)), np.random.default_rng(1).standard_normal((6, 8), "f4")
    model = ha.capture(lambda x: {"y": USES[use](x, w)}, x)
    actual, expected = (ha.compile(each)({"x": x})["y"] for each in twins(model, "bfloat16", tmp_path))
    assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("lora", [None, 4])
def test_training_gives_the_same_bits(language_model, lora, tmp_path, spill_dir):
    batch, results = {"input_ids": np.random.default_rng(0).integers(0, WORDS, (2, 9))}, []
    for model, budget in zip(twins(language_model, "bfloat16", tmp_path), ("min", None), strict=True):
        trainer = ha.Trainer(model, "causal_lm", ha.optim.AdamW(), lora=lora, budget=budget, spill_dir=spill_dir)
        losses = [trainer.step(batch) for _ in range(3)]
        results.append((losses, {name: each.tobytes() for name, each in trainer.model.weights.items()}))
    assert results[0] == results[1] and losses[2] < losses[0]


@pytest.mark.parametrize("encoding", HALVES)
def test_other_readers_see_float32_from_any_byte_on(encoding):
    halves = np.random.default_rng(0).standard_normal(300_000).astype(HALVES[encoding])
    weight, plain = EncodedWeight(HeldWeight(halves.view("u2")), encoding), halves.astype("f4").tobytes()
    assert weight.array().tobytes() == plain
    for start, count in [(0, 0), (3, 2), (5, 1_100_000), (len(plain) - 1, 1)]:
        weight.read_into(target := np.empty(count, np.uint8), start)
        assert target.tobytes() == plain[start : start + count]
