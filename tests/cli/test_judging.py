"""Measures by class, `eval --output`, the stratified share and class weights, against scikit-learn and PyTorch."""

import csv
import json
import random
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import small_data
import small_models as small
import torch
from loopback import MPIEXEC
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight, compute_sample_weight
from torch.nn import functional

import holdall as ha
from holdall.data.arrays import ArrayExamples
from holdall.io.arrays import open_arrays
from holdall.report.measures import COLUMNS, measure_lines
from holdall.system.ranks import Ranks
from holdall.train.metrics import ClassCounts


def examples_of(labels, loss="cross_entropy"):
    np.savez("some.npz", row=np.arange(len(labels)), labels=labels)
    return ArrayExamples(open_arrays("some.npz", None), loss)


def rows_of(part):
    return part.read(range(part.count))["row"].tolist()


def measured(true, predicted, names):
    counts = ClassCounts(len(names), names)
    for part in np.array_split(np.arange(len(true)), 3):
        counts.add(predicted[part], true[part])
    return counts.figures(Ranks())


@pytest.mark.parametrize("classes", [2, 7, 60, 400])
def test_each_class_has_the_figures_of_scikit_learn(classes):
    true, guesses = np.random.default_rng(classes).integers(0, classes, (2, 50))
    predicted, names = np.where(guesses % 2, true, guesses), [f"class {each}" for each in range(classes)]
    found, met = measured(true, predicted, names), np.union1d(true, predicted)
    expected = np.transpose(metrics.precision_recall_fscore_support(true, predicted, zero_division=0))
    assert [*found["by_class"]] == [names[each] for each in met]
    assert np.array([[*each.values()] for each in found["by_class"].values()]) == pytest.approx(expected)
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(true, predicted, average="macro"))
    matrix = metrics.confusion_matrix(true, predicted, labels=range(classes)).tolist()
    assert found.get("confusion") == (matrix if classes <= 300 else None)


def test_a_vocabulary_has_a_macro_f1_but_no_list():
    true, predicted = np.random.default_rng(0).integers(0, 9, (2, 4, 20)) * 1000
    counts = ClassCounts(30_000, None, has_positions=True)
    counts.add(predicted, true)
    expected = metrics.f1_score(true.ravel(), predicted.ravel(), average="macro")
    assert counts.figures(Ranks()) == {"accuracy": np.mean(true == predicted), "macro_f1": pytest.approx(expected)}


def test_two_classes_of_one_name_keep_their_own_figures():
    found = measured(np.array([0, 1, 2]), np.array([0, 0, 2]), ["crane", "crane", "owl"])
    assert [*found["by_class"]] == ["crane (0)", "crane (1)", "owl"]


@pytest.mark.parametrize(("classes", "header"), [(3, "true \\ predicted"), (14, "  13  14"), (77, "most often")])
def test_the_terminal_stays_readable_with_many_classes(classes, header):
    true = np.arange(10 * classes) % classes
    predicted = np.where(np.arange(len(true)) < 4 * classes, np.where(true == 2, 1, true), true)
    names = [f"\x1b[2Ja rather long name for a class, number {each}" for each in range(classes)]
    lines = measure_lines(measured(true, predicted, names))
    assert len(lines) < 45 and max(map(len, lines)) <= COLUMNS and "\x1b" not in "".join(lines)
    assert any(header in line for line in lines)
    assert any(line.split()[-6:] == ["number", "2", "1.0000", "0.6000", "0.7500", "10"] for line in lines)


def test_eval_writes_each_prediction_beside_its_label_and_the_other_columns(command):
    small_data.text_model("sentiment")
    rows = [(f"id-{at}", *each) for at, each in enumerate([*small_data.REVIEWS, ("bad", "N/A"), ("dull", "POS")])]
    small_data.write_table("test.csv", rows, ("id", "text", "verdict"))
    line = "eval sentiment --data test.csv --label-column verdict --skip-bad-rows --batch-size 4 --json --output"
    figures = command(f"{line} out.csv").figures
    with open("out.csv", newline="") as file:
        written = list(csv.DictReader(file))
    assert [(x["id"], x["text"], x["label"]) for x in written] == [
        (*x[:2], x[2].lower()) for x in rows if x[2] != "N/A"
    ]
    assert [each["line"] for each in written] == ["2", "3", "4", "5", "7", "9"]
    ran = ha.predict("sentiment", [each["text"] for each in written])
    assert [(x["prediction"], pytest.approx(float(x["score"]), abs=2e-6)) for x in written] == [
        (each["label"], each["score"]) for each in ran
    ]
    true, predicted = ([each[key] for each in written] for key in ("label", "prediction"))
    assert figures["macro_f1"] == pytest.approx(metrics.f1_score(true, predicted, average="macro"))
    assert figures["accuracy"] == np.mean([each["correct"] == "True" for each in written])
    assert figures["loss"] == pytest.approx(np.mean([float(each["loss"]) for each in written]))
    for name, message in (("test.csv", "would replace the input"), ("out.npz", "should end in .csv")):
        assert message in command(f"{line} {name}").err


