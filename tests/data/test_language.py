import itertools
import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import small_data
import small_models as small
from small_data import END, PROSE, write_lines, write_table

import holdall as ha
from holdall.data.text import tokenizer_process
from holdall.data.text.lengths import cheapest_lengths
from holdall.data.text.tokenizer import Tokenizer, with_tokenizer

CHAT = [{"role": "user", "content": " The fox? "}, {"role": "assistant", "content": "It rests."}]


@pytest.fixture
def oracle(continued):
    import transformers

    return transformers.PreTrainedTokenizerFast.from_pretrained("language_model")


def labels_of(examples):
    batch = examples.read(range(examples.count))
    assert ((batch["labels"] == batch["input_ids"]) | (batch["labels"] == -100)).all()
    return [row[row != -100].tolist() for row in batch["labels"]]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_blocks_hold_the_tokens_of_the_whole_text(continued, oracle, encoding, newline):
    Path("a.txt").write_text(PROSE * 300, encoding, newline=newline)
    blocks = labels_of(continued("a.txt"))
    assert {len(block) for block in blocks[:-1]} == {64}
    assert [token for block in blocks for token in block] == oracle.encode(PROSE * 300)


def test_text_without_spaces_is_cut_between_characters(continued, oracle):
    Path("a.txt").write_text("猫" * 5000)
    assert (
        oracle.decode([token for block in labels_of(continued("a.txt", max_length=61)) for token in block])
        == "猫" * 5000
    )


def test_a_run_that_reads_little_of_a_long_text_gets_samples_from_all_along_it(continued, oracle, monkeypatch):
    monkeypatch.setattr("holdall.data.text.corpus.TOKENIZED_BYTES", 1000)
    text = " ".join(f"fox{number}" for number in range(10_000, 14_000))
    Path("a.txt").write_text(text)
    assert [token for block in labels_of(continued("a.txt")) for token in block] == oracle.encode(text)
    blocks = labels_of(continued("a.txt", most_examples=8))
    assert len(blocks) == pytest.approx(len(oracle.encode(text)) / 64, rel=0.02)
    places = [text.index(oracle.decode(block)) for block in blocks]
    np.testing.assert_allclose(places, np.linspace(0, len(text), len(blocks), endpoint=False), atol=12)


def test_rows_with_no_label_are_documents(continued, oracle):
    (block,) = labels_of(continued(write_table("a.csv", [["The fox"], ["It rests"]], ["text"])))
    assert block == oracle.encode(f"The fox{END}It rests{END}")


def test_chats_follow_the_template(continued, oracle):
    chats = [CHAT, CHAT[:1]]
    examples = continued(write_lines("a.jsonl", [{"messages": chat} for chat in chats]), train_on="all")
    assert labels_of(examples) == [oracle.apply_chat_template(chat, return_dict=False) for chat in chats]
    with Tokenizer(ha.load("language_model")).chat_templates() as templates:
        rendered = templates.render(CHAT, add_generation_prompt=True)
    assert rendered == oracle.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    with pytest.raises(ha.InputError, match="line 2: 'messages' must be a list"):
        continued(write_lines("a.jsonl", [{"messages": CHAT}, {"messages": [{"content": "Hi"}]}]))


@pytest.mark.parametrize(
    ("template", "words"),
    [("{{ raise_exception('no users') }}", "line 1: .*no users"), ("{{ messages.__class__.__mro__ }}", "unsafe")],
)
def test_a_template_can_refuse_and_is_confined(continued, template, words):
    Path("language_model/chat_template.jinja").write_text(template)
    with pytest.raises(ha.InputError, match=words):
        continued(write_lines("a.jsonl", [{"messages": CHAT}]))


def test_a_tokenizer_may_be_a_vocabulary_and_merges(oracle):
    Path("pair").mkdir()
    small_data.byte_tokenizer().save_model("pair")
    tokenizer = Tokenizer(with_tokenizer(ha.load("language_model"), "pair"))
    assert tokenizer.encode(PROSE + END) == oracle.encode(PROSE + END)
    assert tokenizer.end_ids == (oracle.eos_token_id,)


@pytest.mark.parametrize("folder", ["text_model", "language_model"])
def test_texts_are_cut_as_the_library_cuts_them(labelled, continued, folder):
    import transformers

    library = transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
    tokenizer = Tokenizer(ha.load(folder))
    for first, second, length in np.random.default_rng(0).integers((1, 0, 5), (9, 9, 16), (200, 3)).tolist():
        texts = [" ".join(letters) for letters in ("abcdefgh"[:first], "stuvwxyz"[:second]) if letters]
        library.enable_truncation(length)
        expected = library.encode(*texts)
        assert tokenizer.encode_example(texts, length)[:2] == (expected.ids, expected.type_ids)


def test_the_padding_and_truncation_of_a_tokenizer_file_are_not_used(oracle):
    fixed = small_data.byte_tokenizer()
    fixed.enable_padding(length=8)
    fixed.enable_truncation(8)
    fixed.save("fixed.json")
    tokenizer = Tokenizer(with_tokenizer(ha.load("language_model"), "fixed.json"))
    assert [tokenizer.encode(text) for text in (PROSE, "a")] == [oracle.encode(text) for text in (PROSE, "a")]


