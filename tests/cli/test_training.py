"""`holdall train` with heads, evaluation and checkpoints, also when it is killed and on several ranks."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import small_data
import small_models as small
from loopback import MPIEXEC
from safetensors.numpy import load_file

import holdall as ha
from holdall.cli import main
from holdall.train.checkpoints import locked

needs_mpi = pytest.mark.skipif(MPIEXEC is None, reason="needs the mpi extra")
CLASSIFY = "train classifier.onnx --data labelled.npz --lr 0.05 --batch-size 4 --json"
WIDE = "train wide.onnx --data tokens.npy --lr 0.01 --batch-size 3 --warmup 3 --threads 1 --json"


def logged(path="log.jsonl"):
    entries = map(json.loads, Path(path).read_text().splitlines())
    return [{key: each for key, each in entry.items() if key != "seconds"} for entry in entries]


def weights(path):
    return {name: array.tobytes() for name, array in ha.load(path).weights.items()}


def wait_for_a_step(process):
    assert any(line.startswith("step ") for line in process.stderr)


def test_a_new_head_learns_new_classes_and_each_epoch_is_judged_and_logged(command):
    x = small.labelled(300)["x"]
    labels = np.searchsorted([-0.5, 0, 0.5], np.tanh(x @ small.classifier_weights()["hidden"])[:, 0])
    np.savez("train.npz", x=x[:250], labels=labels[:250])
    np.savez("test.npz", x=x[250:], labels=labels[250:])
    line = "train classifier.onnx --data train.npz --eval test.npz --lr 0.1 --batch-size 16 --log log.jsonl --json"
    assert "give --classes for a new head" in command(line).err
    outcome = command(f"{line} --classes 4 --freeze hidden --warmup 10% --schedule linear")
    first, *_, last = evaluations = outcome.figures["evaluations"]
    assert [(each["step"], each["epoch"]) for each in evaluations] == [(0, 0), (16, 1), (32, 2), (48, 3)]
    assert (outcome.figures["trained_parameters"], last["loss"] < 0.7 * first["loss"]) == (24, True)
    [logits] = onnxruntime.InferenceSession("classifier-tuned.onnx").run(None, {"x": x[250:]})
    assert last["accuracy"] == np.mean(logits.argmax(1) == labels[250:])
    steps = [entry for entry in logged() if "loss" in entry]
    assert [entry["loss"] for entry in steps] == outcome.figures["losses"]
    assert [entry["lr"] for entry in steps] == pytest.approx(np.interp(range(48), [0, 5, 48], [0, 0.1, 0]))
    assert logged()[-1] == {"step": 48, "epoch": 3, **{f"eval_{x}": last[x] for x in ("loss", "accuracy", "macro_f1")}}


@pytest.mark.parametrize("names", [("neg", "pos"), ()])
def test_a_table_with_other_classes_gives_a_model_that_names_them(command, names):
    rows = [("good film", "praise"), ("dull and bad", "blame"), ("fine cafe", "food")]
    small_data.text_model("hub", names)
    small_data.write_table("reviews.csv", rows * 4)
    trained = command("train hub --data reviews.csv --eval reviews.csv --lr 0.1 --epochs 9 --output tuned.onnx --json")
    assert trained.figures["evaluations"][-1]["accuracy"] == 1
    predictions = command("run tuned.onnx --input reviews.csv --json").figures["predictions"]
    assert [each["label"] for each in predictions[:3]] == ["praise", "blame", "food"]


def test_a_share_is_held_out_and_lora_is_merged(command):
    np.save("tokens.npy", np.arange(240).reshape(40, 6) % small.VOCABULARY)
    outcome = command("train words.onnx --data tokens.npy --eval 0.25 --lora 2 --lr 0.05 --json")
    assert "30 examples, shuffled with seed 0; 10 held out" in outcome.err
    first, *_, last = outcome.figures["evaluations"]
    assert (outcome.figures["trained_parameters"], last["perplexity"] < first["perplexity"]) == (32, True)
    before, after = weights("words.onnx"), weights("words-tuned.onnx")
    assert [name for name in after if after[name] != before[name]] == ["w"]
    assert "on 32 parameters" in command("plan words.onnx --train --lora 2 --shape input_ids=2x6").out


def test_a_run_goes_on_from_its_checkpoint_and_notices_changes(command):
    line = f"{CLASSIFY} --checkpoint run --output classifier-tuned.onnx"
    whole = command(f"{CLASSIFY} --steps 7 --output whole.onnx").figures["losses"]
    assert command(f"{line} --steps 4").figures["losses"] == whole[:4]
    resumed = command(f"{line} --steps 7 --budget min")
    assert (resumed.figures["resumed_steps"], resumed.figures["losses"]) == (4, whole[4:])
    assert "steps was 4 and is now 7" in resumed.err
    os.remove("classifier-tuned.onnx")
    assert "saved classifier-tuned.onnx" in command(f"{line} --steps 7".replace(" --json", "")).out
    assert weights("classifier-tuned.onnx") == weights("whole.onnx")
    np.savez("other.npz", **small.labelled(10, seed=1))
    for changed, words in [
        (line.replace("labelled", "other"), "other data"),
        (f"{line} --seed 1", "other data"),
        (line.replace("classifier.onnx", "whole.onnx"), "another model"),
        (f"{line} --steps 3", "after step 7, but only 3"),
        (f"{CLASSIFY} --checkpoint labelled.npz", "it is a file"),
        (f"{CLASSIFY} --checkpoint-every 2 --no-checkpoint", "contradicts --checkpoint-every"),
        (f"{line} --no-checkpoint", "contradicts --checkpoint;"),
        (f"{line} --log labelled.npz", "give --log another name"),
    ]:
        outcome = command(changed)
        assert (outcome.status, words in outcome.err) == (2, True), outcome.err
    with locked("run"):
        assert "another job is using" in command(line).err


def test_a_format_that_cannot_hold_the_model_is_refused_before_step_1(command):
    weight, seen = ha.Variable(np.ones((8, 3), np.float32), name="w"), ha.Variable(0.0, name="seen", trainable=False)

    def counting(x):
        seen.assign_add(1.0)
        return x @ weight

    ha.capture(counting, ha.TensorType(np.dtype("float32"), ("batch", 8))).save("counting.hold")
    outcome = command("train counting.hold --data labelled.npz --output tuned.onnx")
    assert (outcome.status, "ONNX file cannot" in outcome.err, "settings:" in outcome.err) == (2, True, False)


def forked(line):
    """A process of its own, without the time that Python takes to start."""
    if (child := os.fork()) == 0:
        try:
            sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
            os._exit(main(line.split()))
        finally:
            os._exit(1)
    return child


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_twenty_kills_at_random_moments_change_no_bit(command):
    small.language_model(vocabulary=2000, width=32).save("wide.onnx")
    np.save("tokens.npy", small.tokens(40, 6))
    plain, moments, cut_saves = f"{WIDE} --eval 10%", random.Random(0), 0
    line, log = f"{plain} --checkpoint run --checkpoint-every 2 --log log.jsonl", Path("log.jsonl")
    command(f"{plain} --steps 1 --output first.onnx")  # Now all is imported.
    log.touch()

    def unfinished_saves():
        return set(Path("run").glob("*.partial"))

    for kill in range(20):
        # Every other kill waits for a save. The rest come while it starts, or soon after a new step.
        stale, before, child = unfinished_saves(), log.stat().st_size, forked(f"{line} --steps 100000")
        while kill % 4 and (log.stat().st_size <= before or (kill % 2 and not unfinished_saves() - stale)):
            assert os.waitpid(child, os.WNOHANG) == (0, 0)
            time.sleep(0.0002)
        time.sleep(moments.random() * (0.05, 0, 0.01, 0.002)[kill % 4])
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        cut_saves += bool(unfinished_saves() - stale)
    done = int(load_file("run/checkpoint.safetensors")["optimizer/step"])
    assert command(f"{line} --steps {done + 3} --budget min").figures["resumed_steps"] == done > 0
    command(f"{plain} --steps {done + 3} --output whole.onnx --log whole.jsonl")
    assert (weights("wide-tuned.onnx"), logged()) == (weights("whole.onnx"), logged("whole.jsonl"))
    assert (cut_saves > 0, unfinished_saves()) == (True, set())


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=needs_mpi)])
def test_sigterm_saves_a_checkpoint(start, command, ranks):
    line = f"{CLASSIFY} --checkpoint run"
    running = start(f"{line} --steps 1000000", ranks)
    wait_for_a_step(running)
    running.terminate()
    *_, saved, stopped = running.stderr.read().splitlines()
    assert (running.wait(), stopped) == (143, "holdall: stopped by SIGTERM")
    done = int(saved.removeprefix("saved a checkpoint after step ").partition(";")[0])
    resumed, whole = (
        command(f"{each} --steps {done + 1} --output out.onnx").figures["losses"] for each in (line, CLASSIFY)
    )
    assert resumed == (whole[-1:] if ranks == 1 else pytest.approx(whole[-1:], abs=1e-3))


@needs_mpi
@pytest.mark.parametrize(("ranks", "loss"), [(2, "cross_entropy"), (3, "mse")])
def test_ranks_find_the_losses_of_one_with_the_same_global_batch(command, process, ranks, loss):
    data = small.labelled(9)
    data["labels"][1] = -100
    np.savez("labelled.npz", **data if loss == "cross_entropy" else {**data, "labels": data["x"][:, :3]})
    line = f"{CLASSIFY} --eval labelled.npz --clip-norm 0.5"
    alone, together = command(f"{line} --output alone.onnx").figures, process(f"{line} --log log.jsonl", ranks)
    assert together.figures["losses"] == pytest.approx(alone["losses"], abs=1e-5)
    assert together.figures["evaluations"][-1] == pytest.approx(alone["evaluations"][-1], abs=1e-5)
    assert (together.err.count("settings:"), len(logged())) == (1, 9 + 4)
    for name, array in ha.load("alone.onnx").weights.items():
        np.testing.assert_allclose(ha.load("classifier-tuned.onnx").weights[name], array, atol=1e-5)


@needs_mpi
@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are found in /proc")
def test_when_a_rank_dies_the_job_ends_and_resumes_inside_its_budget(start, process):
    small.language_model(vocabulary=10_000, width=96).save("wide.onnx")
    line = f"{WIDE} --steps 12 --schedule cosine"
    refused = process(f"{line} --budget 20MiB", 2)
    assert (refused.status, refused.err.count("is too little")) == (3, 1)
    process(f"{line} --output whole.onnx", 2)
    line += f" --checkpoint run --checkpoint-every 1 --budget {refused.figures['minimum_bytes']}"
    running = start(line, 2)
    while not os.path.exists("run/checkpoint.safetensors"):
        assert running.poll() is None
        time.sleep(0.001)
    [proxy] = Path(f"/proc/{running.pid}/task/{running.pid}/children").read_text().split()
    os.kill(int(Path(f"/proc/{proxy}/task/{proxy}/children").read_text().split()[-1]), signal.SIGKILL)
    assert running.wait() != 0
    figures = process(line, 2).figures
    assert 0 < figures["resumed_steps"] < 12
    assert figures["measured_process_bytes"] <= figures["process_bytes"] <= refused.figures["minimum_bytes"]
    assert weights("wide-tuned.onnx") == weights("whole.onnx")


@needs_mpi
def test_an_error_on_one_rank_ends_all_with_its_status(process):
    outcome = process(f"{CLASSIFY} --output absent/tuned.onnx", 2)
    assert (outcome.status, outcome.err.count("holdall: cannot write")) == (2, 1)
