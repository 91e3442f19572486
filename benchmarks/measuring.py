"""Runs Holdall and its peers, each in a process of its own and in turn, so that they meet the same machine."""

import argparse
import contextlib
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import zoo

import holdall as ha
from holdall import _native

MIB = 1 << 20
NO_BUDGET = "1024GiB"  # The command line always has one.
LEARNING_RATE = 1e-5
MET, MISSED = "yes", "**no**"


class Workload(NamedTuple):
    model: str
    sizes: tuple[int, ...]  # Examples, and for text, tokens in each.

    def __str__(self):
        return f"{self.model} {'x'.join(map(str, self.sizes))}"


TRAINING = {
    "distilgpt2": Workload("distilgpt2", (4, 512)),
    "distilbert": Workload("distilbert", (16, 128)),
    "resnet50": Workload("resnet50", (16,)),
    "smollm2": Workload("smollm2", (2, 512)),
}


class Job(NamedTuple):
    """One process. Equal jobs are run once, however many rows read them."""

    label: str
    arguments: tuple[str, ...]  # Python's.
    direct_io: bool = False


class JobFailed(Exception):
    pass


class Measurement:
    """What the runs of one job printed."""

    def __init__(self):
        self.runs, self.failure = [], None

    def all(self, key):
        if self.failure:
            raise JobFailed(self.failure)
        return [run[key] for run in self.runs]

    @property
    def seconds(self):
        """The median step, leaving out each process's first unless it has no other."""
        return statistics.median(each for steps in self.all("step_seconds") for each in steps[1:] or steps)

    @property
    def mebibytes(self):
        return max(self.all("measured_process_bytes")) / MIB


class Line(NamedTuple):
    """The target is `figure <= limit * reference`. With no limit, the line only informs."""

    measure: str
    unit: str
    figure: float
    reference: float
    source: str
    limit: float | None = 1

    def cells(self):
        digits = {"s": 2, "nats": 4, "": 3}.get(self.unit, 1)
        figure, reference = (f"{each:,.{digits}f} {self.unit}".strip() for each in (self.figure, self.reference))
        ratio = f"{self.figure / self.reference:.3f}" if self.reference else ""
        verdict = ["", ""]
        if self.limit is not None:
            verdict = [f"≤ {self.limit:.4g}", MET if self.figure <= self.limit * self.reference else MISSED]
        return [self.measure, figure, f"{self.source}: {reference}", ratio, *verdict]


class Trial(NamedTuple):
    jobs: list[Job]
    lines: Callable[..., list[Line]]  # Takes the jobs' measurements.


class Row(NamedTuple):
    name: str
    trial: Callable[..., Trial]  # Takes a bench. Only a chosen row makes its files.
    group: object  # The jobs of a group run close together.
    starts: int = 1  # How often each round starts each job.


