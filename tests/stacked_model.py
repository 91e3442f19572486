"""A stack of wide layers whose weights are named as a framework's modules would name them."""

import numpy as np

import holdall as ha

DEPTH, WIDTH, CLASSES = 4, 96, 5
WEIGHT_BYTES = 4 * (DEPTH * WIDTH * WIDTH + WIDTH * CLASSES)


def stack(block="net.blocks", batch="batch"):
    layers = [ha.Variable(np.eye(WIDTH, dtype="f"), name=f"{block}.{n}.dense.weight") for n in range(DEPTH)]
    head = ha.Variable(np.ones((WIDTH, CLASSES), "f"), name="net.head.weight")

    def logits(x):
        for weight in layers:
            x = ha.tanh(x @ weight)
        return x @ head

    return ha.capture(logits, ha.TensorType(np.dtype("float32"), (batch, WIDTH)))


def step_plan(budget=None, batch=1024, model=None, **options):
    return ha.Trainer(model or stack(), budget=budget, threads=1, **options).plan({"x": (batch, WIDTH)})
