"""Every row of a table is used or counted, and where two readings are plausible the user is asked."""

import csv
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import small_data
from small_data import END, write_lines, write_table

import holdall as ha
from holdall import InputError
from holdall.description.tuning import Tuning, with_tuning

TABLES = Path(__file__).parent / "tables"
PETS = [("good film", "cat"), ("bad film", "dog"), ("fine film", "cat"), ("dull film", "dog")]
BODY = "".join(f"{text},{label}\n" for text, label in PETS)


def written(content, name="a.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def rows_of(examples):
    """Each example's texts, and then the name of its class."""
    numbers = examples.read(range(examples.count))["labels"]
    return [(*examples._records[row][1:], examples.class_names[number]) for row, number in enumerate(numbers)]


def texts_of(examples):
    return [examples.origin(row).caption for row in range(examples.count)]


def told(examples):
    return "\n".join(examples.notes)


def refused(words):
    return pytest.raises(InputError, match=".*".join(map(re.escape, words.split(" ... "))))


def test_a_row_of_data_does_not_become_the_header(labelled):
    with refused("name one with --text-column"):
        labelled(TABLES / "row-like-a-header.csv")
    assert labelled(TABLES / "row-like-a-header.csv", text_columns=["Description"]).count == 7
    assert labelled(TABLES / "comment-row.csv", is_training=False).count == 5


@pytest.mark.parametrize(
    "first", ["Error message,Bug", "no comment,dog", "comment,dog", "review,5", "Great,cat", "my own text,bird"]
)
@pytest.mark.parametrize("is_training", [True, False])
def test_a_first_row_that_may_be_data_is_asked_about(labelled, first, is_training):
    with refused("line 1 ... --text-column ... --no-header"):
        labelled(written(f"{first}\n{BODY}"), is_training=is_training)


def test_a_table_with_no_header(labelled):
    with refused("--no-header"):
        labelled(TABLES / "no-header.csv")
    with refused("has no column '2' ... --no-header"):
        labelled(TABLES / "no-header.csv", text_columns=["2"])
    expected = list(map(tuple, csv.reader((TABLES / "no-header.csv").read_text().splitlines())))
    assert rows_of(labelled(TABLES / "no-header.csv", header=False)) == expected
    assert (
        rows_of(labelled(TABLES / "no-header.csv", header=False, text_columns=["1"], label_columns=["2"])) == expected
    )
    assert rows_of(labelled(written("".join(f"{y}\t{x}\n" for x, y in PETS), "a.txt"), header=False)) == PETS
    assert texts_of(labelled("a.txt", is_training=False, header=False)) == [text for text, _ in PETS]


def test_one_column_with_no_header_keeps_its_first_row(labelled):
    with refused("--no-header"):
        labelled(written("Great\nBroke; at once\ncomment\n"), is_training=False)
    assert texts_of(labelled("a.csv", is_training=False, header=False)) == ["Great", "Broke; at once", "comment"]


def test_a_text_that_lists_names_is_no_header(labelled):
    texts = ["good film", "review;rating", "dull", "fine", "bad"]
    assert texts_of(labelled(written("\n".join(["text", *texts])), is_training=False)) == texts


def test_two_delimiters_that_both_fit_are_asked_about(labelled):
    with refused("sep=;"):
        labelled(written("good;0,5\nbad;1,5\n"), header=False)
    assert labelled(written("sep=;\ngood;0,5\nbad;1,5\n"), header=False).read([0, 1])["labels"].tolist() == [
        [0.5],
        [1.5],
    ]


@pytest.mark.parametrize("title", ["Survey\nMay\n", "# made by a, b\n#\n", "Source,web\nMonth,May\n\n", "Review\nx,\n"])
def test_rows_above_the_header_are_counted(labelled, title):
    examples = labelled(written(f"{title}text,label\n{BODY}text,label\n{BODY}"))
    assert rows_of(examples) == PETS * 2
    assert "left out 2 row(s) above the header (lines 1, 2)" in examples.notes
    assert "left out 1 repeat(s) of the header" in told(examples)


def test_rows_of_data_above_the_header_are_bad_rows(labelled):
    with refused("line 1: this may be the header or a row of data, but line 5"):
        labelled(written(f"{BODY}text,label\n{BODY}"))
    assert "left out 4 bad row(s) (lines 1, 2, 3, 4)" in told(labelled("a.csv", skip_bad_rows=True))


def test_stray_quotes_join_no_rows(labelled):
    lines = (TABLES / "stray-quotes.tsv").read_text().splitlines()[1:]
    assert rows_of(labelled(TABLES / "stray-quotes.tsv")) == [tuple(line.split("\t")) for line in lines]
    with refused("line 2: a quote runs to line 5, over lines that look like rows"):
        labelled(written((TABLES / "stray-quotes.tsv").read_text().replace("\t", ",")))
    with refused("line 2: a quote runs to line 4"):
        labelled(written('id,text\n1,"Best\n2,Bad\n3,Fits 12"\n'), is_training=False)
    pairs = written('premise\thypothesis\tlabel\n"a\tb"\tx\nc\t"d\ty\ne"\tf\tx\n', "a.tsv")
    assert rows_of(labelled(pairs)) == [('"a', 'b"', "x"), ("c", '"d', "y"), ('e"', "f", "x")]


@pytest.mark.parametrize("seed", range(4))
def test_whatever_the_csv_module_writes_is_read_back(labelled, seed):
    rng = random.Random(seed)
    pieces = ["good", "text", "label", "no comment", "Total", "é", "猫", "12", " ", '"', ",", ";", "|", "\n", "#"]
    for _ in range(10):
        rows = [("".join(rng.choices(pieces, k=rng.randint(1, 6))).strip() or "x", "ab"[row % 2]) for row in range(30)]
        delimiter, order = rng.choice(",;\t|"), rng.choice([1, -1])
        dialect = {"quoting": rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), "delimiter": delimiter}
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
        write_table("a.csv", [row[::order] for row in rows], ("text", "label")[::order], encoding, **dialect)
        assert rows_of(labelled("a.csv")) == rows


