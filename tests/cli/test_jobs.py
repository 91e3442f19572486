"""The jobs as functions: against their commands, and on data in memory."""

import functools
import inspect
import io
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import small_data
import small_models as small
import torch
from small_data import PROSE, REVIEWS, write_lines, write_picture, write_table

import holdall as ha
from holdall.cli.arguments import keywords, parse_arguments
from holdall.train.training import Training

TEXTS = [text for text, _ in REVIEWS]
ROWS = [{"text": text, "label": {"pos": "yes", "neg": "no"}[label]} for text, label in REVIEWS]
CHAT = [{"role": "user", "content": "The fox?"}, {"role": "assistant", "content": "It rests."}]


@pytest.fixture(autouse=True)
def folders(workplace):
    small_data.text_model("sentiment")
    small_data.language_model("writer")
    write_table("reviews.csv", [row.values() for row in ROWS])


def same_weights(first, second):
    return first.weights.keys() == second.weights.keys() and all(
        first.weights[name].tobytes() == second.weights[name].tobytes() for name in first.weights
    )


@pytest.mark.parametrize(
    ("line", "functions"),
    [
        ("train m --data d", [ha.finetune]),
        ("run m --input d", [ha.predict]),
        ("eval m --data d", [ha.evaluate]),
        ("generate m --prompt d", [ha.TextGenerator, ha.TextGenerator.stream, ha.TextGenerator.generate_many]),
    ],
)
def test_each_flag_is_a_keyword(line, functions):
    taken = {name for function in functions for name in inspect.signature(function).parameters}
    assert set(keywords(parse_arguments(line.split()))) - taken <= {"no_checkpoint"}


@pytest.mark.parametrize(
    ("model", "data", "flags", "settings"),
    [
        ("sentiment", "reviews.csv", "--eval 40% --lr 0.01 --seed 3", {"eval": "40%", "lr": 0.01, "seed": 3}),
        ("writer", "prose.txt", "--lora 2 --warmup 50% --steps 4", {"lora": 2, "warmup": "50%", "steps": 4}),
        ("classifier.onnx", "labelled.npz", "--no-shuffle --batch-size 3", {"no_shuffle": True, "batch_size": 3}),
        ("colours", "photos", "--optimizer sgd --epochs 2", {"optimizer": "sgd", "epochs": 2}),
    ],
)
def test_the_functions_give_the_bits_of_their_commands(command, model, data, flags, settings):
    Path("prose.txt").write_text(PROSE * 20)
    small_data.image_model("colours")
    for name, colour in {"red/a.png": (200, 0, 0), "blue/a.png": (0, 0, 200)}.items():
        write_picture(f"photos/{name}", colour=colour)
    figures = command(f"train {model} --data {data} {flags} --output tuned.onnx --json").figures
    files = set(os.listdir())
    for budget in ({}, {"budget": "min"}, {"process_budget": "8GiB"}):
        done = ha.finetune(model, data, **settings, **budget)
        assert (done.losses, done.evaluations) == (figures["losses"], figures["evaluations"])
        assert same_weights(done.model, ha.load("tuned.onnx"))
    assert set(os.listdir()) - {"cache"} == files - {"cache"}
    measures = ha.evaluate(done.model, data, budget="min")
    assert measures.items() <= command(f"eval tuned.onnx --data {data} --json").figures.items()
    if model != "writer":
        command(f"run tuned.onnx --input {data} --output rows.jsonl")
        assert ha.predict(done.model, data) == [*map(json.loads, Path("rows.jsonl").read_text().splitlines())]


def frames():
    import pandas

    yield ROWS
    yield (row for row in ROWS)
    yield {key: [row[key] for row in ROWS] for key in ROWS[0]}
    yield pandas.DataFrame(ROWS, index=[9, 8, 7, 7, 5]).assign(seen=pandas.Timestamp(0), stars=np.nan)
    yield pandas.DataFrame(ROWS).astype({"label": "category", "text": "string"})
    yield [{"text": np.str_(row["text"]), "label": row["label"], "photo": object()} for row in ROWS]


