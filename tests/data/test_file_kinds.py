"""Workbooks, Parquet files, JSON arrays and compressed text, as other libraries write them."""

import bz2
import datetime
import decimal
import gzip
import json
import lzma
import sys
import zipfile
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import small_data
import xlsxwriter

import holdall as ha
from holdall.data.lines import TextFile
from holdall.data.tables.table import JsonLines

pytestmark = pytest.mark.usefixtures("quick_collections")

ROWS = [["good film", 1], ["bad,\ndull", 0], ['fine "café"', 1], ["dull", 2], ["007", 0], ["good good", 2]]
COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.fixture
def model():
    return ha.load(small_data.text_model("reader"))


def compressed(path, suffix):
    """In two streams, as programs that compress in parallel write them."""
    data = Path(path).read_bytes()
    Path(path + suffix).write_bytes(b"".join(map(COMPRESSORS[suffix], (data[:20], data[20:]))))
    return path + suffix


def workbook(path, hidden=(), **sheets):
    with xlsxwriter.Workbook(path) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, cells in enumerate(rows):
                sheet.write_row(number, 0, cells)
            if name in hidden:
                sheet.hide()
    return path


def test_one_table_gives_the_same_losses_in_every_kind_of_file(model):
    objects = [{"text": text, "label": label} for text, label in ROWS]
    plain = small_data.write_table("a.csv", ROWS)
    Path("a.json").write_text(json.dumps(objects, indent=1))
    pq.write_table(pa.Table.from_pylist(objects), "a.parquet", row_group_size=4)
    others = ["a.json", "a.parquet", workbook("a.xlsx", only=[["text", "label"], *ROWS])]
    others += [compressed(plain, suffix) for suffix in COMPRESSORS]
    others += [compressed("a.json", ".gz"), compressed(small_data.write_lines("a.jsonl", objects), ".zst")]
    losses = {path: ha.finetune(model, path, batch_size=2, steps=4, lr=0.05).losses for path in (plain, *others)}
    assert losses == dict.fromkeys(losses, losses[plain])


def test_running_text_and_chats_are_the_same_when_packed(continued):
    Path("a.txt").write_text(small_data.PROSE * 9, "utf-16")
    assert continued(compressed("a.txt", ".xz")).fingerprint() == continued("a.txt").fingerprint()
    chats = [{"messages": [{"role": "user", "content": x}, {"role": "assistant", "content": "fox"}]} for x in "ab"]
    pq.write_table(pa.Table.from_pylist(chats), "a.parquet")
    paths = small_data.write_lines("a.jsonl", chats), compressed("a.jsonl", ".bz2"), "a.parquet"
    assert len({continued(path).fingerprint() for path in paths}) == 1


@pytest.mark.parametrize("is_unusual", [False, True])
def test_cells_are_read_as_a_spreadsheet_means_them(model, is_unusual):
    """An unusual workbook counts days from 1904, and has its texts in the cells themselves."""
    with xlsxwriter.Workbook("a.xlsx", {"date_1904": is_unusual, "constant_memory": is_unusual}) as book:
        sheet, shown = book.add_worksheet(), lambda code: book.add_format({"num_format": code})
        sheet.merge_range("B1:D1", "Reviews of May")
        sheet.write_row("B3", ["Text", "day", "time", "code", "share", "whole", "sum", "flag"])
        sheet.write_rich_string("B4", "good ", book.add_format({"bold": True}), "film")
        sheet.write("C4", datetime.date(2024, 2, 1), shown("dd/mm/yyyy"))
        sheet.write("D4", datetime.datetime(2024, 2, 1, 8, 30), shown(22))
        sheet.write("E4", 7, shown("000"))
        sheet.write("F4", 0.125, shown("0%"))
        sheet.write("G4", 3.0, shown("0.00"))
        sheet.write_formula("H4", '="a"&"b"', None, "ab")
        sheet.write_row("I4", [True, None, "a note at the side"])
        sheet.write_blank("B5", None, shown("0"))
        sheet.write("K6", "another")
        sheet.write_row("B7", ["bad", "a\r\nb _x0041_"])
    first, second = ha.predict(model, "a.xlsx")
    assert list(first.items())[3:] == [
        *{"day": "2024-02-01", "time": "2024-02-01 08:30:00", "code": "007", "share": "0.125"}.items(),
        *{"whole": "3", "sum": "ab", "flag": "TRUE"}.items(),
    ]
    assert (first["row"], second["row"], second["day"]) == (4, 7, "a\r\nb _x0041_")
    assert [first["score"], second["score"]] == [row["score"] for row in ha.predict(model, ["good film", "bad"])]


