"""Decoding, tuning and writing GGUF files against their targets, beside llama.cpp, as Markdown. Linux only.

    python benchmarks/gguf_models.py                   every row
    python benchmarks/gguf_models.py speed-360M lora   the rows whose names hold one of these words

It needs llama-cpp-python, which pip compiles for this machine. The exit status is 1 if a target is missed.
"""

import json
import statistics
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import gguf_files
import numpy as np
from gguf_workers import HOLDALL, LLAMA_CPP, TOGETHER
from language_models import LORA, RANK, command_job, measure_chosen, peak
from measuring import MIB, NO_BUDGET, Job, JobFailed, Line, Row, Trial, parser_with_shared_flags, positive

import holdall as ha
from holdall.data.text.tokenizer import Tokenizer

KINDS = ("Q4_K_M", "Q4_0", "Q8_0")
PROMPT_TOKENS, NEW_TOKENS, LIMITED_TOKENS = 256, 33, 5
TEXT_TOKENS, LORA_TOKENS, TOGETHER_TOKENS = 512, 256, 64
LOSS_TOKENS, LOSS_RATE, HELD_OUT_ROWS = 128, 5e-4, 16
STEP_ROWS = {"qwen-0.5B": (128, "sgd", "--no-spill"), "qwen-3B": (256, "sgd", "--no-spill"), "llama-8B": (384, "adamw")}


def job(label, worker, /, **arguments):
    return Job(label, (str(Path(__file__).with_name("gguf_workers.py")), worker, json.dumps(arguments)))


def median(measurement, key):
    return statistics.median(measurement.all(key))


def prompt_seconds(measurement):
    return statistics.median(steps[0] for steps in measurement.all("step_seconds"))


