"""From a Transformers folder to a converted model and to generated text, on tiny models with random weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from small_families import byte_tokenizer

import holdall as ha
from holdall.base.units import MIB
from holdall.cli import main
from holdall.compiler.compiler import Compiler
from holdall.generate.sampling import Sampler, Sampling

PROMPT = "añadió"


def merged(model):
    """As Optimum writes two decoders in one file: the branches of an If on `use_cache_branch`."""
    graph, outer = model.graph, {each.name for each in (*model.graph.input, *model.graph.initializer)}
    branches = {}
    for name in ("then_branch", "else_branch"):
        branches[name] = branch = onnx.helper.make_graph(graph.node, name, [], graph.output)
        for values in (each for node in branch.node for each in (node.input, node.output)):
            values[:] = [f"{name}/{each}" if each and each not in outer else each for each in values]
        for output in branch.output:
            output.name = f"{name}/{output.name}"
    del graph.node[:], model.training_info[:]
    graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    graph.node.append(onnx.helper.make_node("If", ["use_cache_branch"], [x.name for x in graph.output], **branches))
    return model


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder with a Llama, converted with its cache, and a GPT-2 that has none; and the two modules."""
    folder, shared = (
        tmp_path_factory.mktemp("decoders"),
        {"vocab_size": 256, "bos_token_id": None, "eos_token_id": None},
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        **shared, **sizes, num_hidden_layers=2, initializer_range=0.3, tie_word_embeddings=True
    )
    llama = transformers.LlamaForCausalLM(config).eval()
    config = transformers.GPT2Config(**shared, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5, use_cache=False)
    gpt = transformers.GPT2LMHeadModel(config).eval()
    for each in (llama, byte_tokenizer()):
        each.save_pretrained(folder / "llama")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        assert main(["convert", str(folder / "llama"), str(folder / "cached.onnx")]) == 0
        ha.from_torch(gpt, torch.ones(1, 5, dtype=torch.int64)).save(folder / "llama" / "plain.onnx")
    ha.load(folder / "cached.onnx").save(folder / "cached.hold")
    onnx.save(merged(onnx.load(folder / "cached.onnx")), folder / "merged.onnx")
    return folder, {**dict.fromkeys(["cached.onnx", "cached.hold", "merged.onnx"], llama), "llama/plain.onnx": gpt}


def greedy(module, tokens, count):
    return module.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)[0, len(tokens) :].tolist()


@pytest.mark.parametrize("name", ["cached.onnx", "cached.hold", "merged.onnx", "llama/plain.onnx"])
@pytest.mark.parametrize(("prompt", "count"), [(PROMPT, 30), ("a", 3), ("ab", 1)])
def test_greedy_tokens_are_those_of_transformers(made, command, name, prompt, count):
    folder, modules = made
    figures = command(f"generate {folder / name} --prompt {prompt} --max-new-tokens {count} --json").figures
    assert figures["prompt_tokens"] == byte_tokenizer().encode(prompt)
    assert figures["tokens"] == greedy(modules[name], figures["prompt_tokens"], count)
    assert figures["text"] == byte_tokenizer().decode(figures["tokens"])


@pytest.mark.parametrize("name", ["cached.onnx", "llama/plain.onnx"])
def test_the_smallest_budget_plans_nothing_for_a_token_and_samples_alike(made, command, monkeypatch, name):
    line = f"generate {made[0] / name} --prompt {PROMPT} --max-new-tokens 24 --temperature 2 --json --seed"
    free, other = (command(f"{line} {seed}").figures for seed in (1, 2))
    planned, plan = [], Compiler.executable
    monkeypatch.setattr(Compiler, "executable", lambda *given: planned.append(given) or plan(*given))
    tight = command(f"{line} 1 --budget min").figures
    assert tight["tokens"] == free["tokens"] != other["tokens"]
    assert tight["read_bytes"] > 0
    assert len(planned) == 2


def test_a_chat_is_streamed_inside_the_budget_that_a_refusal_names(made, process):
    folder, modules = made
    line = f"generate {folder}/cached.onnx --chat --prompt hello --max-new-tokens 20 --threads 1"
    refusal = process(f"{line} --budget 20MiB --json")
    assert refusal.status == 3
    budget = refusal.figures["minimum_bytes"]
    figures = process(f"{line} --budget {budget // MIB}MiB --json").figures
    assert figures["measured_process_bytes"] <= budget
    assert byte_tokenizer().decode(figures["prompt_tokens"]) == "[user]hello[bot]"
    assert figures["tokens"] == greedy(modules["cached.onnx"], figures["prompt_tokens"], 20)


