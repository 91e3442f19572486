"""Checkpoints and ranks for a model that comes as a Transformers folder."""

import json
import shutil
from pathlib import Path

import pytest
import small_data
import torch
from loopback import MPIEXEC
from small_families import change_config, saved

from holdall.train import checkpoints

LINE = "train llama --data chats.jsonl --batch-size 4 --lr 0.01 --json"
RECIPES = ["--lora 2", "--lora 32 --optimizer adamw8bit", "", "--optimizer adamw8bit"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("llama"), small_data.byte_tokenizer()
    sizes = {"vocab_size": 320, "intermediate_size": 128, "num_hidden_layers": 1, "max_position_embeddings": 256}
    saved(folder, "llama", dtype=torch.bfloat16, **sizes)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": small_data.END, "chat_template": small_data.TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(autouse=True)
def files(llama, workplace):
    Path("llama").symlink_to(llama)
    rows = [{"prompt": "Fox?", "completion": small_data.PROSE[: 5 + 9 * number]} for number in range(10)]
    small_data.write_lines("chats.jsonl", rows)


def trained(run, flags, name, steps, **options):
    """The losses of a run, and the bytes of all that it has changed."""
    outcome = run(f"{LINE} --steps {steps} --checkpoint {name} --output {name}.safetensors {flags}".strip(), **options)
    assert outcome.status == 0, outcome.err
    state = {key: weight.array().tobytes() for key, weight in checkpoints.read(name).weights.items()}
    return outcome.figures["losses"], state


@pytest.mark.parametrize("flags", RECIPES)
def test_a_resumed_run_has_the_bits_of_one_that_never_stopped(command, flags):
    losses, state = trained(command, flags, "whole", 5)
    first, _ = trained(command, f"--threads 1 {flags}", "parts", 2)
    rest, resumed = trained(command, f"--budget min --threads 3 {flags}", "parts", 5)
    assert (first + rest, resumed) == (losses, state)
    assert losses[-1] < losses[0]
    assert any("codes" in name for name in state) == ("adamw8bit" in flags)


def test_a_checkpoint_of_another_optimizer_is_refused(command):
    trained(command, "--optimizer adamw8bit", "run", 1)
    refused = command(f"{LINE} --steps 2 --checkpoint run --output a.safetensors")
    assert (refused.status, "made with optimizer AdamW8bit, not AdamW" in refused.err) == (2, True)


@pytest.mark.skipif(MPIEXEC is None, reason="needs the mpi extra")
@pytest.mark.parametrize("flags", RECIPES)
def test_two_ranks_train_as_one_process_does_and_resume_to_the_bit(command, process, flags):
    alone, _ = trained(command, flags, "alone", 4)
    losses, state = trained(process, flags, "whole", 4, ranks=2)
    assert losses == pytest.approx(alone, rel=1e-3)
    if flags == RECIPES[-1]:  # It has every kind of state.
        first, _ = trained(process, flags, "parts", 2, ranks=2)
        rest, resumed = trained(process, flags, "parts", 4, ranks=2)
        assert (first + rest, resumed) == (losses, state)


@pytest.mark.parametrize(
    ("repeats", "flags", "size"), [(1, "", 8), (25, "", 3), (90, "", 1), (25, " --max-length 16", 8)]
)
def test_by_default_long_chats_come_in_smaller_batches(command, llama, repeats, flags, size):
    shutil.copytree(llama, "long")
    change_config(Path("long"), max_position_embeddings=8192)
    texts = [small_data.PROSE * repeats, *"abcdefghi"]
    small_data.write_lines("chats.jsonl", [{"messages": [{"role": "user", "content": text}]} for text in texts])
    outcome = command(f"train long --data chats.jsonl --lora 1 --steps 1 --train-on all --no-shuffle{flags}")
    assert (outcome.status, f"batch size {size}," in outcome.err, "are cut" in outcome.err) == (0, True, bool(flags))