def test_rows_in_memory_train_as_their_file_does():
    expected = ha.finetune("sentiment", "reviews.csv", eval="reviews.csv", lr=0.01)
    for data in frames():
        done = ha.finetune(ha.load("sentiment"), data, eval=iter(ROWS), lr=0.01)
        assert (done.evaluations, same_weights(done.model, expected.model)) == (expected.evaluations, True)


def test_arrays_and_chats_in_memory_train_as_their_files_do():
    arrays = small.labelled(10)
    expected = ha.finetune("classifier.onnx", "labelled.npz").losses
    listed = [{"x": x.tolist(), "labels": int(label), "note": "a"} for x, label in zip(*arrays.values(), strict=True)]
    for data in (arrays, listed, {name: torch.tensor(each) for name, each in arrays.items()}):
        assert ha.finetune("classifier.onnx", data).losses == expected
    assert ha.finetune("words.onnx", np.load("tokens.npy")).losses == ha.finetune("words.onnx", "tokens.npy").losses
    chats = [{"messages": CHAT}] * 3
    assert ha.finetune("writer", chats).losses == ha.finetune("writer", write_lines("chats.jsonl", chats)).losses


def test_texts_and_pairs_get_a_row_each_in_their_order():
    rows = ha.predict("sentiment", [TEXTS[0], "", TEXTS[1]])
    from_file = ha.predict("sentiment", "reviews.csv")
    assert [row["row"] for row in rows] == [0, 1, 2]
    assert [row["score"] for row in rows[::2]] == [row["score"] for row in from_file[:2]]
    pairs = [
        {"query": a, "document": b, "label": row["label"]} for a, b, row in zip(TEXTS, TEXTS[::-1], ROWS, strict=True)
    ]
    tuned = ha.finetune("sentiment", pairs, text_column=["query", "document"]).model
    bare = ha.predict(tuned, list(zip(TEXTS, TEXTS[::-1], strict=True)))
    assert [row | {"input_label": x["label"]} for row, x in zip(bare, pairs, strict=True)] == ha.predict(tuned, pairs)
    outputs = ha.predict("words.onnx", small.tokens(2, 3)).outputs
    assert outputs["logits"].shape == (2, 3, small.VOCABULARY)


def test_the_measures_are_those_of_scikit_learn_and_scipy(command):
    from scipy import stats
    from sklearn import metrics

    batch = small.labelled(50)
    batch["labels"][::7] = -100
    counted = batch["labels"] != -100
    [logits] = onnxruntime.InferenceSession("classifier.onnx").run(None, {"x": batch["x"]})
    true, predicted = batch["labels"][counted], logits.argmax(1)[counted]
    assert ha.evaluate("classifier.onnx", batch) == {
        "loss": pytest.approx(torch.nn.functional.cross_entropy(*map(torch.tensor, (logits, batch["labels"]))).item()),
        "scored_labels": counted.sum(),
        "accuracy": metrics.accuracy_score(true, predicted),
        "macro_f1": pytest.approx(metrics.f1_score(true, predicted, average="macro")),
        "confusion": metrics.confusion_matrix(true, predicted).tolist(),
        "by_class": {
            str(number): pytest.approx(dict(zip(("precision", "recall", "f1", "support"), row, strict=True)))
            for number, row in enumerate(np.transpose(metrics.precision_recall_fscore_support(true, predicted)))
        },
    }
    rated = [{"text": text, "score": score} for text, score in zip(TEXTS * 2, [0.5, 1, 1, 2.5, 0] * 2, strict=True)]
    tuned = ha.finetune("sentiment", rated, steps=2).model
    values = [row["value"] for row in ha.predict(tuned, rated)]
    expected = stats.spearmanr(values, [row["score"] for row in rated]).statistic
    assert ha.evaluate(tuned, rated)["spearman"] == pytest.approx(expected)
    tokens = np.load("tokens.npy")
    found = ha.evaluate("words.onnx", tokens, batch_size=3)
    assert found == pytest.approx(
        ha.Trainer(ha.load("words.onnx"), "causal_lm").evaluate({"input_ids": tokens}) | {"scored_labels": 20}
    )
    write_table("one.csv", [("good", "pos")])
    assert command("eval sentiment --data one.csv").out.splitlines()[-3].split()[-2:] == ["neg", "pos"]


