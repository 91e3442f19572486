"""A Parquet file as JSON Lines. arro3 decodes a page of each column at a time, however large a row group is."""

from __future__ import annotations

import io
import json
from typing import Any, BinaryIO

from holdall.base.errors import InputError
from holdall.base.extras import require
from holdall.data.class_columns import with_class_names

REMEDY = "if it is no Parquet file, correct its name, and otherwise copy or write it again"
_ROWS_AT_ONCE = 32


def write(out: BinaryIO, path: str) -> tuple[list[str], dict[str, list[str]]]:
    """Writes a line for each row, and returns notes for the user and the names that columns have for their classes."""
    arrow = require("arro3.io", "tables", "reading Parquet files")
    batches = arrow.read_parquet(path, batch_size=_ROWS_AT_ONCE)
    schema = batches.schema
    # Such as pictures, which as text would make each row too long to read.
    binary = [name for name, kind in zip(schema.names, schema.types, strict=True) if _holds_bytes(kind)]
    if not (kept := [name for name in schema.names if name not in binary]):
        raise InputError(f"{path!r} has no columns of text or numbers; write its texts as strings")
    if len(set(schema.names)) < len(schema.names):
        raise InputError(f"{path!r} has two columns of one name; remove or rename one")
    class_names = _class_names(schema.metadata.get(b"huggingface", b"{}"))
    for batch in batches:
        lines = io.BytesIO()
        arrow.write_ndjson(batch.select(kept), lines, explicit_nulls=True)
        out.write(_with_names(lines.getvalue(), class_names) if class_names else lines.getvalue())
    notes = [f"{path}: leaving out {', '.join(map(repr, binary))}, since bytes are no text"] * bool(binary)
    return notes, class_names


def _holds_bytes(kind: Any) -> bool:
    kinds = type(kind)
    if kinds.is_struct(kind):
        return any(_holds_bytes(field.type) for field in kind.fields)
    if kind.value_type is not None:
        return _holds_bytes(kind.value_type)
    return any(getattr(kinds, f"is_{x}")(kind) for x in ("binary", "large_binary", "fixed_size_binary", "binary_view"))


def _class_names(declared: bytes) -> dict[str, list[str]]:
    """For each column of classes by their numbers, or of lists of those, the names that `datasets` has recorded."""
    features = json.loads(declared).get("info", {}).get("features") or {}
    items = {name: x[0] if isinstance(x, list) else x.get("feature", x) for name, x in features.items()}
    return {name: x["names"] for name, x in items.items() if isinstance(x, dict) and x.get("_type") == "ClassLabel"}


def _with_names(lines: bytes, class_names: dict[str, list[str]]) -> bytes:
    rows = (with_class_names(json.loads(line), class_names) for line in lines.splitlines())
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