class Bench:
    """Describes jobs, making the files that they need in `folder`, and runs them."""

    def __init__(self, folder, options):
        self.folder, self.threads, self.steps, self.rounds = folder, options.threads, options.steps, options.rounds

    def train(self, workload, budget, *, direct_io=False, warm_up_only=False, threads=None):
        data = self._saved(f"train {workload}", zoo.training_batch(workload.model, *workload.sizes))
        flags = ["--data", data, "--loss", zoo.loss_name(workload.model), "--optimizer", "adamw", "--lr", LEARNING_RATE]
        flags += ["--batch-size", workload.sizes[0], "--steps", 1 if warm_up_only else 1 + self.steps, "--no-shuffle"]
        flags += ["--output", self.folder / "tuned.onnx", "--no-checkpoint"]
        return self._holdall("train", workload, budget, flags, direct_io, threads)

    def run(self, workload, budget, repeat, *, threads=None):
        feed = self._saved(f"run {workload}", zoo.feed(workload.model, *workload.sizes))
        return self._holdall("run", workload, budget, ["--input", feed, "--repeat", repeat], False, threads)

    def pytorch(self, workload, mode):
        settings = {"mode": mode, "rate": LEARNING_RATE, "repeat": 1 + self.steps, "threads": self.threads}
        return worker_job(f"PyTorch {mode}, {workload}", "pytorch", **workload._asdict(), **settings)

    def infer(self, engine, workload, repeat, suffix=".onnx"):
        """Through the engine's Python library."""
        path = zoo.model_path(workload.model)
        if suffix != path.suffix:
            source, path = path, self.folder / f"{workload.model}{suffix}"
            ha.load(source).save(path)
        settings = {"engine": engine, "path": str(path), "repeat": repeat, "threads": self.threads}
        return worker_job(f"{engine} from {suffix}, {workload}", "infer", **workload._asdict(), **settings)

    def decode(self, engine, workload, repeat):
        path = zoo.converted_path(workload.model)
        settings = {"engine": engine, "path": str(path), "repeat": repeat, "threads": self.threads}
        return worker_job(f"{engine} decoding, {workload}", "decode", **workload._asdict(), **settings)

    def new_shapes(self, model, shapes):
        zoo.model_path(model)
        return worker_job(f"{model} at new shapes", "new_shapes", model=model, shapes=shapes, threads=self.threads)

    def fma_peak(self):
        return worker_job("the FMA peak", "fma_peak", folder=str(self.folder), threads=self.threads)

    def disk(self):
        return worker_job("the disk", "disk", folder=str(self.folder))

    def measure(self, jobs, starts=1):
        """Runs the jobs, in reverse order every other time, so that a drift in the machine's speed favours none."""
        measurements = {job: Measurement() for job in jobs}
        for start in range(starts * self.rounds):
            for job, measurement in list(measurements.items())[:: -1 if start % 2 else 1]:
                print(f"measuring {job.label}", file=sys.stderr, flush=True)
                try:
                    measurement.runs.append(_figures(job))
                except JobFailed as failure:
                    measurement.failure = f"{job.label}: {failure}"
        return measurements

    def _holdall(self, command, workload, budget, flags, direct_io=False, threads=None):
        arguments = ["-m", "holdall", command, zoo.model_path(workload.model), *flags, "--budget", budget]
        arguments += ["--threads", threads or self.threads, "--spill-dir", self.folder, "--json"]
        label = f"{command} {workload}, {'no budget' if budget == NO_BUDGET else budget}{', direct I/O' * direct_io}"
        label += f", {threads} threads" * (threads not in (None, self.threads))
        return Job(label, tuple(map(str, arguments)), direct_io)

    def _saved(self, name, arrays):
        path = self.folder / f"{name}.npz"
        if not path.exists():
            np.savez(path, **arrays)
        return path


def worker_job(label, worker, /, **arguments):
    return Job(label, (str(Path(__file__).with_name("workers.py")), worker, json.dumps(arguments)))


def _figures(job):
    os.sync()  # Or this job would pay for writing what the one before has saved.
    environment = os.environ | {"HOLDALL_DIRECT_IO": str(int(job.direct_io))}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # The peers were compiled when they were installed.
    done = subprocess.run([sys.executable, *job.arguments], capture_output=True, text=True, env=environment)
    if done.returncode:
        raise JobFailed(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")
    return json.loads(done.stdout)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def parser_with_shared_flags(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=positive, default=2, help="default: 2")
    parser.add_argument("--steps", type=positive, default=2, help="timed steps, after a first (default: %(default)s)")
    parser.add_argument("--rounds", type=positive, default=1, help="times to start each process (default: 1)")
    scratch = Path(__file__).resolve().parents[1] / "build"
    parser.add_argument("--scratch", type=Path, default=scratch, help="a folder on the disk to test (default: build/)")
    return parser


def chosen_rows(parser, rows_for):
    """Parses the command line, and returns its options and the rows that its words choose. `--list` only names them."""
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--list", action="store_true", help="name the chosen rows, and measure nothing")
    options = parser.parse_args()
    options.scratch = options.scratch.resolve()
    rows = list(rows_for(options))
    if strays := [word for word in options.words if not any(word in row.name for row in rows)]:
        parser.error(f"no row's name holds {strays[0]!r}; --list shows the names")
    rows = [row for row in rows if any(word in row.name for word in options.words or [""])]
    if options.list:
        print(*(row.name for row in rows), sep="\n")
        parser.exit()
    return options, rows


@contextlib.contextmanager
def open_bench(options):
    options.scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        yield Bench(Path(folder), options)


def conditions(options):
    """A sentence on the machine and the versions, to go with the figures."""
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    machine = f"{named[1] if named else platform.machine()} ({_native.current_isa()}), {options.threads} threads"
    versions = [f"Python {platform.python_version()}"]
    for package in ("holdall", "torch", "peft", "onnxruntime", "openvino", "llama-cpp-python"):
        with contextlib.suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    return f"{machine}; {', '.join(versions)}; `--steps {options.steps} --rounds {options.rounds}`."


def markdown_table(header, rows):
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(f"| {line} |" for line in lines)
