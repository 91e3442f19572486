"""The smallest published shapes of Qwen3.5 and Gemma 4 against their targets, as Markdown. Linux only.

    python benchmarks/recent_families.py           every row
    python benchmarks/recent_families.py length    the rows whose names hold one of these words

The exit status is 1 if a target is missed.
"""

import sys
from functools import partial

import numpy as np
from language_models import LORA, RANK, command_job, measure_chosen, peak, started, written
from measuring import MIB, NO_BUDGET, Line, Row, Trial, parser_with_shared_flags, worker_job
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
GEMMA4_SMALLEST = {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
}
# In float32, PEFT would need 9 GiB more for the rest of this table, of which no step reads a row.
SHORTER_TABLE = {"vocab_size_per_layer_input": 1024}
LENGTH = 512


class Cases:
    """The rows, as in language_models.py. Tokens stand in for text."""

    def _train(self, bench, model, length, budget, steps):
        data = bench.folder / f"{length}.npy"
        np.save(data, np.random.default_rng(0).integers(1000, size=(steps, length)))
        words = ["train", model, "--data", data, "--batch-size", 1, "--steps", steps, *LORA]
        return command_job(bench, f"1x{length}", budget, *words)

    def lora(self, config, for_time, bench):
        def lines(peer, tight, free):
            work = f"1x{LENGTH} in 256 MiB"
            return [
                peak(work, tight, 256),
                Line(f"1x{LENGTH}: peak", "MiB", tight.mebibytes, peer.mebibytes, "PEFT", None),
                written(work, tight, None),
                started(work, tight),
                Line(f"1x{LENGTH} with no budget: step", "s", free.seconds, peer.seconds, "PEFT"),
            ]

        whole = write_random(bench.folder / "whole", config)
        model = write_random(bench.folder / "timed", config | for_time) if for_time else whole
        steps, settings = 1 + bench.steps, {"model": str(model), "sizes": (1, LENGTH), "rank": RANK}
        peer = worker_job(f"PEFT 1x{LENGTH}", "peft", **settings, repeat=steps, threads=bench.threads)
        runs = (whole, "256MiB"), (model, NO_BUDGET)
        return Trial([peer, *(self._train(bench, each, LENGTH, budget, steps) for each, budget in runs)], lines)

    def length(self, short, bench):
        def lines(few, many, tight):
            work, source = f"one layer at 1x{10 * short}", f"1x{short}"
            planned = (max(each.all("peak_bytes")) / MIB for each in (many, few))
            return [
                Line(f"{work}: step", "s", many.seconds, few.seconds, source, 10),
                Line(f"{work}: planned memory", "MiB", *planned, source, 10),
                peak(f"{work} in 256 MiB", tight, 256),
            ]

        model = write_random(bench.folder / "layer", ONE_LAYER)
        runs = (
            (short, NO_BUDGET, 20 * bench.steps),
            (10 * short, NO_BUDGET, 3 * bench.steps),
            (10 * short, "256MiB", 1),
        )
        return Trial([self._train(bench, model, length, budget, 1 + steps) for length, budget, steps in runs], lines)

    def rows(self):
        trials = {
            "lora-qwen3.5": partial(self.lora, QWEN35_SMALLEST, {}),
            "lora-gemma4": partial(self.lora, GEMMA4_SMALLEST, SHORTER_TABLE),
            **{f"length-{short}": partial(self.length, short) for short in (LENGTH, 4 * LENGTH)},
        }
        return [Row(name, trial, name) for name, trial in trials.items()]


def main():
    parser = parser_with_shared_flags(__doc__)
    parser.set_defaults(steps=1)
    return measure_chosen(parser, lambda options: Cases())


if __name__ == "__main__":
    sys.exit(main())
