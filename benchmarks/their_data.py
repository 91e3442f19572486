"""Does `holdall train` keep its budget on awkward data? Pretrained models, each given its files as they come.

    python benchmarks/their_data.py [CASE ...]

The largest file is 1.6 GiB, and is copied once more while it is read. All are made in --scratch and removed.
"""

import os
import pydoc_data.topics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import zoo
from measuring import MIB, Job, conditions, markdown_table, open_bench, parser_with_shared_flags

PHOTO_SIZE = (4000, 3000)


def _words():
    return " ".join(pydoc_data.topics.topics.values()).replace('"', "").split()


def _repeated(path, head, text, nbytes):
    with path.open("w", encoding="utf-8") as file:
        file.write(head)
        while file.tell() < nbytes:
            file.write(text)
    return path


def table(folder, budget_bytes):
    words, labels = _words(), ("negative", "positive")
    rows = (f'"{" ".join(words[at : at + 80 + at % 97])}",{labels[at % 2]}\n' for at in range(0, len(words), 129))
    return _repeated(folder / "reviews.csv", "text,label\n", "".join(rows), 10 * budget_bytes)


def long_line(folder, budget_bytes):
    return _repeated(folder / "line.txt", "", " ".join(_words()), 10 * budget_bytes)


def photos(suffix, **settings):
    def make(folder, budget_bytes):
        from PIL import Image

        for number in range(2):
            blotches = np.random.default_rng(number).integers(256, size=(30, 40, 3), dtype=np.uint8)
            first = folder / f"photos/{('tench', 'goldfish')[number]}/0{suffix}"
            first.parent.mkdir(parents=True)
            Image.fromarray(blotches).resize(PHOTO_SIZE).save(first, **settings)
            for copy in range(1, 4):
                os.link(first, first.with_stem(str(copy)))
        return folder / "photos"

    return make


class Case(NamedTuple):
    description: str
    model: str
    mebibytes: int
    make: Callable[[Path, int], Path]


CASES = {
    "table": Case("a CSV file ten times the budget", "distilbert", 160, table),
    "line": Case("one line of text, ten times the budget", "distilgpt2", 160, long_line),
    "jpeg": Case("12-megapixel JPEG photos", "resnet50", 200, photos(".jpg")),
    "progressive": Case("the same, progressive", "resnet50", 200, photos(".jpg", progressive=True)),
    "png": Case("12-megapixel PNG pictures", "resnet50", 200, photos(".png", compress_level=1)),
}


def _model_folder(name, folder):
    """The exported model, beside the tokenizer and the configuration of the repository that it came from."""
    from huggingface_hub import snapshot_download

    companions = Path(snapshot_download(zoo.SOURCES[name].repository, allow_patterns=["*.json", "*.txt"]))
    folder.mkdir()
    for path in [*zoo.model_path(name).parent.iterdir(), *companions.glob("*.json"), *companions.glob("*.txt")]:
        (folder / path.name).symlink_to(path)
    return folder


def _row(case, options):
    with open_bench(options) as bench:
        model, data = _model_folder(case.model, bench.folder / "model"), case.make(bench.folder, case.mebibytes * MIB)
        arguments = ["-m", "holdall", "train", model, "--data", data, "--budget", f"{case.mebibytes}MiB", "--json"]
        arguments += ["--steps", 1 + options.steps, "--batch-size", 4, "--threads", bench.threads]
        arguments += [] if zoo.takes_images(case.model) else ["--max-length", 128]
        arguments += ["--spill-dir", bench.folder, "--output", bench.folder / "tuned.onnx", "--no-checkpoint"]
        started = time.perf_counter()
        (measured,) = bench.measure([Job(case.description, tuple(map(str, arguments)))]).values()
        seconds = (time.perf_counter() - started) / options.rounds
    if measured.failure:
        return [case.description, case.model, f"{case.mebibytes}", measured.failure, "", ""]
    peak = [f"{measured.mebibytes:.0f}", f"{measured.mebibytes / case.mebibytes:.2f}"]
    return [case.description, case.model, f"{case.mebibytes}", *peak, f"{seconds:.0f}"]


if __name__ == "__main__":
    parser = parser_with_shared_flags(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(CASES)}")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {', '.join(CASES)}")
    header = ["data", "model", "budget (MiB)", "peak (MiB)", "peak / budget", "whole command (s)"]
    print(markdown_table(header, [_row(CASES[name], options) for name in options.cases or CASES]))
    print(f"\n{conditions(options)}")
