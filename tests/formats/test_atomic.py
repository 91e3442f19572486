import errno
import os

import pytest

from holdall import HoldallError, InputError
from holdall.io.atomic import DIRTY_BYTES, atomic_write, require_room


def test_the_file_appears_only_when_whole_and_keeps_its_permissions(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"old")
    path.chmod(0o600)
    with atomic_write(path) as file:
        file.write(b"new")
        assert path.read_bytes() == b"old"
    assert (path.read_bytes(), path.stat().st_mode & 0o777, os.listdir(tmp_path)) == (b"new", 0o600, ["out"])


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left on device"), HoldallError)],
)
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, failure, raised):
    path = tmp_path / "out"
    path.write_bytes(b"old")
    with pytest.raises(raised), atomic_write(path) as file:
        file.write(b"new")
        raise failure
    assert (path.read_bytes(), os.listdir(tmp_path)) == (b"old", ["out"])


def test_a_long_write_syncs_as_it_goes(tmp_path, monkeypatch):
    sizes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: sizes.append(os.fstat(descriptor).st_size))
    with atomic_write(tmp_path / "out") as file:
        file.write(bytes(2 * DIRTY_BYTES + 1))
    assert sizes[:3] == [DIRTY_BYTES, 2 * DIRTY_BYTES, 2 * DIRTY_BYTES + 1]


def test_places_that_cannot_take_the_file_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, nbytes, problem in [
        (tmp_path, 1, "folder"),
        (tmp_path / "pipe", 1, "device"),
        (tmp_path / "absent" / "out", 1, "No such"),
        (tmp_path / "out", 2**70, "free"),
    ]:
        with pytest.raises(InputError, match=problem):
            require_room(path, nbytes)
    require_room(tmp_path / "out", 1)
    assert os.listdir(tmp_path) == ["pipe"]


def test_a_write_removes_abandoned_copies_and_not_those_in_progress(tmp_path):
    path, others = tmp_path / "out", [".out.notes.partial", ".other.0123456789ab.partial"]
    for name in (".out.0123456789ab.partial", *others):
        (tmp_path / name).touch()
    with atomic_write(path) as slow:
        slow.write(b"slow")
        with atomic_write(path) as quick:
            quick.write(b"quick")
    assert (path.read_bytes(), set(os.listdir(tmp_path))) == (b"slow", {"out", *others})
