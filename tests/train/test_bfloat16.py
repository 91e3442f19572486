"""Trained weights that are kept in bfloat16, and rounded at random."""

import functools
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import small_models as small
import torch
from safetensors import safe_open

import holdall as ha
from holdall.ir.encodings import EncodedWeight, encoded
from holdall.ir.weights import HeldWeight

KEPT = Path(__file__).with_name("version-2")  # Three steps of `kept_trainer` on `small.labelled(4)`.
SIZES = {"vocabulary": 3001, "width": 256}
BATCH = {"input_ids": small.tokens(2, 9)}


def nearest(array):
    return np.asarray(array).astype(ml_dtypes.bfloat16).astype("f4")


def bits_of(trainer):
    return {name: each.tobytes() for name, each in trainer.model.weights.items()}


def kept_trainer(dtype="bfloat16"):
    return ha.Trainer(small.classifier(), optimizer=ha.optim.AdamW(lr=0.01), dtype=dtype)


@pytest.mark.parametrize(("encoding", "half"), [("bfloat16", ml_dtypes.bfloat16), ("float16", np.float16)])
def test_first_values_are_the_nearest(encoding, half):
    bits = np.random.default_rng(0).integers(1 << 32, size=200_000, dtype="u4")
    bits[:50_000] = bits[:50_000] & 0xFFFF0000 | 0x8000  # Ties.
    with np.errstate(all="ignore"):
        expected, weight = bits.view("f4").astype(half).astype("f4"), encoded(HeldWeight(bits.view("f4")), encoding)
        np.testing.assert_array_equal(weight.array(), expected)
        weight.stored.read_into(part := np.empty(300_001, np.uint8), 7)
        assert part.tobytes() == weight.stored.array().tobytes()[7:][: len(part)]


def test_a_step_ends_on_a_neighbour_of_pytorchs_and_is_right_on_average():
    trainer = ha.Trainer(small.language_model(**SIZES), "causal_lm", ha.optim.SGD(lr=0.1), dtype="bfloat16")
    weights = {
        name: torch.tensor(nearest(x), requires_grad=True) for name, x in small.language_weights(**SIZES).items()
    }
    ids = torch.tensor(BATCH["input_ids"])
    logits = small.language_logits(torch, weights, ids)
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    assert trainer.step(BATCH) == pytest.approx(loss.item(), rel=1e-5)
    errors = []
    for name, weight in weights.items():
        exact, kept = (weight - 0.1 * weight.grad).detach().numpy(), trainer.model.weights[name]
        spacing = np.spacing(np.abs(exact)) * 2**16
        assert (kept == nearest(kept)).all() and (np.abs(kept - exact) < spacing + 1e-6).all()
        errors += [*((kept - exact) / spacing * np.sign(-weight.grad.numpy()))[np.abs(exact) > 1e-3]]
    assert abs(np.mean(errors)) < 3 * np.std(errors) / len(errors) ** 0.5


@pytest.mark.parametrize("shape", [(), (4000,), (60, 70), (20, 10, 5, 4)])
def test_steps_far_below_the_spacing_add_up(shape):
    ones = [ha.Variable(np.full(shape, -1.5, "f4"), name=name) for name in ("a", "b")]
    model = ha.capture(lambda x: x * (ha.sum(ones[0]) + ha.sum(ones[1])), np.float32(1))
    trainer = ha.Trainer(model, lambda outputs, _: outputs["output"], ha.optim.SGD(lr=2.0**-11), dtype="bfloat16")
    for _ in range(400):
        trainer.step({"x": np.float32(1)})
    # Each step moves a weight by one spacing, with a probability of a sixteenth.
    a, b = ((-1.5 - trainer.model.weights[name].ravel()) * 2**7 for name in ("a", "b"))
    deviation = (400 * 15) ** 0.5 / 16
    assert a.mean() == pytest.approx(25, abs=4 * deviation / a.size**0.5)
    if shape:
        assert a.std() == pytest.approx(deviation, rel=0.1) and abs(np.corrcoef(a, b)[0, 1]) < 0.1


