"""`holdall train` keeps its work by default: through bad numbers, signals, lost streams and other jobs."""

import json
import os
import pty
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import small_data
import small_models as small
from loopback import MPIEXEC
from safetensors.numpy import load_file

import holdall as ha
from holdall.train.training import Training

TRAIN = "train classifier.onnx --data labelled.npz --lr 0.05 --batch-size 2 --json"
OUTPUT, FOLDER = "classifier-tuned.onnx", "classifier-tuned.onnx.checkpoint"
HOLDALL = [sys.executable, "-m", "holdall"]


def weights(path):
    return {name: array.tobytes() for name, array in ha.load(path).weights.items()}


def saved_step(folder=FOLDER):
    arrays = load_file(f"{folder}/checkpoint.safetensors")
    assert all(np.isfinite(each).all() for each in arrays.values())
    return int(arrays["optimizer/step"])


def with_number(number, row, name="labelled.npz"):
    data = small.labelled(10)
    data["x"][row, 3] = number
    np.savez(name, **data)


def wait_for_a_step(process):
    assert any(line.startswith("step ") for line in process.stderr)


@pytest.fixture
def during_step(monkeypatch):
    """Arranges for something to happen once, as a step of a command in this process starts."""
    events, step = {}, Training.step

    def watched(training, *arguments, **named):
        events.pop(training.steps_done + 1, lambda: None)()
        return step(training, *arguments, **named)

    monkeypatch.setattr(Training, "step", watched)
    return events.__setitem__


@pytest.fixture
def stopped(command, during_step):
    """Runs a command that gets a signal in step 3."""

    def stopped(line, number=signal.SIGTERM):
        def send():
            assert signal.getsignal(number) != signal.SIG_DFL, "it would end the tests"
            signal.raise_signal(number)

        during_step(3, send)
        before = signal.signal(number, signal.SIG_DFL)  # The tests may have been started with it ignored.
        try:
            return command(line)
        finally:
            signal.signal(number, before)

    return stopped


