"""Training on the answers of chats and on preferences, against the same steps in PyTorch."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from loopback import MPIEXEC
from small_chats import TEMPLATES, chat_model, expected, said, set_template
from small_data import PROSE, write_lines
from small_gguf import written

import holdall as ha
from holdall.data.batches import Batches
from holdall.data.request import Request
from holdall.data.text.files import open_text
from holdall.train import checkpoints
from holdall.train.losses import Loss

CHATS = [said("Fox?", (PROSE * 4)[: 3 + number**2 * 4], "And?", "No.", system="Be brief.") for number in range(10)]
PAIRS = [{"prompt": f"Fox {n}?", "chosen": PROSE[: 4 + 14 * n], "rejected": "No" + "!" * n} for n in range(7)]
DPO = "train model --data pairs.jsonl --batch-size 3 --lr 0.01 --json"


@pytest.fixture(autouse=True)
def oracle(workplace):
    write_lines("chats.jsonl", [{"messages": chat} for chat in CHATS])
    write_lines("pairs.jsonl", PAIRS)
    return chat_model("model")


def summed_loss(model, tokens, labels):
    """The loss of one example, with no padding, and the number of its terms."""
    logits, labels = model(torch.tensor([tokens])).logits[0, :-1], torch.tensor(labels[1:])
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum"), int((labels != -100).sum())


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_loss_is_that_of_transformers_on_one_chat_at_a_time(oracle, template):
    set_template("model", TEMPLATES[template])
    sums, counts = zip(*(summed_loss(oracle, *expected("model", template, chat)) for chat in CHATS), strict=True)
    measures = ha.evaluate("model", "chats.jsonl", batch_size=3)
    assert measures["scored_labels"] == sum(counts)
    assert measures["loss"] == pytest.approx(sum(sums).item() / sum(counts), abs=1e-5)


def test_in_grouped_steps_every_token_counts_alike(oracle):
    settings = {"batch_size": 3, "optimizer": "sgd", "lr": 0.1, "epochs": 1, "eval": "chats.jsonl"}
    result, before = ha.finetune("model", "chats.jsonl", **settings), ha.evaluate("model", "chats.jsonl")
    assert result.evaluations[0]["loss"] == pytest.approx(before["loss"], abs=1e-5)
    batches = Batches(open_text(Request("chats.jsonl", ha.load("model"), True, batch_size=3)), 3, seed=0)
    assert batches.examples.is_grouped
    optimizer, losses = torch.optim.SGD(oracle.parameters(), 0.1), []
    for step in range(batches.per_epoch):
        each = (summed_loss(oracle, *expected("model", "smollm", CHATS[row])) for row in batches.rows(step))
        total, count = map(sum, zip(*each, strict=True))
        optimizer.zero_grad()
        (total * batches.per_epoch / before["scored_labels"]).backward()
        optimizer.step()
        losses.append(total.item() / count)
    assert result.losses == pytest.approx(losses, abs=1e-5)


def dpo_losses(model, beta, lr):
    """TRL's sigmoid loss over the pairs in their order, in batches of three."""
    tokenizer, reference = transformers.PreTrainedTokenizerFast.from_pretrained("model"), copy.deepcopy(model)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr), []

    def gain(prompt, answer):
        asked = tokenizer.apply_chat_template(said(prompt), add_generation_prompt=True, return_dict=False)
        tokens = tokenizer.apply_chat_template(said(prompt, answer), return_dict=False)
        labels = [-100] * len(asked) + tokens[len(asked) :]
        return summed_loss(reference, tokens, labels)[0].detach() - summed_loss(model, tokens, labels)[0]

    for start in (0, 3, 6, 0):
        pairs = PAIRS[start : start + 3]
        margins = torch.stack([gain(x["prompt"], x["chosen"]) - gain(x["prompt"], x["rejected"]) for x in pairs])
        optimizer.zero_grad()
        (loss := -torch.nn.functional.logsigmoid(beta * margins).mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_dpo_has_the_losses_of_trls_formula_in_every_spelling(oracle):
    wanted = dpo_losses(oracle, 0.2, 0.01)
    assert abs(wanted[-1] - wanted[0]) > 0.01
    sides = ("chosen", "rejected")
    turns = [{"prompt": said(x["prompt"]), **{y: said("", x[y])[1:] for y in sides}} for x in PAIRS]
    whole = [{y: said(x["prompt"], x[y]) for y in sides} for x in PAIRS]
    settings = {"dpo_beta": 0.2, "optimizer": "sgd", "lr": 0.01, "batch_size": 3, "steps": 4, "shuffle": False}
    losses = [ha.finetune("model", each, loss="dpo", **settings).losses for each in (PAIRS, turns, whole)]
    assert losses[0] == losses[1] == losses[2] == pytest.approx(wanted, abs=1e-4)


def test_the_reference_is_the_model_as_the_training_found_it_without_dropout():
    chat_model("dropping", dropout=True, attention_dropout=0.5)
    ha.finetune("dropping", "chats.jsonl", lora=2, lr=0.1, steps=3, output="adapter")
    result = ha.finetune("adapter", PAIRS, lr=0.01, epochs=4, eval=PAIRS)
    first, last = result.evaluations[0], result.evaluations[-1]
    assert [result.losses[0], first["loss"]] == pytest.approx([np.log(2)] * 2, abs=1e-5)
    assert (last["loss"] < 0.5, last["accuracy"]) == (True, 1)


@pytest.mark.parametrize("settings", [{}, {"train_only": "*.mlp.*"}, {"lora": 2}])
def test_the_reference_of_a_quantised_model_computes_as_the_trained_one_does(oracle, settings):
    model, tokens = ha.load(written(Path("q.gguf"), oracle, "Q4_0")), np.arange(64).reshape(4, 16)
    trainer = ha.Trainer(model, Loss("dpo", beta=10), **settings)
    assert trainer.step({"input_ids": tokens}) == pytest.approx(np.log(2), abs=1e-4)


def test_with_adapters_the_reference_has_no_weights_of_its_own():
    def weights(loss, **settings):
        return set(ha.Trainer(ha.load("model"), loss, **settings).graph.parameters)

    assert weights(Loss("dpo"), lora=2) == weights("causal_lm", lora=2)
    added = weights(Loss("dpo"), train_only="model.norm") - weights("causal_lm", train_only="model.norm")
    assert added == {"reference/model.norm.weight"}


def test_with_adapters_a_step_takes_the_memory_of_one_without_a_reference():
    def peak(loss, rows, **options):
        return ha.Trainer(ha.load("model"), loss, lora=2, **options).plan({"input_ids": (rows, 256)}).peak_bytes

    assert peak(Loss("dpo"), 8) <= 1.02 * peak("causal_lm", 8)
    assert peak(Loss("dpo"), 16, budget="min", spill=False) < peak(Loss("dpo"), 4)


def trained(run, flags, name, steps, **options):
    outcome = run(f"{DPO} --steps {steps} --checkpoint {name} --output {name}-tuned {flags}".strip(), **options)
    assert outcome.status == 0, outcome.err
    return outcome.figures["losses"], {x: y.array().tobytes() for x, y in checkpoints.read(name).weights.items()}


@pytest.mark.parametrize("flags", ["", "--lora 2", "--dtype bfloat16"])
def test_dpo_resumes_to_the_bit_in_any_budget(command, flags):
    losses, state = trained(command, flags, "whole", 4)
    first, _ = trained(command, flags, "parts", 2)
    rest, resumed = trained(command, f"--budget min --threads 2 {flags}", "parts", 4)
    assert (first + rest, resumed) == (losses, state)
    assert not any("reference" in name for name in [*state, *ha.load("whole-tuned").weights])
    refused = command(f"{DPO} --steps 5 --checkpoint parts --dpo-beta 0.5 {flags}".strip())
    assert (refused.status, "dpo_beta 0.1, not 0.5" in refused.err) == (2, True)


@pytest.mark.skipif(MPIEXEC is None, reason="needs the mpi extra")
def test_two_ranks_learn_preferences_as_one_process_does(command, process):
    alone, _ = trained(command, "--lora 2", "alone", 4)
    assert trained(process, "--lora 2", "two", 4, ranks=2)[0] == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("train model --data chats.jsonl --loss dpo", "needs the columns 'prompt', 'chosen' and 'rejected'"),
        ("train model --data a.txt --loss dpo", "dpo needs a table"),
        ("train model --data chats.jsonl --dpo-beta 0.2", "--dpo-beta is for dpo"),
        ("train model --data pairs.jsonl --loss causal_lm", "give --loss dpo"),
        ("train model --data pairs.jsonl --train-on all", "--train-on does not apply to pairs"),
        ("train model --data pairs.jsonl --lora 2 --lora-dropout 0.1", "without dropout"),
        ("train model --data a.txt --train-on assistant", "--train-on does not apply to running text"),
        ("eval model --data pairs.jsonl", "train --eval"),
        ("plan model --train --loss dpo --shape input_ids=3x8", "two rows for each pair"),
    ],
)
def test_a_setting_that_does_not_fit_the_data_is_refused(command, line, words):
    Path("a.txt").write_text(PROSE)
    outcome = command(line)
    assert (outcome.status, words in outcome.err) == (2, True), outcome.err
