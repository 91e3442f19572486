"""Eager overhead beside PyTorch, growth in loops of tiny ops, and what a tape's budget costs.

    python benchmarks/eager.py [growth] [budget] [overhead]

Each time is the least of many short rounds that take turns, so that a busy machine disturbs the ratios little.
"""

import gc
import os
import sys
import timeit

import numpy as np

import holdall as ha
from holdall import _native

MIB = 1 << 20


def square_gradient():
    w = ha.constant(3112.0)
    with ha.GradientTape() as tape:
        tape.watch(w)
        loss = w * w
    return tape.gradient(loss, w)


LOOPS = {
    "constant(3112.0)": (lambda: ha.constant(3112.0), 1_000_000),
    "Variable(3112.0)": (lambda: ha.Variable(3112.0), 100_000),
    "sum of two constants": (lambda: ha.constant(3112.0) + ha.constant(3112.0), 1_000_000),
    "gradient of w * w": (square_gradient, 100_000),
}


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def report_growth():
    gc.disable()
    for name, (body, count) in LOOPS.items():
        timeit.timeit(body, number=1000)
        resident, tensors = resident_bytes(), ha.memory_stats().live_tensors
        timeit.timeit(body, number=count)
        growth, left = resident_bytes() - resident, ha.memory_stats().live_tensors - tensors
        print(f"{name:24} {count:9,} times: grew {growth / MIB:.2f} MiB, {left} tensors left")
    gc.enable()


def least_seconds(*bodies, number, rounds):
    times = [[timeit.timeit(body, number=number) / number for body in bodies] for _ in range(rounds)]
    return np.min(times, axis=0)


def report_overhead():
    import torch

    a, b, w = ha.constant(1.0), ha.constant(2.0), ha.Variable(3.0)
    peer_a, peer_b, peer_w = torch.tensor(1.0), torch.tensor(2.0), torch.tensor(3.0, requires_grad=True)
    x, matrix = ha.constant(np.ones((4, 8), "float32")), ha.Variable(np.ones((8, 4), "float32"))
    peer_x, peer_matrix = torch.ones(4, 8), torch.ones(8, 4, requires_grad=True)

    def ours(forward, source):
        with ha.GradientTape() as tape:
            result = forward()
        tape.gradient(result, source)

    def theirs(forward, source):
        source.grad = None
        forward().backward()

    for name, pair in {
        "a + b": (lambda: a + b, lambda: peer_a + peer_b),
        "gradient of w * a + b": (
            lambda: ours(lambda: w * a + b, w),
            lambda: theirs(lambda: peer_w * peer_a + peer_b, peer_w),
        ),
        "... of sum(relu(x @ w))": (
            lambda: ours(lambda: ha.relu(x @ matrix).sum(), matrix),
            lambda: theirs(lambda: (peer_x @ peer_matrix).relu().sum(), peer_matrix),
        ),
    }.items():
        mine, peer = least_seconds(*pair, number=50, rounds=200)
        print(f"{name:24} {mine * 1e6:6.1f} us, PyTorch {peer * 1e6:6.1f} us: {mine / peer:.2f}x")


def report_budget(name, rows, width, layer):
    random = np.random.default_rng(0)
    x = ha.constant(random.normal(size=(rows, width)), "float32")
    w = ha.Variable(random.normal(size=(width, width)) * width**-0.5, "float32")

    def step(budget):
        _native.reset_peak_bytes()
        with ha.GradientTape(budget=budget) as tape:
            y = x
            for _ in range(100):
                y = layer(y, w)
            y = ha.sum(y)
        return tape.gradient(y, w).numpy().tobytes(), ha.memory_stats().peak_bytes

    rounds = max(5, (1 << 20) // (rows * width))
    expected, free_peak = step(None)
    gradient, peak = step(free_peak // 4)
    free, budgeted = least_seconds(lambda: step(None), lambda: step(free_peak // 4), number=1, rounds=rounds)
    print(
        f"100 x {name}, {rows}x{width}: peak {free_peak / MIB:.1f} -> {peak / MIB:.1f} MiB "
        f"(budget {free_peak // 4 / MIB:.1f}), {free * 1e3:.0f} -> {budgeted * 1e3:.0f} ms: {budgeted / free:.2f}x, "
        f"{'the same' if gradient == expected else 'OTHER'} bits"
    )


def report_budgets():
    for shape in [(1024, 256), (256, 256), (256, 64)]:
        report_budget("tanh(y @ w)", *shape, lambda y, w: ha.tanh(y @ w))
    report_budget("tanh(y * w[0])", 1024, 256, lambda y, w: ha.tanh(y * w[0]))


if __name__ == "__main__":
    reports = {"growth": report_growth, "budget": report_budgets, "overhead": report_overhead}
    for word in sys.argv[1:] or reports:
        reports[word]()
