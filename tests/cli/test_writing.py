"""Sampling against Transformers, stop texts, files of prompts, the queue of texts, and `holdall chat`."""

import io
import json
import os
import pty
import select
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import small_families
import torch
import transformers
from small_data import write_lines, write_table
from small_families import byte_tokenizer

import holdall as ha
from holdall.generate.sampling import Sampler, Sampling
from holdall.jobs.language_model import ContextFullError, LanguageModel
from holdall.jobs.settings import Resources
from holdall.jobs.text_queue import QueueFullError, TextQueue

TURN = "<|turn|>"
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}{% endfor %}<|turn|>assistant:"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A Llama that writes any bytes and never ends, as a folder and as ONNX, and as Transformers has it."""
    folder, tokenizer = tmp_path_factory.mktemp("writing"), byte_tokenizer()
    settings = {"vocab_size": 257, "eos_token_id": None, "max_position_embeddings": 100_000}
    module = small_families.saved(folder / "llama", "llama", **settings, tie_word_embeddings=False)
    tokenizer.add_special_tokens({"additional_special_tokens": [TURN]})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "llama")
    ha.load(folder / "llama").save(folder / "llama.onnx")
    return folder, module


@pytest.fixture(autouse=True)
def llama(workplace, made):
    shutil.copytree(made[0], ".", dirs_exist_ok=True)


def declare(**settings):
    Path("llama/generation_config.json").write_text(json.dumps(settings))


def test_the_probabilities_are_those_of_transformers(made):
    rng, chosen = np.random.default_rng(0), lambda *values: values[rng.integers(len(values))]
    for _ in range(200):
        settings = {"temperature": chosen(0.3, 1.0, 2.5), "top_k": chosen(0, 1, 7, 60, 999)}
        settings |= {"top_p": chosen(0.0, 0.3, 0.9, 1.0), "min_p": chosen(0.0, 0.05, 0.5, 1.0)}
        settings |= {"repetition_penalty": chosen(0.7, 1.0, 1.5)}
        logits, seen = rng.normal(0, 2, 257).astype(np.float32), rng.integers(257, size=60)
        config = transformers.GenerationConfig(do_sample=True, **settings)
        processors = made[1]._get_logits_processor(config, len(seen), logits_processor=[], device="cpu")
        expected = processors(torch.tensor(seen[None]), torch.tensor(logits[None]))[0].softmax(0).numpy()
        sampler = Sampler(Sampling(**settings), seen.tolist())
        weights = sampler.weights(sampler.penalized(logits))
        np.testing.assert_allclose(weights / weights.sum(), expected, rtol=1e-4, atol=1e-30, err_msg=str(settings))
        assert expected[sampler.choose(logits)] > 0


@pytest.mark.parametrize(
    ("declared", "asked", "expected"),
    [
        ({}, {}, {"temperature": 0}),
        ({"temperature": 0.6, "top_p": 0.9}, {}, {"temperature": 0, "top_p": 0.9}),
        ({"do_sample": True}, {}, {"temperature": 1, "top_k": 50}),
        ({"do_sample": True, "top_k": None, "temperature": 0.6}, {}, {"temperature": 0.6}),
        ({"do_sample": True, "top_k": 5}, {"temperature": 0, "top_k": 0}, {"temperature": 0, "top_k": 0}),
        ({"stop_strings": "a", "seed": 3}, {"min_p": 0.1}, {"temperature": 1, "min_p": 0.1, "stop": "a"}),
    ],
)
def test_a_model_declares_the_defaults(declared, asked, expected):
    assert Sampling(**asked).with_defaults(declared) == Sampling(**expected)


