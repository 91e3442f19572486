"""Checkpoints that the first release's `holdall train` wrote after step 3, and the losses that it went on to."""

import json
import shutil
from pathlib import Path

import pytest
from small_data import PROSE, write_lines

KEPT = Path(__file__).parents[1] / "train/version-1/commands"
RUNS = json.loads((KEPT / "runs.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_of_the_first_release_resumes_to_its_losses(command, name):
    shutil.copytree(KEPT, ".", dirs_exist_ok=True)
    outcome = command(f"{RUNS[name]['line']} --steps 6 --checkpoint {name} --json")
    assert (outcome.status, outcome.figures.get("resumed_steps")) == (0, 3), outcome.err
    assert outcome.figures["losses"] == pytest.approx(RUNS[name]["later_losses"], rel=1e-4, abs=1e-6)


def test_chats_that_the_first_release_cut_at_512_stay_cut_in_its_job_alone(command):
    shutil.copytree(KEPT, ".", dirs_exist_ok=True)
    settings = Path("writer/tokenizer_config.json")
    settings.write_text(settings.read_text().replace('"model_max_length": 64', '"model_max_length": 2048'))
    write_lines("long.jsonl", [{"messages": [{"role": "user", "content": PROSE * count}]} for count in (1, 12, 3, 9)])
    line = "train writer --data long.jsonl --optimizer sgd --lora 1 --batch-size 2 --lr 0.5 --output a.onnx --json"
    line += " --train-on all"
    for folder, is_cut in (("new", False), ("long-chats", True)):
        runs = [command(f"{line} --steps {steps} --checkpoint {folder}") for steps in (4, 6)]
        assert [("are cut" in run.err, run.status) for run in runs] == [(is_cut, 0)] * 2
    losses = [loss for run in runs for loss in run.figures["losses"]]
    assert losses == pytest.approx([5.654596328735352, 5.655451774597168, 5.65526819229126], rel=1e-6)