@pytest.mark.parametrize("encoding", ["cp1251", "gbk", "shift-jis"])
def test_other_encodings_give_the_text_as_written(labelled, encoding):
    path = TABLES / f"{encoding}.csv"
    expected = list(map(tuple, csv.reader(path.read_text(encoding).splitlines())))[1:]
    for examples in (labelled(path), labelled(path, encoding=encoding)):
        assert rows_of(examples) == expected
        assert f"line 2 has {','.join(expected[0])!r}" in examples.notes[0]


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16-le", "utf-16-be"])
def test_the_encoding_is_told_however_far_down_it_shows(labelled, encoding):
    rows = [*PETS * 5000, ("Отличный чайник, очень быстро кипит", "cat")]
    assert labelled(write_table("a.csv", rows, encoding=encoding))._records[20_000][1] == rows[-1][0]


@pytest.mark.parametrize(("encoding", "labels"), [("cp1251", ("плохо", "хорошо")), ("cp932", ("悪い", "良い"))])
def test_english_texts_do_not_hide_the_encoding_of_their_labels(labelled, encoding, labels):
    rows = [(f"Kettle {row} was delivered late and leaks all over the counter", labels[row % 2]) for row in range(30)]
    assert rows_of(labelled(write_table("a.csv", rows, encoding=encoding))) == rows


@pytest.mark.parametrize("rows", ["b\udce9d,dog\ncafé,cat\n", "\udcffé猫,dog\n"])
def test_a_stray_byte_in_utf8_is_named_by_its_line(labelled, rows):
    written(f"text,label\n{BODY}{rows}naïve,dog\n".encode(errors="surrogateescape"))
    with refused("line 6: there are bytes that are no text in utf-8"):
        labelled("a.csv")
    assert rows_of(labelled("a.csv", skip_bad_rows=True))[-1] == ("naïve", "dog")


def test_the_encoding_that_is_named_must_suit(labelled):
    for name in ("klingon", "base64", ""):
        with refused("is unknown"):
            labelled(write_table("a.csv"), encoding=name)
    with refused("line 2: there are bytes that are no text in utf-8"):
        labelled(TABLES / "cp1251.csv", encoding="UTF8")
    with refused("says that it is utf-16-le, not cp1252"):
        labelled(write_table("a.csv", PETS, encoding="utf-16"), encoding="cp1252")
    assert rows_of(labelled("a.csv", encoding="utf-16")) == PETS


def test_chardet_takes_none_of_the_budget():
    code = "import sys; from holdall.data.lines import TextFile; TextFile(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, TABLES / "gbk.csv"], text=True).split()
    assert ("holdall.data.encodings" in modules, "chardet" in modules) == (True, False)


def test_only_a_file_that_is_not_unicode_needs_chardet(labelled, tmp_path, monkeypatch):
    (tmp_path / "chardet.py").write_text("raise ImportError('absent')")
    monkeypatch.syspath_prepend(tmp_path)
    assert labelled(write_table("a.csv")).count == 5
    with pytest.raises(Exception, match=r"needs chardet.*\[text\].*--encoding"):
        labelled(TABLES / "gbk.csv")


