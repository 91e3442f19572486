"""The trainer against PyTorch, and what it does with bad batches."""

import gc
import weakref

import numpy as np
import pytest
import small_models as small
import torch
from torch.nn import functional

import holdall as ha


def assert_trains_like_pytorch(trainer, weights, make_optimizer, loss_of, batches):
    twins = {name: torch.tensor(array, requires_grad=True) for name, array in weights.items()}
    optimizer = make_optimizer(twins.values())
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_of(twins, {name: torch.tensor(array) for name, array in batch.items()})
        loss.backward()
        optimizer.step()
        assert trainer.step(batch) == pytest.approx(loss.item(), rel=1e-5)
    for name, twin in twins.items():
        np.testing.assert_allclose(trainer.model.weights[name], twin.detach(), atol=1e-5)


def class_loss(weights, batch):
    return functional.cross_entropy(small.classifier_logits(torch, weights, batch["x"]), batch["labels"])


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("SGD", {"lr": 0.1}), ("SGD", {"lr": 0.1, "momentum": 0.9}), ("Adam", {"lr": 0.01}), ("AdamW", {"lr": 0.01})],
)
def test_cross_entropy_on_batches_of_changing_size(name, settings):
    batches = [small.labelled(count, seed) for seed, count in enumerate((6, 6, 1, 4))]
    batches[0]["labels"][2] = -100
    trainer = ha.Trainer(small.classifier(), optimizer=getattr(ha.optim, name)(**settings))
    assert_trains_like_pytorch(
        trainer,
        small.classifier_weights(),
        lambda twins: getattr(torch.optim, name)(twins, **settings),
        class_loss,
        batches,
    )


def test_causal_lm_shifts_the_labels_and_leaves_out_padding():
    def next_token_loss(weights, batch):
        ids = batch["input_ids"]
        labels = batch.get("labels", torch.where(batch.get("attention_mask", ids >= 0) == 0, -100, ids))
        logits = small.language_logits(torch, weights, ids)
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    batches = [
        {"input_ids": small.tokens(2, 7)},
        {"input_ids": small.tokens(3, 4), "attention_mask": np.tri(3, 4, 1, dtype=int)},
        {"input_ids": small.tokens(1, 2), "labels": small.tokens(1, 2, seed=1)},
    ]
    trainer = ha.Trainer(small.language_model(), "causal_lm", ha.optim.SGD(lr=0.1))
    assert_trains_like_pytorch(trainer, small.language_weights(), plain_sgd, next_token_loss, batches)


def test_mse_never_broadcasts_its_labels():
    def squared_error(weights, batch):
        return functional.mse_loss(small.classifier_logits(torch, weights, batch["x"]), batch["labels"])

    x = small.labelled(4)["x"]
    trainer = ha.Trainer(small.classifier(), "mse", ha.optim.SGD(lr=0.1))
    with pytest.raises(ha.InputError, match="needs labels of that shape"):
        trainer.step({"x": x, "labels": x[:, :1]})
    assert_trains_like_pytorch(
        trainer, small.classifier_weights(), plain_sgd, squared_error, [{"x": x, "labels": x[:, :3]}]
    )


@pytest.mark.parametrize(("sizes", "last"), [(("h", "w"), False), ((8, 12), False), ((8, 12), True)])
def test_each_pixel_is_judged_wherever_its_classes_are(sizes, last):
    rng = np.random.default_rng(0)
    kernel = rng.standard_normal((5, 3, 2, 2)).astype("f4")
    batch = {"x": rng.standard_normal((2, 3, 8, 12)).astype("f4"), "labels": rng.integers(5, size=(2, 4, 6))}
    weight = ha.Variable(kernel, name="kernel")

    def scores(x):
        return ha.transpose(ha.conv2d(x, weight, stride=2), (0, 2, 3, 1) if last else (0, 1, 2, 3))

    def twin_loss(weights, batch):
        return functional.cross_entropy(functional.conv2d(batch["x"], weights["kernel"], stride=2), batch["labels"])

    trainer = ha.Trainer(ha.capture(scores, ha.TensorType("float32", ("n", 3, *sizes))), optimizer=ha.optim.SGD(lr=0.1))
    assert trainer.plan({"x": batch["x"].shape}).peak_bytes > 0
    guesses = functional.conv2d(torch.tensor(batch["x"]), torch.tensor(kernel), stride=2).argmax(1).numpy()
    assert trainer.evaluate(batch)["accuracy"] == pytest.approx(np.mean(guesses == batch["labels"]))
    assert_trains_like_pytorch(trainer, {"kernel": kernel}, plain_sgd, twin_loss, [batch])


def test_a_custom_loss_reads_any_array_of_the_batch():
    def loss(outputs, batch):
        return ha.mean(ha.cross_entropy(outputs["output"], batch["labels"], reduction="none")[:, None] * batch["scale"])

    def twin_loss(weights, batch):
        logits = small.classifier_logits(torch, weights, batch["x"])
        return (functional.cross_entropy(logits, batch["labels"], reduction="none")[:, None] * batch["scale"]).mean()

    shapes = [(4, 4), (3, 4), (5, 1), (4, 2)]
    batches = [{**small.labelled(shape[0]), "scale": np.random.default_rng(0).random(shape)} for shape in shapes]
    trainer = ha.Trainer(small.classifier(), loss, ha.optim.SGD(lr=0.1))
    with pytest.raises(ha.InputError, match="the loss reads 'scale'"):
        trainer.step(small.labelled(4))
    assert trainer.plan({name: array.shape for name, array in batches[0].items()}).peak_bytes > 0
    assert_trains_like_pytorch(trainer, small.classifier_weights(), plain_sgd, twin_loss, batches)


