"""The GGUF files that `train` and `convert` write."""

import os
from pathlib import Path

import pytest
import small_data
import torch
import transformers
from small_families import saved
from small_gguf import stored, values
from small_tokenizers import TEXTS, TOKENS, of_bytes

DATA = "--data prose.txt --max-length 16"
TRAIN = f"{DATA} --batch-size 2 --steps 2 --lr 0.02"


@pytest.fixture(autouse=True)
def _models(workplace):
    saved("llama", "llama", dtype=torch.bfloat16, vocab_size=TOKENS, intermediate_size=64)
    of_bytes().save_pretrained("llama")
    Path("prose.txt").write_text(small_data.PROSE * 2)


def test_lora_writes_an_adapter_unless_it_is_merged(command):
    assert command("convert llama base.gguf").status == 0
    assert "saved base-tuned.gguf;" in command(f"train base.gguf {TRAIN} --lora 2").out
    assert values("base-tuned.gguf")["general.type"] == "adapter"
    assert command(f"train base.gguf {TRAIN} --lora 2 --merge --output merged.gguf").status == 0
    assert command("convert base.gguf again.gguf --adapter base-tuned.gguf").status == 0
    assert Path("again.gguf").read_bytes() == Path("merged.gguf").read_bytes()
    names = ("base.gguf --adapter base-tuned.gguf", "llama --adapter base-tuned.gguf", "merged.gguf", "llama")
    losses = [command(f"eval {name} {DATA} --json").figures["loss"] for name in names]
    assert losses[1:3] == pytest.approx([losses[0]] * 2, rel=2e-3) and losses[0] < losses[3] - 0.05
    assert "through adapters of rank 2" in command(f"train {names[0]} {TRAIN} --output further").err
    assert command(f"eval further {DATA} --json").figures["loss"] < losses[0]
    assert "give this file with --adapter" in command(f"eval base-tuned.gguf {DATA}").err


def test_a_quantised_file_trains_and_becomes_a_folder_with_its_tokenizer(command):
    assert command("convert llama base.gguf --quantize q4_0").status == 0
    assert command(f"train base.gguf {TRAIN} --lora 2 --output adapter").status == 0
    assert command("convert adapter merged.gguf").status == command("convert adapter merged").status == 0
    losses = [command(f"eval {name} {DATA} --json").figures["loss"] for name in ("adapter", "merged", "merged.gguf")]
    assert losses[1:] == pytest.approx([losses[0]] * 2, rel=5e-3)
    own = {key: each for key, each in values("base.gguf").items() if key != "general.file_type"}
    assert own.items() <= values("merged.gguf").items()
    theirs, original = map(transformers.AutoTokenizer.from_pretrained, ("merged", "llama"))
    assert (theirs(TEXTS).input_ids, theirs.chat_template) == (original(TEXTS).input_ids, original.chat_template)


def test_a_training_is_quantised_as_it_is_saved(command):
    assert "saved llama-tuned.gguf;" in command(f"train llama {TRAIN} --quantize q4_0").out
    assert stored("llama-tuned.gguf")["blk.0.ffn_down.weight"][0] == "Q4_0"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"train llama {TRAIN} --lora 2 --quantize q4_0 --output a.gguf", "add --merge"),
        (f"train llama {TRAIN} --quantize q4_0 --output folder", "--quantize is for GGUF"),
        (f"train llama {TRAIN} --quantize q2_k --output a.gguf", "choose from f16, bf16, q8_0, q4_0, q4_k_m"),
        ("train words.onnx --data tokens.npy --output a.gguf", "that came as safetensors or GGUF"),
        ("convert llama a.gguf --task text-classification", "models that generate text"),
        ("convert llama a.onnx --quantize q8_0", "--quantize is for GGUF"),
        ("convert llama a.gguf --budget 8MiB", "is too little"),
    ],
)
def test_what_cannot_be_written_is_refused_before_any_step(command, monkeypatch, line, message):
    monkeypatch.setattr("holdall.jobs.training_loop.TrainingLoop.run", lambda *_: pytest.fail("it trained"))
    before, outcome = sorted(os.listdir()), command(line)
    assert outcome.status and message in outcome.err
    assert sorted(os.listdir()) == before


def test_converting_and_training_keep_to_the_budgets_that_they_name(process):
    saved("llama", "llama", vocab_size=100_000, hidden_size=64)  # Its embedding is larger than the room for chunks.
    budget = int(process("convert llama a.gguf --budget 1MiB").err.rpartition("--budget ")[2].partition("MiB")[0])
    outcome = process(f"convert llama a.gguf --quantize q4_0 --budget {budget}MiB --json")
    assert outcome.figures["measured_process_bytes"] <= budget << 20
    figures = process(
        "train llama --data tokens.npy --lora 2 --steps 1 --merge --output a.gguf --budget min --json"
    ).figures
    assert figures["measured_process_bytes"] <= figures["process_bytes"]