def test_a_second_column_of_text_is_asked_about(labelled):
    with refused("give --text-column query --text-column document for the pair"):
        labelled(TABLES / "query-document.csv")
    examples = labelled(TABLES / "query-document.csv", text_columns=["QUERY", "document"])
    assert examples.text_columns == ("query", "document")
    assert rows_of(examples)[0] == ("red shoes", "Crimson trainers in all sizes", "pos")


@pytest.mark.parametrize("header", ["question,sentence", "text,text_pair", "title,content", "review,reply"])
def test_other_halves_of_pairs_are_asked_about(labelled, header):
    with refused("has text in both"):
        labelled(written(f"{header},label\n" + "".join(f"is it any good,it is a {x},{y}\n" for x, y in PETS)))


def test_a_column_of_dates_is_not_the_text(labelled):
    with refused("holds the text"):
        labelled(write_table("a.csv", [("2024-01-05", "cat"), ("2024-02-15", "dog")], ("date", "label")))


def test_a_label_that_is_spelt_out_is_not_the_text(labelled):
    examples = labelled(write_table("a.csv", [(x, y, y) for x, y in PETS], ("sentence", "label", "label_text")))
    assert rows_of(examples) == PETS
    assert "not used: 'label_text'" in told(examples)


@pytest.fixture
def tuned_on(labelled):
    """Records columns in the model that `labelled` opens."""

    def tuned_on(*columns):
        with_tuning(ha.load("text_model"), Tuning(text_columns=columns)).save("tuned.onnx")
        Path("tuned.onnx").replace("text_model/onnx/model.onnx")

    return tuned_on


def test_the_columns_of_training_hold_where_none_is_named(labelled, tuned_on):
    tuned_on("query", "document")
    path = write_table("a.csv", [("c", "b", "a")], ("text", "Document", "query"))
    assert texts_of(labelled(path, is_training=False)) == ["a | b"]
    assert texts_of(labelled(path, is_training=False, text_columns=["text"])) == ["c"]
    assert labelled(TABLES / "query-document.csv").text_columns == ("query", "document")
    assert rows_of(labelled(write_table("other.csv", PETS))) == PETS
    with refused("learnt from the column(s) 'query', 'document'"):
        labelled("other.csv", is_training=False)
    with refused("learnt from pairs"):
        labelled(written("good film\n", "a.txt"), is_training=False)
    tuned_on("Headline")
    assert texts_of(labelled("other.csv", is_training=False)) == [text for text, _ in PETS]
    with refused("learnt from the column(s) 'Headline'"):
        labelled(path, is_training=False)


def test_data_to_evaluate_on_has_the_columns_of_the_training_data(labelled):
    like = labelled(write_table("a.csv", PETS, ("review", "label")))
    path = write_table("b.csv", [("other", *row) for row in PETS], ("text", "review", "label"))
    assert rows_of(labelled(path, like=like)) == PETS


def test_a_table_with_the_name_of_plain_text_is_run_as_a_table(labelled):
    path = write_table("a.txt", PETS, delimiter="\t")
    assert texts_of(labelled(path, is_training=False)) == [text for text, _ in PETS]
    assert labelled(written("Good review, bad text\nfine\n", "a.txt"), is_training=False).count == 2


def test_codes_keep_their_spelling(labelled):
    examples = labelled(TABLES / "leading-zeros.csv")
    assert set(examples.class_names) == {"007", "07", "0100"}
    assert [label for _, label in rows_of(examples)] == ["007", "0100", "07", "0100"] * 2
    labels = ["2E5", "20E4", "0", "00"]
    assert [row[1] for row in rows_of(labelled(write_table("a.csv", [("film", x) for x in labels])))] == labels


def test_spellings_that_are_merged_are_named(labelled):
    assert "'Cat' = 'cat'" in told(labelled(write_table("a.csv", [*PETS, ("film", "Cat")])))


@pytest.mark.parametrize("word", ["N/A", "NULL", "nan", "#N/A", "\\N", "?", "#VALUE!"])
def test_a_word_for_no_label_is_no_class(labelled, word):
    path = write_table("a.csv", [*PETS, ("film", word), ("dull", word)])
    with refused(f"line 6: the label is {word!r} ... --loss cross_entropy ... --skip-bad-rows"):
        labelled(path)
    assert rows_of(labelled(path, skip_bad_rows=True)) == PETS
    assert f"warning: {word!r} is trained as a class" in told(labelled(path, loss="cross_entropy"))