def test_the_bits_are_the_same_at_any_budget_and_thread_count(tmp_path):
    def trained(**options):
        model = small.language_model(vocabulary=3000, width=64)
        trainer = ha.Trainer(model, "causal_lm", ha.optim.AdamW(lr=0.01), spill_dir=tmp_path, **options)
        losses = [trainer.step({"input_ids": small.tokens(4, 70, seed=seed)}) for seed in range(3)]
        weights = [array.tobytes() for array in trainer.model.weights.values()]
        return trainer.plan({"input_ids": (4, 70)}).peak_bytes, (losses, weights)

    plain_bytes, expected = trained(optimize=False, threads=1)
    for options in ({"threads": 3}, {"budget": plain_bytes // 2}, {"budget": "min", "threads": 2}):
        peak_bytes, actual = trained(**options)
        assert actual == expected
        assert peak_bytes < plain_bytes


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"labels": np.array([0, 1, 3, 0])}, ha.InputError, "label 3 is out of range"),
        ({"labels": np.zeros(3, int)}, ha.InputError, r"need labels of shape \[4\]"),
        ({"labels": np.zeros((4, 3), int)}, ha.InputError, "needs labels of int64"),
        ({"labels": np.zeros(4)}, ha.InputError, "cannot be converted"),
        ({"label": np.zeros(4, int)}, ha.InputError, "but got 'x', 'labels', 'label'"),
        ({"x": [[1.0], [1.0, 2.0]]}, ha.InputError, "no array of numbers"),
        ({"x": np.full((4, small.WIDTH), np.nan)}, ha.DivergedError, "not finite"),
    ],
)
def test_a_refused_batch_leaves_no_trace(change, error, words):
    trainer, twin = (ha.Trainer(small.classifier(), optimizer=ha.optim.Adam(lr=0.1)) for _ in range(2))
    batch = small.labelled(4)
    assert trainer.step(batch) == twin.step(batch)
    with pytest.raises(error, match=words):
        trainer.step(batch | change)
    assert [trainer.step(batch) for _ in range(2)] == [twin.step(batch) for _ in range(2)]


def test_models_that_were_taken_stay_as_they_were():
    model, optimizer = small.classifier(), ha.optim.SGD(lr=0.1)
    trainer = ha.Trainer(model, optimizer=optimizer)
    trainer.step(small.labelled(4))
    early = trainer.model
    seen = early.weights["head"].copy()
    optimizer.lr = 0
    trainer.step(small.labelled(4))
    np.testing.assert_array_equal(trainer.model.weights["head"], seen)
    optimizer.lr = 1
    trainer.step(small.labelled(4))
    late = trainer.model
    assert set(model.weights) < set(trainer.graph.parameters)
    trainer.close()
    np.testing.assert_array_equal(early.weights["head"], seen)
    np.testing.assert_array_equal(model.weights["head"], small.classifier_weights()["head"])
    assert (late.weights["head"] != seen).all()
    with pytest.raises(ha.InputError, match="closed"):
        trainer.step(small.labelled(4))


def test_the_seed_decides_the_dropout_masks():
    w = ha.Variable(np.ones(200, np.float32))
    model = ha.capture(lambda x: ha.dropout(x * w), np.zeros(200, np.float32))

    def losses(seed):
        trainer = ha.Trainer(model, "mse", ha.optim.SGD(lr=0), seed=seed)
        return [trainer.step({"x": np.arange(200), "labels": np.zeros(200)}) for _ in range(2)]

    assert losses(1) == losses(1)
    assert len({*losses(1), *losses(2)}) == 4


def test_a_dropped_trainer_frees_its_session_without_the_cycle_collector():
    gc.disable()
    try:
        trainer = ha.Trainer(small.classifier())
        trainer.step(small.labelled(4))
        session = weakref.ref(trainer._training.session)
        del trainer
        assert session() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ha.Trainer("model.onnx"), "takes a Model"),
        (lambda: ha.Trainer(small.classifier(), "hinge"), "loss is 'cross_entropy'"),
        (lambda: ha.Trainer(small.classifier(), "causal_lm"), "batch, positions, classes"),
        (lambda: ha.Trainer(small.classifier(), optimizer="adamw"), "ha.optim"),
        (lambda: ha.Trainer(small.classifier(), budget="512"), "512MiB"),
        (lambda: ha.Trainer(ha.capture(ha.tanh, [1.0]), "mse"), "nothing to train"),
        (lambda: ha.Trainer(small.classifier(), lambda outputs, batch: outputs["output"]).graph, "one float"),
    ],
)
def test_bad_arguments_are_named(make, words):
    with pytest.raises(ha.InputError, match=words):
        make()