def test_a_refusal_names_the_cache_of_a_long_text(process, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 256}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, max_position_embeddings=8192, **sizes)
    for each in (transformers.LlamaForCausalLM(config), byte_tokenizer()):
        each.save_pretrained(tmp_path / "long")
    assert main(["convert", "long", "long.onnx"]) == 0
    refusal = process("generate long.onnx --prompt hello --max-new-tokens 4096 --budget 80MiB")
    assert (refusal.status, "for keeping 4,101 tokens (lower --max-new-tokens)" in refusal.err) == (3, True)


def test_a_folders_cache_spills_inside_the_budget_that_a_refusal_names(process, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 256}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=12, **sizes)
    for each in (transformers.LlamaForCausalLM(config), byte_tokenizer()):
        each.save_pretrained(tmp_path / "long")
    line = f"generate long --prompt {'ab' * 500} --max-new-tokens 8 --cache-dtype float16 --json"
    budget = process(f"{line} --budget 20MiB").figures["minimum_bytes"]
    tight, free = (process(f"{line}{flags}").figures for flags in (f" --budget {budget // MIB}MiB", ""))
    assert tight["measured_process_bytes"] <= budget
    assert (tight["tokens"], tight["spill_bytes"] > 12 * MIB) == (free["tokens"], True)


def test_a_text_stops_at_its_end_token_or_at_the_length_of_the_model(made, command, tmp_path):
    shutil.copytree(made[0] / "llama", tmp_path, dirs_exist_ok=True)
    line = f"generate plain.onnx --prompt {PROMPT} --max-new-tokens"
    tokens = command(f"{line} 6 --json").figures["tokens"]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_positions": 12}))
    assert command(f"{line} 6 --json").figures["tokens"] == tokens[:4]
    assert "shorten it" in command(f"generate plain.onnx --prompt {PROMPT * 2}").err
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokens[2]]}))
    assert command(f"{line} 6").out == byte_tokenizer().decode(tokens[: tokens.index(tokens[2])]) + "\n"


@pytest.mark.parametrize("suffix", ["onnx", "hold"])
def test_a_decoder_trains_with_an_empty_past_and_keeps_its_cache(made, command, suffix):
    tokens = np.random.default_rng(0).integers(0, 256, (4, 7))
    np.savez("text.npz", input_ids=tokens, attention_mask=np.ones_like(tokens))
    line = f"train {made[0]}/cached.{suffix} --data text.npz --steps 3 --optimizer sgd --lr 0.1 --output tuned.{suffix}"
    losses = command(f"{line} --json").figures["losses"]
    module, expected = transformers.AutoModelForCausalLM.from_pretrained(made[0] / "llama"), []
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in losses:
        optimizer.zero_grad()
        expected.append(module(torch.tensor(tokens), labels=torch.tensor(tokens)).loss)
        expected[-1].backward()
        optimizer.step()
    np.testing.assert_allclose(losses, torch.stack(expected).detach(), rtol=1e-4)
    assert "present.1.value" in ha.load(f"tuned.{suffix}").outputs
    figures = command(f"generate tuned.{suffix} --prompt {PROMPT} --max-new-tokens 8 --json").figures
    assert figures["tokens"] == greedy(module, figures["prompt_tokens"], 8)

    module.config.save_pretrained("back")
    assert command(f"convert tuned.{suffix} back/model.safetensors").status == 0
    back = transformers.AutoModelForCausalLM.from_pretrained("back")
    torch.testing.assert_close(back.state_dict(), module.state_dict(), rtol=1e-3, atol=1e-4)
    assert back.lm_head.weight is back.model.embed_tokens.weight


def test_onnx_runtime_runs_a_converted_decoder_on_its_cache(made):
    session, tokens = onnxruntime.InferenceSession(made[0] / "cached.onnx"), np.arange(12).reshape(2, 6)
    names = [each.name for each in session.get_inputs() if each.name.startswith("past_key_values.")]
    past = [np.zeros((2, 2, 0, 8), np.float32)] * len(names)
    for start, end in ((0, 5), (5, 6)):
        feed = {"input_ids": tokens[:, start:end], "attention_mask": np.ones((2, end), np.int64)}
        feed["position_ids"] = np.tile(np.arange(start, end), (2, 1))
        logits, *past = session.run(None, feed | dict(zip(names, past, strict=True)))
    expected = made[1]["cached.onnx"](torch.tensor(tokens)).logits[:, -1:]
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-3)


def test_run_and_plan_give_a_decoder_an_empty_past(made, command):
    tokens = np.arange(6).reshape(2, 3)
    np.savez("text.npz", input_ids=tokens, attention_mask=np.ones_like(tokens))
    assert command(f"run {made[0]}/cached.onnx --input text.npz --output logits.npy").status == 0
    expected = made[1]["cached.onnx"](torch.tensor(tokens)).logits
    np.testing.assert_allclose(np.load("logits.npy"), expected.detach(), atol=1e-3)
    for flags in ("", " --train"):
        assert command(f"plan {made[0]}/cached.onnx --shape input_ids=2x3{flags}").status == 0


