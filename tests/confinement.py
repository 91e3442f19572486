"""Real limits for a child process: a memory cgroup, an overlay file system and `ulimit`. A test skips without them."""

import contextlib
import os
import shlex
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

import holdall
from holdall.system import cgroups


@contextlib.contextmanager
def memory_group(limit_bytes, parent=None):
    """A new version 1 group, below this process's own."""
    own = [each for each in cgroups.folders("memory", cgroups.ROOT) if (each / "memory.limit_in_bytes").exists()]
    parent = parent or (own[-1] if own else None)
    if parent is None or not os.access(parent, os.W_OK):
        pytest.skip("needs to make a memory cgroup of version 1")
    group = parent / f"holdall-test-{uuid.uuid4().hex}"
    group.mkdir()
    try:
        if limit_bytes:
            (group / "memory.limit_in_bytes").write_text(str(limit_bytes))
        yield group
    finally:
        group.rmdir()


def joining(group):
    return f"echo $$ > {shlex.quote(str(group / 'cgroup.procs'))}"


def mounting(*commands):
    """What goes before a command so that it alone sees these mounts."""
    prefix = ["unshare", "-m", "sh", "-ec", "; ".join([*commands, 'exec "$@"']), "sh"]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs to mount in a namespace of its own")
    return prefix


def overlay(folder):
    """A command that mounts an overlay, as Docker's root is, and the folder that then shows it."""
    lower, upper, work, merged = (folder / name for name in ("lower", "upper", "work", "merged"))
    for each in (lower, upper, work, merged):
        each.mkdir()
    options = f"lowerdir={lower},upperdir={upper},workdir={work}"
    return shlex.join(["mount", "-t", "overlay", "overlay", "-o", options, str(merged)]), merged


def after(*commands):
    """What goes before a command so that these have run in its process."""
    return ["sh", "-ec", "; ".join([*commands, 'exec "$@"']), "sh"]


def python(prefix, *arguments):
    """What a Python that succeeds has printed."""
    paths = [str(Path(holdall.__file__).parents[1]), str(Path(__file__).parent)]
    done = subprocess.run(
        [*prefix, sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
