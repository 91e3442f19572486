"""`Trainer.evaluate` against PyTorch, and the memory that it takes."""

import math

import numpy as np
import pytest
import small_models as small
import torch
from torch.nn import functional

import holdall as ha
from holdall.runtime.state import InMemory


def tensors(arrays):
    return {name: torch.tensor(array) for name, array in arrays.items()}


def test_loss_and_accuracy_are_means_over_labels_and_not_over_batches():
    trainer, batches = ha.Trainer(small.classifier()), [small.labelled(9), small.labelled(2, seed=1)]
    batches[0]["labels"][:3] = -100
    trainer.step(batches[0])
    x, labels = (torch.tensor(np.concatenate([batch[name] for batch in batches])) for name in ("x", "labels"))
    logits = small.classifier_logits(torch, tensors(trainer.model.weights), x)
    expected = {"loss": functional.cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).sum() / 8}
    assert trainer.evaluate(iter(batches)) == pytest.approx({name: each.item() for name, each in expected.items()})


def test_perplexity_leaves_out_padding():
    batches = [{"input_ids": small.tokens(3, 5), "attention_mask": np.tri(3, 5, 1)}, {"input_ids": small.tokens(1, 9)}]
    losses = []
    for batch in map(tensors, batches):
        logits = small.language_logits(torch, tensors(small.language_weights()), ids := batch["input_ids"])
        each = functional.cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, 1:], reduction="none")
        losses += each[batch.get("attention_mask", ids + 1)[:, 1:] != 0].tolist()
    figures = ha.Trainer(small.language_model(), "causal_lm").evaluate(batches)
    assert figures == pytest.approx({"loss": np.mean(losses), "perplexity": math.exp(np.mean(losses))})


def test_evaluating_drops_nothing_out_and_changes_no_later_step():
    weights, batch = small.variables(small.classifier_weights()), small.labelled(5)

    def trainer(p):
        example = ha.TensorType(np.dtype("float32"), ("batch", small.WIDTH))
        model = ha.capture(lambda x: small.classifier_logits(ha, weights, ha.dropout(x, p)), example)
        return ha.Trainer(model, lambda outputs, batch: ha.cross_entropy(outputs["output"], batch["labels"]), seed=0)

    judged, plain = trainer(0.5), trainer(0.5)
    assert judged.evaluate(batch) == trainer(0).evaluate(batch)
    for _ in range(3):
        assert judged.step(batch) == plain.step(batch)
        judged.evaluate(batch)


@pytest.mark.parametrize(("budget", "spill"), [(2200 << 10, True), (4 << 20, True), (6 << 20, False)])
def test_an_evaluation_and_the_idle_state_share_the_budget(spill_dir, budget, spill):
    model, batch = small.language_model(vocabulary=3000, width=64), {"input_ids": small.tokens(8, 70)}
    trainer = ha.Trainer(model, "causal_lm", budget=budget, spill=spill, spill_dir=spill_dir)
    trainer.step(batch)
    trainer.evaluate(batch)
    state = trainer._training.session.weights.current
    idle = sum(x.nbytes for name, x in state.items() if name.startswith("optimizer/") and isinstance(x, InMemory))
    assert (
        idle + trainer._training._evaluator._session.plan({"input_ids": (8, 70), "labels": (8, 70)}).peak_bytes
        <= budget
    )


def test_nothing_to_evaluate_is_an_error():
    with pytest.raises(ha.InputError, match="nothing to evaluate on"):
        ha.Trainer(small.classifier()).evaluate([])