def test_a_converted_model_gets_a_head_for_its_task_and_takes_text(command):
    config = transformers.BertConfig(
        vocab_size=256, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, id2label={0: "no", 1: "yes"}
    )
    for each in (transformers.BertForMaskedLM(config), byte_tokenizer()):
        each.save_pretrained("bert")
    outcome = command("convert bert bert.hold --task text-classification")
    assert "PyTorch" not in outcome.err
    assert "new and random (bert.pooler.dense.bias, " in outcome.err
    Path("reviews.csv").write_text("text,label\ngood,yes\nawful,no\n")
    assert "dropout on" in command("train bert.hold --data reviews.csv --steps 2").err
    assert command("convert bert-tuned.hold bert/model.safetensors").status == 0
    assert command("run bert-tuned.hold --input reviews.csv --output scores.npy").status == 0
    module = transformers.AutoModelForSequenceClassification.from_pretrained("bert")
    expected = module(torch.tensor([byte_tokenizer().encode("awful")])).logits[0]
    np.testing.assert_allclose(np.load("scores.npy")[1], expected.detach(), atol=1e-5)


def test_a_converted_image_model_has_the_size_of_its_preprocessor_and_its_class_names(command):
    sizes = {"hidden_size": 8, "num_hidden_layers": 0, "num_attention_heads": 1, "image_size": (8, 12), "patch_size": 4}
    module = transformers.DeiTForImageClassification(transformers.DeiTConfig(**sizes, id2label={0: "cat", 1: "dog"}))
    module.save_pretrained("deit")
    Path("deit/preprocessor_config.json").write_text(json.dumps({"crop_size": {"height": 8, "width": 12}}))
    assert command("convert deit deit.onnx").status == 0
    shutil.rmtree("deit")
    model, pixels = ha.load("deit.onnx"), torch.randn(3, 3, 8, 12)
    assert "dog" in model.metadata["config.json"]
    assert "preprocessor_config.json" in model.metadata
    logits = ha.compile(model)({"pixel_values": pixels})["logits"]
    np.testing.assert_allclose(logits, module(pixels).logits.detach(), atol=1e-5)


def test_sampling_follows_the_softmax():
    scores, choose = np.array([0, 2, -np.inf, 1], np.float32), Sampler(Sampling(2.0)).choose
    shares = np.bincount([choose(scores) for _ in range(4000)]) / 4000
    np.testing.assert_allclose(shares, torch.softmax(torch.tensor(scores) / 2, 0), atol=0.03)
    assert Sampler(Sampling(1e-99)).choose(scores) == 1
    with pytest.raises(ha.DivergedError):
        choose(scores * np.nan)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("generate classifier.onnx --prompt a", "causal language model"),
        ("generate words.onnx --prompt a", "--tokenizer"),
        ("generate words.onnx --prompt ~ --tokenizer {}/llama", "gives token"),
        ("generate {}/cached.onnx --prompt=", "empty"),
        ("generate {}/cached.onnx --prompt \udcff", "UTF-8"),
        ("generate {}/cached.onnx --prompt a --temperature nan", "from 0 on"),
        ("generate {}/cached.onnx --prompt a --cache-dtype float16", "needs a GGUF file"),
        ("convert {}/llama a.onnx --task guessing", "text-classification"),
        ("convert {}/llama a.onnx --task image-classification", "cannot load"),
        ("convert {0}/llama {0}/llama/model.safetensors", "own weights"),
        ("convert words.onnx a.onnx --task fill-mask", "model.safetensors"),
    ],
)
def test_bad_requests_are_refused(made, command, line, message):
    outcome = command(line.format(made[0]))
    assert outcome.status == 2
    assert message in outcome.err.splitlines()[-1]


@pytest.mark.parametrize("budget", [{}, {"budget": "min"}, {"budget": "auto"}, {"budget": "1MiB"}])
def test_a_generator_keeps_nothing_of_its_last_text(made, budget):
    folder, modules = made
    with ha.TextGenerator(folder / "cached.onnx", **budget) as writer:
        for prompt, count in [("ab", 3), (PROMPT, 30), ("a", 1), ("ab", 3)]:
            done = writer.generate(prompt, max_new_tokens=count)
            assert done.tokens == greedy(modules["cached.onnx"], done.prompt_tokens, count)


def test_a_generators_budget_covers_its_cache(made):
    needed = []
    for count in (2, 2000):
        with pytest.raises(ha.BudgetError) as refusal:
            ha.TextGenerator(made[0] / "cached.onnx", budget=1).stream("ab", max_new_tokens=count)
        needed.append(refusal.value.minimum_bytes)
    assert needed[1] - needed[0] >= 1998 * 2 * 2 * 16 * 4  # Layers, keys and values, their width, and float32.
    assert next(ha.TextGenerator(made[0] / "cached.onnx", budget=needed[1]).stream("ab", max_new_tokens=2000))
