"""`run` and `train` on text and pictures."""

import csv
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import small_data
import their_data
from safetensors.numpy import load_file
from small_data import PROSE, REVIEWS, WORDS, write_picture, write_repeated, write_table

import holdall as ha

MIB = 1 << 20
TEXTS = [text for text, _ in REVIEWS]


def served(model, folder="sentiment"):
    """What ONNX Runtime gives for each review on its own, with Transformers' tokens."""
    import transformers

    tokenizer, session = transformers.AutoTokenizer.from_pretrained(folder), onnxruntime.InferenceSession(model)
    return [session.run(None, dict(tokenizer([text], return_tensors="np")))[0][0] for text in TEXTS]


def test_a_model_learns_from_a_table_and_then_needs_no_other_file(command):
    small_data.text_model("sentiment")
    write_table("reviews.csv", [(text, {"pos": "yes", "neg": "no"}[label]) for text, label in REVIEWS])
    trained = command("train sentiment --data reviews.csv --batch-size 2 --epochs 20 --lr 0.02 --json")
    assert len(trained.figures["losses"]) == 60
    shutil.rmtree("sentiment")
    printed = command("run sentiment-tuned.onnx --input reviews.csv").out.splitlines()
    assert [line.split("\t")[0] for line in printed] == ["yes", "no", "yes", "no", "yes"]
    assert printed[3].endswith("\tdull\\nand bad")


def test_predictions_are_the_same_in_every_form(command):
    small_data.text_model("sentiment", ["=neg", "pos"])
    line = f"run sentiment --input {write_table('reviews.csv')} --batch-size 2"
    logits = np.array(served("sentiment/onnx/model.onnx"))
    rows = command(f"{line} --json").figures["predictions"]
    assert [row["line"] for row in rows] == [2, 3, 4, 5, 7]
    assert [row["label"] for row in rows] == [["=neg", "pos"][best] for best in logits.argmax(1)]
    np.testing.assert_allclose([row["score"] for row in rows], np.exp(logits).max(1) / np.exp(logits).sum(1), atol=1e-5)
    for name in ("out.jsonl", "out.csv", "out.npz", "out.npy", "out.safetensors"):
        assert command(f"{line} --output {name}").status == 0
    assert list(map(json.loads, Path("out.jsonl").read_text().splitlines())) == rows
    table = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert table == [{key: str(each).replace("=", "'=") for key, each in row.items()} for row in rows]
    for saved in (np.load("out.npz")["logits"], np.load("out.npy"), load_file("out.safetensors")["logits"]):
        np.testing.assert_allclose(saved, logits, atol=1e-5)


@pytest.mark.parametrize("flags", ["", " --pool mean --normalize", " --pool cls"])
def test_embeddings_leave_the_padding_out(command, flags):
    small_data.text_model("sentiment", names=())
    Path("lines.txt").write_text("\n\n".join(text.replace("\n", " ") for text in TEXTS))
    expected = np.array([x[0] if "cls" in flags else x.mean(0) for x in served("sentiment/onnx/model.onnx")])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True) if "normalize" in flags else 1
    for name in ("out.npy", "out.csv"):
        assert command(f"run sentiment --input lines.txt --output {name}{flags}").status == 0
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-6)
    np.testing.assert_array_equal(np.loadtxt("out.csv", "f4", delimiter=",", skiprows=1)[:, 1:], np.load("out.npy"))


