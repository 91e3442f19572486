"""The processor time of the rewriter on long training graphs: python benchmarks/rewriting.py [NODES ...]"""

import sys
import time

import numpy as np

import holdall as ha
from holdall.rewrite import RewriterConfig, optimize_graph

NODES_IN_A_LAYER = 18
LEVELS = ("DEFAULT_MEM_OPT", "HEURISTICS")


def training_graph(layers):
    weights = [ha.Variable(np.eye(8, dtype="float32")) for _ in range(layers)]

    def step(x):
        with ha.GradientTape() as tape:
            for weight in weights:
                x = ha.relu(x @ weight * 2 + 5)
            loss = ha.sum(x)
        for weight, grad in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(grad * 0.1)
        return loss

    return ha.capture(step, ha.TensorType("float32", ("batch", 8))).graph


if __name__ == "__main__":
    for nodes in map(int, sys.argv[1:] or (5_000, 50_000)):
        graph = training_graph(nodes // NODES_IN_A_LAYER)
        for level in LEVELS:
            started = time.process_time()
            optimize_graph(RewriterConfig(memory_optimization=level), graph)
            seconds, count = time.process_time() - started, len(graph.nodes)
            print(f"{count:7,} nodes, {level:15} {seconds:6.2f} s, {seconds / count * 1e6:.0f} us a node")