@pytest.mark.parametrize("number", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize(("flags", "folder"), [("", FOLDER), (" --checkpoint run --checkpoint-every 3", "run")])
def test_a_bad_number_in_the_last_batch_is_named_and_the_state_before_it_kept(command, number, flags, folder):
    with_number(number, row=9)
    line = f"{TRAIN} --no-shuffle"
    outcome = command(f"{line} --steps 5{flags}")
    assert (outcome.status, os.path.exists(OUTPUT), saved_step(folder)) == (1, False, 4)
    assert "step 5" in outcome.figures["error"]
    assert f"'x' has {number} in row 9" in outcome.figures["error"]
    assert command(f"{line} --steps 4{flags}").figures["resumed_steps"] == 4
    command(f"{line} --steps 4 --output whole.onnx")
    assert weights(OUTPUT) == weights("whole.onnx")


def test_a_bad_number_is_named_by_its_row_in_the_file_whichever_part_it_falls_in(command):
    for row in range(10):
        with_number(np.nan, row)
        outcome = command(f"{TRAIN} --eval 30% --no-checkpoint")
        assert (outcome.status, f"nan in row {row}," in outcome.err) == (1, True), outcome.err


@pytest.mark.skipif(MPIEXEC is None, reason="needs the mpi extra")
def test_a_bad_number_on_another_rank_is_named_too(process):
    with_number(np.inf, row=9)
    outcome = process(f"{TRAIN} --no-shuffle", 2)
    assert (outcome.status, "inf in row 9" in outcome.err, saved_step()) == (1, True, 4)


@pytest.mark.parametrize("flags", ["--steps 3 --checkpoint-every 1", "--steps 3", "--steps 5 --checkpoint-every 2"])
def test_a_gradient_that_overflows_on_finite_data_is_never_saved(command, flags):
    weight = ha.Variable(np.ones((small.WIDTH, 3), np.float32), name="w")
    ha.capture(lambda x: ha.sqrt(ha.abs(x @ weight)), ha.TensorType(np.float32, ("batch", 8))).save("root.onnx")
    data = small.labelled(10)
    data["x"][5] = 0  # Where a root's slope is infinite.
    np.savez("labelled.npz", **data)
    outcome = command(f"train root.onnx --data labelled.npz --batch-size 2 --no-shuffle --output out.onnx {flags}")
    assert (outcome.status, os.path.exists("out.onnx")) == (1, False)
    assert "step 3 (rows 4, 5)" in outcome.err.splitlines()[-1]
    if "every" in flags:
        assert saved_step("out.onnx.checkpoint") == 2


def test_weights_that_blow_up_replace_no_checkpoint_and_a_nan_evaluation_fails_the_run(command):
    weight = ha.Variable(np.ones((small.WIDTH, 3), np.float32), name="w")
    ha.capture(lambda x: ha.exp(x @ weight / 8), ha.TensorType(np.float32, ("batch", 8))).save("steep.onnx")
    line = "train steep.onnx --data labelled.npz --eval labelled.npz --checkpoint run --output"
    assert command(f"{line} good.onnx --steps 2").status == 0
    outcome = command(f"{line} bad.onnx --steps 3 --lr 1e6")
    assert (outcome.status, "the held-out loss is nan after 3 steps" in outcome.err) == (1, True)
    assert (command(f"{line} bad.onnx --steps 9 --lr 1e6").status, saved_step("run")) == (1, 2)
    assert not os.path.exists("bad.onnx")


@pytest.mark.parametrize("name", ["INT", "TERM", "QUIT", "USR1", "USR2", "XCPU", "ALRM", "VTALRM", "ABRT", "RTMAX"])
def test_after_any_signal_the_same_command_resumes_and_then_leaves_only_the_model(command, stopped, name):
    if (number := getattr(signal, f"SIG{name}", None)) is None:
        pytest.skip("this system has no such signal")
    whole = command(f"{TRAIN} --output whole.onnx").figures["losses"]
    files = set(os.listdir())
    assert (stopped(TRAIN, number).status, saved_step()) == (128 + number, 3)
    assert command(TRAIN).figures["losses"] == whole[3:]
    assert (weights(OUTPUT), set(os.listdir())) == (weights("whole.onnx"), files | {OUTPUT})


def test_sigterm_from_outside_is_resumed_by_default_also_if_it_comes_twice_at_once(start, command):
    running = start(f"{TRAIN} --steps 1000000")
    wait_for_a_step(running)
    running.terminate()
    assert any(line.startswith("stopping") for line in running.stderr)
    running.terminate()  # As `timeout` sends it: to the process, and then to its group.
    running.communicate()
    assert command(f"{TRAIN} --steps {(done := saved_step()) + 1}").figures["resumed_steps"] == done


def test_a_second_sigterm_stops_at_once(command, during_step):
    def insist():
        signal.raise_signal(signal.SIGTERM)
        time.sleep(0.6)
        signal.raise_signal(signal.SIGTERM)

    during_step(4, insist)
    assert (command(f"{TRAIN} --checkpoint-every 2").status, saved_step()) == (143, 2)


def test_a_hang_up_saves_and_the_run_goes_on(stopped, during_step):
    seen = []
    during_step(5, lambda: seen.append(saved_step()))
    outcome = stopped(TRAIN, signal.SIGHUP)
    assert (outcome.status, len(outcome.figures["losses"]), seen) == (0, 15, [3])
    assert stopped(f"{TRAIN} --no-checkpoint --output other.onnx", signal.SIGHUP).status == 0


def test_an_error_in_a_step_keeps_the_steps_before_it(command, during_step):
    def fail():
        raise OSError(5, "Input/output error")

    during_step(4, fail)
    assert (command(TRAIN).status, saved_step()) == (1, 3)


@pytest.mark.parametrize(
    "flags",
    ["--clip-norm 0.1", "--seed 1", "--freeze bias", "--optimizer sgd", "--steps 2", "--schedule linear", "--eval 20%"],
)
def test_another_job_neither_uses_nor_harms_a_default_checkpoint(command, stopped, flags):
    line = f"{TRAIN} --output {OUTPUT}"
    stopped(line)
    other = command(f"{line} {flags}").figures
    fresh = command(f"{TRAIN} {flags} --no-checkpoint --output fresh.onnx").figures
    assert (other["resumed_steps"], other["losses"]) == (0, fresh["losses"])
    assert command(line).figures["resumed_steps"] == 3
    assert not list(Path().glob("*checkpoint*"))


def test_unfinished_jobs_with_one_output_each_resume(command, stopped):
    line = f"{TRAIN} --output {OUTPUT}"
    np.savez("other.npz", **small.labelled(10, seed=1))
    lines = [line, line.replace("0.05", "0.01"), line.replace("labelled", "other")]
    assert [stopped(each).status for each in lines] == [143] * 3
    assert [command(each).figures["resumed_steps"] for each in lines] == [3] * 3


def test_what_has_the_default_checkpoints_name_is_left_alone(command, stopped):
    line = f"{TRAIN} --output {OUTPUT}"
    command(f"{line} --steps 2 --checkpoint {FOLDER}")
    Path(f"{FOLDER}-2").write_text("mine")
    stopped(line)
    damaged = Path(f"{FOLDER}-3/checkpoint.safetensors")
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    outcome = command(line)
    assert (outcome.figures["resumed_steps"], "cannot be read" in outcome.err) == (0, True)
    assert (saved_step(), Path(f"{FOLDER}-2").read_text(), damaged.exists()) == (2, "mine", True)


def test_a_default_name_that_is_taken_is_refused(command, during_step):
    command(f"{TRAIN} --profile")
    first = weights(OUTPUT)
    outcome = command(f"{TRAIN} --seed 1")
    assert (outcome.status, f"`--output {OUTPUT}` to replace it" in outcome.err, weights(OUTPUT)) == (2, True, first)
    assert "--profile classifier-trace.json" in command(f"{TRAIN} --output other.onnx --profile").err
    assert command(f"{TRAIN} --seed 1 --output {OUTPUT}").status == 0
    os.remove(OUTPUT)
    during_step(2, lambda: Path(OUTPUT).write_text("mine"))
    assert (command(TRAIN).status, Path(OUTPUT).read_text(), saved_step()) == (1, "mine", 15)


@pytest.mark.parametrize(
    "flags",
    [
        "--checkpoint run --output run/checkpoint.safetensors",
        "--checkpoint new --output new/../new/checkpoint.safetensors",
        "--checkpoint new --output new",
        "--checkpoint run --log run/lock",
        "--output run/checkpoint.safetensors",
        "--output same --log ./same",
        "--log same --profile same",
    ],
)
def test_two_names_for_one_file_are_refused(command, flags):
    command(f"{TRAIN} --steps 2 --checkpoint run --output run/first.onnx")
    outcome = command(f"{TRAIN} {flags}")
    assert (outcome.status, "another name" in outcome.err, saved_step("run")) == (2, True, 2)


def test_a_pipe_is_no_log(command):
    os.mkfifo("pipe")
    assert "it is a folder or a device" in command(f"{TRAIN} --log pipe").err


def test_a_second_job_with_the_same_output_or_log_is_refused_and_a_killed_one_blocks_nothing(start, command):
    files = set(os.listdir())
    running = start(f"{TRAIN} --steps 1000000 --log log.jsonl")
    wait_for_a_step(running)
    for flags in ("--no-checkpoint", f"--output ./{OUTPUT}", "--output b.onnx --log log.jsonl", "--output log.jsonl"):
        outcome = command(f"{TRAIN} {flags}")
        assert (outcome.status, "another job" in outcome.err) == (2, True)
    assert json.loads(Path("log.jsonl").read_text().partition("\n")[0])["step"] == 1
    running.kill()
    running.wait()
    assert command(f"{TRAIN} --log log.jsonl").status == 0
    assert set(os.listdir()) == files | {OUTPUT, "log.jsonl"}


def test_the_next_run_removes_what_a_kill_in_the_last_save_left(command):
    files = set(os.listdir())
    code = "import os, sys, holdall.cli; os.replace = lambda *_: os.kill(os.getpid(), 9); holdall.cli.main()"
    assert subprocess.run([sys.executable, "-c", code, *TRAIN.split()], capture_output=True).returncode == -9
    assert list(Path().glob(".*.partial"))
    assert (command(TRAIN).status, set(os.listdir())) == (0, files | {OUTPUT})


@pytest.mark.parametrize("opened", [os.pipe, pty.openpty])
def test_a_run_outlives_the_reader_of_its_messages(opened):
    reader, writer = opened()
    line = f"{TRAIN} --steps 300 --eval 20%"
    with subprocess.Popen([*HOLDALL, *line.split()], stdout=writer, stderr=writer) as running:
        os.close(writer)
        assert os.read(reader, 1)
        os.close(reader)
    assert (running.returncode, os.path.exists(OUTPUT)) == (0, True)


@pytest.mark.parametrize(
    "shell", ['exec "$@" >&-', 'exec "$@" <&- >&- 2>&-', 'PYTHONIOENCODING=ascii:strict exec "$@"']
)
def test_a_closed_or_ascii_stream_gives_no_traceback(shell):
    line = "train classifier.onnx --data labelled.npz --output größer.onnx"
    done = subprocess.run(["sh", "-c", shell, "sh", *HOLDALL, *line.split()], capture_output=True)
    assert (done.returncode, b"Traceback" in done.stderr, os.path.exists("größer.onnx")) == (0, False, True)


@pytest.mark.parametrize("shell", ['exec "$@" >&-', 'PYTHONIOENCODING=ascii:strict exec "$@"'])
@pytest.mark.parametrize("line", ["run reader --input reviews.csv", "generate writer --prompt fox --max-new-tokens 9"])
def test_run_and_generate_survive_a_closed_or_ascii_output(shell, line):
    small_data.text_model("reader"), small_data.write_table("reviews.csv"), small_data.language_model("writer")
    done = subprocess.run(["sh", "-c", shell, "sh", *HOLDALL, *line.split()], capture_output=True)
    assert (done.returncode, b"Traceback" in done.stderr) == (0, False)


def limited(line, nbytes):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, nbytes))

    return subprocess.run([*HOLDALL, *line.split()], capture_output=True, text=True, preexec_fn=limit)


