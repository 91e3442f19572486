"""Does `holdall train` keep its budget on awkward data? Pretrained models, each given its files as they come.

    python benchmarks/their_data.py [CASE ...]

Each table, and the line, has ten times the budget of text: 1.6 GiB, which is copied up to three times as it is read.
All are made in --scratch and removed.
"""

import gzip
import json
import os
import pydoc_data.topics
import time
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape
from zipfile import ZipFile

import numpy as np
import zoo
from measuring import MET, MIB, MISSED, Job, conditions, markdown_table, open_bench, parser_with_shared_flags

PHOTO_SIZE = (4000, 3000)


def _words():
    return " ".join(pydoc_data.topics.topics.values()).replace('"', "").split()


def _block(nbytes):
    """Some rows of a text and a label, and how often a table repeats them to have so many bytes of text."""
    words = [word for word in _words() if word.isprintable()]
    rows = [(" ".join(words[at : at + 250 + at % 97]), at % 2) for at in range(0, len(words), 129)]
    return rows, -(-nbytes // sum(len(text) for text, _ in rows))


def _csv_parts(nbytes):
    rows, repeats = _block(nbytes)
    return b"text,label\n", "".join(f'"{text}",{label}\n' for text, label in rows).encode(), repeats


def _written(path, head, block, repeats, tail=b""):
    with path.open("wb") as file:
        file.writelines([head, *[block] * repeats, tail])
    return path


def table(folder, nbytes):
    return _written(folder / "reviews.csv", *_csv_parts(nbytes))


def gzipped(folder, nbytes):
    head, block, repeats = _csv_parts(nbytes)
    return _written(folder / "reviews.csv.gz", gzip.compress(head), gzip.compress(block), repeats)


def json_array(folder, nbytes):
    rows, repeats = _block(nbytes)
    block = json.dumps([{"text": text, "label": label} for text, label in rows])[1:-1].encode()
    return _written(folder / "reviews.json", b"[", block + b",", repeats - 1, block + b"]")


def parquet(folder, nbytes):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows, repeats = _block(nbytes)
    whole = pa.concat_tables([pa.table([*zip(*rows, strict=True)], ["text", "label"])] * repeats)
    pq.write_table(whole, folder / "reviews.parquet", row_group_size=len(whole), use_dictionary=False, compression=None)
    return folder / "reviews.parquet"


def workbook(folder, nbytes):
    """As Excel does, it keeps all texts apart from the sheet. Writing those parts through a library takes minutes."""
    import xlsxwriter

    rows, repeats = _block(nbytes)
    with xlsxwriter.Workbook(folder / "small.xlsx") as book:
        book.add_worksheet().write_row(0, 0, ["text", "label"])
    texts = "".join(f"<si><t>{escape(text)}</t></si>" for text, _ in rows).encode()
    cells = '<row r="{0}"><c r="A{0}" t="s"><v>{0}</v></c><c r="B{0}"><v>{1}</v></c></row>'.format
    lines = (cells(at + 2, rows[at % len(rows)][1]).encode() for at in range(repeats * len(rows)))
    added = {
        "xl/sharedStrings.xml": (b"</sst>", [texts] * repeats),
        "xl/worksheets/sheet1.xml": (b"</sheetData>", lines),
    }
    with ZipFile(folder / "small.xlsx") as small, ZipFile(folder / "reviews.xlsx", "w") as large:
        for name in small.namelist():
            end, more = added.get(name, (b"</", ()))
            before, end, after = small.read(name).rpartition(end)
            with large.open(name, "w", force_zip64=True) as part:
                part.writelines(chain([before], more, [end, after]))
    return folder / "reviews.xlsx"


def long_line(folder, nbytes):
    text = " ".join(_words()).encode()
    return _written(folder / "line.txt", b"", text, -(-nbytes // len(text)))


def photos(suffix, **settings):
    def make(folder, nbytes):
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
    "table": Case("a table as CSV", "distilbert", 160, table),
    "xlsx": Case("the same as .xlsx", "distilbert", 160, workbook),
    "parquet": Case("the same as Parquet, in one row group", "distilbert", 160, parquet),
    "json": Case("the same as a JSON array", "distilbert", 160, json_array),
    "gzip": Case("the same as CSV in gzip", "distilbert", 160, gzipped),
    "line": Case("one line of text", "distilgpt2", 160, long_line),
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


def _row(case, options, first_losses):
    """`first_losses` gets those of the first table, with which the others are compared."""
    with open_bench(options) as bench:
        model = _model_folder(case.model, bench.folder / "model")
        data = case.make(bench.folder, int(options.times * case.mebibytes * MIB))
        arguments = ["-m", "holdall", "train", model, "--data", data, "--budget", f"{case.mebibytes}MiB", "--json"]
        arguments += ["--steps", 1 + options.steps, "--batch-size", 4, "--threads", bench.threads]
        arguments += [] if zoo.takes_images(case.model) else ["--max-length", 128]
        arguments += ["--spill-dir", bench.folder, "--output", bench.folder / "tuned.onnx", "--no-checkpoint"]
        started = time.perf_counter()
        (measured,) = bench.measure([Job(case.description, tuple(map(str, arguments)))]).values()
        seconds = (time.perf_counter() - started) / options.rounds
    if measured.failure:
        return [case.description, case.model, f"{case.mebibytes}", measured.failure, "", "", ""]
    peak = [f"{measured.mebibytes:.0f}", f"{measured.mebibytes / case.mebibytes:.2f}"]
    losses, same = measured.all("losses")[0], ""
    if case.model == CASES["table"].model:
        same = "the first" if not first_losses else MET if losses == first_losses else MISSED
        first_losses[:] = first_losses or losses
    return [case.description, case.model, f"{case.mebibytes}", *peak, same, f"{seconds:.0f}"]


if __name__ == "__main__":
    parser = parser_with_shared_flags(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--times", type=float, default=10, help="the bytes of text, in budgets (default: 10)")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {', '.join(CASES)}")
    header = ["data", "model", "budget (MiB)", "peak (MiB)", "peak / budget", "same losses", "whole command (s)"]
    losses = []
    print(markdown_table(header, [_row(CASES[name], options, losses) for name in options.cases or CASES]))
    print(f"\n{conditions(options)}")