def test_such_a_word_may_be_one_of_the_models_classes(labelled):
    model = small_data.text_model("regions", ["EU", "NA"])
    assert not labelled(write_table("a.csv", [("film", "NA"), ("dull", "EU")]), model).has_new_classes


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ([100 + 7 * row for row in range(40)], "40 different labels in 40 rows ... --loss mse ... cross_entropy"),
        ([120, 95, 300, 41, 77, 250], "--loss mse"),
        ([18 + row % 50 for row in range(500)], "--loss mse"),
        ([f"${row}.50" for row in range(40)], "as plainly as 1250.5"),
        (["1,203.75", "1,207.00", "950.25", "1,210.25"], "as plainly as 1250.5"),
        (["good", "poor", "good.", "poor"], "line 4: the label is 'good.', and elsewhere 'good'"),
        (["very good", "poor", "very_good"], "line 4: the label is 'very_good'"),
        ([f"name {row}" for row in range(40)], "--label-column"),
    ],
)
def test_labels_that_are_unlike_classes_are_asked_about(labelled, labels, words):
    with refused(words):
        labelled(write_table("a.csv", [("film", label) for label in labels]))
    assert len(labelled("a.csv", loss="cross_entropy").class_names) == len(set(labels))


def test_many_numbered_classes_are_classes(labelled):
    assert len(labelled(write_table("a.csv", [("film", row % 77) for row in range(300)])).class_names) == 77


@pytest.mark.parametrize("last", ["Total,4", "TOTAL:,", 'Grand total,"$1,200"\nAverage,3', "Итого,4\n\n"])
@pytest.mark.parametrize("is_training", [True, False])
def test_a_total_at_the_end_is_no_example(labelled, last, is_training):
    with refused("line 6: ... looks like a total"):
        labelled(written(f"text,label\n{BODY}{last}"), is_training=is_training)
    assert labelled("a.csv", is_training=is_training, skip_bad_rows=True).count == 4


def test_the_word_total_further_up_is_an_example(labelled):
    assert rows_of(labelled(written("text,label\ntotal,1\nfilm,0\n"))) == [("total", "pos"), ("film", "neg")]


def test_bad_rows_are_left_out_and_counted(labelled):
    bad = ["a,b,cat", "alone", "empty,", '"a"b,cat', "x" * (1 << 21), f"long,{'y' * 300}", '"open,cat']
    examples = labelled(written("text,label\n" + "".join(f"{row}\n{BODY}" for row in bad)), skip_bad_rows=True)
    assert rows_of(examples) == PETS * 7
    assert "left out 7 bad row(s) (lines 2, 7, 12, 17, 22, 27, 32): at line 2, the row has 3" in told(examples)
    with refused("has no examples ... left out 1 bad row(s)"):
        labelled(written("text,label\nalone\n"), skip_bad_rows=True)


def test_stray_words_and_unknown_classes_can_be_left_out(labelled):
    path = write_table("a.csv", [("film", "tbd"), *[("film", row + 0.5) for row in range(20)], ("film", "")])
    examples = labelled(path, skip_bad_rows=True)
    assert (examples.loss, examples.count, "2 bad row(s) (lines 2, 23)" in told(examples)) == ("mse", 20, True)
    like = labelled(write_table("a.csv", PETS))
    assert rows_of(labelled(write_table("b.csv", [("a", "bird"), *PETS]), like=like, skip_bad_rows=True)) == PETS


def test_bad_lines_of_json_are_left_out_and_counted(labelled, continued):
    good = Path(write_lines("a.jsonl", [{"text": x, "label": y} for x, y in PETS])).read_text()
    written(f'{{"text": \n{{"text": "a"}}\n{good}[1]\n{{"text": [], "label": "cat"}}\n', "a.jsonl")
    examples = labelled("a.jsonl", skip_bad_rows=True)
    assert (rows_of(examples), "4 bad row(s) (lines 1, 2, 7, 8)" in told(examples)) == (PETS, True)
    write_lines("a.jsonl", [{"messages": 1}, {"messages": [{"role": "user", "content": "The fox"}]}])
    examples = continued("a.jsonl", skip_bad_rows=True, train_on="all")
    assert (examples.count, "1 bad row(s) (line 1)" in told(examples)) == (1, True)


def test_a_completion_is_learnt_with_its_prompt(continued):
    import transformers

    rows = [("The fox", "It rests a good while"), ("", ""), ("The dog", "It jumps over the fox")]
    path = write_table("a.csv", [(*row, 1) for row in rows], ("prompt", "completion", "id"))
    examples = continued(path, text_columns=["prompt"], label_columns=["completion"], loss="causal_lm")
    labels = examples.read(range(examples.count))["labels"]
    text = transformers.PreTrainedTokenizerFast.from_pretrained("language_model").decode(labels[labels != -100])
    assert text == "".join(f"{prompt}\n{completion}{END}" for prompt, completion in rows[::2])
    assert "left out 1 row(s) with no text (line 3)" in examples.notes
    with refused("give --loss causal_lm"):
        continued(write_table("a.csv", rows[::2], ("prompt", "completion")), label_columns=["completion"])
