"""Fine-tuning language models against the targets for memory, speed and loss, as Markdown. Linux only.

    python benchmarks/language_models.py                every row
    python benchmarks/language_models.py lora narrow    the rows whose names hold one of these words

The exit status is 1 if a target is missed. `full` needs about 35 GiB of disk, and `large` 16 GiB.
"""

import json
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from measuring import (
    MIB,
    MISSED,
    NO_BUDGET,
    Line,
    Row,
    Trial,
    chosen_rows,
    conditions,
    markdown_table,
    open_bench,
    parser_with_shared_flags,
    positive,
    worker_job,
)
from random_models import write_random
from targets import HEADER, measure_rows

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LLAMA_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
}
RANK = 8
LORA, NARROW = ("--lora", RANK), ("--dtype", "bfloat16", "--optimizer", "adamw8bit")
LOSS_LENGTH, HELD_OUT_BLOCKS = 128, 32
CHARACTERS_FOR_A_TOKEN = 8  # More than prose has, so that a chat is long enough to be cut.


def command_job(bench, label, budget, *words, until=None):
    words = [*words, "--budget", budget, "--threads", bench.threads, "--spill-dir", bench.folder]
    label = f"{label}, {'no budget' if budget == NO_BUDGET else budget}"
    return worker_job(label, "command", words=[*map(str, words)], scratch=str(bench.folder), until=until)


