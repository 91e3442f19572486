"""`--dtype bfloat16` from the command line and in jobs, on a model that comes in bfloat16."""

from pathlib import Path

import numpy as np
import pytest
import small_data
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from small_families import assert_close, saved, tensors, tokens

import holdall as ha

TRAIN = "train llama --data prose.txt --max-length 16 --batch-size 2 --optimizer adamw8bit --dtype bfloat16"
FEED = {"input_ids": tokens(2, 7)}


@pytest.fixture(autouse=True)
def _model(workplace):
    saved(Path("llama"), "llama", None, dtype=torch.bfloat16, vocab_size=256)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: index for index, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.save("llama/tokenizer.json")
    Path("prose.txt").write_text(small_data.PROSE * 2)


def test_a_resumed_training_writes_the_same_bfloat16_folder(command):
    assert "weights in bfloat16" in command(f"{TRAIN} --steps 4 --output whole").err
    assert command(f"{TRAIN} --steps 2 --checkpoint run --output half --budget min").status == 0
    refused = command(f"{TRAIN.replace('bfloat16', 'float32')} --steps 4 --checkpoint run --output other")
    assert "made with dtype bfloat16, not float32" in refused.err
    assert command(f"{TRAIN} --steps 4 --checkpoint run --output resumed --json").figures["resumed_steps"] == 2
    before, whole, resumed = (load_file(f"{name}/model.safetensors") for name in ("llama", "whole", "resumed"))
    assert all(x.dtype == torch.bfloat16 and x.equal(resumed[name]) for name, x in whole.items())
    assert not all(x.equal(before[name]) for name, x in whole.items())


@pytest.mark.parametrize("lora", [None, 2])
def test_the_tuned_model_is_evaluated_called_and_saved(lora):
    settings = {"max_length": 16, "batch_size": 2}
    done = ha.finetune(
        "llama", "prose.txt", eval="prose.txt", dtype="bfloat16", lora=lora, lr=0.01, steps=3, **settings
    )
    loss = ha.evaluate(done.model, "prose.txt", budget="min", **settings)["loss"]
    assert loss == pytest.approx(done.evaluations[-1]["loss"], rel=1e-6) and loss < done.evaluations[0]["loss"]
    done.model.save("tuned")
    done.model.save("tuned.hold")
    expected = transformers.AutoModelForCausalLM.from_pretrained("tuned", dtype=torch.float32)(**tensors(FEED)).logits
    assert_close(np.asarray(done.model(FEED)["logits"]), expected)
    assert_close(ha.compile(ha.load("tuned.hold"))(FEED)["logits"], expected)
