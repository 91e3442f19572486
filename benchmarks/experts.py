"""Qwen3-30B-A3B's shapes in Q4_0, with random weights, against the targets for experts, as Markdown. Linux only.

    python benchmarks/experts.py             every row; the file takes 17 GB, and is kept
    python benchmarks/experts.py generate    the rows whose names hold one of these words

`generate` needs to make a memory cgroup. The exit status is 1 if a target is missed.
"""

import sys
from functools import partial
from pathlib import Path

import gguf
import gguf_files
import numpy as np
from gguf_models import job
from language_models import LORA, command_job, measure_chosen, peak, started, written
from measuring import MIB, JobFailed, Line, Row, Trial, parser_with_shared_flags, positive
from tokenizers.pre_tokenizers import ByteLevel

QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
LORA_TOKENS, MOST_SECONDS = 128, 600


def declare(writer):
    """Adds the keys of the experts, and a tokenizer of single bytes."""
    writer.add_key_length(QWEN3_30B["head_dim"])
    writer.add_value_length(QWEN3_30B["head_dim"])
    writer.add_expert_count(QWEN3_30B["num_experts"])
    writer.add_expert_used_count(QWEN3_30B["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(QWEN3_30B["moe_intermediate_size"])
    letters = sorted(ByteLevel.alphabet())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*letters, *(f"_{number}" for number in range(len(letters), QWEN3_30B["vocab_size"]))])


def token_bytes(path):
    """What a token uses: its own experts, and all the other weights but the table of tokens."""
    sizes = {each.name: each.n_bytes for each in gguf.GGUFReader(path).tensors if each.name != "token_embd.weight"}
    experts = sum(nbytes for name, nbytes in sizes.items() if "_exps." in name)
    return experts * QWEN3_30B["num_experts_per_tok"] / QWEN3_30B["num_experts"] + sum(sizes.values()) - experts


class Cases:
    """The rows, as in language_models.py."""

    def __init__(self, options):
        self.options = options

    def _file(self):
        folder, name = self.options.files.resolve(), f"qwen3-30B-{self.options.layers}-layers"
        if not (path := folder / f"{name}-Q4_0.gguf").exists():
            folder.mkdir(parents=True, exist_ok=True)
            config = QWEN3_30B | {"num_hidden_layers": self.options.layers}
            gguf_files.shaped(folder, f"{name}-unfinished", config, declare).rename(path)
        return path

    def _generating(self, bench, prompt, count):
        """The page cache counts in the cgroup too, so whatever does not stay in the budget comes from the disk."""
        path, budget = self._file(), self.options.budget
        words = ["generate", path, "--prompt", prompt, "--max-new-tokens", count, "--temperature", 1, "--seed", 0]
        words += ["--budget", f"{budget}MiB", "--threads", bench.threads, "--spill-dir", bench.folder, "--json"]
        limit = {"path": str(path), "limit_bytes": budget * MIB, "seconds": MOST_SECONDS}
        return job(f"{count} new tokens", "limited", arguments=["-m", "holdall", *map(str, words)], **limit)

    def generate(self, prompt, count, bench):
        def lines(ours):
            if ended := ours.all("ended")[0]:
                raise JobFailed(ended)
            tokens, used = len(prompt) + count - 1, token_bytes(self._file()) / MIB
            read, resident = (max(ours.all(key)) / MIB for key in ("disk_bytes", "resident_bytes"))
            return [
                Line(f"read from the disk for {tokens} token(s)", "MiB", read, tokens * used, "their weights", 1.2),
                Line(f"peak, with a token of {ours.seconds:.2f} s", "MiB", resident, self.options.budget, "budget"),
            ]

        return Trial([self._generating(bench, prompt, count)], lines)

    def lora(self, bench):
        def lines(ours):
            work = f"LoRA on all layers and experts, 1x{LORA_TOKENS}"
            return [peak(work, ours, budget), written(work, ours, None), started(work, ours)._replace(limit=None)]

        np.save(data := bench.folder / "tokens.npy", np.random.default_rng(0).integers(100_000, size=(1, LORA_TOKENS)))
        words, budget = ["train", self._file(), "--data", data, "--steps", 1, "--no-checkpoint"], self.options.budget
        return Trial([command_job(bench, "LoRA", f"{budget}MiB", *words, "--batch-size", 1, *LORA)], lines)

    def rows(self):
        # A single token finds nothing in memory, so its figure does not depend on how random weights route.
        trials = {"generate-one": partial(self.generate, "O", 1), "generate-text": partial(self.generate, "Once", 16)}
        return [Row(name, trial, name) for name, trial in (trials | {"lora": self.lora}).items()]


def main():
    parser = parser_with_shared_flags(__doc__)
    add, folder = parser.add_argument, Path(__file__).resolve().parents[1] / "models" / "gguf"
    add("--files", type=Path, default=folder, help="where the file is, or goes (default: models/gguf)")
    add("--layers", type=positive, default=QWEN3_30B["num_hidden_layers"], help="default: %(default)s")
    add("--budget", type=positive, default=2048, metavar="MIB", help="default: %(default)s")
    return measure_chosen(parser, Cases)


if __name__ == "__main__":
    sys.exit(main())