def test_a_generator_writes_one_text_after_another_as_the_command_does(command):
    with ha.TextGenerator("writer", budget="min") as writer:
        for prompt, flags, settings in [("The", "", {}), ("fox", " --chat", {"chat": True}), ("It", "", {})]:
            line = f"generate writer --prompt {prompt}{flags} --temperature 1 --seed 4 --max-new-tokens 20 --json"
            figures, asked = command(line).figures, {"temperature": 1, "seed": 4, "max_new_tokens": 20}
            whole = writer.generate(prompt, **settings, **asked)
            assert (whole.text, whole.tokens) == (figures["text"], figures["tokens"])
            given = [{"role": "user", "content": prompt}] if settings else prompt
            assert "".join(writer.stream(given, **asked)) == whole.text
        first = writer.stream("The")
        writer.generate("It", max_new_tokens=1)
        with pytest.raises(ha.HoldallError, match="one at a time"):
            list(first)
    with pytest.raises(ha.HoldallError, match="closed"):
        writer.generate("The")


def test_a_budget_that_is_refused_names_one_that_works():
    for job in (ha.finetune, ha.evaluate, ha.predict):
        settings = {"eval": 0.3} if job is ha.finetune else {}
        with pytest.raises(ha.BudgetError) as refusal:
            job("classifier.onnx", "labelled.npz", budget=1, **settings)
        needed = refusal.value.minimum_bytes
        assert job("classifier.onnx", "labelled.npz", budget=needed, **settings).figures["peak_bytes"] <= needed


@pytest.mark.parametrize("lora", [None, 2])
def test_a_model_that_was_just_tuned_runs_in_less_than_its_weights(lora):
    layers = [ha.nn.Linear(256, 256) for _ in range(8)]
    rows = ha.TensorType(np.dtype("float32"), ("batch", 256))
    ha.capture(lambda x: functools.reduce(lambda y, layer: ha.tanh(layer(y)), layers, x), rows).save("deep.onnx")
    x = np.random.default_rng(0).standard_normal((4, 256), np.float32)
    data = {"x": x, "labels": x}
    tuned = ha.finetune("deep.onnx", data, lora=lora, lr=0.01, output="tuned.hold").model
    for job in (ha.evaluate, ha.finetune):
        assert job(tuned, data, budget="1MiB").figures["peak_bytes"] <= 1 << 20
    assert ha.evaluate(tuned, data, budget="1MiB") == ha.evaluate(tuned, data) == ha.evaluate("tuned.hold", data)


@pytest.fixture
def interrupted(monkeypatch):
    """Calls `finetune` with a Ctrl-C in step 3, and gives the error."""
    step = Training.step

    def signalling(training, *given, **named):
        if training.steps_done == 2:
            signal.raise_signal(signal.SIGINT)
        return step(training, *given, **named)

    def interrupted(*given, **settings):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
            patch.setattr(Training, "step", signalling)
            ha.finetune(*given, **settings)
        return caught.value

    return interrupted


@pytest.mark.parametrize("settings", [{}, {"budget": "1MiB"}, {"lora": 2}])
def test_ctrl_c_without_an_output_hands_over_the_model_so_far(interrupted, settings):
    expected = ha.finetune("classifier.onnx", small.labelled(10), steps=3, **settings)
    error = interrupted("classifier.onnx", small.labelled(10), steps=6, **settings)
    assert signal.getsignal(signal.SIGINT) == signal.default_int_handler
    assert same_weights(error.model, expected.model)
    assert not same_weights(error.model, ha.load("classifier.onnx"))


