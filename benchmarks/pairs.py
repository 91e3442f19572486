"""Embedding models and rerankers inside 200 MiB, beside sentence-transformers. The texts are generated.

    python benchmarks/pairs.py [losses] [speed] [--pairs 256] [--tokens 64]

`losses` compares the first losses of each recipe, with dropout off on both sides. `speed` times `contrastive`, with
dropout, against CachedMultipleNegativesRankingLoss.
"""

import argparse
import csv
import json
import pydoc_data.topics
import random
import re
import sys
import time
from pathlib import Path

from measuring import Job, JobFailed, Line, conditions, markdown_table, open_bench, parser_with_shared_flags, positive

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
BUDGET_MEBIBYTES, RATE, TOLERANCE = 200, 2e-5, 1e-4
COMPARED_STEPS, COMPARED_BATCH, COMPARED_TOKENS = 4, 16, 32
RECIPES = {
    "contrastive, pairs": (EMBEDDER, "contrastive", ("anchor", "positive")),
    "contrastive, triplets": (EMBEDDER, "contrastive", ("anchor", "positive", "negative")),
    "cosine": (EMBEDDER, "cosine", ("sentence1", "sentence2", "score")),
    "bce": (RERANKER, "bce", ("query", "passage", "label")),
}


def _table(path, columns, count, lengths):
    """Rows of random words from Python's manual. The second text has some of the first's."""
    words = sorted(set(re.findall("[a-z]{3,8}", " ".join(pydoc_data.topics.topics.values()))))
    generator = random.Random(0)
    with path.open("w", newline="") as file:
        (writer := csv.writer(file)).writerow(columns)
        for row in range(count):
            first, second, third = (generator.choices(words, k=generator.randint(*lengths)) for _ in range(3))
            last = {"score": round(generator.random(), 2), "label": row % 2}.get(columns[-1], " ".join(third))
            writer.writerow([" ".join(first), " ".join(first[:3] + second[3:]), last][: len(columns)])
    return path


def _model_folder(name, folder, has_dropout):
    from huggingface_hub import snapshot_download

    patterns = ["model.safetensors", "*.json", "*.txt"]
    source = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["onnx/*", "openvino/*"]))
    if has_dropout:
        return source
    if not (copy := folder / name.replace("/", "-")).exists():
        copy.mkdir()
        for path in (each for each in source.iterdir() if each.name != "config.json"):
            (copy / path.name).symlink_to(path)
        config = json.loads((source / "config.json").read_text())
        (copy / "config.json").write_text(json.dumps(config | {key: 0 for key in config if "dropout_prob" in key}))
    return copy


def _ours(bench, model, data, loss, batch, tokens, steps):
    arguments = ["-m", "holdall", "train", model, "--data", data, "--loss", loss, "--batch-size", batch, "--lr", RATE]
    arguments += ["--max-length", tokens, "--steps", steps, "--no-shuffle", "--budget", f"{BUDGET_MEBIBYTES}MiB"]
    arguments += ["--threads", bench.threads, "--spill-dir", bench.folder, "--output", bench.folder / "tuned"]
    return Job(f"Holdall, {data.stem}", (*map(str, arguments), "--no-checkpoint", "--json"))


def _peer(bench, model, data, loss, batch, tokens, steps):
    settings = json.dumps([str(model), str(data), loss, batch, tokens, steps, bench.threads])
    return Job(f"sentence-transformers, {data.stem}", (__file__, "--as-peer", settings))


