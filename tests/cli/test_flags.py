"""A flag is honoured or refused, and never ignored."""

from pathlib import Path

import pytest
import small_data

TEXT_FLAGS = [
    "--text-column a",
    "--label-column a",
    "--max-length 9",
    "--encoding gbk",
    "--no-header",
    "--skip-bad-rows",
]


def refuses(command, line, flag):
    outcome = command(f"{line} {flag}")
    return outcome.status == 2 and flag.split()[0] in outcome.err.splitlines()[-1]


def test_the_flags_for_tables_are_honoured(command):
    small_data.text_model("sentiment")
    Path("a.csv").write_text("\n".join(["чай,да", "кофе,нет", "один", "лимон,да"]), "koi8-r")
    flags = "--no-header --encoding koi8-r --skip-bad-rows --text-column 1"
    trained = command(f"train sentiment --data a.csv {flags} --steps 1 --output tuned.onnx")
    assert all(words in trained.err for words in ("'чай,да'", "left out 1 bad row(s) (line 3)", "да (2), нет (1)"))
    rows = command(f"run tuned.onnx --input a.csv {flags} --json").figures["predictions"]
    assert [row["line"] for row in rows] == [1, 2, 3, 4]


def test_a_run_uses_the_columns_of_training(command):
    small_data.text_model("sentiment")
    small_data.write_table("a.csv", [("film", "good", 1), ("cafe", "bad", 0)], ("query", "document", "label"))
    command("train sentiment --data a.csv --text-column query --text-column document --steps 1 --output tuned.onnx")
    printed = command("run tuned.onnx --input a.csv").out.splitlines()
    assert [line.split("\t")[-1] for line in printed] == ["film | good", "cafe | bad"]


def test_a_flag_takes_one_value(command):
    line = f"train {small_data.text_model('sentiment')} --data {small_data.write_table('a.csv')} --steps 1"
    assert refuses(command, line, "--label-column a --label-column b --label-column label")
    assert command(f"{line} --label-column text --label-column label").status == 2
    assert refuses(command, line, "--lr 0.1 --lr 0.2")
    assert refuses(command, "plan words.onnx", "--shape input_ids=1x4 input_ids=1x8")
    assert command(f"{line} --label-column label --label-column label").status == 0


@pytest.mark.parametrize(
    ("line", "also"),
    [
        ("run words.onnx --input tokens.npy", ["--batch-size 2", "--tokenizer sentiment"]),
        ("plan words.onnx --input tokens.npy", ["--batch-size 2", "--tokenizer sentiment"]),
        ("plan words.onnx --shape input_ids=1x4", ["--tokenizer sentiment"]),
        ("train classifier.onnx --data labelled.npz", []),
        ("run colours --input photos", ["--tokenizer sentiment"]),
        ("train colours --data photos", ["--tokenizer sentiment"]),
    ],
)
def test_flags_for_text_are_refused_with_other_data(command, line, also):
    small_data.text_model("sentiment")
    small_data.image_model("colours")
    for name in ("red", "blue"):
        small_data.write_picture(f"photos/{name}/a.png")
    flags = [flag for flag in TEXT_FLAGS + also if (flag, "photos" in line) != ("--skip-bad-rows", True)]
    assert [flag for flag in flags if not refuses(command, line, flag)] == []


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("run sentiment --input a.csv", "--label-column label"),
        ("plan sentiment --input a.csv", "--label-column label"),
        ("run sentiment --input a.jsonl", "--no-header"),
        ("train writer --data chats.jsonl", "--label-column id"),
        ("train writer --data a.txt", "--no-header"),
        ("train writer --data a.txt", "--skip-bad-rows"),
    ],
)
def test_flags_for_tables_are_refused_where_they_mean_nothing(command, line, flag):
    small_data.text_model("sentiment")
    small_data.language_model("writer")
    small_data.write_table("a.csv")
    small_data.write_lines("a.jsonl", [{"text": "good"}])
    small_data.write_lines("chats.jsonl", [{"id": 1, "messages": [{"role": "user", "content": "The fox"}]}])
    Path("a.txt").write_text(small_data.PROSE)
    assert refuses(command, line, flag)
