"""A trainer that goes on from a checkpoint is, to the bit, one that never stopped."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import small_models as small
from safetensors.numpy import load_file

import holdall as ha
from holdall.train import checkpoints

KEPT = Path(__file__).with_name("version-1")  # Three steps of `kept_trainer` on `small.labelled(4)`.


def kept_trainer():
    return ha.Trainer(ha.load(KEPT / "model.hold"), optimizer=ha.optim.AdamW(lr=0.1), lora=2)


def bits(trainer):
    return {name: array.tobytes() for name, array in trainer.model.weights.items()}


def dropping_model():
    weights = small.variables(small.language_weights(3000, 64))
    ids = ha.TensorType(np.dtype("int64"), ("batch", "sequence"))
    return ha.capture(lambda input_ids: ha.dropout(small.language_logits(ha, weights, input_ids), 0.1), ids)


def mean_square(outputs, batch):
    return ha.mean(ha.square(outputs["output"]))


@pytest.mark.parametrize(
    ("options", "before", "after"),
    [
        ({"loss": "causal_lm"}, "min", None),
        ({"loss": "causal_lm", "lora": 2}, None, "min"),
        ({"loss": mean_square}, None, None),
    ],
)
def test_resuming_under_another_budget_changes_no_bit(spill_dir, tmp_path, options, before, after):
    model, batches = dropping_model(), [{"input_ids": small.tokens(2, 20, seed=seed)} for seed in range(5)]
    options = {**options, "warmup": 1, "schedule": "linear", "steps": 6, "seed": 3, "spill_dir": spill_dir}
    first, second = (ha.Trainer(model, budget=budget, **options) for budget in (before, after))
    first._training.optimizer.lr = 0.01
    for batch in batches[:2]:
        first.step(batch)
    first.save_checkpoint(tmp_path / "run")
    saved = bits(first)
    expected = [first.step(batch) for batch in batches[2:]], bits(first)
    for trainer in (second, first):
        taken, was = trainer.model, bits(trainer)
        assert (trainer.load_checkpoint(tmp_path / "run"), bits(trainer)) == (2, saved)
        assert ([trainer.step(batch) for batch in batches[2:]], bits(trainer)) == expected
        assert {name: array.tobytes() for name, array in taken.weights.items()} == was


def test_the_file_is_safetensors_and_holds_only_what_changes(tmp_path):
    trainer = ha.Trainer(small.classifier(), optimizer=ha.optim.SGD(momentum=0.9), train_only="bias")
    trainer.step(small.labelled(4))
    trainer.save_checkpoint(tmp_path)
    arrays = load_file(tmp_path / "checkpoint.safetensors")
    assert set(arrays) == {"bias", "optimizer/momentum_buffer/bias", "optimizer/step", "checkpoint/crc32"}
    np.testing.assert_array_equal(arrays["bias"], trainer.model.weights["bias"])


def test_a_checkpoint_of_version_1_still_resumes():
    resumed, unbroken, batch = kept_trainer(), kept_trainer(), small.labelled(4)
    assert resumed.load_checkpoint(KEPT) == 3
    expected = [unbroken.step(batch) for _ in range(6)][3:]
    assert [resumed.step(batch) for _ in range(3)] == pytest.approx(expected, rel=1e-4)


def test_what_has_changed_is_named(tmp_path):
    small.classifier().save(tmp_path / "a.onnx")
    trainer = ha.Trainer(ha.load(tmp_path / "a.onnx"))
    trainer.step(small.labelled(4))
    trainer.save_checkpoint(tmp_path, data="monday")
    trainer.model.save(tmp_path / "b.onnx")
    moved = ha.load(shutil.copy(tmp_path / "a.onnx", tmp_path / "c.onnx"))
    assert ha.Trainer(moved).load_checkpoint(tmp_path, data="monday") == 1
    for other, data, words in [
        (ha.Trainer(ha.load(tmp_path / "b.onnx")), "monday", "another model"),
        (ha.Trainer(moved), "tuesday", "other data"),
        (ha.Trainer(moved, optimizer=ha.optim.SGD()), "monday", "optimizer AdamW, not SGD"),
        (ha.Trainer(moved, freeze="bias"), "monday", r"'bias' is float32\[3\] there and absent here"),
    ]:
        before = bits(other)
        with pytest.raises(ha.InputError, match=words):
            other.load_checkpoint(tmp_path, data=data)
        assert bits(other) == before


def test_any_damage_is_noticed(tmp_path):
    whole, rng, trainer = (KEPT / "checkpoint.safetensors").read_bytes(), np.random.default_rng(0), kept_trainer()
    flipped = [
        whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in rng.integers(len(whole), size=60)
    ]
    for damaged in (b"", whole[:100], whole[:-1], whole + b"\0", *flipped):
        (tmp_path / "checkpoint.safetensors").write_bytes(damaged)
        with pytest.raises(ha.ModelError, match=r"checkpoint\.safetensors"):
            trainer.load_checkpoint(tmp_path)
    (tmp_path / "checkpoint.safetensors").write_bytes(whole.replace(rb"version\": 1", rb"version\": 4"))
    with pytest.raises(ha.ModelError, match="version 4, but this Holdall reads up to 3"):
        trainer.load_checkpoint(tmp_path)


def test_a_save_that_fails_leaves_the_last_one_and_a_locked_folder_is_refused(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    trainer = ha.Trainer(small.classifier())
    with pytest.raises(ha.InputError, match="there is no checkpoint"):
        trainer.load_checkpoint(tmp_path)
    trainer.save_checkpoint(tmp_path)
    trainer.step(small.labelled(4))
    with checkpoints.locked(tmp_path), pytest.raises(ha.InputError, match="another job is using"):
        trainer.save_checkpoint(tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ha.HoldallError, match="No space left"):
        trainer.save_checkpoint(tmp_path)
    assert (trainer.load_checkpoint(tmp_path), sorted(os.listdir(tmp_path))) == (0, ["checkpoint.safetensors", "lock"])
