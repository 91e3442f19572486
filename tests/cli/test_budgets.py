"""That a command's budget covers all that it holds, and that a refusal names what would help."""

import os
import re
import sys
import zipfile

import numpy as np
import pytest
from confinement import python
from loopback import ENVIRONMENT, MPIEXEC, mpiexec
from safetensors.numpy import save_file

import holdall as ha

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the prediction is that of Linux's VmHWM")


@on_linux
def test_a_huge_shuffled_batch_stays_inside_the_budget_that_a_refusal_names(process):
    rng = np.random.default_rng(0)
    np.savez("many.npz", x=rng.standard_normal((200_000, 8), np.float32), labels=rng.integers(3, size=200_000))
    line = "train classifier.onnx --data many.npz --batch-size 150000 --eval 10% --steps 2 --json"
    refused = process(f"{line} --budget 1MiB")
    assert "for a batch of 150,000 (lower --batch-size)" in refused.err
    figures = process(f"{line} --budget {refused.figures['minimum_bytes']}").figures
    assert figures["measured_process_bytes"] <= figures["process_bytes"] <= refused.figures["minimum_bytes"]


@on_linux
def test_the_best_weights_and_the_report_stay_inside_the_budget_that_a_refusal_names(process):
    layer = ha.nn.Linear(2048, 2048)
    ha.capture(lambda x: layer(x), ha.TensorType(np.float32, ("batch", 2048))).save("wide.onnx")
    np.savez("rows.npz", x=np.random.default_rng(0).standard_normal((16, 2048), np.float32), labels=np.arange(16) % 2)
    line = "train wide.onnx --data rows.npz --eval 50% --steps 1 --optimizer sgd --patience 1 --report a.html --json"
    least = process(f"{line} --budget 1MiB").figures["minimum_bytes"]
    figures = process(f"{line} --budget {least} --checkpoint run").figures
    assert figures["measured_process_bytes"] <= figures["process_bytes"] <= least


@pytest.mark.parametrize("flags", ["", " --no-spill"])
def test_an_evaluation_that_needs_more_than_a_step_is_planned_for(command, flags):
    layers = [ha.nn.Linear(64, 64) for _ in range(12)]

    def deep(x):
        for layer in layers:
            x = ha.tanh(layer(x))
        return x

    ha.capture(deep, ha.TensorType(np.float32, ("batch", 64))).save("deep.onnx")
    np.savez("rows.npz", x=np.random.default_rng(0).standard_normal((40, 64), np.float32), labels=np.arange(40))
    line = f"train deep.onnx --data rows.npz --lora 16 --clip-norm 1 --eval 10% --steps 2 --json{flags}"
    tight, free = (command(f"{line} --budget {each} --output {each}.onnx") for each in ("min", "auto"))
    assert tight.status == 0, tight.err
    assert tight.figures["evaluations"] == free.figures["evaluations"]


@pytest.mark.parametrize(
    ("flags", "named", "unnamed"),
    [
        ("--threads 192", "for 192 threads (lower --threads)", "--batch-size"),
        ("--threads 1 --steps 1000000", "for the losses of 1,000,000 steps (lower --steps", "--threads"),
    ],
)
def test_a_refusal_names_what_would_help(process, flags, named, unnamed):
    refused = process(f"train classifier.onnx --data labelled.npz --budget 1MiB {flags}")
    assert (refused.status, named in refused.err, unnamed in refused.err) == (3, True, False)
    assert "smallest" not in refused.err


@pytest.mark.parametrize(("suffix", "count"), [("npz", 100_000), ("npz", 10_001), ("safetensors", 100_000)])
def test_a_file_of_too_many_arrays_is_refused_before_any_is_opened(command, suffix, count):
    if suffix == "npz":
        with zipfile.ZipFile("many.npz", "w") as archive:
            for index in range(count):
                archive.writestr(zipfile.ZipInfo(f"arr_{index}.npy"), b"")  # Opening one would call it damaged.
    else:
        save_file(dict.fromkeys(map(str, range(count)), np.ones(1, np.float32)), "many.safetensors")
    refused = command(f"train classifier.onnx --data many.{suffix}")
    assert (refused.status, "at most 10,000 arrays" in refused.err, len(refused.err) < 300) == (2, True, True)


@pytest.mark.skipif(MPIEXEC is None, reason="needs the mpi extra")
class TestLaunchersThatGiveNoSize:
    LINE = "train classifier.onnx --data labelled.npz --steps 2"

    @pytest.fixture(autouse=True)
    def local_transport(self, monkeypatch):
        for name, value in ENVIRONMENT.items():
            monkeypatch.setenv(name, value)

    def test_the_ranks_make_one_job(self):
        launcher = [MPIEXEC, "-pmi-port", *mpiexec(2)[1:]]
        assert len(re.findall("^saved ", python(launcher, "-m", "holdall", *self.LINE.split()), re.M)) == 1

    @pytest.mark.parametrize("rank", ["0", "2"])
    def test_a_rank_that_cannot_reach_the_others_never_trains_alone(self, process, monkeypatch, rank):
        monkeypatch.setenv("PMIX_RANK", rank)
        refused = process(self.LINE)
        assert (refused.status != 0, os.path.exists("classifier-tuned.onnx")) == (True, False)
        assert ("unset PMIX_RANK" in refused.err) == (rank == "0")

    def test_a_job_that_is_known_to_have_one_rank_needs_no_mpi(self, process, monkeypatch):
        monkeypatch.setenv("PMIX_RANK", "0")
        monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
        assert process(self.LINE).status == 0


def test_a_refusal_lists_only_a_few_of_many_arrays(command):
    np.savez("many.npz", *np.ones((300, 8), np.float32))
    refused = command("train classifier.onnx --data many.npz")
    assert (refused.status, "'arr_7', ...," in refused.err, len(refused.err) < 300) == (2, True, True)


SPIKE_WHILE_READING = """
import holdall as ha, numpy as np
def rows():
    np.ones(200 << 20, np.uint8)
    yield {"x": np.zeros(8, np.float32), "labels": 0}
try:
    ha.finetune("classifier.onnx", rows(), process_budget="150MiB")
except ha.BudgetError as error:
    print(error)
"""


@on_linux
def test_a_refusal_does_not_blame_the_batch_for_what_came_before_the_steps(command):
    message = python([], "-c", SPIKE_WHILE_READING)
    assert "reading the data" in message
    assert "--batch-size" not in message