def test_a_declared_penalty_gives_the_tokens_of_transformers(made, command):
    line = "generate llama --prompt hello --max-new-tokens 40 --json"
    plain = command(line).figures
    declare(repetition_penalty=1.8, no_repeat_ngram_size=3)
    outcome, prompt = command(line), torch.tensor([plain["prompt_tokens"]])
    expected = made[1].generate(prompt, max_new_tokens=40, repetition_penalty=1.8, do_sample=False)[0, 5:].tolist()
    assert plain["tokens"] != outcome.figures["tokens"] == expected
    assert "sets no_repeat_ngram_size, which" in outcome.err
    assert command(f"{line} --repetition-penalty 1").figures["tokens"] == plain["tokens"]


def test_a_text_ends_before_its_first_stop_text():
    asked = {"max_new_tokens": 600, "temperature": 5}
    with ha.TextGenerator("llama") as writer:
        whole = writer.generate("a", **asked)
        for start in range(0, 60, 7):
            stops = [whole.text[start : start + 3], whole.text[:2] + "never"]
            stream = writer.stream("a", stop=stops, **asked)
            assert ("".join(stream), stream.reason) == (whole.text.partition(stops[0])[0], "stop")
        held = writer.generate("a", stop=whole.text[-2:] + "never", **asked)
        assert (held.text, held.reason) == (whole.text, "length")
        assert writer.generate("a", stop=TURN, **asked).tokens == whole.tokens[: whole.tokens.index(256) + 1]


def test_only_a_template_writes_control_tokens():
    with ha.TextGenerator("llama") as writer:
        tokens = writer.generate(f"a{TURN}\r\nb", system=TURN, max_new_tokens=1).prompt_tokens
        assert writer.generate(f"a{TURN}", max_new_tokens=1).prompt_tokens[1:] == [256]
    parts = ["", f"system:{TURN}", f"user:a{TURN}\r\nb", "assistant:"]
    assert tokens == [token for part in parts for token in (256, *byte_tokenizer().encode(part))][1:]


@pytest.mark.parametrize(("model", "flags"), [("llama", ""), ("llama", " --budget min"), ("llama.onnx", "")])
def test_a_file_is_answered_in_its_order_as_each_prompt_is_alone(command, model, flags):
    prompts = [f"{'the same beginning ' * (at % 4)}{at}" for at in range(11)]
    Path("prompts.txt").write_text("\n\n".join(prompts))
    asked = {"max_new_tokens": 30, "temperature": 0.2, "top_p": 0.95, "stop": [*"abcdefghij"]}
    with ha.TextGenerator(model) as writer:
        expected = [writer.generate(each, **asked) for each in prompts]
        assert list(writer.generate_many(prompts, batch_size=2, **asked)) == expected
        assert writer.generate(prompts[3], **asked) == expected[3]
    assert len({len(each.tokens) for each in expected}) > 2
    line = f"generate {model} --input prompts.txt --max-new-tokens 30 --temperature 0.2 --top-p 0.95{flags}"
    out = command(line + "".join(f" --stop {each}" for each in asked["stop"])).out
    assert [*map(json.loads, out.splitlines())] == [{"text": x.text, "reason": x.reason} for x in expected]


def test_a_file_may_spell_its_chats_as_for_training(command):
    def prompts(name, flags=""):
        answers = command(f"generate llama --input {name} --max-new-tokens 1 --json{flags}").figures["answers"]
        return [each["prompt_tokens"] for each in answers]

    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    expected = prompts(write_lines("a.jsonl", [{"messages": chat[:2]}]), " --system other")
    assert prompts(write_lines("a.jsonl", [{"messages": chat}])) == expected
    assert prompts(write_lines("a.jsonl", [{"instruction": "q", "system": "s", "output": "a"}])) == expected
    assert prompts(write_table("a.csv", [("q", "a")], ("Question", "Answer")), " --system s") == expected
    assert prompts(write_lines("a.jsonl", [{"text": "q"}]), " --system s") == expected
    assert prompts(write_lines("a.jsonl", [{"prompt": "q"}])) == [byte_tokenizer().encode("q")]
    assert prompts(write_lines("a.jsonl", [{"messages": chat[2:]}, {"messages": chat}]), " --skip-bad-rows") == expected
    refusal = command("generate llama --input a.jsonl")
    assert (refusal.status, refusal.out, "line 1: the row has nothing to answer" in refusal.err) == (2, "", True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate llama --prompt a --top-p 1.5", "from 0 to 1"),
        ("generate llama --prompt a --repetition-penalty 0", "above 0"),
        ("generate llama --prompt a --stop=", "not empty"),
        ("generate llama --prompt a --batch-size 2", "applies to --input"),
        ("generate llama --input tokens.npy", "tokens.npy"),
        ("chat llama --max-length 1", "at least 2"),
    ],
)
def test_bad_requests_are_refused(command, line, message):
    outcome = command(line)
    assert (outcome.status, message in outcome.err.splitlines()[-1]) == (2, True)


