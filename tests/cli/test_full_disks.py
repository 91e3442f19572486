"""`holdall train` on a small tmpfs, which is a disk that can fill and also memory that a container counts."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import small_models as small

from holdall.system import cgroups

MIB = 1 << 20
TRAIN = "train wide.onnx --data tokens.npy --threads 1 --json"


class Mount:
    """A tmpfs on the folder `small`, which only the commands that are started here see."""

    def __init__(self, nbytes):
        os.mkdir("small")
        script = f"mount -t tmpfs -o size={nbytes} none small && echo mounted && read line"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.holder = subprocess.Popen(["unshare", "-m", "sh", "-c", script], **pipes)
        self.path, self.started = Path(f"/proc/{self.holder.pid}/cwd/small"), [self.holder]

    def start(self, line, group=None):
        argv = ["nsenter", "-t", str(self.holder.pid), "-m", "-w", sys.executable, "-m", "holdall", *line.split()]
        joining = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', group] if group else []
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.started.append(subprocess.Popen([*joining, *argv], text=True, **pipes))
        return self.started[-1]

    def run(self, line, group=None):
        out, err = (running := self.start(line, group)).communicate()
        return running.returncode, json.loads(out or "{}"), err

    def run_while_filling(self, line):
        running = self.start(line)
        assert any(each.startswith("step ") for each in running.stderr)
        running.send_signal(signal.SIGSTOP)
        with suppress(OSError), open(self.path / "filler", "wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        running.send_signal(signal.SIGCONT)
        err = running.stderr.read()
        return running.wait(), err


@pytest.fixture
def group():
    """A control group of 256 MiB, under this process's own."""
    own = [each for each in cgroups.folders("memory", cgroups.ROOT) if (each / "memory.limit_in_bytes").exists()]
    if not own or not os.access(own[-1], os.W_OK):
        pytest.skip("needs a cgroup v1 memory group that it may add to")
    (path := own[-1] / f"holdall-test-{os.getpid()}").mkdir()
    (path / "memory.limit_in_bytes").write_text(str(256 * MIB))
    yield path
    path.rmdir()


@pytest.fixture
def mount():
    made = []

    def mount(nbytes):
        if not (shutil.which("unshare") and shutil.which("nsenter")):
            pytest.skip("needs util-linux")
        made.append(Mount(nbytes))
        if not made[-1].holder.stdout.readline():
            pytest.skip("needs the right to mount")
        return made[-1]

    yield mount
    for process in (process for each in made for process in each.started):
        process.kill()
        process.communicate()


def wide_model(vocabulary=2000, width=32):
    """Returns the bytes of its weights. The file holds the tied table once for each use."""
    small.language_model(vocabulary=vocabulary, width=width).save("wide.onnx")
    return 4 * vocabulary * width


def test_no_room_for_the_checkpoints_and_the_output_together_is_said_before_step_1(mount):
    disk, line = mount(wide_model() * 13 // 2), f"{TRAIN} --output small/out.onnx"
    status, figures, err = disk.run(line)
    assert (status, "step 1" in err, os.listdir(disk.path)) == (2, False, [])
    assert "no room for a checkpoint" in figures["error"] and "--no-checkpoint" in figures["error"]
    assert disk.run(f"{line} --no-checkpoint")[0] == 0


@pytest.mark.parametrize("flags", ["", "--checkpoint run"])
def test_a_disk_that_fills_under_the_output_leaves_the_finished_training(mount, flags):
    disk, line = mount(wide_model() * 9), f"{TRAIN} --steps 400 --output small/out.onnx {flags}"
    status, err = disk.run_while_filling(line)
    assert (status, "keeps the work up to step 400" in err) == (1, True), err
    os.remove(disk.path / "filler")
    status, figures, _ = disk.run(line)
    assert (status, figures["resumed_steps"], os.listdir(disk.path)) == (0, 400, ["out.onnx"])


@pytest.mark.parametrize(
    "flags",
    ["--log small/log.jsonl", "--checkpoint small/run --checkpoint-every 50", "--no-checkpoint --output small/o"],
)
def test_a_disk_that_fills_does_not_end_a_run_that_can_save_its_model(mount, flags):
    status, err = mount(wide_model() * 9).run_while_filling(f"{TRAIN} --steps 400 {flags}")
    assert status == 0, err


@pytest.mark.parametrize(
    ("mebibytes", "flags", "expected"),
    [
        (40, "--checkpoint small/run --checkpoint-every 1", 3),
        (40, "--output small/out.onnx", 3),
        (25, "--checkpoint small/run --checkpoint-every 1 --budget 200MiB", 3),
        (20, "--output small/out.onnx --checkpoint-every 1", 0),
        (40, "--output small/out.onnx --no-checkpoint", 0),
    ],
)
def test_files_on_tmpfs_are_counted_in_a_container(group, mount, spill_dir, mebibytes, flags, expected):
    wide_model(mebibytes * 1024, 256)
    status, _, err = mount(1024 * MIB).run(f"{TRAIN} --steps 3 --spill-dir {spill_dir} {flags}", group)
    assert (status, "on tmpfs" in err, "step 1" in err) == (expected, True, not expected), err
