"""`--keep-best` and `--patience`: the saved weights are those of a run that ended at the best evaluation."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import small_families
import small_models as small
from loopback import MPIEXEC
from safetensors import safe_open

import holdall as ha
from holdall.jobs.best import Best
from holdall.train.training import Training

KEPT = Path(__file__).parents[1] / "train/version-3"  # `NOISY` with --keep-best loss, after step 45.
NOISY = "train classifier.onnx --data noisy.npz --eval clean.npz --lr 0.05 --batch-size 8 --json"


@pytest.fixture(autouse=True)
def overfitted(workplace):
    """Labels that can be learnt, and a few examples with some wrong ones. Three steps make an epoch."""
    x = small.labelled(124)["x"]
    labels = x[:, :3].argmax(1)
    np.savez("clean.npz", x=x[24:], labels=labels[24:])
    np.savez("noisy.npz", x=x[:24], labels=(labels[:24] + (np.arange(24) % 4 == 0)) % 3)


def weights(model):
    model = model if isinstance(model, ha.Model) else ha.load(model)
    return {name: array.tobytes() for name, array in model.weights.items()}


@pytest.mark.parametrize(("metric", "flags"), [("loss", " --budget min"), ("macro_f1", " --dtype bfloat16")])
def test_the_weights_of_the_best_evaluation_are_saved(command, metric, flags):
    figures = command(f"{NOISY}{flags} --epochs 20 --keep-best {metric} --output best.onnx").figures
    best = (min if metric == "loss" else max)(figures["evaluations"], key=lambda each: each[metric])
    assert 0 < figures["best_step"] == best["step"] < 60 == len(figures["losses"])
    command(f"{NOISY}{flags} --steps {best['step']} --output short.onnx")
    assert Path("best.onnx").read_bytes() == Path("short.onnx").read_bytes()
    measures = ha.evaluate("best.onnx", "clean.npz")
    assert figures["held_out"] == measures | {"step": best["step"], "epoch": best["epoch"]}


@pytest.mark.parametrize("settings", [{}, {"lora": 2}])
def test_a_language_model_keeps_its_best_loss_in_a_folder(settings):
    small_families.saved(Path("llama"), "llama")
    tokens = np.random.default_rng(0).integers(3, 9, (24, 8))
    settings = settings | {"eval": tokens[4:], "lr": 0.03, "batch_size": 4}
    done = ha.finetune("llama", tokens[:4], epochs=12, keep_best="loss", output="best", **settings)
    step = min(done.evaluations, key=lambda each: each["loss"])["step"]
    assert 0 < step < 12
    ha.finetune("llama", tokens[:4], steps=step, output="short", **settings)
    done.model.save("again")
    files = [{each.name: each.read_bytes() for each in Path(x).iterdir()} for x in ("best", "short", "again")]
    assert files[0] == files[1] == files[2]


def test_patience_ends_the_run_and_keeps_the_best_loss(command):
    losses = [each["loss"] for each in command(f"{NOISY} --epochs 20").figures["evaluations"]]
    last = next(at for at in range(len(losses)) if at - np.argmin(losses[: at + 1]) == 2)
    line = f"{NOISY} --epochs 20 --patience 2 --checkpoint run --output best.onnx"
    first = command(line)
    assert (len(first.figures["losses"]), first.figures["best_step"]) == (3 * last, 3 * last - 6)
    assert first.figures["stopped_early"] and f"stopped early, after step {3 * last}" in first.err
    saved, again = weights("best.onnx"), command(line).figures
    assert (again["losses"], again["held_out"], weights("best.onnx")) == ([], first.figures["held_out"], saved)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"steps": 20}, [0, 20]),
        ({"steps": 20, "eval_every": 8}, [0, 8, 16, 20]),
        ({"steps": 20, "keep_best": "loss"}, [*range(0, 21, 2)]),
        ({"steps": 20, "keep_best": "loss", "eval": "noisy.npz"}, [*range(0, 21, 4)]),
        ({"epochs": 3, "keep_best": "loss", "eval_every": 100}, [0, 100, 135]),
        ({"epochs": 3, "keep_best": "loss"}, [0, 45, 90, 135]),
    ],
)
def test_a_short_run_has_evaluations_to_choose_among(settings, steps):
    done = ha.finetune("classifier.onnx", "clean.npz", batch_size=2, **{"eval": "10%"} | settings)
    assert [each["step"] for each in done.evaluations] == steps


@pytest.mark.parametrize(
    ("scores", "losses", "kept", "last"),
    [
        ([0.4, 0, 0, 0, 0.7, 0.7, 0.6, 0.9], [9, 8, 7, 6, 5, 4, 3, 2], 4, 6),
        ([0, 0, 0, 0, 0, 0, 0, 0], [9, 8, 7, 6, 7, 7, 1, 1], 3, 5),
        ([0.4, 0.3, 0.4, 0.9], [5, 6, 7, 1], 0, 2),
    ],
)
def test_the_loss_decides_until_the_metric_beats_its_first_value(scores, losses, kept, last):
    best, evaluations = Best("f1", ["f1"], 2, None), []
    while not best.has_lost_patience(evaluations):
        step = len(evaluations)
        if best.is_beaten_by(each := {"step": step, "f1": scores[step], "loss": losses[step]}, evaluations):
            best.keep(each, {})
        evaluations.append(each)
    assert (best.evaluation["step"], step) == (kept, last)


@pytest.mark.parametrize(("method", "calls"), [("step", 8), ("evaluate", 6)])
def test_a_run_that_is_stopped_again_and_again_chooses_as_one_that_never_was(monkeypatch, method, calls):
    settings = {"eval": "clean.npz", "lr": 0.05, "epochs": 20, "keep_best": "loss", "patience": 3}
    whole = ha.finetune("classifier.onnx", "noisy.npz", **settings)
    real, made, done, stops = getattr(Training, method), [], None, 0

    def interrupted(*given, **named):
        made.append(method)
        if len(made) % calls == 0:
            signal.raise_signal(signal.SIGINT)
        return real(*given, **named)

    monkeypatch.setattr(Training, method, interrupted)
    while done is None:
        try:
            done = ha.finetune("classifier.onnx", "noisy.npz", output="best.onnx", **settings)
        except KeyboardInterrupt:
            stops += 1
    assert stops and whole.figures["stopped_early"]
    assert (done.evaluations, done.figures["held_out"]) == (whole.evaluations, whole.figures["held_out"])
    assert weights("best.onnx") == weights(whole.model)


def test_a_checkpoint_of_version_3_holds_the_best_weights_and_resumes(command):
    shutil.copytree(KEPT, "run")
    with safe_open("run/checkpoint.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["holdall.checkpoint"])["version"] == 3
        best = file.get_tensor("checkpoint/best/hidden")
    figures = command(f"{NOISY} --keep-best loss --steps 60 --checkpoint run --output best.onnx").figures
    assert figures["resumed_steps"] > figures["best_step"] > 0
    assert weights("best.onnx")["hidden"] == best.tobytes()


def test_another_metric_is_never_given_the_weights_that_the_first_chose(command):
    line = f"{NOISY} --checkpoint run --output best.onnx"
    command(f"{line} --steps 45 --keep-best loss")
    outcome = command(f"{line} --steps 48 --keep-best accuracy")
    assert "chosen from here on" in outcome.err and outcome.figures["best_step"] >= 45
    assert outcome.figures["held_out"]["loss"] == ha.evaluate("best.onnx", "clean.npz")["loss"]
    assert command(f"{line} --steps 48").figures["held_out"]["loss"] == ha.evaluate("best.onnx", "clean.npz")["loss"]


def test_a_training_that_only_harms_says_that_it_kept_the_first_weights(command):
    outcome = command(f"{NOISY.replace('0.05', '30')} --patience 1")
    assert "kept the weights from before training" in outcome.err
    assert weights("classifier-tuned.onnx") == weights("classifier.onnx")


@pytest.mark.skipif(MPIEXEC is None, reason="needs the mpi extra")
def test_ranks_choose_and_measure_as_one_process_does(command, process):
    line = f"{NOISY} --epochs 20 --keep-best macro_f1 --patience 2 --output best.onnx --report report.html"
    alone, together = command(line).figures["held_out"], process(line, ranks=2).figures["held_out"]
    assert together == alone | {"loss": pytest.approx(alone["loss"], rel=1e-4)}
    assert f"wrong on {round(100 - 100 * alone['accuracy'])} of 100" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{NOISY} --keep-best f1", "measured by loss, accuracy, macro_f1"),
        ("train words.onnx --data tokens.npy --eval 25% --keep-best accuracy", "measured by loss, perplexity"),
        ("train classifier.onnx --data noisy.npz --patience 2", "--patience needs examples to judge"),
        ("train classifier.onnx --data noisy.npz --eval-every 2", "--eval-every needs examples to judge"),
        (f"{NOISY} --report clean.npz", "would replace the input"),
        (f"{NOISY} --report nowhere/report.html", "nowhere/report.html"),
    ],
)
def test_what_cannot_work_is_refused_before_step_1(command, line, message):
    outcome = command(line)
    assert (outcome.status, message in outcome.err, "step 1" in outcome.err) == (2, True, False)
