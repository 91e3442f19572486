"""Predictions keep the other columns of the table that they are for."""

import json
from pathlib import Path

import pandas as pd
import pytest
import small_data

import holdall as ha

FRAME = pd.DataFrame(
    {
        "id": ["-x7", "@bob", "007", "+44 (20) 1"],
        "text": ["good film", "bad,\ndull", "fine", "dull cafe"],
        "Label": ["pos", "neg", "", "neg"],
        "error": ["-3.5", "a\nb", 'say "hi"', "0"],
    }
)
KEPT = {"id": "id", "Label": "input_Label", "error": "input_error"}


@pytest.fixture
def model():
    return small_data.text_model("reader")


@pytest.mark.parametrize("source", ["in.csv", "in.jsonl"])
@pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])
def test_a_file_of_predictions_can_be_joined_to_its_input(model, source, output):
    FRAME.to_csv("in.csv", index=False)
    FRAME.to_json("in.jsonl", orient="records", lines=True)
    ha.predict(model, source, output=output, batch_size=3)
    is_csv = output.endswith(".csv")
    found = pd.read_csv(output, dtype=str, na_filter=False) if is_csv else pd.read_json(output, lines=True, dtype=False)
    assert list(found) == ["line", "label", "score", *KEPT.values()]
    assert found[[*KEPT.values()]].values.tolist() == FRAME[[*KEPT]].values.tolist()
    assert list(found["label"]) == [row["label"] for row in ha.predict(model, list(FRAME["text"]))]


def test_cells_stay_with_their_rows_past_those_that_are_left_out(model):
    Path("in.csv").write_text("Reviews\n,text,n\n0,good,a\n\n1,bad,b,stray\n,text,n\n2,fine\n3,dull,d\n")
    rows = ha.predict(model, "in.csv", skip_bad_rows=True)
    assert [(row["line"], row["1"], row["n"]) for row in rows] == [(3, "0", "a"), (7, "2", ""), (8, "3", "d")]


def test_values_keep_their_types_and_a_formula_is_made_inert_for_spreadsheets(model):
    rows = [{"text": "good", "id": 4, "tags": ["é"], "note": "@SUM(A1)"}, {"ID": 5, "text": "bad", "note": "=1"}]
    found = ha.predict(model, rows)
    assert [(row["id"], row["tags"], row["note"]) for row in found] == [(4, ["é"], "@SUM(A1)"), (5, None, "=1")]
    ha.predict(model, rows, output="out.csv")
    written = pd.read_csv("out.csv")
    assert list(written["note"]) == ["'@SUM(A1)", "'=1"] and json.loads(written["tags"][0]) == ["é"]


def test_a_markdown_fence_around_a_table_is_no_row(model):
    Path("in.csv").write_text('```csv\ntext\ngood\n"bad\n```\ndull"\n```\n')
    assert [row["line"] for row in ha.predict(model, "in.csv")] == [3, 4]