@pytest.mark.parametrize("optimizer", [ha.optim.AdamW, ha.optim.AdamW8bit])
def test_the_bits_do_not_move_with_budget_threads_evaluation_or_a_resume(optimizer, tmp_path, spill_dir):
    def trainer(**options):
        model = small.language_model(**SIZES)
        return ha.Trainer(model, "causal_lm", optimizer(lr=1e-3), dtype="bfloat16", spill_dir=spill_dir, **options)

    free, tight, resumed, other = trainer(threads=1), trainer(budget="min", threads=3), trainer(), trainer(seed=1)
    for each in (free, tight, other, free, tight, other):
        each.step(BATCH)
    earlier, earlier_bits = tight.model, bits_of(tight)
    assert tight.evaluate(BATCH) == free.evaluate(BATCH) != other.evaluate(BATCH)
    tight.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    assert free.step(BATCH) == tight.step(BATCH) == resumed.step(BATCH)
    assert bits_of(free) == bits_of(tight) == bits_of(resumed) != earlier_bits
    assert {name: each.tobytes() for name, each in earlier.weights.items()} == earlier_bits
    assert all(isinstance(each, EncodedWeight) and each.encoding == "bfloat16" for each in free.model.store.values())


def test_with_adamw8bit_a_step_writes_a_third(spill_dir):
    def written(optimizer, dtype):
        model = small.language_model(vocabulary=20_000, width=256)
        trainer = ha.Trainer(model, "causal_lm", optimizer, dtype=dtype, budget="4MiB", spill_dir=spill_dir)
        return trainer.plan({"input_ids": (1, 4)}).written_bytes

    assert written(ha.optim.AdamW8bit(), "bfloat16") < 0.34 * written(ha.optim.AdamW(), "float32")


def test_a_checkpoint_of_version_2_holds_bfloat16_and_resumes(tmp_path):
    shutil.copytree(KEPT, tmp_path, dirs_exist_ok=True)
    trainer = kept_trainer()
    assert trainer.load_checkpoint(tmp_path) == 3
    with safe_open(tmp_path / "checkpoint.safetensors", "pt") as file:
        for name, weight in trainer.model.weights.items():
            assert file.get_tensor(name).dtype == torch.bfloat16
            assert (file.get_tensor(name).float().numpy() == weight).all()
    assert trainer.step(small.labelled(4)) < kept_trainer().step(small.labelled(4))
    with pytest.raises(ha.InputError, match="dtype bfloat16, not float32"):
        kept_trainer(None).load_checkpoint(tmp_path)


def test_a_diverged_weight_is_not_saved_and_other_types_are_refused(tmp_path):
    trainer = ha.Trainer(small.classifier(), optimizer=ha.optim.SGD(lr=1e300), dtype="bfloat16")
    trainer.step(small.labelled(4))
    with pytest.raises(ha.DivergedError):
        trainer.save_checkpoint(tmp_path)
    with pytest.raises(ha.InputError, match="dtype is one of 'float32', 'bfloat16', but got 'float16'"):
        kept_trainer("float16")


@pytest.mark.parametrize("optimizer", [ha.optim.AdamW, ha.optim.AdamW8bit])
def test_no_gradient_waits_for_those_of_earlier_layers(optimizer):
    table, *layers = (ha.Variable(np.eye(256, dtype="f4"), name=f"w{index}") for index in range(17))
    model = ha.capture(
        lambda input_ids: functools.reduce(ha.linear, layers, ha.take(table, input_ids, 0)),
        ha.TensorType(np.dtype("int64"), (1, 4)),
    )
    plan = ha.Trainer(model, "causal_lm", optimizer(), dtype="bfloat16", threads=1).plan({"input_ids": (1, 4)})
    assert plan.arena_bytes < 4 * table.numpy().nbytes


def test_a_model_with_a_branch_trains_to_the_same_bits_at_any_budget(spill_dir):
    weight = ha.Variable(np.random.default_rng(0).standard_normal((40, 40), "f4"), name="w")
    x = np.random.default_rng(1).standard_normal((6, 40), "f4")
    model = ha.capture(lambda x: ha.cond(ha.sum(x) > 0, lambda: x @ weight, lambda: -x @ weight.T), x)
    results = []
    for budget in (None, "min"):
        trainer = ha.Trainer(model, "mse", ha.optim.SGD(lr=1.0), dtype="bfloat16", budget=budget, spill_dir=spill_dir)
        losses = [trainer.step({"x": x * sign, "labels": x}) for sign in (1, -1, 1)]
        results.append((losses, bits_of(trainer)))
    assert results[0] == results[1] and losses[2] < losses[0]