def test_a_queue_is_bounded_and_a_cancelled_text_frees_its_room():
    model, begun = LanguageModel("llama", Resources(budget="64MiB")), threading.Semaphore(0)
    with ha.TextGenerator("llama") as writer:
        expected = writer.generate("hello", max_new_tokens=20)
    with TextQueue(model, texts=2, length=50_000, waiting=1) as queue:
        endless = [queue.submit([5], notify=begun.release), queue.submit([6])]
        begun.acquire()
        waiting = queue.submit(expected.prompt_tokens, max_new_tokens=20)
        with pytest.raises(QueueFullError):
            queue.submit([7])
        with pytest.raises(ContextFullError):
            queue.submit([7] * 50_000)
        assert waiting.take() == ("", False)
        endless[0].cancel()
        assert ("".join(waiting), waiting.tokens, waiting.reason) == (expected.text, expected.tokens, "length")
    assert [each.reason for each in endless] == ["cancelled"] * 2
    with pytest.raises(ha.HoldallError, match="closed"):
        queue.submit([7])


@pytest.mark.parametrize("model", ["llama", "llama.onnx"])
def test_a_conversation_has_its_history_until_the_context_is_full(command, monkeypatch, model):
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\n\ntwo\n" + "and more\n" * 9))
    outcome = command(f"chat {model} --system brief --max-new-tokens 5 --max-length 150 --json")
    messages, turns = outcome.figures["messages"], outcome.figures["turns"]
    assert (outcome.status, "the context is full" in outcome.err.splitlines()[-1]) == (1, True)
    assert [each["content"] for each in messages[:2] + messages[3:4]] == ["brief", "one", "two"]
    with ha.TextGenerator(model) as writer:
        assert writer.generate(messages[:4], max_new_tokens=5).text == messages[4]["content"]
    assert turns[1]["cached_tokens"] >= turns[0]["prompt_tokens"] * (model == "llama")


def test_at_a_terminal_lines_can_be_edited_and_ctrl_c_ends_only_an_answer():
    ours, theirs = pty.openpty()
    shown = b""

    def after(keys, ending=b"\n> ", least=0):
        nonlocal shown
        os.write(ours, keys)
        shown = b""
        while len(shown) < least or not shown.endswith(ending):
            assert select.select([ours], [], [], 30)[0], shown
            shown += os.read(ours, 4096)
        return shown

    take_terminal = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY); import holdall.cli as x; exit(x.main())"
    argv = [sys.executable, "-c", take_terminal, "chat", "llama", "--max-length", "90000", "--temperature", "5"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(argv, **streams, env=os.environ | {"TERM": "dumb"}, start_new_session=True) as process:
        try:
            after(b"")
            for keys in (b"ello\x01h\r", b"\x10\r"):  # To the line's beginning, and then the line before.
                answer = after(keys, b"", 3000)
                assert (rb"\x1b" in answer, b"\x1b" in answer) == (True, False)
                after(b"\x03")
            assert b"hello" in after(b"\x10", b"o")
            os.write(ours, b"\x15\x04")  # Clears the line, and ends the input.
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
