"""Greedy generation against Transformers, with a cache and without."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
import zoo

from holdall.base.units import MIB

pytestmark = pytest.mark.models

PROMPT, NEW_TOKENS = "Why is the sky blue?", 20


@pytest.mark.parametrize(("name", "is_chat"), [("distilgpt2", False), ("smollm2", True)])
def test_greedy_tokens_are_those_of_transformers(name, is_chat):
    repository = zoo.SOURCES[name].repository
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(repository), [{"role": "user", "content": PROMPT}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True) if is_chat else tokenizer(PROMPT)
    prompt = prompt["input_ids"]
    settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "use_cache": True}
    expected = zoo.pytorch_model(name).generate(torch.tensor([prompt]), **settings)[0, len(prompt) :].tolist()

    cached, plain = [zoo.converted_path(name)], [zoo.model_path(name), "--tokenizer", repository]
    for model, budget in ((cached, 1000 * MIB), (cached, 200 * MIB), (plain, 300 * MIB)):
        flags = [
            "--prompt",
            PROMPT,
            "--max-new-tokens",
            NEW_TOKENS,
            "--budget",
            budget,
            "--json",
            *["--chat"] * is_chat,
        ]
        argv = [sys.executable, "-m", "holdall", "generate", *map(str, model + flags)]
        figures = json.loads(subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout)
        print(f"{model[0]}: {figures['measured_process_bytes'] / MIB:.0f} MiB of {budget // MIB}")
        assert (figures["prompt_tokens"], figures["tokens"]) == (prompt, expected)
        assert figures["text"] == tokenizer.decode(expected, skip_special_tokens=True)
        assert figures["measured_process_bytes"] <= budget