@pytest.mark.parametrize("data", ["chats.jsonl", "prose.txt"])
def test_a_language_models_examples_come_in_order_with_their_text_and_loss(data):
    small_data.language_model("writer")
    Path("prose.txt").write_text(small_data.PROSE * 3)
    answers = ["fox " * count for count in (9, 1, 12, 2, 1)]
    turns = ([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": each}] for each in answers)
    small_data.write_lines("chats.jsonl", [{"messages": each} for each in turns])
    found = ha.evaluate("writer", data, output="out.jsonl", batch_size=2, max_length=48)
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert sum(x["loss"] * x["scored_labels"] for x in rows) == pytest.approx(found["loss"] * found["scored_labels"])
    if data == "prose.txt":
        assert "".join(each["text"] for each in rows).startswith(small_data.PROSE * 2)
    else:
        assert [each["messages"][1]["content"] for each in rows] == answers


@pytest.mark.parametrize("seed", range(30))
def test_a_share_has_each_class_in_proportion_and_the_rarest_where_it_can(seed):
    generator = random.Random(seed)
    sizes = [generator.choice([1, 2, 3, 5, 20, 90, 400]) for _ in range(generator.randint(1, 7))] + [40]
    labels, share = np.repeat(range(len(sizes)), sizes), generator.choice([0.02, 0.1, 0.25, 0.5])
    kept, held = map(rows_of, examples_of(labels).split(share))
    assert sorted(kept + held) == list(range(len(labels))) and len(held) == round(share * len(labels))
    assert held == rows_of(examples_of(labels).split(share)[1])
    counts, spare = Counter(labels[held].tolist()), sum(size > 1 for size in sizes)
    for number, size in enumerate(sizes):
        assert (size > 1 and spare <= len(held)) <= counts[number] < size
        assert abs(counts[number] - share * size) <= len(sizes)


def test_a_share_takes_no_memory_for_each_example():
    examples = examples_of(np.arange(100_000) % 3)
    tracemalloc.start()
    examples.split(0.1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 5 * examples.count


def test_a_share_of_examples_with_several_labels_has_the_rarest_label():
    labels = np.zeros((200, 3), np.float32)
    labels[:150, 0], labels[100:, 1], labels[[7, 120], 2] = 1, 1, 1
    assert labels[rows_of(examples_of(labels, "bce").split(0.05)[1])].sum(0)[2] == 1


def test_train_holds_out_the_rarest_class_and_names_one_that_it_cannot(command):
    small_data.text_model("hub", ())
    small_data.write_table("some.csv", [("good", "a")] * 95 + [("bad", "b")] * 4 + [("dull", "c")])
    outcome = command("train hub --data some.csv --eval 10% --steps 1 --json")
    assert np.sum(outcome.figures["held_out"]["confusion"], 1).tolist() == [9, 1, 0]
    assert "10 held out, with no example of 'c'" in outcome.err
    shown = command("train hub --data some.csv --eval 10% --steps 1 --verbose --output other.onnx").out
    assert "the lowest F1 is" in shown and "precision  recall" in shown


@pytest.mark.parametrize("loss", ["cross_entropy", "bce"])
def test_balanced_weights_train_as_pytorch_does_with_those_of_scikit_learn(loss):
    x, labels = small.labelled(24)["x"], np.array([0, 0, 0, 2, 0, -100, 0, 1] * 3)
    if loss == "bce":
        labels = (x[:, :3] > [-0.5, 0.3, 1]).astype(np.float32)
        each = torch.tensor(np.stack([compute_sample_weight("balanced", column) for column in labels.T], 1))
    else:
        each = torch.tensor(compute_class_weight("balanced", classes=np.arange(3), y=labels[labels >= 0])).float()
    weights = {name: torch.tensor(array, requires_grad=True) for name, array in small.classifier_weights().items()}
    optimizer, expected = torch.optim.SGD(weights.values(), 0.5), []
    for rows in [slice(0, 10), slice(10, 20), slice(20, 24)] * 2:
        logits, own = small.classifier_logits(torch, weights, torch.tensor(x[rows])), torch.tensor(labels[rows])
        function = functional.binary_cross_entropy_with_logits if loss == "bce" else functional.cross_entropy
        expected.append(function(logits, own, each[rows].float() if loss == "bce" else each))
        optimizer.zero_grad()
        expected[-1].backward()
        optimizer.step()
    data = {"x": x, "labels": labels}
    settings = {"optimizer": "sgd", "lr": 0.5, "epochs": 2, "batch_size": 10, "shuffle": False, "budget": "min"}
    done = ha.finetune("classifier.onnx", data, eval=data, loss=loss, class_weights="balanced", **settings)
    assert done.losses == pytest.approx([each.item() for each in expected], rel=1e-5)
    assert done.evaluations[-1]["loss"] == pytest.approx(ha.evaluate(done.model, data, loss=loss)["loss"])


@pytest.mark.skipif(MPIEXEC is None, reason="needs the mpi extra")
def test_ranks_weigh_classes_as_one_process_does(command, process):
    line = "train classifier.onnx --data labelled.npz --class-weights balanced --lr 0.1 --output a.onnx --json"
    assert process(line, ranks=2).figures["losses"] == pytest.approx(command(line).figures["losses"], rel=1e-4)


def test_class_weights_are_refused_where_they_would_change_nothing_or_a_run_under_way(command):
    line = "train classifier.onnx --data labelled.npz --output a.onnx --checkpoint run"
    assert "the loss is causal_lm" in command("train words.onnx --data tokens.npy --class-weights balanced").err
    assert "raise --batch-size" in command(f"{line} --class-weights balanced --batch-size 1").err
    assert command(f"{line} --steps 1").status == 0
    assert "made with class_weights" in command(f"{line} --class-weights balanced").err