class Cases:
    """The rows. Each method takes a bench last, makes the files that it needs, and gives a `Trial`."""

    def __init__(self, options):
        self.options, self.file = options, partial(gguf_files.smollm2, options.files.resolve())
        self.text = options.text.read_text() if options.text else "\n".join(dict.fromkeys(topics.values()))

    def _rows(self, bench, path, count, length, name="texts", skipped=0):
        """An array file with rows of tokens from all over the text. No two rows overlap."""
        tokens = Tokenizer(ha.load(path)).encode(self.text)
        rows = np.reshape(tokens[: len(tokens) // length * length], (-1, length))
        np.save(file := bench.folder / f"{name}.npy", np.random.default_rng(0).permutation(rows)[skipped:][:count])
        return file

    def _generate(self, bench, engine, path, length=PROMPT_TOKENS, count=NEW_TOKENS, **settings):
        tokenizer = Tokenizer(ha.load(path))
        prompt = tokenizer.decode(tokenizer.encode(" ".join(self.text.split()[:length]))[:length])
        text = {"prompt": prompt, "tokens": tokenizer.encode(prompt), "count": count}
        label = f"{engine} on {path.name}" + f", {settings}" * bool(settings)
        return job(label, "generate", engine=engine, path=str(path), **text, threads=bench.threads, settings=settings)

    def _perplexity(self, bench, engine, path, texts):
        settings = {"engine": engine, "path": str(path), "texts": str(texts), "threads": bench.threads}
        return job(f"{engine}'s perplexity on {path.name}", "perplexity", **settings)

    def speed(self, size, kind, bench):
        def lines(ours, peer, memory):
            rate = max(ours.all("weight_bytes")) / ours.seconds
            return [
                Line(f"a token after {PROMPT_TOKENS}", "ms", ours.seconds * 1e3, peer.seconds * 1e3, LLAMA_CPP),
                Line("that prompt", "ms", prompt_seconds(ours) * 1e3, prompt_seconds(peer) * 1e3, LLAMA_CPP, 0.909),
                Line("peak", "MiB", ours.mebibytes, peer.mebibytes, LLAMA_CPP),
                Line("weights and cache read", "GB/s", rate / 1e9, max(memory.all("read_rate")) / 1e9, "memory", None),
                Line("to a first token", "s", *(median(x, "start_seconds") for x in (ours, peer)), LLAMA_CPP, None),
            ]

        jobs = [self._generate(bench, engine, self.file(size, kind)) for engine in (HOLDALL, LLAMA_CPP)]
        return Trial([*jobs, job("the memory's bandwidth", "bandwidth", threads=bench.threads)], lines)

    def together(self, size, kind, bench):
        def lines(ours, alone, peer):
            measure, each = f"a token of one of {TOGETHER} texts", ours.seconds * 1e3 / TOGETHER
            return [
                Line(measure, "ms", each, alone.seconds * 1e3, "one text", 0.5),
                Line(measure, "ms", each, peer.seconds * 1e3 / TOGETHER, LLAMA_CPP),
            ]

        path = self.file(size, kind)
        texts = self._rows(bench, path, TOGETHER, TOGETHER_TOKENS)
        shared = {"path": str(path), "texts": str(texts), "count": NEW_TOKENS, "threads": bench.threads}
        runs = (HOLDALL, TOGETHER), (HOLDALL, 1), (LLAMA_CPP, TOGETHER)
        jobs = [job(f"{x} on {rows} of {path.name}", "together", engine=x, rows=rows, **shared) for x, rows in runs]
        return Trial(jobs, lines)

    def perplexity(self, size, kind, bench):
        def lines(*both):
            measure = f"perplexity on {self.options.texts}x{TEXT_TOKENS} tokens"
            ours, peer = (median(each, "perplexity") for each in both)
            return [Line(measure, "", ours, peer, LLAMA_CPP, 1.005)]

        path = self.file(size, kind)
        texts = self._rows(bench, path, self.options.texts, TEXT_TOKENS)
        return Trial([self._perplexity(bench, engine, path, texts) for engine in (HOLDALL, LLAMA_CPP)], lines)

    def _budgeted(self, bench, path, **text):
        budget = {"process_budget": f"{self.options.budget}MiB", "spill_dir": str(bench.folder)}
        return self._generate(bench, HOLDALL, path, **text, **budget)

    def _streaming_lines(self, where, ours, free, reader):
        read_seconds = max(ours.all("read_bytes")) / median(reader, "read_rate")
        source, seconds = max(("no budget", free.seconds), ("reading", read_seconds), key=lambda each: each[1])
        differing = sum(a != b for a, b in zip(ours.all("tokens")[0], free.all("tokens")[0], strict=False))
        return [
            Line(f"a token, streaming {max(ours.all('read_bytes')) / MIB:.0f} MiB from {where}", "ms",
                 ours.seconds * 1e3, seconds * 1e3, source, 1.2),
            Line("peak", "MiB", ours.mebibytes, self.options.budget, "budget"),
            Line("tokens that differ", "", differing, 0, "no budget"),
        ]  # fmt: skip

    def streamed(self, bench):
        def lines(free, ours, reader):
            return [
                *self._streaming_lines("the page cache", ours, free, reader),
                Line("that token", "ms", ours.seconds * 1e3, free.seconds * 1e3, "no budget", None),
                Line("the prompt", "s", prompt_seconds(ours), prompt_seconds(free), "no budget", None),
            ]

        path = self.file(self.options.sizes[0], KINDS[0])
        jobs = [self._generate(bench, HOLDALL, path), self._budgeted(bench, path)]
        return Trial([*jobs, job("reading the file", "reading", path=str(path), passes=2)], lines)

    def limited(self, bench):
        """In a cgroup the page cache counts too, so what does not fit comes from the disk."""

        def lines(free, ours, reader, *peers):
            if ended := ours.all("ended")[0]:
                raise JobFailed(ended)
            result = self._streaming_lines("the disk", ours, free, reader)
            for name, peer in zip(peer_names, peers, strict=True):
                ended = peer.all("ended")[0]
                theirs = 0 if ended else peer.seconds * 1e3
                result += [
                    Line("that token", "ms", ours.seconds * 1e3, theirs, name + f" ({ended})" * bool(ended), None)
                ]
            return result

        path, text = self.file(self.options.sizes[0], KINDS[0]), {"length": 16, "count": LIMITED_TOKENS}
        peer_names = {LLAMA_CPP: {}, f"{LLAMA_CPP} without repacking": {"repacks": False}}
        inside = [self._budgeted(bench, path, **text), job("reading the file", "reading", path=str(path), passes=1)]
        inside += [self._generate(bench, LLAMA_CPP, path, **text, **each) for each in peer_names.values()]
        limit = {"path": str(path), "limit_bytes": self.options.budget * MIB}
        jobs = [job(f"{x.label}, in a cgroup", "limited", arguments=x.arguments, **limit) for x in inside]
        return Trial([self._generate(bench, HOLDALL, path, **text), *jobs], lines)

    def _train(self, bench, model, data, steps, budget, *flags):
        words = ["train", model, "--data", data, "--batch-size", 1, "--steps", steps, "--no-checkpoint", *LORA, *flags]
        return command_job(bench, f"LoRA on {Path(model).name}", budget, *words)

    def _random_rows(self, bench):
        np.save(data := bench.folder / "tokens.npy", np.random.default_rng(0).integers(1000, size=(8, LORA_TOKENS)))
        return data

    def lora_memory(self, name, bench):
        budget, *flags = STEP_ROWS[name]
        model, data = gguf_files.shaped(bench.folder, name), self._random_rows(bench)
        step = self._train(bench, model, data, 1, f"{budget}MiB", "--optimizer", *flags)
        return Trial([step], lambda ours: [peak(f"1x{LORA_TOKENS}, {' '.join(flags)}", ours, budget)])

    def lora_step(self, bench):
        size, data = self.options.sizes[0], self._random_rows(bench)
        models = self.file(size, "Q4_0"), gguf_files.hub_name(size)
        jobs = [self._train(bench, each, data, 1 + bench.steps, NO_BUDGET) for each in models]
        measure = f"a step of 1x{LORA_TOKENS} on {size} in Q4_0"
        return Trial(jobs, lambda ours, wide: [Line(measure, "s", ours.seconds, wide.seconds, "bfloat16")])

    def lora_loss(self, bench):
        def lines(ours, peer):
            first, last = (ours.all("evaluations")[0][at]["loss"] for at in (0, -1))
            measure = f"held-out loss after {steps} steps of 1x{LOSS_TOKENS}, from {first:.4f}"
            return [Line(measure, "nats", last, median(peer, "loss"), "PEFT", 1.02)]

        path, steps = self.file("135M", "Q4_0"), self.options.loss_steps
        data = self._rows(bench, path, steps, LOSS_TOKENS)
        held_out = self._rows(bench, path, HELD_OUT_ROWS, LOSS_TOKENS, "held-out", steps)
        ours = self._train(bench, path, data, steps, NO_BUDGET, "--eval", held_out, "--lr", LOSS_RATE, "--no-shuffle")
        files = {"path": str(path), "data": str(data), "held_out": str(held_out)}
        return Trial([ours, job("PEFT", "peft_loss", **files, rank=RANK, rate=LOSS_RATE, threads=bench.threads)], lines)

    def write(self, bench):
        def lines(written, ours, theirs):
            both = (median(each, "perplexity") for each in (ours, theirs))
            return [
                Line(f"writing, in {median(written, 'seconds'):.0f} s: peak", "MiB", written.mebibytes, 128, "budget"),
                Line("llama.cpp's perplexity on that file", "", *both, "on its own", 1.01),
            ]

        size = self.options.sizes[0]
        paths = bench.folder / "written.gguf", self.file(size, KINDS[0])
        texts = self._rows(bench, paths[1], self.options.texts, TEXT_TOKENS)
        writing = job(
            f"writing {size}", "convert", source=gguf_files.hub_name(size), path=str(paths[0]), budget="128MiB"
        )
        return Trial([writing, *(self._perplexity(bench, LLAMA_CPP, each, texts) for each in paths)], lines)

    def rows(self):
        files = [(size, kind) for size in self.options.sizes for kind in KINDS]
        trials = {f"speed-{size}-{kind}": partial(self.speed, size, kind) for size, kind in files}
        trials |= {f"together-{x}-{kind}": partial(self.together, x, kind) for x, kind in files if "Q4" in kind}
        trials |= {"streamed": self.streamed}
        trials |= {f"perplexity-{size}-{kind}": partial(self.perplexity, size, kind) for size, kind in files}
        trials |= {f"lora-{name}": partial(self.lora_memory, name) for name in STEP_ROWS}
        trials |= {
            "lora-step": self.lora_step,
            "lora-loss": self.lora_loss,
            "write": self.write,
            "limited": self.limited,
        }
        return [Row(name, trial, name) for name, trial in trials.items()]


def main():
    parser = parser_with_shared_flags(__doc__)
    parser.set_defaults(steps=1)
    add, folder = parser.add_argument, Path(__file__).resolve().parents[1] / "models" / "gguf"
    add(
        "--files", type=Path, default=folder, help="where 1.7B-Q4_0.gguf and the like are, or go (default: models/gguf)"
    )
    add("--sizes", type=lambda text: text.split(","), default="1.7B,360M", help="of SmolLM2 (default: %(default)s)")
    add("--budget", type=positive, default=256, metavar="MIB", help="for `streamed` and `limited` (default: 256)")
    add("--text", type=Path, metavar="FILE", help="default: Python's reference pages")
    add(
        "--texts", type=positive, default=3, metavar="N", help=f"of {TEXT_TOKENS} tokens, for a perplexity (default: 3)"
    )
    add("--loss-steps", type=positive, default=40, metavar="N", help="for `lora-loss` (default: 40)")
    return measure_chosen(parser, Cases)


if __name__ == "__main__":
    sys.exit(main())
