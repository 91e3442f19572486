"""Entities, against Transformers and seqeval. The data is generated."""

import csv
import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import small_data
import small_families
import small_tokenizers
import torch
import transformers
from seqeval import metrics

import holdall as ha
from holdall.data.tags.windows import aligned, spans_in, spans_of_joined, windows
from holdall.data.text.tokenizer import Tokenizer
from holdall.description.entities import entities_in
from holdall.jobs.data import Dataset
from holdall.jobs.settings import Reading, Resources

TAGS = ["B-LOC", "B-PER", "I-LOC", "I-PER", "O"]
PHRASES = {"ann": "PER", "bo li": "PER", "oz": "LOC", "new rome": "LOC", **dict.fromkeys(["good", "film", "#", ","])}


def sentence(generator, count):
    words, tags = [], []
    for phrase in generator.choices([*PHRASES], k=count):
        words += phrase.split()
        tags += [f"{part}-{PHRASES[phrase]}" if PHRASES[phrase] else "O" for part in "BI"[: len(phrase.split())]]
    return words, tags


SENTENCES = [sentence(random.Random(seed), 2 + seed % 4) for seed in range(24)]
WORDS, TRUE = map(list, zip(*SENTENCES, strict=True))
ROWS = [{"tokens": words, "ner_tags": tags} for words, tags in SENTENCES]
NUMBERED = [{"tokens": words, "ner_tags": [*map(TAGS.index, tags)]} for words, tags in SENTENCES]
BACKWARDS = [{**row, "ner_tags": [4 - each for each in row["ner_tags"]]} for row in NUMBERED]


def conll(name, line="{word} {tag}", head="", before="", sentences=SENTENCES):
    blocks = (
        before + "".join(f"{line.format(n=n, word=x, tag=y)}\n" for n, (x, y) in enumerate(zip(*each, strict=True), 1))
        for each in sentences
    )
    Path(name).write_text(head + "\n".join(blocks))
    return name


def table(name, rows):
    frame = pd.DataFrame(rows)
    frame.to_csv(name, index=False) if name.endswith(".csv") else frame.to_json(name, orient="records", lines=True)
    return name


def read(data, model="encoder", keeps_head=False, **settings):
    if not Path("encoder").exists():
        small_data.text_model("encoder", names=())
    opened = ha.load(model)
    return Dataset(data, opened, Reading(**settings), Resources()).labelled(opened, None, keeps_head=keeps_head)


def tagged(examples):
    labels = examples.read(range(examples.count))["labels"]
    tags = [[examples.class_names[number] for number in row if number >= 0] for row in labels]
    return [(examples.origin(row).tokens, tags[row]) for row in range(examples.count)]


def bert(folder, head="ForTokenClassification"):
    settings = {"vocab_size": len(small_data.WORDS), "id2label": dict(enumerate(TAGS))}
    module = small_families.saved(folder, "bert", head, **settings)
    Path(folder, "vocab.txt").write_text("\n".join(small_data.WORDS))
    return module, transformers.AutoTokenizer.from_pretrained(folder)


def encoded(tokenizer, sentences):
    """A batch as Transformers' guide makes it: a word's first token has its tag."""
    batch = tokenizer([words for words, _ in sentences], is_split_into_words=True, padding=True, return_tensors="pt")
    labels = torch.full_like(batch["input_ids"], -100)
    for row, (words, tags) in enumerate(sentences):
        for number in range(len(words)):
            labels[row, batch.word_ids(row).index(number)] = TAGS.index(tags[number])
    return {**batch, "labels": labels}


