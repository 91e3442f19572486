"""What each command does with good input, and says about bad input."""

import csv
import itertools
import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import small_models as small

import holdall as ha
from holdall.base.errors import printable
from holdall.report.text import grouped_names

PLAN_KEYS = {"peak_bytes", "process_bytes", "arena_bytes", "max_live_bytes", "plain_bytes", "weight_bytes"}
PLAN_KEYS |= {"shared_bytes", "flops", "recomputed_flops", "read_bytes", "written_bytes", "plan_seconds"}
RUN_KEYS = PLAN_KEYS | {"measured_process_bytes", "step_seconds"}


def test_run_gives_what_onnx_runtime_gives(command):
    outcome = command("run words.onnx --input tokens.npy --output out.npz --repeat 3 --json")
    assert RUN_KEYS.issubset(outcome.figures)
    assert len(outcome.figures["step_seconds"]) == 3
    [expected] = onnxruntime.InferenceSession("words.onnx").run(None, {"input_ids": np.load("tokens.npy")})
    np.testing.assert_allclose(np.load("out.npz")["logits"], expected, atol=1e-6)
    assert "logits: float32[4,6,23]" in command("run words.onnx --input tokens.npy").out


def test_plan_takes_shapes_or_a_file(command):
    by_shape, by_file = (
        command(f"plan words.onnx {how} --json") for how in ("--shape input_ids=4x6", "--input tokens.npy")
    )
    assert PLAN_KEYS.issubset(by_shape.figures)
    expected = ha.compile(ha.load("words.onnx")).plan({"input_ids": (4, 6)}).peak_bytes
    assert by_shape.figures["peak_bytes"] == by_file.figures["peak_bytes"] == expected
    assert "a step of causal_lm" in command("plan words.onnx --shape input_ids=4x6 --train").out


def test_plan_explains_each_pass(command):
    passes = command("plan words.onnx --shape input_ids=4x6 --explain --json").figures["passes"]
    model = ha.load("words.onnx")
    assert [passes[0]["nodes"], passes[-1]["nodes"]] == [len(each.graph.nodes) for each in (model, ha.compile(model))]
    assert passes[0]["value_bytes"] > passes[-1]["value_bytes"] >= passes[-1]["live_bytes"] > 0
    lines = command("plan words.onnx --shape input_ids=4x6 --train --explain").out.splitlines()
    assert {"constfold", "gradients", "memory"} <= {line.split(" ")[0] for line in lines}
    assert lines[-1].split()[:2] == ["remap/fusion", str(len(ha.Trainer(model, "causal_lm").graph.nodes))]


def test_train_goes_round_the_data_as_the_trainer_would(command):
    before = Path("classifier.onnx").read_bytes()
    flags = "--optimizer sgd --lr 0.1 --batch-size 4 --steps 5 --no-shuffle --json"
    figures = command(f"train classifier.onnx --data labelled.npz {flags}").figures
    trainer, data = ha.Trainer(ha.load("classifier.onnx"), optimizer=ha.optim.SGD(lr=0.1)), small.labelled(10)
    batches = [{name: array[start : start + 4] for name, array in data.items()} for start in (0, 4, 8, 0, 4)]
    assert RUN_KEYS.issubset(figures)
    assert figures["losses"] == list(map(trainer.step, batches))
    assert figures["trained_parameters"] == sum(array.size for array in small.classifier_weights().values())
    [tuned] = onnxruntime.InferenceSession("classifier-tuned.onnx").run(None, {"x": data["x"]})
    np.testing.assert_allclose(tuned, ha.compile(trainer.model)({"x": data["x"]})["output"], atol=1e-6)
    assert Path("classifier.onnx").read_bytes() == before


def test_train_says_what_it_does_and_shuffles_by_the_seed(command):
    outcome = command("train classifier.onnx --data labelled.npz --verbose")
    for words in ("3 weights", "  hidden", "cross_entropy", "adamw", "5e-05", "batch size 8", "no dropout", "step 6/6"):
        assert words in outcome.err
    lines = (f"train classifier.onnx --data labelled.npz --seed {seed} --output out.onnx --json" for seed in (1, 1, 2))
    first, again, other = (command(line).figures["losses"] for line in lines)
    assert first == again != other


@pytest.mark.parametrize(
    ("labels", "loss"),
    [
        ({}, "causal_lm"),
        ({"labels": np.where(np.tri(4, 6), -100, small.tokens(4, 6))}, "causal_lm"),
        ({"labels": small.tokens(4, 6, seed=1)}, "cross_entropy"),
        ({"labels": np.zeros((4, 6, small.VOCABULARY))}, "mse"),
    ],
)
def test_the_data_implies_the_loss(command, labels, loss):
    np.savez_compressed("data.npz", input_ids=small.tokens(4, 6), attention_mask=np.ones((4, 6), int), **labels)
    outcome = command("train words.onnx --data data.npz --steps 1")
    assert (outcome.status, f"loss {loss}," in outcome.err) == (0, True)


