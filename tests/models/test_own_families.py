"""Real weights, straight from the hub, against Transformers in float32."""

from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from small_families import assert_close, change_config, tensors

import holdall as ha

pytestmark = pytest.mark.models

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "ForCausalLM",
    "openai-community/gpt2": "ForCausalLM",
    "sentence-transformers/all-MiniLM-L6-v2": "",
    "FacebookAI/roberta-base": "ForMaskedLM",
}
TEXT = "The kettle on the stove began to whistle, and nobody in the house got up to see to it."


def without_dropout(name, folder):
    """The same files under a configuration with no dropout, whose masks would differ from PyTorch's."""
    source = ha.load(name).metadata.paths[0].parent
    folder.mkdir()
    (folder / "model.safetensors").symlink_to(source / "model.safetensors")
    (folder / "config.json").write_text((source / "config.json").read_text())
    keys = ha.load(folder).metadata.settings("config.json")
    change_config(folder, **{key: 0 for key in keys if key.endswith(("pdrop", "dropout_prob"))})
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_outputs_losses_and_bits(name, tmp_path, spill_dir):
    folder, head = without_dropout(name, tmp_path / "model"), MODELS[name]
    reference = getattr(transformers, f"AutoModel{head}").from_pretrained(folder, dtype=torch.float32)
    model, encoded = ha.load(folder), transformers.AutoTokenizer.from_pretrained(name)([TEXT], return_tensors="np")
    feed = {key: encoded[key] for key in model.inputs}
    for key, output in ha.compile(model)(feed).items():
        assert_close(output, expected := reference(**tensors(feed))[key])
        print(key, np.abs(output - expected.detach().numpy()).max() / np.abs(output).max())

    is_decoder, results = head == "ForCausalLM", []
    batch = {**feed, "labels": feed["input_ids"] if is_decoder else np.array([1])}
    settings = {"loss": "causal_lm"} if is_decoder else {"loss": "cross_entropy", "classes": 2}
    for budget in (None, "48MiB"):
        trainer = ha.Trainer(model, optimizer=ha.optim.AdamW(lr=1e-5), budget=budget, spill_dir=spill_dir, **settings)
        with closing(trainer):
            if not (is_decoder or budget):
                reference = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
                reference.load_state_dict({key: torch.tensor(each) for key, each in trainer.model.weights.items()})
            results.append([trainer.step(batch) for _ in range(3)])
    optimizer, losses = torch.optim.AdamW(reference.parameters(), lr=1e-5), []
    for _ in range(3):
        (loss := reference(**tensors(batch)).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print("losses", np.abs(np.subtract(results[0], losses)).max())
    assert results[0] == results[1] == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize("name", [name for name, head in MODELS.items() if head == "ForCausalLM"])
def test_greedy_tokens(name):
    prompt = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = reference.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    for budget in (None, "48MiB"):
        with ha.TextGenerator(name, budget=budget) as writer:
            assert writer.generate(TEXT, max_new_tokens=20).tokens == expected.tolist()