def test_blocks_are_no_longer_than_the_models_positions(continued):
    weights = small.variables(small.random_weights(table=(300, 4), positions=(200, 4)))

    def forward(input_ids):
        return (weights["table"][input_ids] + weights["positions"][: input_ids.shape[1]]) @ weights["table"].T

    Path("short").mkdir()
    ha.capture(forward, small_data.TOKENS).save("short/model.onnx")
    small_data.byte_tokenizer().save("short/tokenizer.json")
    Path("a.txt").write_text(PROSE * 50)
    assert continued("a.txt", "short").read([0])["input_ids"].shape == (1, 200)
    with pytest.raises(ha.InputError, match="takes at most 200 tokens"):
        continued("a.txt", "short", max_length=201)


def chats_of(counts):
    return [[{"role": "user", "content": PROSE * count}] for count in counts]


@pytest.mark.parametrize("limit", [None, 131_072, 1000])
def test_by_default_only_the_models_limit_cuts_a_chat(continued, oracle, limit):
    path = Path("language_model/tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_max_length": limit}))
    chats = chats_of([*range(1, 12), 40])
    examples = continued(write_lines("a.jsonl", [{"messages": chat} for chat in chats]), batch_size=1, train_on="all")
    expected = [oracle.apply_chat_template(chat, return_dict=False)[:limit] for chat in chats]
    assert labels_of(examples) == expected
    assert any("1 of 12 chats have over 1000 tokens" in note for note in examples.notes) == (limit == 1000)
    planned = [each["input_ids"].shape[1] for each in examples.types(1)]
    assert 512 < len(expected[-1]) <= planned[0] < len(expected[-1]) + 8
    assert {examples.read([row])["input_ids"].shape[1] for row in range(12)} == set(planned)
    assert len(planned) <= 4
    assert continued("a.jsonl", max_length=100, train_on="all").types(1)[0]["input_ids"].shape == (1, 100)
    Path("a.txt").write_text(PROSE * 50)
    assert continued("a.txt").types(1)[0]["input_ids"].shape == (1, 512)


@pytest.mark.parametrize("batch_size", [1, 3, 8])
@pytest.mark.parametrize("seed", range(4))
def test_no_other_lengths_pad_batches_less(seed, batch_size):
    random = np.random.default_rng(seed)
    lengths = 8 * random.choice([1, 2, 3, 5, 8, 13, 20, 28, 48, 96], 300, p=random.dirichlet(np.ones(10)))
    widest = random.choice(lengths, (20_000, batch_size)).max(1)

    def cost(chosen):
        return np.take(chosen, np.searchsorted(chosen, widest)).mean()

    chosen, (*others, longest) = cheapest_lengths(Counter(lengths.tolist()), batch_size, 4096), np.unique(lengths)
    assert cost(chosen) <= 1.02 * min(cost([*x, longest]) for x in itertools.combinations(others, len(chosen) - 1))
    if len(chosen) < 4:
        assert cost(chosen) <= 1.13 * min(cost([*x, longest]) for x in itertools.combinations(others, len(chosen)))


@pytest.mark.skipif(not os.path.isdir("/proc"), reason="looks at the child in /proc")
@pytest.mark.parametrize("name", ["chats.jsonl", "prose.txt", "reviews.csv"])
def test_a_large_tokenizer_works_in_a_small_process_that_ends_with_the_reading(continued, labelled, monkeypatch, name):
    write_lines("chats.jsonl", [{"messages": [*chat, CHAT[1]]} for chat in chats_of([1, 0, 3])])
    Path("prose.txt").write_text(PROSE * 100)
    write_table("reviews.csv", [(*row, row[0][::-1]) for row in small_data.REVIEWS], ["a", "label", "b"])
    opened = continued if name != "reviews.csv" else lambda path: labelled(path, text_columns=["a", "b"])
    here, ended, count_children = opened(name), [], tokenizer_process.count_children

    def watch(process_ids):
        ended.extend((each, Path(f"/proc/{each}/maps").read_text()) for each in process_ids)
        count_children(process_ids)

    monkeypatch.setattr(tokenizer_process, "LEAST_BYTES", 0)
    monkeypatch.setattr(tokenizer_process, "count_children", watch)
    apart = opened(name)
    np.testing.assert_equal(*(each.read(range(each.count)) for each in (here, apart)))
    assert here.fingerprint() == apart.fingerprint()
    assert dict(here.recorded_in(small.classifier()).metadata) == dict(apart.recorded_in(small.classifier()).metadata)
    [(process_id, libraries)] = ended
    assert ("tokenizers" in libraries, "numpy" in libraries) == (True, False)
    assert (os.path.exists(f"/proc/{process_id}"), apart.inputs.tokenizer.process_ids) == (False, [])


def test_what_goes_wrong_in_a_tokenizers_process_is_told_in_one_line(continued, monkeypatch):
    monkeypatch.setattr(tokenizer_process, "LEAST_BYTES", 0)
    tokenizer = tokenizer_process.for_reading(ha.load("language_model"))
    os.kill(*tokenizer.process_ids, 9)
    with pytest.raises(ha.HoldallError, match=r"tokenizer\.json' ended with status -9"):
        tokenizer.encode("a")
    Path("a.txt").write_text(PROSE)
    Path("language_model/tokenizer.json").write_text("{}")
    with pytest.raises(ha.ModelError, match=r"tokenizer\.json' is no tokenizer"):
        continued("a.txt")


def test_each_text_is_tokenized_once(labelled, monkeypatch):
    seen, encoding = Counter(), Tokenizer._encoding
    monkeypatch.setattr(
        Tokenizer, "_encoding", lambda *given, **named: seen.update(given[1]) or encoding(*given, **named)
    )
    examples = labelled(write_table("a.csv"), max_length=6)
    examples.read(range(examples.count))
    assert [seen[text] for text, _ in small_data.REVIEWS] == [1] * 5