def peer_figures(folder, data, loss, batch, tokens, steps, threads):
    """Trains with sentence-transformers' own losses, in a plain loop over the rows in their order."""
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
    from sentence_transformers.sentence_transformer import losses

    from holdall.system.limits import peak_resident_bytes

    torch.set_num_threads(threads)
    model = (CrossEncoder if loss == "bce" else SentenceTransformer)(folder, device="cpu").train()
    model.max_seq_length = tokens
    function = {
        "contrastive": losses.MultipleNegativesRankingLoss,
        "cached": losses.CachedMultipleNegativesRankingLoss,
        "cosine": losses.CosineSimilarityLoss,
        "bce": BinaryCrossEntropyLoss,
    }[loss](model)
    optimizer, figures = torch.optim.AdamW(model.parameters(), RATE, fused=True), {"losses": [], "step_seconds": []}
    _, *rows = csv.reader(Path(data).read_text().splitlines())
    for step in range(steps):
        columns = [*map(list, zip(*rows[step * batch : (step + 1) * batch], strict=True))]
        labels = torch.tensor([*map(float, columns.pop())]) if loss in ("cosine", "bce") else None
        inputs = columns if loss == "bce" else [*map(model.preprocess, columns)]
        started = time.perf_counter()
        (value := function(inputs, labels)).backward()
        optimizer.step()
        optimizer.zero_grad()
        figures["step_seconds"].append(time.perf_counter() - started)
        figures["losses"].append(value.item())
    return figures | {"measured_process_bytes": peak_resident_bytes()}


def _measured(bench, *jobs):
    measurements = list(bench.measure(jobs).values())
    if failure := next((each.failure for each in measurements if each.failure), None):
        raise JobFailed(failure)
    return measurements


def _peak(name, ours):
    return Line(f"{name}: peak", "MiB", ours.mebibytes, BUDGET_MEBIBYTES, "the budget").cells()


def losses(bench, options):
    for name, (repository, loss, columns) in RECIPES.items():
        data = _table(bench.folder / f"{name}.csv", columns, COMPARED_STEPS * COMPARED_BATCH, (5, 25))
        recipe = _model_folder(repository, bench.folder, False), data, loss, COMPARED_BATCH, COMPARED_TOKENS
        ours, peer = _measured(bench, *(job(bench, *recipe, COMPARED_STEPS) for job in (_ours, _peer)))
        gap = max(abs(a - b) for a, b in zip(ours.runs[0]["losses"], peer.runs[0]["losses"], strict=True))
        verdict = Line("", "", gap, TOLERANCE, "").cells()[3:]
        yield [f"{name}: largest gap in {COMPARED_STEPS} losses", f"{gap:.1e}", f"allowed: {TOLERANCE:.0e}", *verdict]
        yield _peak(name, ours)


def speed(bench, options):
    steps, name = 1 + options.steps, f"contrastive, {options.pairs} pairs of {options.tokens} tokens"
    data = _table(bench.folder / "speed.csv", ("anchor", "positive"), steps * options.pairs, (options.tokens,) * 2)
    model, sizes = _model_folder(EMBEDDER, bench.folder, True), (options.pairs, options.tokens, steps)
    ours, peer = _measured(
        bench, _ours(bench, model, data, "contrastive", *sizes), _peer(bench, model, data, "cached", *sizes)
    )
    yield Line(f"{name}: step", "s", ours.seconds, peer.seconds, "the cached loss").cells()
    yield _peak(name, ours)
    yield Line(f"{name}: peak", "MiB", ours.mebibytes, peer.mebibytes, "the cached loss", None).cells()


if __name__ == "__main__":
    parts, parser = {"losses": losses, "speed": speed}, parser_with_shared_flags(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(parts)}")
    parser.add_argument("--pairs", type=positive, default=256, help="in a timed batch (default: %(default)s)")
    parser.add_argument("--tokens", type=positive, default=64, help="in each timed text (default: %(default)s)")
    parser.add_argument("--as-peer", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        print(json.dumps(peer_figures(*options.as_peer)))
        sys.exit()
    if unknown := [name for name in options.parts if name not in parts]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(parts)}")
    with open_bench(options) as bench:
        rows = [row for name in options.parts or parts for row in parts[name](bench, options)]
    print(markdown_table(["measure", "Holdall", "against", "ratio", "target", "met"], rows))
    print(f"\n{conditions(options)}")
