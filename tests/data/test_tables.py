import re
from pathlib import Path

import numpy as np
import pytest
import small_data
from small_data import REVIEWS, write_lines, write_table

from holdall import InputError

TEXTS = [text for text, _ in REVIEWS]


def everything(examples):
    return {name: array.tolist() for name, array in examples.read(range(examples.count)).items()}


def edited(path, edit):
    Path(path).write_bytes(edit(Path(write_table(path)).read_bytes()))
    return path


@pytest.mark.parametrize("pairs", [False, True])
def test_rows_are_encoded_as_transformers_does(labelled, pairs):
    import transformers

    rows = [(text, other, label) for (text, label), other in zip(REVIEWS, TEXTS[::-1], strict=True)]
    path = write_table("a.csv", rows, ("premise", "hypothesis", "label") if pairs else ("text", "note", "label"))
    oracle = transformers.AutoTokenizer.from_pretrained("text_model")
    expected = oracle(TEXTS, TEXTS[::-1] if pairs else None, padding="max_length", truncation=True, max_length=16)
    assert everything(labelled(path, max_length=16)) == {**expected, "labels": [1, 0, 1, 0, 1]}


SAVED = {
    "excel": lambda: write_table("a.csv", encoding="utf-8-sig", lineterminator="\r\n"),
    "windows-1252": lambda: write_table("a.csv", encoding="cp1252", delimiter=";"),
    "unicode text": lambda: write_table("a.txt", encoding="utf-16", delimiter="\t", lineterminator="\r\n"),
    "old mac": lambda: edited("a.CSV", lambda raw: raw.replace(b"\n", b"\r")),
    "title": lambda: edited("a.csv", lambda raw: b"sep=,\nCustomer review,\n,\n" + raw + b",\n\n"),
    "repeated header": lambda: edited("a.csv", lambda raw: raw + b"text,label"),
    "capitals": lambda: write_table("a.csv", [(x, f" {y.upper()} ") for x, y in REVIEWS], (" Review Text", "CLASS")),
    "index": lambda: write_table("a.csv", [(7, y, x, "") for x, y in REVIEWS], ("", "mood", "sentence", "")),
    "numbers": lambda: write_table("a.csv", [(x, f"{y == 'pos':.2f}") for x, y in REVIEWS]),
    "json": lambda: write_lines("a.jsonl", [{"id": 1, "Label": y, "text": x} for x, y in REVIEWS]),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_means_the_same_however_it_was_saved(labelled, way):
    examples = labelled(SAVED[way]())
    assert everything(examples) == everything(labelled(write_table("clean.csv")))
    assert (examples.class_names, examples.has_new_classes) == (("neg", "pos"), False)


def test_quotes_in_a_tsv_file_may_mean_nothing(labelled):
    rows = [('"good" film', "pos"), ('"bad', "neg"), ("dull", "neg")]
    Path("a.tsv").write_text("".join(f"{x}\t{y}\n" for x, y in [("text", "label"), *rows]))
    assert everything(labelled("a.tsv")) == everything(labelled(write_table("a.csv", rows)))


@pytest.mark.parametrize(
    ("labels", "names", "numbers", "are_new"),
    [
        (["spam", "Ham", "ham", "Ham"], ("Ham", "spam"), [1, 0, 0, 0], True),
        (["10", "2", "1.0", "-1"], ("-1", "1", "2", "10"), [3, 2, 1, 0], True),
        (["e\u0301", "é", "é", "x"], ("x", "é"), [1, 1, 1, 0], True),
        (["1", "2"], ("1", "2"), [0, 1], True),
        (["1", "0"], ("neg", "pos"), [1, 0], False),
        (["POS", "POS"], ("neg", "pos"), [1, 1], False),
        (["0.5", "2,25", "3"], ("label",), [[0.5], [2.25], [3]], True),
    ],
)
def test_labels_are_the_models_classes_or_new_ones(labelled, labels, names, numbers, are_new):
    examples = labelled(write_table("a.csv", [("film", label) for label in labels]))
    assert (examples.class_names, examples.has_new_classes) == (names, are_new)
    assert everything(examples)["labels"] == numbers
    assert examples.loss == ("mse" if names == ("label",) else "cross_entropy")


def test_data_to_evaluate_on_has_the_classes_of_the_training_data(labelled):
    like = labelled(write_table("a.csv", [("film", label) for label in "abc"]))
    assert everything(labelled(write_table("b.csv", [("film", "C")]), like=like))["labels"] == [2]
    with pytest.raises(InputError, match=r"line 3: 'd' is none of the classes being trained \(a, b, c\)"):
        labelled(write_table("b.csv", [("film", "c"), ("film", "d")]), like=like)


def test_columns_can_be_named(labelled):
    path = write_table("a.csv", [(y, "bad", x) for x, y in REVIEWS], ("Verdict", "text", "Words"))
    named = labelled(path, text_columns=["words"], label_columns=["VERDICT"])
    assert everything(named) == everything(labelled(write_table("clean.csv")))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", b'text,label\n"a\nb",pos\ngood, fine,pos\n', "line 4: the row has 3 cell(s), but the header has 2"),
        ("a.csv", b"text,label\ngood,pos\nbad\n", "line 3: the row has 1 cell(s)"),
        ("a.csv", b"text,label\ngood,pos\nbad,\n", "line 3: the label in 'label' is empty"),
        ("a.csv", b'text,label\ngood,pos\n"bad,neg\nfine,pos\n', "line 3: a quote is never closed"),
        ("a.csv", b"text,label\n" + b"a,0\nb,1\n" * 10 + b"c,n/a\n", "line 22: the label is 'n/a', but most labels"),
        ("a.csv", b'text,label\na,0.5\nb,2\nc,"1,250.5"\n', "line 4: the label is '1,250.5', but most labels"),
        ("a.csv", b"text,label\n,pos\n,neg\n", "has no examples with any text"),
        ("a.csv", "text,label\né,pos\n".encode() + b"\xe9,neg\n", "line 3: there are bytes that are no text"),
        ("a.csv", b"text,label\ngood,pos\nb\0d,neg\n", "line 3: there are bytes that are no text"),
        ("a.csv", b"text,label\n" + b"a" * (2 << 20), "line 2: the line has over 1,048,576 characters"),
        ("a.csv", b"good film,pos\nbad film,neg\n", "name one with --text-column"),
        ("a.csv", b"text,rating,topic\na,1,b\n", "name one with --label-column"),
        ("a.csv", b"text,label,text\na,pos,b\n", "two columns called 'text'"),
        ("a.csv", b"text,label\na,x\nb,X\n", "two classes or more"),
        ("a.csv", b"text,label\n", "has no examples"),
        ("a.csv", b"\n", "is empty"),
        ("a.jsonl", b'{"text": "a", "label": 1}\n\n{"text": "b"\n', "line 3: this is not JSON"),
        ("a.jsonl", b'{"text": "a", "label": 1}\n{"text": "b"}\n', "line 2: the object has no 'label'"),
        ("a.jsonl", b'{"text": "\\ud83d", "label": 1}\n', "line 1: a \\u escape is only half"),
        ("a.jsonl", b'{"text": "a", "label": {"b": 2}}\n', "line 1: 'label' holds a list or an object"),
        ("a.json", b'[["a", 1]]', "line 1: this is no JSON object"),
        ("a.json", b'[{"text": "a", "label": 1}, {"text": "b"}]', "item 2: the object has no 'label'"),
    ],
    ids=lambda each: "" if isinstance(each, bytes) else None,
)
def test_a_bad_file_is_reported_by_its_line(labelled, name, content, words):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=re.escape(words)):
        labelled(name)


def test_the_tokenizer_and_the_length_must_suit_the_model(labelled):
    path, folder = write_table("a.csv"), small_data.text_model("other")
    with pytest.raises(InputError, match="needs at least 5 tokens"):
        labelled(path, max_length=2)
    Path(folder, "vocab.txt").write_text("\n".join([*small_data.WORDS, "more"]))
    with pytest.raises(InputError, match="name the model's own with --tokenizer"):
        labelled(path, folder)
    Path(folder, "vocab.txt").unlink()
    with pytest.raises(InputError, match="text needs a tokenizer"):
        labelled(path, folder)


def test_a_table_that_is_only_sampled_gives_the_same_tokens(labelled, monkeypatch):
    whole = labelled(write_table("a.csv", REVIEWS * 100)).read([4, 1])
    monkeypatch.setattr("holdall.data.text.texts.MEASURED_BYTES", 0)
    monkeypatch.setattr("holdall.data.text.tokenizer_process.LEAST_BYTES", 0)
    sampled = labelled("a.csv", most_examples=2).read([4, 1])
    np.testing.assert_array_equal(*(each["input_ids"][each["attention_mask"] == 1] for each in (whole, sampled)))
