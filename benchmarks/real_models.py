"""Inference time beside ONNX Runtime, in turn and in one process: python benchmarks/real_models.py [NAME ...]

"new sizes" is the first call on shapes that neither has seen, where Holdall has to plan.
"""

import argparse
import statistics
import time

import numpy as np
import onnx
import onnxruntime
import served
import zoo
from measuring import markdown_table

import holdall as ha
from holdall import ort

TARGET = 1.5
ITERATIONS = 2000
LOOP = """<ir_version: 10, opset_import: ["": 20]> main (float[8] x, int64 count) => (float[8] y) {
    y = Loop(count, , x) <body = b (int64 i, bool go, float[8] a) => (bool on, float[8] c) {
        on = Identity(go)  c = Tanh(a) }> }"""


def seconds(call, feed):
    started = time.perf_counter()
    call(feed)
    return time.perf_counter() - started


def peer(model, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Or it takes cores in the other's turn.
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def medians(calls, feed, repeats):
    """After a call of each to warm up."""
    rounds = [[seconds(call, feed) for call in calls] for _ in range(repeats + 1)][1:]
    return [*map(statistics.median, zip(*rounds, strict=True))]


def model_row(name, threads, repeats):
    path, feed = zoo.model_path(name), served.feed(name)
    model = ha.load(path)
    fastest, smallest = (ha.compile(model, threads=threads, budget=budget) for budget in (None, "min"))
    calls = [fastest, peer(path, threads)]
    ours, theirs = medians(calls, feed, repeats)
    first, peers_first = (seconds(call, served.feed(name, 0.75)) for call in calls)
    (tight,) = medians([smallest], feed, 1)
    verdict = "met" if ours <= TARGET * theirs else "MISSED"
    ratios = (ours / theirs, first / peers_first, tight / theirs)
    return [name, f"{ours * 1e3:.0f}", f"{theirs * 1e3:.0f}", *(f"{ratio:.2f}x" for ratio in ratios), verdict]


def loop_line(repeats):
    model = onnx.parser.parse_model(LOOP).SerializeToString()
    session, feed = ort.InferenceSession(model), {"x": np.ones(8, np.float32), "count": np.array(ITERATIONS)}
    ours, theirs = medians([lambda feed: session.run(None, feed), peer(model, 1)], feed, repeats)
    ours, theirs = (each / ITERATIONS * 1e6 for each in (ours, theirs))
    return f"An iteration of a loop takes {ours:.0f} microseconds; ONNX Runtime's, {theirs:.1f}."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(served.SERVED))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    header = ["model", "Holdall, ms", "ONNX Runtime, ms", "ratio", "new sizes", "at min", f"target {TARGET}x"]
    rows = [model_row(name, options.threads, options.repeats) for name in options.names or served.SERVED]
    print(markdown_table(header, rows), loop_line(options.repeats), sep="\n\n")


if __name__ == "__main__":
    main()
