"""Seeded random networks, as graphs that infer or take a training step, with their weights and a feed."""

from typing import NamedTuple

import numpy as np

import holdall as ha
from holdall.autodiff import gradients
from holdall.ir.graph import Graph
from holdall.ir.sizes import symbol
from holdall.ir.types import ValueType
from holdall.ir.weights import FileWeight, HeldWeight, OpenFile, ZeroWeight
from holdall.ops.builder import GraphBuilder
from holdall.ops.normalization import require_finite
from holdall.runtime import Options, Session

LAYER_KINDS = ("mlp", "gated", "attention", "norm", "dropout", "shift", "mix", "softmax")


class Program(NamedTuple):
    graph: Graph
    store: dict
    feed: dict

    @property
    def shapes(self):
        return {name: array.shape for name, array in self.feed.items()}

    def session(self, **options):
        return Session(self.graph, self.store, Options(**options))

    def bits(self, session, steps=2):
        """Every output of each step, and then every weight."""
        results = [array.tobytes() for _ in range(steps) for array in session.run(self.feed).values()]
        return results + [session.weights[name].array().tobytes() for name in self.graph.updates]


class Network:
    def __init__(self, rng):
        self.rng, self.builder, self.arrays, self.weights, self.feed = rng, GraphBuilder(), {}, {}, {}
        self.frozen = {}
        self.symbolic = self.pick(False, True)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def weight(self, *shape):
        name = f"w{len(self.arrays)}"
        self.arrays[name] = self.rng.standard_normal(shape, np.float32) / np.float32(max(shape) ** 0.5)
        self.weights[name] = self.builder.parameter(name, ValueType(np.dtype("f"), shape), True)
        return self.weights[name]

    def input(self, name, array, named):
        """Its first `named` dimensions are symbolic in half of the networks."""
        self.feed[name] = array
        leading = tuple(map(symbol, ("batch", "length")[: named * self.symbolic]))
        return self.builder.input(name, ValueType(array.dtype, leading + array.shape[len(leading) :]))

    def dense(self, x, width):
        y = x @ self.weight(x.shape[-1], width) if self.pick(0, 1) else x @ self.weight(width, x.shape[-1]).T
        return y + self.weight(width) if self.pick(0, 1) else y

    def text_layer(self, x, kinds=LAYER_KINDS):
        batch, length, width = x.shape
        match self.pick(*kinds):
            case "mlp":
                return x + self.dense(
                    self.pick(ha.gelu, ha.relu, ha.tanh)(self.dense(x, self.pick(96, 600, 1024))), width
                )
            case "gated":
                hidden = self.pick(128, 768)
                return x + self.dense(ha.silu(self.dense(x, hidden)) * self.dense(x, hidden), width)
            case "attention":
                heads = [
                    ha.swapaxes(part.reshape(batch, length, 4, -1), 1, 2)
                    for part in ha.split(self.dense(x, 3 * width), 3, -1)
                ]
                joined = ha.swapaxes(ha.scaled_dot_product_attention(*heads, is_causal=self.pick(False, True)), 1, 2)
                return x + self.dense(joined.reshape(x.shape), width)
            case "norm":
                return self.pick(ha.layer_norm, ha.rms_norm)(x, width, self.weight(width))
            case "dropout":
                return x + ha.dropout(ha.tanh(x), 0.25)
            case "shift":
                return x * ha.concatenate([x[..., width // 2 :], -x[..., : width // 2]], -1) + x[:, ::-1]
            case "mix":
                return x - self.pick(ha.mean, ha.max)(x, self.pick(0, 1, 2, (0, 1)), keepdims=True)
        return x + ha.softmax(x, self.pick(1, 2)) + ha.cumsum(x, 2) * 0.01

    def text(self):
        sizes = (*self.pick((1, 512), (2, 7), (2, 256), (3, 40), (3, 128), (8, 40), (40, 7)),)
        words, width = self.pick(50, 777, 1500), self.pick(32, 64, 136)
        ids = self.input("ids", self.rng.integers(0, words, sizes), 2)
        labels = self.input("labels", self.rng.integers(0, words, sizes), 2)
        table = self.weight(words, width)
        x = ha.embedding(ids, table)
        for _ in range(self.rng.integers(1, 6)):
            x = self.text_layer(x)
        logits = x @ table.T if self.pick(0, 1) else self.dense(x, words)
        return logits, ha.cross_entropy(logits, labels)

    def image(self):
        batch, side = self.pick(1, 2, 5, 8), self.pick(9, 20, 32)
        x = self.input("image", self.rng.standard_normal((batch, 3, side, side), np.float32), 1)
        for _ in range(self.rng.integers(1, 6)):
            channels, taps = self.pick(x.shape[1], 16, 64, 144), self.pick(1, 3)
            groups = self.pick(1, 1, channels) if channels == x.shape[1] else 1
            weight = self.weight(channels, x.shape[1] // groups, taps, taps)
            y = ha.conv2d(x, weight, self.weight(channels), self.pick(1, 1, 2), taps // 2, groups=groups)
            x = ha.relu(y + x if y.shape == x.shape else y)
            if x.shape[2] > 4 and self.pick(0, 0, 1):
                x = self.pick(ha.max_pool2d, ha.avg_pool2d)(x, 2)
        logits = self.dense(ha.mean(x, (2, 3)), 10)
        return logits, ha.cross_entropy(logits, self.input("labels", self.rng.integers(0, 10, batch), 1))

    def knot(self, x, other):
        """One op of any kind on a value of three axes, perhaps with an earlier one."""
        axis, order = self.pick(0, 1, 2), self.rng.permutation(3).tolist()
        size, first = x.shape[axis], ha.swapaxes(x, axis, 0)
        alike = other if other.shape == x.shape else self.weight(*x.shape)
        ops = [
            lambda: ha.transpose(x, order),
            lambda: x.reshape([x.shape[each] for each in order]),
            lambda: ha.swapaxes(
                first[self.pick(slice(None, None, -1), slice(size // 3, None), slice(0, None, 2))], 0, axis
            ),
            lambda: ha.concatenate([x, alike], axis) if size < 100 else x,
            lambda: ha.take(x, self.rng.integers(-size, size, self.pick(size, 24)), axis),
            lambda: x * alike,
            lambda: ha.where(x > alike, ha.tanh(x), alike),
            lambda: x + self.pick(ha.sum, ha.min)(alike, axis, keepdims=True) * 0.1,
            lambda: x * ha.argmax(alike, axis, keepdims=True).astype("float32") * 0.01 + alike,
            lambda: ha.sin(x.astype("float64")).astype("float32"),
            lambda: ha.softmax(x, axis) + ha.cumsum(alike, axis) * 0.01,
            lambda: ha.layer_norm(x, x.shape[-1]),
            lambda: self.dense(x, self.pick(24, 64, 300)),
            lambda: ha.tanh(x @ ha.swapaxes(alike, 1, 2)),
            lambda: ha.broadcast_to(x[:, :1], x.shape) + self.weight(x.shape[2]),
        ]
        return self.pick(*ops)()

    def tangle(self):
        shape = self.pick((4, 64, 128), (12, 48, 20), (2, 512, 36), (300, 6, 16))
        values = [self.input("x", self.rng.standard_normal(shape, np.float32), 0) * self.weight(*shape)]
        for _ in range(self.rng.integers(3, 16)):
            value = self.knot(self.pick(*values[-3:]), self.pick(*values))
            values += [value] if np.prod(value.shape) < 200_000 else []
        return values[-1], ha.add_n([ha.mean(ha.square(each)) for each in values[::-3]])


def add_training_step(builder, loss, weights, optimizer):
    """Adds the updates of `weights`, and returns the optimizer's state."""
    state = {}

    def slot(name, value_type):
        state[name] = ZeroWeight(value_type)
        return builder.parameter(name, value_type, False)

    grads = gradients(builder, loss, list(weights.values()))
    step = builder.updates["step"] = slot("step", ValueType(np.dtype("int64"), ())) + 1
    coefficients = optimizer._coefficients(step, ha.full((), optimizer.lr, "float64"))
    for (name, weight), grad in zip(weights.items(), grads, strict=True):
        if grad is None:
            continue
        names = [f"{name}/{each}" for each in optimizer._slots]
        builder.updates[name], slots = optimizer._updated(
            weight, grad, [slot(each, weight.type) for each in names], coefficients
        )
        builder.updates.update(zip(names, slots, strict=True))
    return state


def program_of(describe, folder, optimizer=None, seed=0):
    """`describe` takes a Network and returns a loss, or the outputs by name. The weights lie unaligned in a file."""
    network = Network(np.random.default_rng(seed))
    with network.builder.active():
        result = describe(network)
        outputs = result if isinstance(result, dict) else {"loss": require_finite(result)}
        store = add_training_step(network.builder, result, network.weights, optimizer) if optimizer else {}
    store |= {name: HeldWeight(array) for name, array in network.builder.initial_weights.items()}
    with (folder / f"weights-{seed}").open("wb") as out:
        file = OpenFile(out.name)
        for name, array in network.arrays.items():
            out.write(bytes(network.pick(0, 1, 2)))
            store[name] = FileWeight(file, out.tell(), (network.weights | network.frozen)[name].type)
            out.write(array.tobytes())
    file.watch()
    return Program(network.builder.finish(outputs), store, network.feed)


def per_example_program(seed, folder):
    """A training step in which no example depends on another. Some weights are frozen, and some labels ignored."""

    def describe(network):
        sizes, words, width = network.pick((2, 512), (4, 256), (6, 40), (3, 300)), network.pick(300, 777), 64
        labels = np.where(network.rng.random(sizes) < 0.2, -100, network.rng.integers(0, words, sizes))
        table = network.weight(words, width)
        x = ha.embedding(network.input("ids", network.rng.integers(0, words, sizes), 2), table)
        for _ in range(network.rng.integers(3, 7)):
            x = network.text_layer(x, [kind for kind in LAYER_KINDS if kind != "mix"])
        logits = x @ table.T if network.pick(0, 1) else network.dense(x, words)
        for name in list(network.weights)[2::3]:
            network.frozen[name] = network.weights.pop(name)
        return ha.cross_entropy(logits, network.input("labels", labels, 2))

    return program_of(describe, folder, ha.optim.AdamW(0.01), seed)


def coupled_program(seed, folder):
    """A training step whose loss compares each example with all the others."""

    def describe(network):
        sizes, words = network.pick((4, 256), (8, 64), (12, 40), (6, 96)), network.pick(50, 777)
        x = ha.embedding(network.input("ids", network.rng.integers(0, words, sizes), 2), network.weight(words, 64))
        x = x + network.weight(sizes[1], 64)[: x.shape[1]]
        for _ in range(network.rng.integers(3, 6)):
            x = network.text_layer(x, [kind for kind in LAYER_KINDS if kind != "mix"])
        vectors = network.pick(ha.mean, ha.max)(x + network.weight(64), 1)
        for name in list(network.weights)[2::3]:
            network.frozen[name] = network.weights.pop(name)
        return ha.cross_entropy(vectors @ vectors[::-1].T, ha.arange(vectors.shape[0]))

    return program_of(describe, folder, ha.optim.AdamW(0.01), seed)


def random_program(seed, folder):
    optimizer = [None, ha.optim.SGD(0.1), ha.optim.AdamW(0.01), None, ha.optim.SGD(0.1, momentum=0.9)][seed % 5]

    def describe(network):
        logits, loss = network.pick(network.text, network.tangle, network.image)()
        return loss if optimizer or network.pick(0, 1) else {"logits": logits}

    program = program_of(describe, folder, optimizer, seed)
    for name in list(program.store)[seed % 7 :: 7]:
        program.store[name] = HeldWeight(program.store[name].array().copy())
    return program