class Cases:
    """The rows. Each method takes a bench, makes the files that it needs there, and gives a `Trial`."""

    def __init__(self, options):
        self.small, self.medium, self.large = options.small, options.medium, options.large
        self.loss_steps, self.picture = options.loss_steps, options.picture
        self.text = options.text.read_text() if options.text else "\n".join(dict.fromkeys(topics.values()))

    def _chats(self, bench, name, sizes):
        """A file with a chat of each number of characters."""
        path, text = bench.folder / f"{name}.jsonl", self.text * (1 + max(sizes) // len(self.text))
        with open(path, "w") as file:
            for number, size in enumerate(sizes):
                words = text[number * 997 % (len(text) - size) :][:size]
                turns = {"user": words[: size // 5], "assistant": words[size // 5 :]}
                print(json.dumps({"messages": [{"role": x, "content": turns[x]} for x in turns]}), file=file)
        return path

    def _train(self, bench, model, size, length, budget, *flags, steps=1):
        """Steps on chats that are all cut to one length."""
        data = self._chats(bench, f"{size}x{length}", [length * CHARACTERS_FOR_A_TOKEN] * size * 4)
        words = ["train", model, "--data", data, "--batch-size", size, "--max-length", length, "--steps", steps, *flags]
        words += ["--train-on", "all"]
        return command_job(bench, f"{Path(model).name} {size}x{length}", budget, *words)

    def lora(self, bench):
        def lines(peer, tight, usual, ours, free):
            if self.picture:
                from drawing import draw

                title = f"A LoRA step of {Path(self.medium).name} on 512 tokens, on {bench.threads} threads"
                by_budget = {"128 MiB": tight, "256 MiB": usual, "512 MiB": ours, "none": free}
                draw(self.picture, title, by_budget, {"Transformers with PEFT": peer}, self.medium)
            return [
                Line("1x512: peak", "MiB", ours.mebibytes, 512, "budget"),
                Line("1x512: peak", "MiB", ours.mebibytes, peer.mebibytes, "PEFT", None),
                written("1x512 in 512 MiB", ours),
                Line("1x512 in 512 MiB: step", "s", ours.seconds, peer.seconds, "PEFT", 1.1),
                Line("1x512 with no budget: step", "s", free.seconds, peer.seconds, "PEFT", 0.75),
                started("1x512 in 512 MiB", ours),
                *(
                    line
                    for each, budget in ((usual, 256), (tight, 128))
                    for work in [f"1x512 in {budget} MiB"]
                    for line in (peak("1x512", each, budget), written(work, each, None), started(work, each))
                ),
            ]

        steps, budgets = 1 + bench.steps, ("128MiB", "256MiB", "512MiB", NO_BUDGET)
        settings = {"model": self.medium, "sizes": (1, 512), "rank": RANK, "repeat": steps, "threads": bench.threads}
        ours = [self._train(bench, self.medium, 1, 512, each, *LORA, steps=steps) for each in budgets]
        return Trial([worker_job("PEFT 1x512", "peft", **settings), *ours], lines)

    def defaults(self, bench):
        """Chats of many lengths, with a median of about 250 tokens. It stops where step 1 would begin."""

        def lines(ours):
            return [started("500 chats of many lengths, in 256 MiB", ours)]

        data = self._chats(bench, "mixed", np.random.default_rng(0).lognormal(7, 0.7, 500).astype(int).tolist())
        words = ["train", self.medium, "--data", data, *LORA]
        return Trial([command_job(bench, "the default settings", "256MiB", *words, until="settings:")], lines)

    def padding(self, bench):
        """The file's order is random, so with --no-shuffle a batch mixes lengths, and is padded to its longest chat."""

        def lines(mixed, grouped):
            before, after = (statistics.median(map(sum, each.all("step_seconds"))) for each in (mixed, grouped))
            return [Line(f"steps of an epoch of {len(sizes)} chats", "s", after, before, "not grouped", 1 / 1.5)]

        sizes = np.random.default_rng(0).lognormal(6, 0.7, 96).astype(int).tolist()
        words = ["train", self.small, "--data", self._chats(bench, "mixed", sizes), "--batch-size", 8, "--epochs", 1]
        orders = {"not grouped": ["--no-shuffle"], "grouped": []}
        return Trial([command_job(bench, x, NO_BUDGET, *words, *LORA, *flags) for x, flags in orders.items()], lines)

    def full(self, bench):
        def lines(ours):
            return [peak("4x512, with saving", ours, 256), written("4x512", ours, None)]

        return Trial([self._train(bench, self.medium, 4, 512, "256MiB", "--no-checkpoint")], lines)

    def narrow(self, bench):
        def lines(wide, narrow, wide_plan, narrow_plan):
            (first, wide_loss), (_, narrow_loss) = (
                [each.all("evaluations")[0][at]["loss"] for at in (0, -1)] for each in (wide, narrow)
            )
            wide_bytes, narrow_bytes = (max(each.all("written_bytes")) / MIB for each in (wide_plan, narrow_plan))
            measure = f"held-out loss after {self.loss_steps} steps of 1x{LOSS_LENGTH}, from {first:.4f}"
            return [
                Line(measure, "nats", narrow_loss, wide_loss, "float32", 1.01),
                Line("planned writes of a step in 128 MiB", "MiB", narrow_bytes, wide_bytes, "float32", None),
            ]

        # Each tenth of the text gives a piece from its end, so that the two parts are alike and share no sentence.
        tenth, piece = len(self.text) // 10, HELD_OUT_BLOCKS * LOSS_LENGTH * 4 // 10
        parts = [self.text[number * tenth :][:tenth] for number in range(10)]
        (data := bench.folder / "prose.txt").write_text("\n".join(each[:-piece] for each in parts))
        (held_out := bench.folder / "held-out.txt").write_text("\n".join(each[-piece:] for each in parts))
        sizes = ["--batch-size", 1, "--max-length", LOSS_LENGTH]
        train = ["train", self.small, "--data", data, "--eval", held_out, "--steps", self.loss_steps, "--no-checkpoint"]
        plan = ["plan", self.small, "--train", "--input", data]
        jobs = [
            command_job(bench, f"{words[0]} in {name}", budget, *words, *sizes, *flags)
            for words, budget in ((train, NO_BUDGET), (plan, "128MiB"))
            for name, flags in (("float32", ()), ("bfloat16", NARROW))
        ]
        return Trial(jobs, lines)

    def large_model(self, bench):
        def lines(ours):
            return [peak("1x256", ours, 512), Line("planning", "s", max(ours.all("plan_seconds")), 20, "goal")]

        model = self.large or write_random(bench.folder / "llama-8b", LLAMA_8B)
        return Trial([self._train(bench, model, 1, 256, "512MiB", *LORA, "--tokenizer", self.small)], lines)

    def long(self, bench):
        job = self._train(bench, self.small, 1, 8192, "192MiB", *LORA)
        return Trial([job], lambda ours: [peak("1x8192", ours, 192), written("1x8192", ours, None)])

    def longest(self, bench):
        def lines(ours):
            measure = f"1x32768: predicted peak, planned in {max(ours.all('plan_seconds')):.1f} s"
            return [Line(measure, "MiB", predicted(ours), 512, "budget")]

        words = ["plan", self.medium, "--train", "--shape", "input_ids=1x32768", *LORA]
        return Trial([command_job(bench, "plan 1x32768", "512MiB", *words)], lines)

    def batch(self, bench):
        """Eight examples get 1.15 times the least budget in which one writes nothing. Tokens stand in for text."""
        words = ["plan", self.small, "--train", "--shape", "input_ids=1x2048", *LORA, "--no-spill"]
        [one] = bench.measure([job := command_job(bench, "plan 1x2048", "min", *words)]).values()
        if one.failure:
            return Trial([job], predicted)

        def lines(ours):
            return [
                Line("8x2048: predicted peak", "MiB", predicted(ours), predicted(one), "1x2048", 1.15),
                peak("8x2048", ours, 1.15 * predicted(one)),
                written("8x2048", ours),
            ]

        np.save(data := bench.folder / "tokens.npy", np.random.default_rng(0).integers(1000, size=(8, 2048)))
        words, budget = ["train", self.small, "--data", data, "--steps", 1, *LORA], int(1.15 * predicted(one) * 1024)
        return Trial([command_job(bench, "8x2048", f"{budget}KiB", *words)], lines)

    def rows(self):
        trials = {"lora": self.lora, "defaults": self.defaults, "full": self.full}
        trials |= {"padding": self.padding, "narrow": self.narrow, "large": self.large_model, "context-8k": self.long}
        trials |= {"context-32k": self.longest, "batch": self.batch}
        return [Row(name, trial, name) for name, trial in trials.items()]


def predicted(ours):
    return max(ours.all("process_bytes")) / MIB


def peak(work, ours, budget):
    return Line(f"{work}: peak, with a step of {ours.seconds:.1f} s", "MiB", ours.mebibytes, budget, "budget")


def written(work, ours, limit=1):
    return Line(f"{work}: written in a step", "MiB", max(ours.all("written_bytes")) / MIB, 0, "nothing", limit)


def started(work, ours):
    return Line(f"{work}: from the command to step 1", "s", statistics.median(ours.all("start_seconds")), 15, "goal")


def model_name(given):
    """A name that holds in any folder."""
    return str(Path(given).resolve()) if Path(given).exists() else given


def measure_chosen(parser, cases):
    """Measures the rows that the command line chooses, prints the table, and returns the exit status."""
    options, rows = chosen_rows(parser, lambda options: cases(options).rows())
    lines = []
    for row in rows:
        with open_bench(options) as bench:  # One for each row, since their files are large.
            lines += measure_rows([row], bench)[0]
    print(conditions(options), markdown_table(HEADER, lines), sep="\n\n")
    return int(any(cells[-1].startswith(MISSED) for cells in lines))


def main():
    parser = parser_with_shared_flags(__doc__)
    parser.set_defaults(steps=1)
    parser.add_argument("--small", default=SMALL, type=model_name, help=f"default: {SMALL}")
    parser.add_argument("--medium", default=MEDIUM, type=model_name, help=f"default: {MEDIUM}")
    parser.add_argument("--large", type=model_name, help="default: one that is made with Llama-3.1-8B's shapes")
    parser.add_argument("--picture", type=Path, metavar="FILE.svg", help="draw the row `lora`")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's reference pages")
    parser.add_argument("--loss-steps", type=positive, default=200, metavar="N", help="for `narrow` (default: 200)")
    return measure_chosen(parser, Cases)


if __name__ == "__main__":
    sys.exit(main())
