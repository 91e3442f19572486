"""The processor time to plan and verify a training step, as a model grows: python benchmarks/planning.py [LAYERS ...]

Each model gets a tenth of the bytes that it takes with no budget, so the whole search runs.
"""

import sys
import time

import holdall as ha

WIDTH, SHAPES = 256, {"x": (1024, 256), "labels": (1024, 256)}


def stack(count):
    layers = [(ha.nn.LayerNorm(WIDTH), ha.nn.Linear(WIDTH, WIDTH)) for _ in range(count)]

    def forward(x):
        for norm, linear in layers:
            x = x + ha.gelu(linear(norm(x)))
        return x

    return ha.capture(forward, ha.TensorType("float32", ("batch", WIDTH)))


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (30, 300)):
        model = stack(count)
        free = ha.Trainer(model, "mse")
        budget, nodes = free.plan(SHAPES).peak_bytes // 10, len(free.graph.nodes)
        started = time.process_time()
        ha.Trainer(model, "mse", budget=budget).plan(SHAPES)
        seconds = time.process_time() - started
        print(f"{count:4} layers, {nodes:6,} nodes: {seconds:6.2f} s, {seconds / nodes * 1e6:.0f} us a node")