def test_a_model_with_no_mask_leaves_the_padding_token_out_of_a_mean(command):
    table = ha.load(small_data.text_model("plain", names=(), has_mask=False)).weights["table"]
    write_table("reviews.csv", [("good film", "pos"), ("bad", "neg")])
    tokens = [[WORDS.index(word) for word in ("[CLS]", *text.split(), "[SEP]")] for text in ("good film", "bad")]
    command("run plain --input reviews.csv --max-length 16 --output means.npy")
    np.testing.assert_allclose(np.load("means.npy"), means := [table[each].mean(0) for each in tokens], atol=1e-6)
    command("train plain --data reviews.csv --max-length 16 --train-only classifier --lr 0.1 --output tuned.onnx")
    command("run tuned.onnx --input reviews.csv --max-length 24 --output logits.npy")
    weights = ha.load("tuned.onnx").weights
    expected = means @ weights["classifier.weight"].T + weights["classifier.bias"]
    np.testing.assert_allclose(np.load("logits.npy"), expected, atol=1e-5)
    [logits] = onnxruntime.InferenceSession("tuned.onnx").run(None, {"input_ids": [tokens[0], [*tokens[1], 0]]})
    np.testing.assert_allclose(logits, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("planned", "done"),
    [
        ("sentiment --input other.csv --batch-size 2", "run sentiment --input other.csv --batch-size 2"),
        ("sentiment --input other.csv --train --max-length 9", "train sentiment --data other.csv --max-length 9"),
        ("classifier.onnx --input labelled.npz --train --batch-size 8", "train classifier.onnx --data labelled.npz"),
    ],
)
def test_a_plan_for_examples_is_that_of_the_command(command, planned, done):
    small_data.text_model("sentiment")
    write_table("other.csv", [(text, f"class {number % 3}") for number, text in enumerate(TEXTS)])
    plan, real = (command(f"{line} --json").figures for line in (f"plan {planned}", done))
    assert all(plan[key] == real[key] for key in ("peak_bytes", "weight_bytes", "flops"))


def test_a_reader_that_has_had_enough_gets_no_error(start):
    running = start(f"run {small_data.text_model('sentiment')} --input {write_table('reviews.csv')}")
    running.stdout.close()
    assert ("holdall:" in running.stderr.read(), running.wait()) == (False, 1)


def test_arrays_can_be_pooled_and_tabled_too(command):
    assert command("run words.onnx --input tokens.npy --pool mean --output pooled.npy").status == 0
    [vectors] = onnxruntime.InferenceSession("words.onnx").run(None, {"input_ids": np.load("tokens.npy")})
    np.testing.assert_allclose(np.load("pooled.npy"), vectors.mean(1), atol=1e-6)
    assert command("run classifier.onnx --input labelled.npz --output classes.csv").status == 0
    [scores] = onnxruntime.InferenceSession("classifier.onnx").run(None, {"x": np.load("labelled.npz")["x"]})
    assert np.loadtxt("classes.csv", delimiter=",", skiprows=1)[:, 1].tolist() == scores.argmax(1).tolist()


def test_a_model_learns_from_folders_of_pictures(command):
    small_data.image_model("colours")
    for name, colour in {"red/a.jpg": (200, 0, 0), "red/b.png": (250, 50, 9), "blue/a.bmp": (0, 0, 200)}.items():
        write_picture(f"photos/{name}", colour=colour)
    assert command("train colours --data photos --epochs 30 --lr 0.1").status == 0
    rows = command("run colours-tuned.onnx --input photos --json").figures["predictions"]
    assert [row["label"] for row in rows] == [row["file"].split("/")[1] for row in rows] == ["blue", "red", "red"]
    assert command("run colours-tuned.onnx --input photos/red/a.jpg").out.startswith("red\t")


@pytest.mark.parametrize("line", ["train colours --steps 1 --data photos", "run colours --input photos"])
def test_a_damaged_picture_stops_the_command_or_is_counted(command, line):
    small_data.image_model("colours")
    for name in ("red/a.jpg", "red/b.jpg", "blue/a.jpg"):
        write_picture(f"photos/{name}")
    os.truncate("photos/red/b.jpg", 700)
    refused, skipped = command(line), command(f"{line} --skip-bad-rows")
    assert (refused.status, skipped.status) == (2, 0)
    assert "cannot read 'photos/red/b.jpg'" in refused.err
    assert "left out 1 bad picture(s), such as red/b.jpg" in skipped.err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run sentiment --input absent.csv", "cannot open 'absent.csv'"),
        ("run sentiment --input reviews.csv --pool mean", "leave out --pool"),
        ("run sentiment --input reviews.csv --output reviews.csv", "would replace the input"),
        ("run sentiment --input reviews.csv --tokenizer absent", "there is no tokenizer at 'absent'"),
        ("run sentiment --input reviews.csv --tokenizer reviews.csv", "is no tokenizer"),
        ("run sentiment --input reviews.csv --output out.json", "should end in .csv"),
        ("train sentiment --data absent.csv --output words.onnx", "cannot open 'absent.csv'"),
        ("train sentiment --data reviews.csv --eval 100", "a share between 0 and 1"),
        ("plan words.onnx --shape input_ids=1x4 --batch-size 2", "the batch is the first size"),
        ("run words.onnx --input reviews.csv", "holdall generate"),
        ("train classifier.onnx --data reviews.csv", "is text, but the model takes 'x'"),
    ],
)
def test_a_mistake_is_explained(command, line, words):
    small_data.text_model("sentiment")
    write_table("reviews.csv")
    outcome = command(line)
    assert (outcome.status, words in outcome.err.splitlines()[-1]) == (2, True)