def test_a_limit_on_file_size_is_met_before_step_1():
    small.language_model(vocabulary=2000, width=32).save("wide.onnx")
    line, nbytes = "train wide.onnx --data tokens.npy", os.path.getsize("wide.onnx")
    for most, words in [(nbytes // 2, "cannot write 'wide-tuned.onnx'"), (nbytes + 9999, "no room for a checkpoint")]:
        done = limited(line, most)
        assert (done.returncode, "step 1" in done.stderr) == (2, False)
        assert words in done.stderr and "ulimit -f" in done.stderr
    assert limited(f"{line} --no-checkpoint", nbytes + 9999).returncode == 0


def test_a_log_that_can_grow_no_more_keeps_whole_lines_and_the_run_goes_on():
    done = limited(f"{TRAIN} --steps 300 --log log.jsonl --no-checkpoint", 10_000)
    assert (done.returncode, done.stderr.count("cannot write 'log.jsonl'")) == (0, 1)
    assert 50 < len([json.loads(line) for line in Path("log.jsonl").read_text().splitlines()]) < 300


def test_a_warm_up_of_100_percent_takes_all_steps(command):
    assert command(f"{TRAIN} --steps 5 --warmup 100% --schedule linear --log log.jsonl").status == 0
    rates = [json.loads(line)["lr"] for line in Path("log.jsonl").read_text().splitlines()]
    assert rates == pytest.approx([0, 0.01, 0.02, 0.03, 0.04])
    assert command(f"{TRAIN} --warmup 101% --output other.onnx").status == 2


def test_a_push_to_the_hub_changes_no_resumed_run_but_reaches_a_new_one(hub, command, stopped):
    os.mkdir("files")
    small.classifier().save("files/model.onnx")
    hub.push("someone/tiny", "files")
    line = TRAIN.replace("classifier.onnx", "someone/tiny")
    lines = [line, f"{line} --checkpoint run --output named.onnx"]
    assert [stopped(each).status for each in lines] == [143] * 2
    whole = command(f"{TRAIN} --output files/model.onnx").figures["losses"]
    hub.push("someone/tiny", "files")
    newest = command(f"{TRAIN.replace('classifier.onnx', 'files')} --seed 1").figures["losses"]
    assert command(f"{line} --seed 1 --output tiny-tuned.onnx").figures["losses"] == newest
    os.remove("tiny-tuned.onnx")
    assert [command(each).figures["losses"] for each in lines] == [whole[3:]] * 2
