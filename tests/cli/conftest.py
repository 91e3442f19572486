import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import small_models as small
from loopback import mpiexec

import holdall
from holdall.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def figures(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """A folder with two models and data for each, which is also the user's cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(holdall.__file__).parents[1]), prepend=os.pathsep)
    small.classifier().save("classifier.onnx")
    small.language_model().save("words.onnx")
    np.savez("labelled.npz", **small.labelled(10))
    np.save("tokens.npy", small.tokens(4, 6))


@pytest.fixture(autouse=True)
def quick_collections(quick_collections):
    """Every test here has it."""


@pytest.fixture
def command(capsys):
    """Runs a command line in this process."""
    return lambda line: Outcome(main(line.split(" ")), *capsys.readouterr())


@pytest.fixture
def start():
    """Starts a command line in a process of its own, which ends with the test."""
    started = []

    def start(line, ranks=1):
        argv = [*mpiexec(ranks), sys.executable, "-m", "holdall", *line.split()]
        started.append(subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def process(start):
    def process(line, ranks=1):
        running = start(line, ranks)
        out, err = running.communicate()
        return Outcome(running.returncode, out, err)

    return process
