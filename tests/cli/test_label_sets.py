"""Several labels for an example, against Transformers and scikit-learn. The data is generated."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import small_data
import small_families
import torch
import transformers
from sklearn import metrics

import holdall as ha
from holdall.jobs.data import Dataset
from holdall.jobs.settings import Reading, Resources

NAMES = ["bad", "fine film", "good"]
_RANDOM = random.Random(0)
SETS = [[name for name in NAMES if _RANDOM.random() < 0.45] for _ in range(24)]
TEXTS = [" ".join([*labels, "dull " * (row % 4) + "cafe"]) for row, labels in enumerate(SETS)]
HOT = np.array([[name in labels for name in NAMES] for labels in SETS], int)


def written(name, **columns):
    frame = pd.DataFrame({"text": TEXTS[: len(next(iter(columns.values())))], **columns})
    frame.to_csv(name, index=False) if name.endswith(".csv") else frame.to_json(name, orient="records", lines=True)
    return name


def by_column(no, yes):
    return {name: [yes if each else no for each in column] for name, column in zip(NAMES, HOT.T, strict=True)}


def read(data, loss=None, model="encoder", keeps_head=False, **settings):
    if not Path("encoder").exists():
        small_data.text_model("encoder", names=())
    opened = ha.load(model)
    return Dataset(data, opened, Reading(**settings), Resources()).labelled(opened, loss, keeps_head=keeps_head)


def bert(folder, head="ForSequenceClassification", **settings):
    module = small_families.saved(folder, "bert", head, vocab_size=len(small_data.WORDS), **settings)
    Path(folder, "vocab.txt").write_text("\n".join(small_data.WORDS))
    return module, transformers.AutoTokenizer.from_pretrained(folder)


def multi_label(folder):
    return bert(folder, id2label=dict(enumerate(NAMES)), problem_type="multi_label_classification")


FORMS = {
    "lists": lambda: read(written("a.jsonl", labels=SETS)),
    "lists as pandas writes them": lambda: read(written("a.csv", tags=SETS)),
    "lists as NumPy writes them": lambda: read(written("a.csv", tags=[*map(np.array, SETS)])),
    "semicolons": lambda: read(written("a.csv", label=[*map("; ".join, SETS)])),
    "bars": lambda: read(written("a.jsonl", genres=[*map("|".join, SETS)])),
    "commas": lambda: read(written("a.csv", label=[*map(",".join, SETS)]), "bce"),
    "numbers": lambda: read(written("a.jsonl", labels=[*map(np.flatnonzero, HOT)]), classes=NAMES),
    "zeros and ones": lambda: read(written("a.jsonl", labels=[*HOT * 1.0]), classes=NAMES),
    "columns": lambda: read(written("a.csv", id=range(24), **by_column(0, 1))),
    "columns of truths": lambda: read(written("a.jsonl", **by_column(False, True))),
    "columns of crosses": lambda: read(written("a.csv", **by_column("", "X"))),
    "named columns": lambda: read(written("a.csv", seen=[0, 1] * 12, **by_column("no", "yes")), label_column=NAMES),
    "columns among others": lambda: read(written("a.csv", year=range(24), **by_column(0, 1)), "bce"),
    "sets in memory": lambda: read([{"text": x, "labels": set(y)} for x, y in zip(TEXTS, SETS, strict=True)]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_labels(form):
    examples = FORMS[form]()
    assert (examples.loss, examples.class_names) == ("bce", tuple(NAMES))
    np.testing.assert_array_equal(examples.read(range(24))["labels"], HOT)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": ["a,b", "a", "b"]}, "give --loss bce for several, or --loss cross_entropy for one"),
        ({"label": ["card|lost", "card|stolen", "card"]}, "may be several labels or one"),
        ({"label": ["Toys; Games", "Games", "Sport"]}, "may be several labels or one"),
        ({"label": ["card|other", "card|lost", "other"]}, "may be several labels or one"),
        ({"label": ["a", "b"] * 11 + ["a;b"]}, "may be several labels or one"),
        ({"label": ["a;b", "a;b", "a", "b", "a|b"]}, "both ';' and '|'"),
        ({"label": ["a;b", "a", "b", "N/A"]}, "line 5: the label is 'N/A'"),
        ({"label": ["a;b", "a", "b", "b."]}, "the label is 'b.', and elsewhere 'b'"),
        ({"a": [0, 1] * 3, "b": [1] * 5 + ["#REF!"]}, "line 7: the label 'b' is '#REF!'"),
        ({"label": [["a"], ["b"], "['a', 'b"]}, "line 4: 'label' has \"['a', 'b\", which is no whole list"),
        ({"label": [[], []]}, "no example of 'a.csv' has any label"),
        ({"label": [[0.5, 0.1], [0.2, 1.0]]}, "give lists and --loss bce"),
        ({"a": [0, 1], "b": [1, 1], "stars": [3, 5]}, "labels in 'a', 'b' or in 'stars'"),
        ({"a": [0, 1, 1], "b": [1, None, 0]}, "line 3: the label 'b' is empty"),
    ],
)
def test_what_can_be_read_in_two_ways_is_refused(columns, message):
    with pytest.raises(ha.InputError) as caught:
        read(written("a.csv", **columns))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("labels", "loss"),
    [
        (["Food, Drink", "Food; Drink", "In|Out", "Sport"] * 2, None),
        (["[spam]", "[ham]"], None),
        (["[0, 5)", "[5, 10)"] * 2, None),
        (["[0-5]", "[6-9]"] * 2, None),
        (["a;b", "a", "b"], "cross_entropy"),
    ],
)
def test_one_label_may_hold_a_separator(labels, loss):
    assert {*read(written("a.csv", label=labels), loss).class_names} == {*labels}


def test_cells_are_not_split_unasked_in_silence():
    data = written("a.csv", label=["a;b", "a", "b"])
    assert ["--loss cross_entropy" in " ".join(read(data, loss).notes) for loss in (None, "bce")] == [True, False]


def test_several_labels_far_down_a_file_are_noticed():
    with pytest.raises(ha.InputError, match="may be several labels"):
        read([{"text": "good", "label": each} for each in ["a", "b"] * 150 + ["a;b"] * 50])


def test_probabilities_are_kept_and_a_models_own_order_holds():
    multi_label("own")
    examples = read(written("a.csv", **{"good": [0.25, 1], "Bad": [1, 0], "fine film": [0, 0]}), model="own")
    assert not examples.has_new_classes
    np.testing.assert_array_equal(examples.read([0, 1])["labels"], [[1, 0, 0.25], [0, 0, 1]])


def test_the_losses_are_those_of_transformers():
    module, tokenizer = multi_label("own")
    settings = {"optimizer": "sgd", "lr": 0.1, "batch_size": 8, "steps": 3, "shuffle": False, "progress": False}
    optimizer, losses = torch.optim.SGD(module.parameters(), 0.1), []
    for start in (0, 8, 16):
        batch = tokenizer(TEXTS[start : start + 8], padding=True, return_tensors="pt")
        losses.append(module(**batch, labels=torch.tensor(HOT[start : start + 8]).float()).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    ours = ha.finetune("own", written("a.jsonl", labels=SETS), **settings).losses
    assert ours == pytest.approx([each.item() for each in losses], abs=1e-5)


def test_a_saved_folder_predicts_alike_in_transformers_and_is_judged_as_by_scikit_learn(command):
    bert("base", "")
    data = written("a.csv", label=[*map(";".join, SETS)])
    assert command(f"train base --data {data} --steps 12 --lr 0.003 --eval 25% --output tuned").status == 0
    theirs = transformers.pipeline("text-classification", "tuned", top_k=None)(TEXTS)
    scores = np.array([[{x["label"]: x["score"] for x in row}[name] for name in NAMES] for row in theirs])
    for row, expected in zip(ha.predict("tuned", TEXTS, threshold=0), theirs, strict=True):
        assert row["labels"] == [each["label"] for each in expected]
        assert row["scores"] == pytest.approx([each["score"] for each in expected], abs=1e-5)

    assert command(f"run tuned --input {data} --output out.csv").status == 0
    cells = [row["labels"] for row in csv.DictReader(Path("out.csv").read_text().splitlines())]
    assert cells == [";".join(x["label"] for x in row if x["score"] > 0.5) for row in theirs]
    assert [line.split("\t")[0] for line in command(f"run tuned --input {data}").out.splitlines()] == cells

    for threshold in (0.5, 0.3):
        given = scores > threshold
        assert 0 < given.sum() < given.size
        figures = command(f"eval tuned --data {data} --threshold {threshold} --json").figures
        micro = metrics.precision_recall_fscore_support(HOT, given, average="micro")[:3]
        assert [figures[name] for name in ("precision", "recall", "micro_f1")] == pytest.approx(micro)
        assert figures["macro_f1"] == pytest.approx(metrics.f1_score(HOT, given, average="macro"))
        assert figures["accuracy"] == pytest.approx(metrics.accuracy_score(HOT, given))
        assert [figures["by_class"][x]["f1"] for x in NAMES] == pytest.approx(
            metrics.f1_score(HOT, given, average=None)
        )
    assert json.loads(Path("tuned/config.json").read_text())["problem_type"] == "multi_label_classification"


def test_a_model_of_single_labels_is_not_judged_or_run_as_one_of_several():
    small_data.text_model("single", names=NAMES)
    with pytest.raises(ha.InputError, match="train it on these first"):
        ha.evaluate("single", written("a.jsonl", labels=SETS))
    with pytest.raises(ha.InputError, match="--threshold is for a model that gives several labels"):
        ha.predict("single", TEXTS, threshold=0.3)