def test_a_cell_with_no_value_makes_a_bad_row_only_in_a_column_that_is_used(labelled):
    book = openpyxl.Workbook()
    for cells in [["text", "label", "more"], ["good", 1, "=1/0"], ["#REF!", 0], ["bad", "=B2-1"], ["dull", 0]]:
        book.active.append(cells)
    book.save("a.xlsx")
    with pytest.raises(ha.InputError, match="row 3: 'text' has the error #REF!"):
        labelled("a.xlsx")
    assert labelled("a.xlsx", skip_bad_rows=True).count == 2
    with pytest.raises(ha.InputError, match="row 3: 'label' has a formula that was never calculated"):
        labelled(workbook("b.xlsx", only=[["text", "label"], ["good", 1], ["bad", "=B2"]]))


def test_of_several_sheets_one_is_named(labelled, model):
    table = [["text", "label"], *ROWS]
    assert labelled(workbook("a.xlsx", ["old"], empty=[], new=table, old=table[:4])).count == 6
    workbook("b.xlsx", Train=table, Test=table[:4])
    with pytest.raises(ha.InputError, match=r"several sheets; name one of 'Train', 'Test', as in 'b\.xlsx:Train'"):
        labelled("b.xlsx")
    with pytest.raises(ha.InputError, match="has no sheet 'dev'"):
        labelled("b.xlsx:dev")
    assert labelled("b.xlsx:test").count == 3
    with pytest.raises(ha.InputError, match="would replace the input"):
        ha.finetune(model, "b.xlsx:Train", output="b.xlsx")


def test_parquet_columns_keep_their_lists_and_the_names_of_their_tags():
    columns = {
        "tokens": pa.array([["Ann", "é"], None]),
        "ner_tags": pa.array([[1, 0], []]),
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "score": pa.array([0.1, np.nan], pa.float32()),
        "price": pa.array([decimal.Decimal("1.50"), None]),
        "day": pa.array([datetime.date(2024, 2, 1), None]),
        "time": pa.array([0, None], pa.timestamp("ms", "Europe/Paris")),
        "picture": pa.array([{"bytes": b"\xff", "path": "a"}, None]),
    }
    tags = {"feature": {"names": ["O", "B-PER"], "_type": "ClassLabel"}, "_type": "List"}
    declared = {"huggingface": json.dumps({"info": {"features": {"ner_tags": tags, "kind": {"_type": "Value"}}}})}
    pq.write_table(pa.table(columns, metadata=declared), "a.parquet")
    file = TextFile("a.parquet")
    first, second = (row for _, row in JsonLines(file).objects())
    assert first == {
        **{"tokens": ["Ann", "é"], "ner_tags": ["B-PER", "O"], "kind": "a", "score": 0.1, "price": 1.5},
        **{"day": "2024-02-01", "time": "1970-01-01T01:00:00+01:00"},
    }
    assert second == dict.fromkeys(first) | {"ner_tags": [], "kind": "b"}
    assert "leaving out 'picture'" in file.notes[0]


