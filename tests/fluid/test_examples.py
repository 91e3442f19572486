"""The examples run as they are, and their losses match those of PyTorch twins."""

import runpy
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fluid_harness import start, value

import holdall.fluid as fluid


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"fluid_{name}.py"))


def test_memory_optimize_corrupts_no_fetch(capsys):
    script = example("memory_optimize")
    numbers, fetches = script["numbers"], [script[name] for name in ("cost", "abs_a", "abs_b")]
    for results in (script["before"], script["after"]):
        np.testing.assert_array_equal(results, np.float32([numbers * 0, numbers, numbers]), strict=True)
    assert "abs_1.tmp_0" in capsys.readouterr().out
    results = script["exe"].run(feed={"a": numbers, "b": numbers + 4}, fetch_list=fetches)
    np.testing.assert_array_equal(results, [numbers * 0 + 16, numbers, numbers + 4])


def line(x, y, w, b):
    return F.mse_loss(x @ w + b, y)


def digits(img, label, w1, b1, scale, shift, w2, b2, w3, b3):
    x = F.batch_norm(F.max_pool2d(F.conv2d(img, w1, b1).relu(), 2), None, None, scale, shift, training=True)
    return F.cross_entropy(F.max_pool2d(F.conv2d(x, w2, b2).relu(), 2).flatten(1) @ w3 + b3, label[:, 0])


def words(first, second, third, fourth, label, table, w1, b1, w2, b2):
    x = table[torch.cat([first, second, third, fourth], 1)].flatten(1)
    return F.cross_entropy((x @ w1 + b1).sigmoid() @ w2 + b2, label[:, 0])


@pytest.mark.parametrize(
    ("name", "reader", "twin", "kind", "rate"),
    [
        ("fit_a_line", "houses", line, torch.optim.SGD, 0.01),
        ("recognize_digits", "digits", digits, torch.optim.Adam, 0.001),
        ("word2vec", "five_grams", words, torch.optim.SGD, 0.3),
    ],
)
def test_losses_match_a_pytorch_twin(name, reader, twin, kind, rate):
    script = example(name)
    feed_list, _, loss = script["network"]()
    exe, parameters = start(), fluid.default_main_program().all_parameters()
    weights = [torch.tensor(value(each), requires_grad=True) for each in parameters if each.trainable]
    peer = kind(weights, lr=rate)
    for step, samples in enumerate(islice(fluid.io.batch(script[reader], 6)(), 6), 1):
        feed = fluid.DataFeeder(feed_list).feed(samples)
        expected = twin(*map(torch.tensor, feed.values()), *weights)
        peer.zero_grad()
        expected.backward()
        peer.param_groups[0]["eps"] = 1e-8 / (1 - 0.999**step) ** 0.5  # Where Fluid's Adam has it.
        peer.step()
        assert exe.run(feed=feed, fetch_list=[loss])[0].item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("name", ["fit_a_line", "recognize_digits", "word2vec"])
def test_an_example_learns_saves_and_predicts(tmp_path, name):
    predicted, truth = example(name)["main"](tmp_path)
    assert np.mean(abs(predicted - truth) < 0.5) > 0.9
