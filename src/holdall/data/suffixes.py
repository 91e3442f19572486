"""The kinds of data file, by the ends of their names."""

import os
import re

DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
JSON_LINES = (".jsonl", ".ndjson", ".json")
PLAIN_TEXT = (".txt", ".text", ".md")
CONLL = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bioes", ".bmes", ".train", ".testa", ".testb")
MAY_BE_CONLL = (".txt", ".text", ".tsv", ".tab")
TEXT = (*DELIMITERS, *JSON_LINES, *PLAIN_TEXT, *CONLL)
IMAGES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm", ".pnm")
ARRAYS = (".npz", ".npy", ".safetensors")
WORKBOOKS, PARQUET = (".xlsx", ".xlsm"), (".parquet", ".pq")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "zstd", ".zstd": "zstd"}  # With Python's modules.

_WITH_SHEET = r"(?is)(.*\.xls[xm]):([^:/]+)"  # No sheet's name has a colon or a slash.


def without_sheet(name: str) -> tuple[str, str | None]:
    """The path and the sheet in a name such as book.xlsx:Train, or any other name and None."""
    found = re.fullmatch(_WITH_SHEET, name)
    return (found[1], found[2]) if found and not os.path.lexists(name) else (name, None)


def last_suffix(name: str) -> str:
    return os.path.splitext(without_sheet(name)[0])[1].lower()


def kind_of(name: str) -> str:
    """The suffix that tells what a file holds, which for a.csv.gz is .csv."""
    return last_suffix(os.path.splitext(name)[0] if last_suffix(name) in COMPRESSIONS else name)


def is_text(name: str) -> bool:
    """Whether a file is text, or is unpacked to text."""
    return kind_of(name) in TEXT or last_suffix(name) in (*WORKBOOKS, *PARQUET)