def declaring(path, names, rows=ROWS):
    declared = json.dumps({"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}})
    objects = [{"text": text, "label": label} for text, label in rows]
    pq.write_table(pa.Table.from_pylist(objects, metadata={"huggingface": declared}), path)
    return path


@pytest.mark.parametrize("names", [["poor", "good", "dull"], ["2", "3", "1"]])
def test_a_parquet_column_of_labels_has_the_classes_that_it_declares_in_their_order(model, names):
    settings = {"batch_size": 2, "steps": 4, "lr": 0.05}
    plain = ha.finetune(model, small_data.write_table("a.csv", ROWS), **settings)
    done = ha.finetune(model, declaring("a.parquet", names), eval="a.parquet", **settings)
    assert done.losses == plain.losses
    backwards = declaring("b.parquet", names[::-1], [[text, 2 - label] for text, label in ROWS])
    for path in ("a.parquet", backwards):
        measures = ha.evaluate(done.model, path)
        assert list(measures["classes"]) == names
        assert measures["loss"] == ha.evaluate(plain.model, "a.csv")["loss"]


def test_a_dataset_in_memory_has_the_classes_that_it_declares(model):
    names = ["poor", "good", "dull"]

    class Dataset(list):
        features = MappingProxyType({"text": None, "label": SimpleNamespace(names=names[::-1])})

    done = ha.finetune(model, declaring("a.parquet", names), steps=2)
    backwards = Dataset({"text": text, "label": 2 - label} for text, label in ROWS)
    assert ha.evaluate(done.model, backwards)["loss"] == ha.evaluate(done.model, "a.parquet")["loss"]
    assert list(ha.evaluate(ha.finetune(model, backwards, steps=1).model, backwards)["classes"]) == names[::-1]


def test_a_declared_label_is_none_at_minus_one_and_refused_past_the_last(labelled):
    path = declaring("a.parquet", ["poor", "good", "dull"], [*ROWS, ["film", -1]])
    with pytest.raises(ha.InputError, match="row 7: the label in 'label' is empty"):
        labelled(path)
    assert labelled(path, skip_bad_rows=True).count == 6
    with pytest.raises(ha.InputError, match="row 4: the label is 2, but the data declares only 2 classes"):
        labelled(declaring("b.parquet", ["poor", "good"]))


@pytest.mark.parametrize("suffix", [*COMPRESSORS, ".xlsx", ".parquet"])
def test_a_file_that_is_cut_short_is_refused_in_one_line(labelled, suffix):
    path = f"a{suffix}"
    if suffix == ".xlsx":
        workbook(path, only=[["text", "label"], *ROWS])
    elif suffix == ".parquet":
        pq.write_table(pa.table({"text": ["a"]}), path)
    else:
        path = compressed(small_data.write_table("a.csv"), suffix)
    Path(path).write_bytes(Path(path).read_bytes()[:-9])
    with pytest.raises(ha.InputError, match=r"^[^\n]*(damaged|cannot read)[^\n]*$"):
        labelled(path, skip_bad_rows=True)


def test_a_changed_byte_in_a_workbook_is_noticed(labelled):
    workbook("a.xlsx", only=[["text", "label"], *ROWS])
    with zipfile.ZipFile("a.xlsx") as old, zipfile.ZipFile("b.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    Path("b.xlsx").write_bytes(Path("b.xlsx").read_bytes().replace(b"good film", b"good firm"))
    with pytest.raises(ha.InputError, match="CRC"):
        labelled("b.xlsx")


def test_a_missing_library_is_named_with_its_extra(monkeypatch):
    pq.write_table(pa.table({"text": ["a"]}), "a.parquet")
    Path("arro3").mkdir()
    Path("arro3/__init__.py").touch()
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    with pytest.raises(ha.HoldallError, match=r"needs arro3\.io, which is not installed.*\[tables\]"):
        TextFile("a.parquet")


UNREAD = {
    "a.xls": (b"\xd0\xcf\x11\xe0", "save it as .xlsx or .csv"),
    "a.tar.gz": (gzip.compress(b"a"), "an archive; unpack it"),
    "a.docx": (b"PK\x03\x04", "save its text"),
    "a.pkl": (b"\x80\x04", "never opened"),
    "a.sqlite": (b"SQLite format 3\0", "export the table"),
    "reviews": (b"text,label\n", "is text, and its name does not say which kind"),
    "a.gz": (gzip.compress(b"a"), "name it as data.csv.gz"),
    "a.csv": (gzip.compress(b"a"), "end its name in .gz"),
    "a.parquet.gzip": (b"PAR1\x15\x04", "end its name in .parquet"),
    "a.parquet": (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    "a.csv.gz": (b"text,label\n", "take .gz off its name"),
}


@pytest.mark.parametrize("name", UNREAD)
def test_a_file_that_is_not_read_gets_advice_that_fits_it(model, name):
    content, advice = UNREAD[name]
    Path(name).write_bytes(content)
    with pytest.raises(ha.InputError) as caught:
        ha.finetune(model, name, text_column="text")
    assert advice in str(caught.value)