FORMS = {
    "two columns": lambda: read(conll("a.conll")),
    "CoNLL-2003": lambda: read(
        conll("eng.train", "{word} NN B-NP {tag}", "-DOCSTART- -X- -X- O\n\n"), label_column="4"
    ),
    "tabs in a .txt": lambda: read(conll("a.txt", "{word}\tNN\t{tag}\t", "\n\n")),
    "a header": lambda: read(conll("a.tsv", "{word}\t{tag}", "token\tlabel\n")),
    "words last": lambda: read(conll("a.bio", "{tag}\tNN\t{word}")),
    "quotes": lambda: read(conll("a.tsv", '"{word}"\t"{tag}"')),
    "numbered, with comments": lambda: read(conll("a.conllu", "{n}\t{word}\t_\t{tag}", before="# sent_id = 1\n")),
    "numbers in CoNLL": lambda: read(conll("a.conll", sentences=[each.values() for each in NUMBERED]), classes=TAGS),
    "lists": lambda: read(table("a.jsonl", [{"id": 1, "pos_tags": [0] * len(x["tokens"]), **x} for x in ROWS])),
    "lists in CSV": lambda: read(table("a.csv", ROWS)),
    "spaces in CSV": lambda: read(table("a.csv", [{"text": " ".join(x), "labels": " ".join(y)} for x, y in SENTENCES])),
    "numbers beside a text": lambda: read(
        [{"text": " ".join(x["tokens"]), "ner_tags": x["ner_tags"]} for x in NUMBERED], classes=TAGS
    ),
    "numbers": lambda: read(NUMBERED, classes=TAGS),
    "a data frame": lambda: read(pd.DataFrame({"words": WORDS, "tags": [*map(np.array, TRUE)]})),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_sentences(form):
    examples = FORMS[form]()
    assert (examples.class_names, tagged(examples)) == (tuple(TAGS), SENTENCES)


def test_a_table_with_a_class_for_each_text_trains_on_that_unless_its_tags_are_named():
    rows = [{"text": " ".join(x), "slots": " ".join(y), "intent": "ab"[len(x) % 2]} for x, y in SENTENCES]
    assert read(rows).class_names == ("a", "b")
    assert tagged(read(rows, label_column="slots")) == SENTENCES


def test_the_tags_of_phrases_are_not_taken_for_those_of_entities():
    Path("a.txt").write_text("ann NNP B-NP B-PER\nfilm VBZ B-VP O\n")
    assert tagged(read("a.txt")) == [(["ann", "film"], ["B-PER", "O"])]


def test_numbers_mean_the_models_own_tags_unless_others_are_named():
    bert("own")
    assert tagged(read(NUMBERED, "own")) == SENTENCES
    assert tagged(read(BACKWARDS, "own", keeps_head=True, classes=TAGS[::-1])) == SENTENCES


@pytest.mark.models
def test_numbers_mean_what_a_data_set_declares():
    datasets = pytest.importorskip("datasets")
    bert("own")
    declared = datasets.Dataset.from_list(BACKWARDS).cast_column(
        "ner_tags", datasets.List(datasets.ClassLabel(names=TAGS[::-1]))
    )
    assert tagged(read(declared, "own")) == tagged(read(declared)) == SENTENCES


def test_tags_of_another_scheme_are_given_the_models():
    bert("own")
    examples = read([{"tokens": [*"abcd"], "ner_tags": ["S-PER", "B-LOC", "E-LOC", "u-per"]}], "own")
    assert (examples.has_new_classes, tagged(examples)[0][1]) == (False, ["B-PER", "B-LOC", "I-LOC", "B-PER"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a O\nb B-PER\n\nc\nd O\n", "line 4: 'c' has 1 column(s), but most lines have 2"),
        ("a 0\nb 1\n", "give their names in order, as in --classes"),
        ("a O\nb B-PER\n\nc 0\n", "line 4: the tag 0 is a number"),
        ("a O\nb B-PER\nc PER\n", "also 'PER', which has no such prefix"),
        ("a O O\nb B-PER B-LOC\n", "give its number with --label-column"),
        ("a O\nb O\n", "learning takes two tags or more"),
        ("a\nb\n", "has no column of tags"),
        ("\n", "has no examples"),
    ],
)
def test_bad_conll_is_refused_with_its_place(text, message):
    Path("a.conll").write_text(text)
    with pytest.raises(ha.InputError) as caught:
        read("a.conll")
    assert message in str(caught.value)


def test_a_row_with_too_few_tags_is_refused_or_left_out():
    rows = [{"tokens": ["a", "b"], "ner_tags": ["O"]}, *ROWS]
    with pytest.raises(ha.InputError, match=r"row 0: 'tokens' has 2 word\(s\), but 'ner_tags' has 1"):
        read(rows)
    assert tagged(read(rows, skip_bad_rows=True)) == SENTENCES


def test_a_damaged_list_is_not_split_at_its_spaces():
    with pytest.raises(ha.InputError, match=r"line 26: .* no whole list"):
        read(table("a.csv", [*ROWS, {"tokens": "['ann', 'oz'", "ner_tags": ["B-PER", "B-LOC"]}]))


def test_any_row_of_tags_has_seqevals_entities():
    generator, tags = random.Random(0), ["O", "O", *(f"{part}-{kind}" for part in "BIES" for kind in ("A", "B-C"))]
    for _ in range(500):
        row = generator.choices(tags, k=8)
        assert [(x, start, stop - 1) for x, start, stop in entities_in(row)] == metrics.sequence_labeling.get_entities(
            row
        )


@pytest.mark.parametrize("kind", ["gpt-2", "llama-bpe", "pieces"])
def test_each_word_has_the_first_token_that_spells_it(kind):
    theirs = small_tokenizers.of_pieces() if kind == "pieces" else small_tokenizers.of_bytes(kind)
    small_families.saved("model", "llama", vocab_size=len(theirs))
    theirs.save_pretrained("model")
    words, tokenizer = ["The", "naïve", "12", "猫", "U.S.", "😀", ",", "dogs"], Tokenizer(ha.load("model"))
    text = " ".join(words)
    pieces = tokenizer.pieces(text)
    found = aligned(text, pieces, spans_of_joined(words))
    assert tokenizer.frame.around([each.token for each in pieces]).tokens == theirs(text)["input_ids"]
    before = [len(theirs.tokenize(" ".join(words[:count]))) for count in range(len(words))]
    assert [(text[each.start : each.end], each.place) for each in found] == list(zip(words, before, strict=True))

    text = "the  fox;\n\nnaïve 犬山"
    pieces = tokenizer.pieces(text)
    found = aligned(text, pieces, spans_in(text))
    assert [text[each.start : each.end] for each in found] == ["the", "fox", ";", "naïve", "犬", "山"]
    assert all(pieces[each.place].end >= each.start for each in found)


def test_windows_tag_each_token_once():
    generator = random.Random(0)
    for _ in range(300):
        count, room = generator.randrange(80), generator.randrange(1, 20)
        starts = sorted(generator.sample(range(count), generator.randint(0, count)))
        found = list(windows(count, room, starts, starts[::3]))
        assert [place for each in found for place in each.tagged] == list(range(count))
        assert all(len(x.read) <= room and {*x.tagged} <= {*x.read} <= {*range(count)} for x in found)


def test_the_losses_are_those_of_transformers():
    module, tokenizer = bert("own")
    optimizer, losses = torch.optim.SGD(module.parameters(), 0.1), []
    for start in (0, 8, 16):
        losses.append(module(**encoded(tokenizer, SENTENCES[start : start + 8])).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    ours = ha.finetune("own", conll("a.conll"), optimizer="sgd", lr=0.1, steps=3, shuffle=False, progress=False).losses
    assert ours == pytest.approx([each.item() for each in losses], abs=1e-5)


def test_a_saved_folder_finds_the_same_spans_in_transformers_and_is_judged_as_by_seqeval(command):
    _, tokenizer = bert("base", "")
    assert command(f"train base --data {conll('a.conll')} --steps 25 --lr 0.003 --eval 25% --output tuned").status == 0
    texts = [" ".join(words) for words in WORDS[:6]] + ["  Ann,bo\r\n(Oz)", ""]
    rows, theirs = ha.predict("tuned", texts), transformers.pipeline("ner", "tuned", aggregation_strategy="first")
    assert any(row["entities"] for row in rows)
    for row, text in zip(rows, texts, strict=True):
        expected = [
            (x["entity_group"], x["start"], x["end"], pytest.approx(x["score"], abs=1e-5)) for x in theirs(text)
        ]
        assert [(x["label"], x["start"], x["end"], x["score"]) for x in row["entities"]] == expected
        assert all(text[each["start"] : each["end"]] == each["text"] for each in row["entities"])
    assert command("run tuned --input a.conll --output out.csv").status == 0
    cells = [json.loads(row["entities"]) for row in csv.DictReader(Path("out.csv").read_text().splitlines())]
    assert cells[:6] == [row["entities"] for row in rows[:6]]

    batch = encoded(tokenizer, SENTENCES)
    best = theirs.model(**batch).logits.argmax(-1)
    given = [[TAGS[each] for each in row[labels >= 0]] for row, labels in zip(best, batch["labels"], strict=True)]
    figures, report = ha.evaluate("tuned", ROWS), metrics.classification_report(TRUE, given, output_dict=True)
    assert 0 < figures["f1"] < 1
    assert figures["accuracy"] == pytest.approx(metrics.accuracy_score(TRUE, given))
    assert figures["macro_f1"] == pytest.approx(report["macro avg"]["f1-score"])
    assert [figures[x] for x in ("precision", "recall", "f1")] == pytest.approx([*report["micro avg"].values()][:3])
    for kind in ("LOC", "PER"):
        assert [*figures["by_class"][kind].values()] == pytest.approx([*report[kind].values()])


@pytest.mark.parametrize("adds_space", [False, True])
def test_a_byte_level_tagger_reads_a_first_word_alike_in_training_in_a_run_and_in_transformers(adds_space):
    trained = json.loads(small_tokenizers.of_bytes("gpt-2").backend_tokenizer.to_str())["model"]
    vocabulary = {x: at for at, x in enumerate(["<s>", "<pad>", "</s>", "<unk>", "<mask>", *trained["vocab"]])}
    merges = [*map(tuple, trained["merges"])]
    small_families.saved("base", "roberta", "", vocab_size=len(vocabulary))
    transformers.RobertaTokenizer(vocabulary, merges, add_prefix_space=adds_space).save_pretrained("base")
    ha.finetune("base", ROWS, steps=3, lr=0.003, output="tuned", progress=False)
    texts, theirs = [*map(" ".join, WORDS)], transformers.pipeline("ner", "tuned", ignore_labels=[])

    batch = read(ROWS, "base").read(range(len(ROWS)))
    tokens = [row[mask > 0].tolist() for row, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    assert tokens == theirs.tokenizer(texts)["input_ids"]
    assert (batch["labels"][:, 1] == [TAGS.index(tags[0]) for tags in TRUE]).all()
    for row, expected in zip(ha.predict("tuned", texts[:6]), theirs(texts[:6]), strict=True):
        assert row["labels"] == [each["entity"] for each in expected]
        assert row["scores"] == pytest.approx([each["score"] for each in expected], abs=1e-5)


@pytest.mark.parametrize("lora", [None, 2])
def test_a_tagger_becomes_a_classifier_that_transformers_opens(lora):
    bert("own")
    rows = [{"text": " ".join(words), "label": "ab"[len(words) % 2]} for words in WORDS]
    ha.finetune("own", rows, steps=1, lora=lora, output="tuned", progress=False)
    ha.load("tuned").save("merged", merge=True) if lora else Path("tuned").rename("merged")
    [ours], [theirs] = (
        ha.predict("merged", ["ann oz"]),
        transformers.pipeline("text-classification", "merged")("ann oz"),
    )
    assert (ours["label"], ours["score"]) == (theirs["label"], pytest.approx(theirs["score"], abs=1e-5))


def test_a_long_text_loses_no_entity():
    """The model tags a word by its first letter alone, so that it is right in any window."""
    letters = {"a": "B-PER", "b": "B-PER", "l": "I-PER", "o": "B-LOC", "n": "B-LOC", "r": "I-LOC"}
    logits = ha.Variable(np.eye(5, dtype="float32")[[TAGS.index(letters.get(x, "O")) for x in small_data.WORDS]])
    model = ha.capture(lambda input_ids, attention_mask: {"logits": logits[input_ids]}, *[small_data.TOKENS] * 2)
    Path("tagger").mkdir()
    model.save("tagger/model.onnx")
    Path("tagger/vocab.txt").write_text("\n".join(small_data.WORDS))
    Path("tagger/config.json").write_text(json.dumps({"id2label": dict(enumerate(TAGS)), "n_positions": 16}))
    words, tags = sentence(random.Random(0), 1200)
    expected = [(kind, " ".join(words[start:stop])) for kind, start, stop in entities_in(tags)]

    rows = ha.predict("tagger", [{"text": "ann", "id": 7}, {"text": " ".join(words), "id": 8}, {"text": "oz", "id": 9}])
    assert ([row["id"] for row in rows], rows.example_count) == ([7, 8, 9], 3)
    assert [(each["label"], each["text"]) for each in rows[1]["entities"]] == expected
    figures = ha.evaluate("tagger", [{"tokens": words, "ner_tags": tags, "id": 8}], output="judged.jsonl")
    judged = [*map(json.loads, Path("judged.jsonl").read_text().splitlines())]
    for key, whole in {"tokens": words, "label": tags, "prediction": tags}.items():
        assert [each for row in judged if row["id"] == 8 for each in row[key]] == whole
    assert (figures["f1"], figures["scored_labels"]) == (1, len(words))
    assert sum(each["support"] for each in figures["by_class"].values()) == len(expected)


@pytest.mark.models
def test_a_published_model_gives_the_spans_of_transformers():
    name, text = "dslim/bert-base-NER", "Angela Merkel met Wolfgang Schäuble of Siemens in New York, on Monday."
    theirs = transformers.pipeline("ner", name, aggregation_strategy="first")(text)
    short, long = (row["entities"] for row in ha.predict(name, [text, " ".join(["It was a dull day."] * 150 + [text])]))
    assert [(x["label"], x["start"], x["end"]) for x in short] == [
        (x["entity_group"], x["start"], x["end"]) for x in theirs
    ]
    assert [each["text"] for each in long] == [each["text"] for each in short] != []


@pytest.mark.parametrize("seed", range(5))
def test_a_held_out_share_has_the_rarest_type_of_entity_and_leaves_some_to_train_on(seed):
    rare = [(["ann", "new", "rome"], ["B-PER", "B-LOC", "I-LOC"]), (["oz"], ["B-LOC"])]
    sentences = [(["ann", "good"], ["B-PER", "O"])] * 60 + [(["film"], ["O"])] * 38 + rare
    random.Random(seed).shuffle(sentences)
    kept, held = read(conll("a.conll", sentences=sentences)).split(0.05)
    counts = [Counter(tag for row in part.read(range(part.count))["labels"] for tag in row) for part in (kept, held)]
    assert (kept.count, held.count) == (95, 5)
    assert [each[held.class_names.index("B-LOC")] for each in counts] == [1, 1]
    assert counts[1][held.class_names.index("B-PER")] >= 2