def test_a_model_with_a_fixed_batch_gets_whole_batches(command):
    small.classifier(batch=4).save("fixed.onnx")
    outcome = command("train fixed.onnx --data labelled.npz --epochs 1 --json")
    free = command("train classifier.onnx --data labelled.npz --epochs 1 --batch-size 4 --json")
    assert len(outcome.figures["losses"]) == 3
    np.testing.assert_allclose(outcome.figures["losses"], free.figures["losses"], rtol=1e-6)
    np.savez("targets.npz", x=small.labelled(10)["x"], labels=np.zeros((10, small.CLASSES), np.float32))
    assert "leaves out 2" in command("train fixed.onnx --data targets.npz --epochs 1 --output out.onnx").err


TRAIN = "train classifier.onnx --data"


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("fly", 2, "invalid choice"),
        ("run missing.onnx --input tokens.npy", 2, "missing.onnx"),
        ("run labelled.npz --input tokens.npy", 2, "not an ONNX model"),
        ("run words.onnx --input labelled.npz", 2, "has no array 'input_ids'"),
        ("run classifier.onnx --input tokens.npy", 2, "must have the shape"),
        ("run classifier.onnx --input stray.npz", 2, "holds 'lables'"),
        ("run words.onnx --input far.npy", 2, "index 99 is out of range"),
        ("run words.onnx --input tokens.npy --budget 512", 2, "did you mean 512MiB"),
        ("run words.onnx --input tokens.npy --threads 0", 2, "from 1 on"),
        ("run words.onnx --input tokens.npy --output tokens.npy", 2, "would replace the input"),
        ("plan words.onnx", 2, "--shape input_ids=1x128"),
        ("plan words.onnx --shape ids=1x2", 2, "--shape names 'ids'"),
        ("plan words.onnx --shape input_ids=1x2 --loss mse", 2, "add --train"),
        ("plan words.onnx --shape input_ids=1x2 --budget 1MiB", 3, "1 MiB is too little; --budget"),
        (f"{TRAIN} labelled.npz --output ./classifier.onnx", 2, "would replace the input"),
        (f"{TRAIN} labelled.npz --output nowhere/tuned.onnx", 2, "cannot write"),
        (f"{TRAIN} labelled.npz --batch_size 2", 2, "did you mean --batch-size? (see `holdall train --help`)"),
        (f"{TRAIN} labelled.npz --loss mse", 2, "give class numbers as integers"),
        (f"{TRAIN} labelled.npz --lr nan", 2, "lr must be"),
        (f"{TRAIN} labelled.npz --steps 1 --epochs 1", 2, "not allowed with"),
        (f"{TRAIN} unlabelled.npz", 2, "no array 'labels'"),
        (f"{TRAIN} uneven.npz", 2, "'x' has 4, 'labels' has 3"),
        (f"{TRAIN} mislabelled.npz", 2, "label 7 is out of range in example"),
        ("train words.onnx --data far.npy", 2, "index 99 is out of range in example 0 of 'input_ids'"),
        (f"{TRAIN} infinite.npz", 1, "step 1: the loss is not finite"),
        ("pack labelled.npz", 2, "labelled.npz"),
    ],
)
def test_a_failure_is_one_line_and_leaves_no_file(command, line, status, words):
    x, labels = small.labelled(4).values()
    np.savez("stray.npz", x=x, lables=labels)
    np.savez("unlabelled.npz", x=x)
    np.savez("uneven.npz", x=x, labels=labels[:3])
    np.savez("mislabelled.npz", x=x, labels=labels * 0 + 7)
    np.savez("infinite.npz", x=x * np.nan, labels=labels)
    np.save("far.npy", [[99]])
    files = {path: path.read_bytes() for path in Path().iterdir()}
    outcome = command(f"{line} --json")
    assert outcome.status == status
    assert words in outcome.figures["error"]
    assert outcome.err.splitlines()[-1] == f"holdall: {outcome.figures['error']}"
    assert {path: path.read_bytes() for path in Path().iterdir()} == files


def test_pack_writes_offsets_or_names_a_capacity_that_works(command):
    Path("buffers.csv").write_text("id,lower,upper,size\na,0,3,4\nb,2,5,8\nc,3,6,4\n")
    refused = command("pack buffers.csv --capacity 11 --output packed.csv --json")
    assert (refused.status, refused.figures["minimum_bytes"], os.path.exists("packed.csv")) == (3, 12, False)
    figures = command("pack buffers.csv --capacity 12 --output packed.csv --json").figures
    assert figures["arena_bytes"] == figures["max_live_bytes"] == 12
    rows = [list(map(int, row[1:])) for row in csv.reader(Path("packed.csv").read_text().splitlines()[1:])]
    cells = [
        cell for lower, upper, size, at in rows for cell in itertools.product(range(lower, upper), range(at, at + size))
    ]
    assert len(set(cells)) == len(cells) == 48
    assert max(byte for _, byte in cells) == 11


def test_names_are_grouped_and_cannot_steer_the_terminal():
    assert grouped_names(["h.0.fc1", "h.11.fc1", "h.0.fc2"]) == ["h.*.fc1 (2)", "h.0.fc2"]
    assert printable("a\x1b[2J\nb é") == "a\\x1b[2J\\nb é"