@pytest.fixture
def keeps_its_budget(process):
    def run(line, mebibytes=72):
        outcome = process(f"{line} --budget {mebibytes}MiB --threads 1 --json")
        assert outcome.status == 0, outcome.err
        assert outcome.figures["measured_process_bytes"] <= outcome.figures["process_bytes"] <= mebibytes * MIB

    if sys.platform != "linux":
        pytest.skip("the prediction is that of Linux's VmHWM")
    return run


@pytest.mark.parametrize("make", [their_data.workbook, their_data.parquet, their_data.gzipped])
def test_a_packed_table_larger_than_the_budget(keeps_its_budget, make):
    small_data.text_model("sentiment")
    path = make(Path(), 100 * MIB)
    keeps_its_budget(f"train sentiment --data {path} --steps 1 --max-length 4096", 88)
    path.unlink()


def test_a_table_ten_times_the_budget(keeps_its_budget):
    small_data.text_model("sentiment")
    rows = "".join(f"{word * 4000},{label}\n" for word, label in (("good ", "pos"), ("dull ", "neg")))
    write_repeated("large.csv", "text,label\n", rows, 720 * MIB)
    keeps_its_budget("train sentiment --data large.csv --steps 3 --max-length 64", 72)
    os.unlink("large.csv")


def test_pairs_of_long_texts_that_are_cut_short(keeps_its_budget):
    rows = [(",." * 1000, ",." * 1000, label) for label in ("neg", "pos")]
    write_table("pairs.csv", rows, ("sentence1", "sentence2", "label"))
    keeps_its_budget(f"train {small_data.text_model('sentiment')} --data pairs.csv --steps 1 --max-length 32")


@pytest.mark.parametrize("nbytes", [MIB // 4, 100 * MIB])
def test_a_text_that_is_one_long_line(keeps_its_budget, nbytes):
    small_data.language_model("writer")
    write_repeated("line.txt", "", PROSE.replace("\n", " "), nbytes)
    keeps_its_budget("train writer --data line.txt --steps 3")
    if nbytes > MIB:
        keeps_its_budget(f"run {small_data.text_model('sentiment')} --input line.txt")
    os.unlink("line.txt")


@pytest.mark.parametrize(
    ("name", "settings", "budget"),
    [
        ("a.jpg", {}, 72),
        ("a.jpg", {"exif": b"Exif\0\0MM\0*\0\0\0\x08\0\1\1\x12\0\3\0\0\0\1\0\6\0\0\0\0\0\0"}, 72),  # On its side.
        ("a.jpg", {"mode": "L"}, 76),
        ("a.jpg", {"progressive": True}, 150),
        ("a.png", {"mode": "RGBA", "compress_level": 1}, 170),
    ],
)
def test_photos_of_twelve_megapixels(keeps_its_budget, name, settings, budget):
    small_data.image_model("colours", side=224)
    write_picture(f"photos/red/{name}", (4000, 3000), **settings)
    shutil.copytree("photos/red", "photos/blue")
    keeps_its_budget("train colours --data photos --steps 2", budget)


@pytest.mark.parametrize("held_out", ["--steps 1", "--eval 50%", "--eval photos"])
def test_a_model_with_no_preprocessor_is_never_run_on_a_guess(command, held_out):
    small_data.image_model("colours")
    os.unlink("colours/preprocessor_config.json")
    for name in ("red/a", "red/b", "blue/a", "blue/b"):
        write_picture(f"photos/{name}.png")
    assert command(f"train colours --data photos {held_out} --output tuned.onnx").status == 0
    assert command("run tuned.onnx --input photos").status == 0
    for line in ("run colours --input photos", "eval colours --data photos"):
        refused = command(line)
        assert refused.status and "has no preprocessor_config.json" in refused.err
    offered = refused.err[refused.err.index("{") :].strip()
    assert offered == ha.load("tuned.onnx").metadata["preprocessor_config.json"]
    Path("colours/preprocessor_config.json").write_text(offered)
    assert command("run colours --input photos").status == 0
