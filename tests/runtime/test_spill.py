"""The spill file, and what happens when the disk lets a run down."""

import os
import resource
import signal
import stat
from pathlib import Path

import numpy as np
import pytest
from random_programs import program_of

import holdall as ha
from holdall.base.units import MIB
from holdall.runtime.spill import MEMORY_FILE_SYSTEMS, file_system


def deep(network):
    x = network.input("x", network.rng.standard_normal((8, 256), np.float32), 1)
    for _ in range(8):
        x = ha.tanh(x @ network.weight(256, 256))
    return ha.mean(x * x)


@pytest.fixture
def program(tmp_path):
    return program_of(deep, tmp_path, ha.optim.AdamW())


@pytest.fixture
def spilling(program, spill_dir):
    return program.session(budget=2 * MIB, threads=1, spill_dir=spill_dir / "spill")


def test_the_file_is_private_nameless_and_reserved(program, spilling):
    spilling.reserve(program.shapes)
    status = os.fstat(spilling.weights.temporaries()[0])
    assert (status.st_nlink, stat.S_IMODE(status.st_mode)) == (0, 0o600)
    assert status.st_blocks * 512 >= status.st_size == spilling.plan(program.shapes).spill_bytes > 4 * MIB
    assert list(spilling.spill_folder.iterdir()) == []


def test_closing_frees_the_file(program, spilling):
    spilling.run(program.feed)
    descriptor = spilling.weights.temporaries()[0]
    spilling.close()
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="the system does not count bytes")
def test_the_planned_traffic_is_what_happens(program, spilling):
    def counts():
        return np.array([int(line.split()[1]) for line in Path("/proc/self/io").read_text().splitlines()[:2]])

    spilling.run(program.feed)
    before, plan = counts(), spilling.plan(program.shapes)
    spilling.run(program.feed)
    assert counts() - before == pytest.approx([plan.read_bytes, plan.written_bytes], abs=1000)


def test_a_full_disk_is_met_before_any_work(program, spilling):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, limits[1]))
    try:
        with pytest.raises(ha.SpillError, match=r"cannot reserve .* MiB in .* free"):
            spilling.run(program.feed)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert program.bits(spilling) == program.bits(program.session())


def test_an_io_error_is_reported_and_torn_weights_are_not_handed_out(program, spilling, tmp_path):
    spilling.run(program.feed)
    descriptor = spilling.weights.temporaries()[0]
    read_only = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    os.dup2(read_only, descriptor)
    os.close(read_only)
    with pytest.raises(ha.SpillError, match="failed: Bad file descriptor"):
        spilling.run(program.feed)
    with pytest.raises(ha.HoldallError, match="cut off"):
        spilling.weights["w0"].array()


@pytest.mark.parametrize("budget", ["min", None])
def test_a_model_file_that_shrinks_is_named(tmp_path, budget):
    program = program_of(deep, tmp_path)
    session = program.session(budget=budget, threads=1, spill=False)
    session.run(program.feed)
    os.truncate(tmp_path / "weights-0", 1000)
    with pytest.raises(ha.ModelError, match=r"weights-0.*cut short"):
        session.run(program.feed)


@pytest.mark.skipif(file_system(Path("/dev/shm")) not in MEMORY_FILE_SYSTEMS, reason="there is no tmpfs")
def test_a_folder_in_memory_is_refused(program):
    with pytest.raises(ha.SpillError, match="memory and not a disk"):
        program.session(budget=2 * MIB, threads=1, spill_dir="/dev/shm/holdall-test").run(program.feed)
    assert not Path("/dev/shm/holdall-test").exists()


def test_a_folder_that_is_a_file_is_refused(program, spill_dir):
    (spill_dir / "file").touch()
    with pytest.raises(ha.SpillError, match="cannot make a spill file"):
        program.session(budget=2 * MIB, threads=1, spill_dir=spill_dir / "file").run(program.feed)


def test_the_innermost_mount_counts(tmp_path):
    (tmp_path / "mounts").write_text("a / ext4 rw 0 0\nb /my\\040disk tmpfs rw 0 0\nc /my\\040disk/real xfs rw 0 0\n")
    found = [file_system(Path(each), tmp_path / "mounts") for each in ("/my disk/x", "/my disk/real/x", "/my disks")]
    assert found == ["tmpfs", "xfs", "ext4"]


@pytest.mark.parametrize("direct", ["0", "1"])
def test_weights_move_between_plans_and_little_stays_dirty(program, spill_dir, monkeypatch, direct):
    monkeypatch.setenv("HOLDALL_DIRECT_IO", direct)
    monkeypatch.setattr("holdall.runtime.spill.SMALLEST_DIRTY_LIMIT", MIB)
    monkeypatch.setattr("holdall.runtime.spill.auto_budget", lambda: 0)
    moving, steady = program.session(threads=1, spill_dir=spill_dir), program.session()
    for budget in (5 * MIB, None, "min", 7 * MIB):
        moving.budget = budget
        assert program.bits(moving, steps=1) == program.bits(steady, steps=1)
