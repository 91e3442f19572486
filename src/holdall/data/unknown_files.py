"""What to tell the user about a data file of a kind that is not read."""

from __future__ import annotations

import os
import re

from holdall.base.errors import InputError
from holdall.data.suffixes import COMPRESSIONS, PARQUET, WORKBOOKS, kind_of, last_suffix

_AS_TABLE = "export the table as .csv, .jsonl or .parquet"
_BY_SUFFIX = {
    ".xls .xlsb .ods .numbers .gsheet": "a spreadsheet of a kind that is not read; save it as .xlsx or .csv",
    ".zip .tar .tgz .7z .rar": "an archive; unpack it, and name the file or the folder of pictures that it holds",
    ".lz4 .br .snappy .z": "compressed in a way that is not read; unpack it",
    ".doc .docx .odt .rtf .pdf .pages .epub .ppt .pptx .html .htm": "a document; save its text as a .txt file",
    ".arrow .feather .ipc .orc .avro .h5 .hdf5 .sav .dta .sas7bdat .rds .rdata .mat .arff .tfrecord .xml .yaml .yml": (
        f"in a format that is not read; {_AS_TABLE}"
    ),
    ".db .sqlite .sqlite3 .duckdb .mdb .accdb .sql": f"a database; {_AS_TABLE}",
    ".pkl .pickle .pt .pth .joblib": f"a pickle, and is never opened; {_AS_TABLE}, or write arrays with np.savez",
    ".heic .heif .avif .jxl .jp2 .svg .psd .dcm .dng": "a picture of a kind that is not read; convert it to PNG",
    ".wav .mp3 .flac .ogg .m4a .mp4 .mov .avi .mkv": "sound or video; write the model's inputs with np.savez",
}
# How a file begins, the suffixes that suit it, and what it is.
_BY_CONTENT = (
    (rb"PAR1\x15", PARQUET, "a Parquet file; end its name in .parquet"),
    (rb"(?s)PK\x03\x04.*xl/", WORKBOOKS, "a workbook; end its name in .xlsx"),
    (rb"\x1f\x8b", (".gz",), "compressed with gzip; end its name in .gz, as in data.csv.gz"),
    (rb"BZh[1-9]1AY&SY", (".bz2",), "compressed with bzip2; end its name in .bz2, as in data.csv.bz2"),
    (rb"\xfd7zXZ", (".xz",), "compressed with xz; end its name in .xz, as in data.csv.xz"),
    (rb"\x28\xb5\x2f\xfd", (".zst", ".zstd"), "compressed with Zstandard; end its name in .zst, as in data.csv.zst"),
    (rb"\xd0\xcf\x11\xe0", (), "an old Office file, or has a password; save it as .xlsx with none, or as .csv"),
    (rb"%PDF-\d", (), "a PDF document; save its text as a .txt file"),
    (rb"\x89PNG|\xff\xd8\xff", (), "a picture; end its name in .png or .jpg"),
    (rb"version https://git-lfs", (), "a Git LFS pointer; run `git lfs pull` to fetch the real file"),
)
_HEAD_BYTES = 4096


def refuse_misnamed(path: str) -> None:
    """Refuses a file whose first bytes show it to be something other than its name says."""
    head = _head(path)
    for pattern, suited, kind in _BY_CONTENT:
        if re.match(pattern, head) and last_suffix(path) not in suited:
            raise InputError(f"{path!r} is {kind}") from None


def refuse_unknown(path: str) -> None:
    """Refuses a file that holds no arrays, if its name or its first bytes tell what it is instead."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return
    if not (kind := next((kind for each, kind in _BY_SUFFIX.items() if kind_of(path) in each.split()), None)):
        refuse_misnamed(path)
        if (suffix := last_suffix(path)) in COMPRESSIONS:
            kind = f"compressed, and its name does not say that it is text; name it as data.csv{suffix}, or unpack it"
        elif re.fullmatch(rb"[^\0-\x08]+|(?s:\xff\xfe.*)", _head(path)):
            kind = "text, and its name does not say which kind; end it in .csv, .tsv, .jsonl, .conll or .txt"
    if kind:
        raise InputError(f"{path!r} is {kind}") from None


def _head(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(_HEAD_BYTES)