def test_ctrl_c_keeps_the_work_and_the_same_call_goes_on(interrupted):
    settings = {"steps": 6, "output": "tuned.onnx"}
    expected = ha.finetune("classifier.onnx", small.labelled(10), steps=6)
    interrupted("classifier.onnx", small.labelled(10), **settings)
    assert signal.getsignal(signal.SIGINT) == signal.default_int_handler
    resumed = ThreadPoolExecutor().submit(ha.finetune, "classifier.onnx", small.labelled(10), **settings).result()
    assert (resumed.losses, Path("tuned.onnx.checkpoint").exists()) == (expected.losses[3:], False)
    assert same_weights(ha.load("tuned.onnx"), expected.model)


def test_a_notebook_gets_a_bar_that_is_redrawn_without_escape_codes(monkeypatch):
    stream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stderr", stream)
    ha.finetune("classifier.onnx", "labelled.npz", progress=False)
    assert "step 6/6" not in stream.getvalue()
    ha.finetune("classifier.onnx", "labelled.npz")
    assert stream.getvalue().rpartition("\r")[2].startswith("step 6/6  [####")
    assert "\x1b" not in stream.getvalue()


def test_train_says_a_dozen_lines_unless_it_is_verbose(command):
    write_table("reviews.csv", [(text.replace("\n", " "), label) for text, label in REVIEWS])
    line = "train sentiment --data reviews.csv --eval 20% --freeze types --output tuned.onnx"
    short, long = (each.err + each.out for each in map(command, (line, f"{line} --verbose")))
    assert len(short.splitlines()) <= 12
    assert ["left as they are: types" in each and "arena" in each for each in (short, long)] == [False, True]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ha.finetune("sentiment", []), "no rows"),
        (lambda: ha.finetune("sentiment", 5), "but got a int"),
        (lambda: ha.finetune("sentiment", ROWS[0]), "single row in a list"),
        (lambda: ha.finetune("sentiment", [*ROWS, {"text": "a", "label": np.nan}]), "row 5: the label .* is empty"),
        (lambda: ha.finetune("sentiment", ROWS, encoding="gbk"), "in memory"),
        (lambda: ha.finetune("sentiment", ROWS, eval="120%"), "between 0 and 1"),
        (lambda: ha.finetune("sentiment", ROWS, epochs=0), "from 1 on"),
        (lambda: ha.finetune("sentiment", ROWS, epochs=1, steps=1), "one of them"),
        (lambda: ha.finetune("sentiment", ROWS, optimizer="lion"), "one of 'sgd'"),
        (lambda: ha.finetune("sentiment", ROWS, optimizer=ha.optim.SGD(0.1), lr=0.2), "leave lr out"),
        (lambda: ha.finetune("sentiment", ROWS, checkpoint_every=2), "needs a place"),
        (lambda: ha.finetune("sentiment", ROWS, budget="min", process_budget="min"), "one of them"),
        (lambda: ha.finetune("sentiment", ROWS, classes=["a", "b"]), "'yes' is none of the classes being trained"),
        (lambda: ha.finetune("words.onnx", [{"input_ids": [1, 2]}, {"input_ids": [1]}]), "one type and length"),
        (lambda: ha.evaluate("sentiment", ROWS), "'yes' is none of the model's classes"),
        (lambda: ha.predict("sentiment", ["a", None]), "row 1 of the data is None"),
        (lambda: ha.predict("sentiment", ["a"], pool="max"), "one of 'mean'"),
        (lambda: ha.TextGenerator("writer").generate([{"content": "a"}]), "must be a list such as"),
    ],
)
def test_a_mistake_is_explained(call, words):
    with pytest.raises(ha.InputError, match=words):
        call()


def test_an_error_that_names_a_flag_also_names_its_keyword():
    with pytest.raises(ha.BudgetError) as refusal:
        ha.predict("sentiment", TEXTS, process_budget="1MiB")
    assert "--budget is process_budget=" in refusal.value.__notes__[0]
