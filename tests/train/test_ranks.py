"""`auto_parallel`: three ranks with batches, budgets and so plans of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import replica
import small_models as small
from loopback import MPIEXEC, mpiexec

import holdall as ha
from holdall.rewrite import RewriterConfig, optimize_graph

RANKS = 3


@pytest.fixture(scope="module")
def found(tmp_path_factory, pytestconfig):
    if MPIEXEC is None:
        pytest.skip("needs the mpi extra")
    folder, source = tmp_path_factory.mktemp("ranks"), Path(ha.__file__).parents[1]
    command = [*mpiexec(RANKS), sys.executable, replica.__file__, pytestconfig.cache.mkdir("spill")]
    subprocess.run(command, cwd=folder, env={**os.environ, "PYTHONPATH": str(source)}, check=True, timeout=300)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize(("name", "options"), [("free", {}), ("clipped", {"clip_norm": 0.1})])
def test_ragged_batches_give_the_losses_of_one_padded_batch(found, name, options):
    trainer, expected = replica.language_trainer(**options), []
    for step in range(3):
        rows = [row for rank in range(RANKS) for row in replica.language_batch(rank, step)["input_ids"]]
        ids = np.stack([np.pad(row, (0, len(rows[-1]) - len(row)), constant_values=-1) for row in rows])
        expected.append(trainer.step({"input_ids": np.maximum(ids, 0), "attention_mask": ids >= 0}))
    assert found[0][name][0] == pytest.approx(expected, abs=1e-5)


def test_the_bits_are_the_same_on_each_rank_whatever_its_plan(found):
    for names in (("free", "mixed"), ("clipped", "clipped and small"), ("narrow", "narrow and mixed")):
        assert all(each[name] == found[0][names[0]] for each in found for name in names)


def test_one_ranks_error_is_raised_on_all_and_changes_no_weight(found):
    assert all(each["errors"] == found[0]["errors"] for each in found)
    (label, diverged), is_unchanged, _ = found[0]["errors"]
    assert label.startswith("InputError: rank 2: label 7 is out of range")
    assert (diverged.startswith("DivergedError"), is_unchanged) == (True, True)


def test_each_rank_has_its_own_dropout_masks_which_a_checkpoint_brings_back(found):
    assert all(each["dropout"] == found[0]["dropout"] for each in found)
    first, second, again, _ = found[0]["dropout"]
    shares = np.bincount(np.rint(np.array(first + second) * RANKS).astype(int)) / 800
    assert shares == pytest.approx([1 / 8, 3 / 8, 3 / 8, 1 / 8], abs=0.06)  # Three fair coins.
    assert first != second == again


def test_a_step_written_with_a_tape_averages_its_gradient_and_its_statistics(found):
    assert [each["tape"] for each in found] == [[0, 1]] * RANKS


def test_the_rewrite_needs_no_mpi_and_groups_small_gradients():
    config = RewriterConfig()
    config.auto_parallel.enable, config.auto_parallel.num_replicas = True, 64
    assert config == RewriterConfig(auto_parallel={"enable": True, "num_replicas": 64}) != RewriterConfig()
    model = small.language_model(vocabulary=3001, width=65)
    trainer = ha.Trainer(model, "causal_lm", rewriter=config)
    for graph in (trainer.graph, optimize_graph(config, trainer.graph)):
        shapes = [node.outputs[0].type.shape for node in graph.nodes if node.op == "all_reduce"]
        assert shapes == [(), (3001, 65), (65 * 65 + 65,)]
    assert trainer.plan({"input_ids": (2, 9)}).peak_bytes > 0
    assert all(node.op != "all_reduce" for node in optimize_graph(config, model.graph).nodes)


@pytest.mark.parametrize("given", [True, {"enabled": True}, {"enable": 1}, {"num_replicas": -1}])
def test_bad_settings_are_explained(given):
    with pytest.raises(ha.InputError, match="num_replicas"):
        RewriterConfig(auto_parallel=given)
