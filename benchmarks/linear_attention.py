"""Qwen3.5's smallest published shapes against the targets for memory and speed, as Markdown. Linux only.

    python benchmarks/linear_attention.py           every row
    python benchmarks/linear_attention.py length    the rows whose names hold one of these words

The exit status is 1 if a target is missed.
"""

import sys

import numpy as np
from language_models import LORA, RANK, command_job, measure_chosen, peak, started, written
from measuring import MIB, NO_BUDGET, Line, Row, Trial, parser_with_shared_flags, positive, worker_job
from random_models import write_random

QWEN35_SMALLEST = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": True,
}
# So little else is left that the figures are those of linear attention.
ONE_LAYER = QWEN35_SMALLEST | {"num_hidden_layers": 1, "intermediate_size": 64, "vocab_size": 1024}
LENGTH = 512


class Cases:
    """The rows, as in language_models.py. Tokens stand in for text."""

    def __init__(self, options):
        self.layers = options.layers

    def _train(self, bench, model, length, budget, steps):
        data = bench.folder / f"{length}.npy"
        np.save(data, np.random.default_rng(0).integers(1000, size=(steps, length)))
        words = ["train", model, "--data", data, "--batch-size", 1, "--steps", steps, *LORA]
        return command_job(bench, f"1x{length}", budget, *words)

    def lora(self, bench):
        def lines(peer, tight, free):
            work = f"1x{LENGTH} in 256 MiB"
            return [
                peak(work, tight, 256),
                Line(f"1x{LENGTH}: peak", "MiB", tight.mebibytes, peer.mebibytes, "PEFT", None),
                written(work, tight, None),
                started(work, tight),
                Line(f"1x{LENGTH} with no budget: step", "s", free.seconds, peer.seconds, "PEFT"),
            ]

        model = write_random(bench.folder / "qwen", QWEN35_SMALLEST | {"num_hidden_layers": self.layers})
        steps, settings = 1 + bench.steps, {"model": str(model), "sizes": (1, LENGTH), "rank": RANK}
        peer = worker_job(f"PEFT 1x{LENGTH}", "peft", **settings, repeat=steps, threads=bench.threads)
        return Trial([peer, *(self._train(bench, model, LENGTH, x, steps) for x in ("256MiB", NO_BUDGET))], lines)

    def length(self, bench):
        def lines(short, long, tight):
            work, source = f"one layer at 1x{10 * LENGTH}", f"1x{LENGTH}"
            planned = (max(each.all("peak_bytes")) / MIB for each in (long, short))
            return [
                Line(f"{work}: step", "s", long.seconds, short.seconds, source, 10),
                Line(f"{work}: planned memory", "MiB", *planned, source, 10),
                peak(f"{work} in 256 MiB", tight, 256),
            ]

        model = write_random(bench.folder / "layer", ONE_LAYER)
        runs = (LENGTH, NO_BUDGET, 10 * bench.steps), (10 * LENGTH, NO_BUDGET, bench.steps), (10 * LENGTH, "256MiB", 1)
        return Trial([self._train(bench, model, length, budget, 1 + steps) for length, budget, steps in runs], lines)

    def rows(self):
        return [Row(name, trial, name) for name, trial in {"lora": self.lora, "length": self.length}.items()]


def main():
    parser = parser_with_shared_flags(__doc__)
    layers = QWEN35_SMALLEST["num_hidden_layers"]
    parser.add_argument("--layers", type=positive, default=layers, help=f"for `lora` (default: {layers})")
    return measure_chosen(parser, Cases)


if __name__ == "__main__":
    sys.exit(main())
