"""Nothing that training has made NaN or infinite is saved, and infinities that are meant do no harm."""

import os

import numpy as np
import pytest
import small_models as small

import holdall as ha

FEATURES = ha.TensorType(np.float32, ("batch", small.WIDTH))


def bits(trainer):
    return {name: array.tobytes() for name, array in trainer.model.weights.items()}


def around(first):
    """A classifier whose features go through `first`."""
    weights = small.variables(small.classifier_weights())
    gain = ha.Variable(np.ones(small.WIDTH, np.float32), name="gain")
    return ha.capture(lambda x: small.classifier_logits(ha, weights, first(x, gain)), FEATURES)


@pytest.mark.parametrize("options", [{}, {"budget": "min"}, {"optimize": False}])
@pytest.mark.parametrize(
    ("first", "number"),
    [
        (lambda x, gain: x, np.inf),
        (lambda x, gain: (x - 1) / 2, -np.inf),
        (lambda x, gain: ha.log(ha.abs(x)), 0),
        (lambda x, gain: ha.tanh(x * gain), np.inf),
    ],
)
def test_an_infinity_that_tanh_hides_from_the_loss_changes_no_weight(spill_dir, options, first, number):
    trainer, batch = ha.Trainer(around(first), spill_dir=spill_dir, **options), small.labelled(4)
    trainer.step(batch)
    before, batch["x"][2, 1] = bits(trainer), number
    with pytest.raises(ha.DivergedError, match="the gradient is not finite"):
        trainer.step(batch)
    assert bits(trainer) == before
    assert np.isfinite(trainer.step(small.labelled(4)))


def test_a_model_that_fills_in_missing_values_still_trains(tmp_path):
    trainer, batch = ha.Trainer(around(lambda x, gain: ha.where(ha.equal(x, x), x, 0.0))), small.labelled(4)
    plain, zeroed = ha.Trainer(small.classifier()), small.labelled(4)
    batch["x"][2, 1], zeroed["x"][2, 1] = np.nan, 0
    assert [trainer.step(batch) for _ in range(2)] == [plain.step(zeroed) for _ in range(2)]


def test_a_weight_keeps_the_infinities_that_it_came_with(tmp_path):
    weights = small.variables({**small.classifier_weights(), "bias": np.array([0, 0, -np.inf], np.float32)})
    trainer = ha.Trainer(ha.capture(lambda x: small.classifier_logits(ha, weights, x), FEATURES))
    trainer.step({**small.labelled(4), "labels": np.array([0, 1, 1, 0])})
    trainer.save_checkpoint(tmp_path)
    trainer.model.save(tmp_path / "tuned.hold")
    assert ha.load(tmp_path / "tuned.hold").weights["bias"][2] == -np.inf


@pytest.mark.parametrize("options", [{}, {"lora": 2}, {"budget": "min"}])
def test_weights_that_overflowed_are_saved_in_no_form(tmp_path, spill_dir, options):
    weights = small.variables(small.classifier_weights())
    ha.capture(lambda x: ha.sqrt(ha.abs(x @ weights["hidden"])) @ weights["head"], FEATURES).save(tmp_path / "a.onnx")
    trainer, good = ha.Trainer(ha.load(tmp_path / "a.onnx"), spill_dir=spill_dir, **options), small.labelled(4)
    trainer.step(good)
    trainer.save_checkpoint(tmp_path / "run")
    assert np.isfinite(trainer.step({**good, "x": good["x"] * 0}))  # A root's slope is infinite at 0.
    model = trainer.model
    for save, name in [
        *((model.save, f"b.{suffix}") for suffix in ("onnx", "hold", "safetensors")),
        (model.with_graph(model.graph).save, "b.onnx"),
        (trainer.save_checkpoint, "run"),
    ]:
        with pytest.raises(ha.DivergedError, match="NaN or infinite, so it is not saved"):
            save(tmp_path / name)
    with pytest.raises(ha.DivergedError, match="an earlier step"):
        trainer.step(good)
    assert sorted(os.listdir(tmp_path)) == ["a.onnx", "run"]
    assert (trainer.load_checkpoint(tmp_path / "run"), np.isfinite(trainer.step(good))) == (1, True)


def test_an_optimizer_state_that_overflowed_is_not_saved(tmp_path):
    weight = ha.Variable(np.zeros((small.WIDTH, 3), np.float32), name="w")
    trainer, batch = ha.Trainer(ha.capture(lambda x: x @ weight, FEATURES)), small.labelled(4)
    trainer.step({**batch, "x": batch["x"] * 1e30})
    with pytest.raises(ha.DivergedError, match="exp_avg_sq"):
        trainer.save_checkpoint(tmp_path)


def test_variables_that_eager_training_made_nan_are_not_saved(tmp_path):
    layer = ha.nn.Linear(small.WIDTH, 3)
    ha.optim.SGD().apply_gradients([(np.full(3, np.nan, np.float32), layer.bias)])
    for save in (layer.save_weights, ha.capture(layer, FEATURES).save):
        with pytest.raises(ha.DivergedError, match="bias"):
            save(tmp_path / "layer.safetensors")
    assert os.listdir(tmp_path) == []
