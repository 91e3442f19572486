"""Pretrained models give the bits of the plain plan at every budget and thread count."""

import hashlib
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import zoo

import holdall as ha

pytestmark = pytest.mark.models

LENGTH = 100  # Three examples then make sums of more than one block, which tiles may cut.


def digests(arrays):
    return {name: hashlib.sha256(np.ascontiguousarray(array)).hexdigest() for name, array in arrays.items()}


def settings(make, arrays):
    """From the smallest budget to none, with every thread count."""
    shapes = {name: array.shape for name, array in arrays.items()}
    least, most = (make(budget=budget, threads=3).plan(shapes).peak_bytes for budget in ("min", None))
    tight, loose = np.geomspace(least, most, 4)[1:3].astype(int).tolist()
    return [
        {"budget": budget, "threads": threads} for budget, threads in [("min", 3), (tight, 1), (loose, 2), (None, 3)]
    ]


@pytest.mark.parametrize("name", zoo.SOURCES)
def test_outputs_keep_their_bits(name, spill_dir):
    make = partial(ha.compile, ha.load(zoo.model_path(name)), spill_dir=spill_dir)
    feed = zoo.feed(name, 3, LENGTH, padded=True)
    expected = digests(make(optimize=False, threads=2)(feed))
    for options in settings(make, feed):
        assert digests(make(**options)(feed)) == expected, options


@pytest.mark.parametrize("name", ["distilbert", "distilgpt2", "resnet50", "distilgpt2-legacy", "vit", "smollm2"])
def test_losses_and_trained_weights_keep_their_bits(name, spill_dir):
    make = partial(ha.Trainer, ha.load(zoo.model_path(name)), zoo.loss_name(name), spill_dir=spill_dir)
    batch = zoo.training_batch(name, 2 if zoo.takes_images(name) else 3, LENGTH, padded=True)

    def outcome(**options):
        with closing(make(**options)) as trainer:
            return [trainer.step(batch) for _ in range(2)], digests(trainer.model.weights)

    expected = outcome(optimize=False, threads=2)
    for options in settings(make, batch):
        assert outcome(**options) == expected, options
