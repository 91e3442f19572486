"""The rows of targets.py that set Holdall against the fastest peer, and against the machine's FMA peak."""

import statistics
from functools import partial

from measuring import NO_BUDGET, Line, Row, Trial, Workload

OURS, PEERS = "Holdall", ("ONNX Runtime", "OpenVINO")
PYTORCH_MODES = ("eager", "compiled")
INFERENCE_REPEATS = {
    Workload("resnet50", (1,)): 20,
    Workload("resnet50", (16,)): 3,
    Workload("distilbert", (1, 128)): 15,
    Workload("distilbert", (16, 128)): 3,
    Workload("minilm", (1, 128)): 40,
    Workload("minilm", (32, 128)): 3,
    Workload("distilgpt2", (1, 512)): 4,
    Workload("vit", (1,)): 6,
}
DEPTHWISE, DEPTHWISE_REPEATS = Workload("mobilenetv2", (1,)), 100
STARTED, THREADED = Workload("distilbert", (1, 128)), Workload("distilbert", (16, 128))
DECODED, DECODED_TOKENS = (Workload("distilgpt2", (1, 256)), Workload("smollm2", (1, 256))), 48
THREAD_COUNTS = (1, 2, 4)
STEP_TARGETS = {"resnet50": 0.7}  # The transformers have none, since their steps run close to the FMA peak.


def share_of_peak(workload, ours, peak):
    rate, most = ours.all("flops")[0] / ours.seconds, max(peak.all("flops_rate"))
    return Line(f"{workload}: arithmetic", "GFLOP/s", rate / 1e9, most / 1e9, "FMA peak", None)


def training(workload, budgets, bench):
    def lines(eager, compiled, peak, free, *budgeted):
        best, other = sorted(zip((eager.seconds, compiled.seconds), PYTORCH_MODES, strict=True))
        against = best[0], f"PyTorch {best[1]}"
        return [
            Line(f"{workload}: step", "s", free.seconds, *against, STEP_TARGETS.get(workload.model)),
            Line(f"{workload}: step", "s", free.seconds, other[0], f"PyTorch {other[1]}", None),
            *(
                Line(f"{workload}: step in {budget:,} MiB", "s", ours.seconds, *against, 0.85)
                for budget, ours in zip(budgets, budgeted, strict=True)
            ),
            share_of_peak(workload, free, peak),
        ]

    ours = [bench.train(workload, budget) for budget in (NO_BUDGET, *(f"{each}MiB" for each in budgets))]
    return Trial([*(bench.pytorch(workload, mode) for mode in PYTORCH_MODES), bench.fma_peak(), *ours], lines)


def _inference_jobs(workload, bench):
    """Holdall's runs between its peers'."""
    return [bench.infer(engine, workload, INFERENCE_REPEATS[workload]) for engine in (PEERS[0], OURS, PEERS[1])]


def inference(workload, bench):
    def lines(first, ours, second, peak):
        peers = dict(zip(PEERS, (first, second), strict=True))
        by_speed = zip(sorted(peers, key=lambda name: peers[name].seconds), (1.05, None), strict=True)
        return [
            *(
                Line(f"{workload}: run", "ms", 1e3 * ours.seconds, 1e3 * peers[x].seconds, x, most)
                for x, most in by_speed
            ),
            *(Line(f"{workload}: peak", "MiB", ours.mebibytes, peer.mebibytes, name) for name, peer in peers.items()),
            share_of_peak(workload, ours, peak),
        ]

    return Trial([*_inference_jobs(workload, bench), bench.fma_peak()], lines)


def inference_mean(bench):
    def lines(*measurements):
        first, ours, second = ([1e3 * each.seconds for each in measurements[start::3]] for start in range(3))
        means = map(statistics.geometric_mean, (ours, map(min, first, second)))
        return [Line(f"the geometric mean of those {len(ours)}", "ms", *means, "the faster peer of each", 0.95)]

    return Trial([job for workload in INFERENCE_REPEATS for job in _inference_jobs(workload, bench)], lines)


def depthwise(bench):
    def lines(peer, ours):
        return [Line(f"{DEPTHWISE}: run", "ms", 1e3 * ours.seconds, 1e3 * peer.seconds, PEERS[0], 1.25)]

    return Trial([bench.infer(engine, DEPTHWISE, DEPTHWISE_REPEATS) for engine in (PEERS[0], OURS)], lines)


def decoding(workload, bench):
    def lines(peer, ours):
        measure = f"{workload.model}: one token after {workload.sizes[1]}"
        return [
            Line(measure, "ms", 1e3 * ours.seconds, 1e3 * peer.seconds, PEERS[0], 1.25),
            Line(f"{measure}, peak", "MiB", ours.mebibytes, peer.mebibytes, PEERS[0], None),
        ]

    return Trial([bench.decode(engine, workload, DECODED_TOKENS) for engine in (PEERS[0], "Holdall")], lines)


def first_result(bench):
    suffixes = ".onnx", ".hold"

    def lines(*measurements):
        peer, *ours = (statistics.median(each.all("first_result_seconds")) for each in measurements)
        return [
            Line(f"{STARTED}: from the process's start to a result, from `{suffix}`", "s", seconds, peer, PEERS[0])
            for seconds, suffix in zip(ours, suffixes, strict=True)
        ]

    ours = [bench.infer(OURS, STARTED, 1, suffix) for suffix in suffixes]
    return Trial([bench.infer(PEERS[0], STARTED, 1), *ours], lines)


def _thread_lines(one, two, four):
    """The targets are for a machine of two cores."""
    return [
        Line(f"{THREADED}: 2 threads", "s", two.seconds, one.seconds, "1 thread", 1 / 1.8),
        Line(f"{THREADED}: 4 threads", "s", four.seconds, two.seconds, "2 threads", 1.2),
    ]


def training_threads(bench):
    return Trial([bench.train(THREADED, NO_BUDGET, threads=count) for count in THREAD_COUNTS], _thread_lines)


def inference_threads(bench):
    repeat = INFERENCE_REPEATS[THREADED]
    return Trial([bench.run(THREADED, NO_BUDGET, repeat, threads=count) for count in THREAD_COUNTS], _thread_lines)


def inference_rows():
    for workload in INFERENCE_REPEATS:
        yield Row(f"infer-{workload}".replace(" ", "-"), partial(inference, workload), workload, starts=2)
        if workload == THREADED:
            yield Row(f"threads-run-{workload.model}", inference_threads, workload, starts=2)
    yield Row("infer-mean", inference_mean, "mean", starts=2)
    yield Row(f"depthwise-{DEPTHWISE.model}", depthwise, DEPTHWISE, starts=4)
    for workload in DECODED:
        yield Row(f"decode-{workload.model}", partial(decoding, workload), workload, starts=2)
    yield Row(f"start-{STARTED.model}", first_result, "start", starts=5)
