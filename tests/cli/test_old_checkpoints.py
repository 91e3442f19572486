"""Checkpoints that the first release's `holdall train` wrote after step 3, and the losses that it went on to."""

import json
import shutil
from pathlib import Path

import pytest

KEPT = Path(__file__).parents[1] / "train/version-1/commands"
RUNS = json.loads((KEPT / "runs.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_of_the_first_release_resumes_to_its_losses(command, name):
    shutil.copytree(KEPT, ".", dirs_exist_ok=True)
    outcome = command(f"{RUNS[name]['line']} --steps 6 --checkpoint {name} --json")
    assert (outcome.status, outcome.figures.get("resumed_steps")) == (0, 3), outcome.err
    assert outcome.figures["losses"] == pytest.approx(RUNS[name]["later_losses"], rel=1e-4, abs=1e-6)
