"""Measures exported models from C++, with no Python in the process, beside `ha.compile`.

    scripts/benchmark exported [--rounds N] [--sanitizers]

It needs CMake and a C++ compiler. --sanitizers builds the library twice more, which takes minutes.
"""

import json
import re
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import zoo
from measuring import MIB, Line, conditions, markdown_table, open_bench, parser_with_shared_flags

import holdall as ha

ROOT = Path(__file__).resolve().parents[1]
SIZES = {"distilbert": (1, 128), "resnet50": (1,), "vit": (1,)}
STARTS, RUNS = 9, 6


def output_of(*command, **settings):
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, text=True, **settings).stdout


def built(source, folder, *flags, library=None):
    """Compiles a program against an exported folder's headers, and its library unless another's folder is given."""
    library, program = library or folder / "lib", folder.with_name(Path(source).stem)
    linking = f"-L{library}", f"-Wl,-rpath,{library}", "-lholdall", "-pthread"
    output_of("c++", "-O1", *flags, ROOT / source, f"-I{folder}/include", *linking, "-o", program)
    return program


class Exported:
    """A model's folder, with files of its inputs and the output that Python gives for them."""

    def __init__(self, bench, name, **options):
        model, feed = ha.load(zoo.model_path(name)), zoo.feed(name, *SIZES[name])
        self.scratch, self.folder = bench.folder, bench.folder / name
        shapes = {key: array.shape for key, array in feed.items()}
        self.figures = ha.export(model, self.folder, shape=shapes, threads=bench.threads, **options)
        self.inputs = [bench.folder / f"{name}-{key}.bin" for key in model.inputs]
        for key, path in zip(model.inputs, self.inputs, strict=True):
            feed[key].tofile(path)
        self.expected = ha.compile(model, threads=bench.threads)(feed)["logits"]

    def run(self, program, *arguments):
        return output_of(program, self.folder / "model", *arguments, *self.inputs, cwd=self.scratch)

    def differing_bytes(self, *names):
        files = ((self.scratch / name).read_bytes() for name in names)
        return sum(a != b for raw in files for a, b in zip(raw, self.expected.tobytes(), strict=True))


def sharing(bench, name):
    exported = Exported(bench, name)
    printed = exported.run(built("examples/exported/shared_weights.cpp", exported.folder))
    first, second = (int(each) / 1024 for each in re.findall(r"(\d+) KiB", printed))
    own = exported.figures["arena_bytes"] + exported.expected.nbytes + sum(x.stat().st_size for x in exported.inputs)
    differing = exported.differing_bytes("first.bin", "second.bin")
    yield Line(f"{name}: bytes of two networks' outputs that differ from Python's", "", differing, 0, "goal")
    yield Line(f"{name}: a further network", "MiB", second, own / MIB, "its arena, inputs and outputs", 1.05)
    yield Line(f"{name}: a further network", "MiB", second, first, "the first", None)


def timed(exported, program):
    """One process's time to its first result, its median later run, and its peak. Both sides read CLOCK_MONOTONIC."""
    started = time.monotonic_ns()
    figures = json.loads(exported.run(program, RUNS))
    ends = figures["ends_ns"]
    later = statistics.median(after - before for before, after in pairwise(ends))
    return (ends[0] - started) / 1e6, later / 1e6, figures["peak_kib"] / 1024


def start(bench):
    exported = Exported(bench, "distilbert")
    program = built("benchmarks/exported_runs.cpp", exported.folder)
    first, later, _ = zip(*(timed(exported, program) for _ in range(STARTS * bench.rounds)), strict=True)
    measure = "distilbert 1x128: from the process's start to a result"
    yield Line(measure, "ms", statistics.median(first), statistics.median(later), "one run", 1.5)


def lean(bench):
    free = Exported(bench, "vit")
    program = built("benchmarks/exported_runs.cpp", free.folder)
    _, fastest, _ = timed(free, program)
    exported = Exported(bench, "vit", process_budget="24MiB", spill=False)
    _, later, peak = timed(exported, program)
    yield Line("vit: the whole process", "MiB", peak, 24, "budget")
    yield Line(
        "vit: bytes of that output that differ from Python's", "", exported.differing_bytes("first.bin"), 0, "goal"
    )
    yield Line("vit: a run in 24 MiB", "ms", later, fastest, "no budget", None)


def sanitized(bench, sanitizer):
    """A sanitizer's report, or two runs that differ, end the program with another status than 0."""
    build = ROOT / "build" / f"library-{sanitizer}"
    settings = "PYTHON=OFF", "ONE_ISA=ON", f"SANITIZE={sanitizer}"
    output_of("cmake", "-S", ROOT, "-B", build, *(f"-DHOLDALL_{each}" for each in settings))
    output_of("cmake", "--build", build, "--parallel", bench.threads)
    weights = [ha.Variable(ha.ones((256, 256)).numpy() / (200 + layer), name=f"w{layer}") for layer in range(4)]

    def layers(x):
        for weight in weights:
            x = ha.tanh(x @ weight)
            x = ha.softmax(x @ ha.transpose(x)) @ x
        return x

    model, folder = ha.capture(layers, ha.TensorType(weights[0].dtype, ("rows", 256))), bench.folder / "churned"
    program = None
    for budget in (None, "min"):
        ha.export(model, folder, shape=[{"x": (8, 256)}, {"x": (64, 256)}], budget=budget, threads=3)
        program = program or built("tests/exported/churn.cpp", folder, f"-fsanitize={sanitizer}", library=build)
        # ThreadSanitizer cannot start where addresses are as random as recent kernels make them.
        status = subprocess.run(["setarch", "-R", program, folder / "model", "40"], stdout=sys.stderr).returncode
        measure = f"8 threads making and dropping networks, {sanitizer} sanitizer, budget {budget}: exit status"
        yield Line(measure, "", abs(status), 0, "goal")


def main():
    parser = parser_with_shared_flags(__doc__)
    parser.add_argument("--sanitizers", action="store_true", help="run their rows in place of the others")
    options = parser.parse_args()
    with open_bench(options) as bench:
        if options.sanitizers:
            lines = [*sanitized(bench, "address"), *sanitized(bench, "thread")]
        else:
            lines = [*sharing(bench, "distilbert"), *sharing(bench, "resnet50"), *lean(bench), *start(bench)]
    header = ["measure", "Holdall", "beside", "ratio", "target", "met"]
    print(conditions(options), markdown_table(header, [line.cells() for line in lines]), sep="\n\n")


if __name__ == "__main__":
    main()
