"""The tokens, chats and decoded text that Holdall makes, against Transformers' tokenizers."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import small_data
import small_models as small
import tokenizers
import transformers
from small_data import PROSE, WORDS, write_lines, write_table

import holdall as ha
from holdall.data.text.token_stream import TokenStream
from holdall.data.text.tokenizer import Tokenizer
from holdall.generate.detokenizer import Detokenizer

PIECES = [
    *PROSE.split(" "),
    "Good",
    "FILM",
    "café",
    "바다와",
    "산",
    "🙂",
    "1234567",
    "  ",
    "\n",
    "aaaaaaaaaaa",
    "<x>",
    "zork",
]
PIECES += ["<s>", "[MASK]", "<|endoftext|>"]


def random_text(rng, most=12):
    return "".join(rng.choice(PIECES) + rng.choice(["", " ", " "]) for _ in range(rng.randint(1, most)))


def settings(folder, **given):
    Path(folder, "tokenizer_config.json").write_text(json.dumps(given))


def word_list(folder, **given):
    Path(folder, "vocab.txt").write_text("\n".join(WORDS) + "\n")
    settings(folder, tokenizer_class="BertTokenizer", **given)


def with_added_tokens(folder):
    word_list(folder, additional_special_tokens=["<x>"])
    Path(folder, "added_tokens.json").write_text(json.dumps({"zork": len(WORDS) + 1, "<x>": len(WORDS)}))


def outdated_file(folder):
    tokenizers.BertWordPieceTokenizer({word: n for n, word in enumerate(WORDS)}).save(f"{folder}/tokenizer.json")
    settings(folder, tokenizer_class="BertTokenizer", do_lower_case=False)


def merges(folder, **given):
    small_data.byte_tokenizer().save_model(folder)
    settings(folder, tokenizer_class="GPT2Tokenizer", **given)


def byte_fallback(folder, name="PreTrainedTokenizerFast", **given):
    """As Llama 2 has it: a `▁` before the text, no words, and bytes for what it does not know."""
    trained = tokenizers.SentencePieceBPETokenizer()
    trained.train_from_iterator([PROSE, "aaaaaaaa"] * 2, vocab_size=90, special_tokens=[], show_progress=False)
    model = json.loads(trained.to_str())["model"]
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    pairs = tokenizers.models.BPE(
        {word: n for n, word in enumerate(words)}, [*map(tuple, model["merges"])], unk_token="<unk>", byte_fallback=True
    )
    backend, normalizers, decoders = tokenizers.Tokenizer(pairs), tokenizers.normalizers, tokenizers.decoders
    backend.add_special_tokens(words[:3])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)])
    backend.save(f"{folder}/tokenizer.json")
    settings(folder, tokenizer_class=name, bos_token="<s>", eos_token="</s>", **given)


def unigram(folder):
    trained = tokenizers.SentencePieceUnigramTokenizer()
    trained.train_from_iterator(PIECES * 3, vocab_size=120, special_tokens=["<unk>"], unk_token="<unk>")
    trained.save(f"{folder}/tokenizer.json")
    settings(folder, tokenizer_class="PreTrainedTokenizerFast")


KINDS = {
    "word list": word_list,
    "cased word list": lambda folder: word_list(folder, do_lower_case=False, tokenize_chinese_chars=False),
    "cut on the left": lambda folder: word_list(folder, truncation_side="left"),
    "added tokens": with_added_tokens,
    "listed added tokens": lambda folder: word_list(
        folder, added_tokens_decoder={len(WORDS): {"content": "zork", "single_word": True, "normalized": True}}
    ),
    "special tokens split": lambda folder: word_list(folder, split_special_tokens=True),
    "settings that outrank the file": outdated_file,
    "merges": merges,
    "merges with a start": lambda folder: merges(
        folder, add_bos_token=True, add_prefix_space=True, bos_token="<|endoftext|>"
    ),
    "byte fallback": byte_fallback,
    "llama": lambda folder: byte_fallback(folder, "LlamaTokenizer", legacy=False),
    "unigram": unigram,
}


def both(kind):
    """A language model's folder with such a tokenizer: Holdall's tokenizer for it, and Transformers'."""
    Path("model").mkdir()
    KINDS[kind]("model")
    small.language_model(vocabulary=400).save("model/model.onnx")
    return Tokenizer(ha.load("model")), transformers.AutoTokenizer.from_pretrained("model")


def all_tokens(examples):
    labels = examples.read(range(examples.count))["labels"]
    return labels[labels != -100].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_texts_and_pairs_get_the_tokens_of_transformers_and_so_they_do_from_the_saved_file(kind):
    (ours, theirs), rng = both(kind), random.Random(0)
    for _ in range(60):
        texts, length = [random_text(rng) for _ in range(rng.randint(1, 2))], rng.randint(6, 60)
        expected = theirs(*texts, truncation=True, max_length=length, return_token_type_ids=True)
        assert ours.encode_example(texts, length)[:2] == (expected["input_ids"], expected["token_type_ids"])
    if "split" not in kind:  # A tokenizer.json has no place for that setting.
        saved = tokenizers.Tokenizer.from_str(ours.as_json(length, None, pads_left=False))
        assert saved.encode(*texts).ids == expected["input_ids"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_gives_the_tokens_of_the_whole_text(kind):
    (ours, theirs), rng = both(kind), random.Random(1)
    # A unigram model begins a run of one letter by how long all of it is, which no window can know.
    runs = ("猫" * 3000, "a" * 9001, "12" * 3000) if kind != "unigram" else ("a" * 300,)
    for text in (random_text(rng, 4000), *runs):
        stream, tokens, start = TokenStream(ours), [], 0
        while start < len(text):
            tokens += stream.add(text[start : (start := start + rng.randint(1, 3000))])
        assert tokens + stream.finish("") == theirs.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("kind", ["byte fallback", "merges", "word list", "unigram"])
def test_streamed_text_is_the_decoding_of_all_tokens_together(kind):
    (ours, theirs), rng = both(kind), random.Random(2)
    prompt = ours.encode("The fox")
    texts = [ours.encode(text, special=False) for text in ("바다와 산", *(random_text(rng) for _ in range(50)))]
    for tokens in (*texts, *([rng.randrange(ours.size) for _ in range(20)] for _ in range(50))):
        detokenizer = Detokenizer(ours, prompt)
        streamed = "".join(map(detokenizer.add, tokens)) + detokenizer.rest()
        assert ours.decode(prompt) + streamed == theirs.backend_tokenizer.decode(prompt + tokens)


def test_each_document_begins_as_a_prompt_does(continued):
    _, theirs = both("byte fallback")
    documents = ["The fox", PROSE.strip() * 200, "It rests"]
    expected = [token for text in documents for token in (*theirs.encode(text), theirs.eos_token_id)]
    assert expected[0] == theirs.bos_token_id
    assert all_tokens(continued(write_lines("a.jsonl", [{"text": x} for x in documents]), "model")) == expected
    Path("a.txt").write_text(PROSE * 300)
    assert all_tokens(continued("a.txt", "model")) == theirs.encode(PROSE * 300)


def test_a_tokenizer_that_a_vocabulary_does_not_describe_is_refused(labelled):
    settings("text_model", tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(ha.ModelError, match="tokenizer_class BertJapaneseTokenizer"):
        Tokenizer(ha.load("text_model"))


@pytest.mark.parametrize("side", ["left", "right"])
def test_long_texts_keep_the_tokens_that_transformers_keeps(labelled, side):
    settings("text_model", truncation_side=side)
    texts = ["good" + " " * 3000 + "film dull" + " " * 3000 + "bad", "good " * 900 + "bad " * 900, "ab," * 2000 + "z"]
    examples = labelled(write_lines("a.jsonl", [{"text": x} for x in texts]), is_training=False, max_length=16)
    expected = transformers.AutoTokenizer.from_pretrained("text_model")(
        texts, truncation=True, max_length=16, padding=True
    )
    assert examples.read(range(3))["input_ids"].tolist() == expected["input_ids"]


def test_every_text_that_is_cut_is_counted(labelled, monkeypatch):
    monkeypatch.setattr("holdall.data.text.texts.MEASURED_BYTES", 1000)
    rows = [("good " * (40 if number % 500 == 7 else 30 if number == 1 else 2), "pos") for number in range(10_000)]
    for most_examples in (None, 8):
        notes = labelled(write_table("a.csv", rows), max_length=32, most_examples=most_examples).notes
        assert "20 of 10,000 texts have over 32 tokens and are cut (--max-length)" in notes


TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Is it <warm>?", "parameters": {}}}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "weather", "arguments": {"a": 1}}}]}
TOOL_TEMPLATE = """{{ bos_token }}{{ image_token }}
{% if tools is not none %}You have tools: {{ tools | tojson }}
{% endif %}
{% if documents is not none %}{{ documents | map(attribute='text') | join('|') }}{% endif %}
{% for m in messages %}
    {% generation %}[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}{% endgeneration %}
    {% if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}{% endif %}{{ eos_token }}
{% endfor %}{{ 'think' if enable_thinking }}"""


def with_template(template):
    Path("model").mkdir()
    byte_fallback("model", chat_template=template, image_token="<s>")
    small.language_model(vocabulary=400).save("model/model.onnx")


@pytest.mark.parametrize(
    "template",
    [TOOL_TEMPLATE, [{"name": "default", "template": "ab"}, {"name": "tool_use", "template": TOOL_TEMPLATE}]],
)
def test_chats_are_written_as_transformers_writes_them(continued, template):
    with_template(template)
    theirs, rng, rows = transformers.AutoTokenizer.from_pretrained("model"), random.Random(3), []
    for _ in range(30):
        texts = {role: random_text(rng, 3).replace("<s>", "s") for role in ("user", "assistant")}
        said = [{"role": role, "content": text, "tool_calls": None} for role, text in texts.items()]
        messages = [said[0], *[CALL] * rng.randint(0, 1), said[1] | {"reasoning": rng.choice([None, "hm"])}]
        more = {"tools": rng.choice([None, TOOLS]), "documents": rng.choice([None, [{"text": "a"}, {"text": "b"}]])}
        rows.append({"messages": messages, **more, "chat_template_kwargs": {"enable_thinking": rng.random() < 0.5}})
    expected = [
        theirs.apply_chat_template(
            x["messages"], x["tools"], x["documents"], return_dict=False, **x["chat_template_kwargs"]
        )
        for x in rows
    ]
    for given in (rows, [row | {"tools": json.dumps(row["tools"])} for row in rows]):
        labels = continued(write_lines("a.jsonl", given), "model", train_on="all").read(range(30))["labels"]
        assert [row[row != -100].tolist() for row in labels] == expected


def test_chats_with_a_date_are_the_same_data_on_another_day(continued, monkeypatch):
    with_template("{{ strftime_now('%d %B') }}{{ messages[0].content }}")
    opened = []
    for seconds, words in [(1e9, "a"), (1.01e9, "a"), (1e9, "b")]:
        monkeypatch.setattr("time.time", lambda seconds=seconds: seconds)
        opened.append(
            continued(
                write_lines("a.jsonl", [{"messages": [{"role": "user", "content": words}]}]), "model", train_on="all"
            )
        )
    assert all_tokens(opened[0]) != all_tokens(opened[1])
    assert opened[0].fingerprint() == opened[1].fingerprint() != opened[2].fingerprint()


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "over 2 seconds"),
        ('{{ "hi " * 2000000 }}', "characters|48 MiB"),
        ("{% set n = namespace(s='a') %}{% for i in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "48 MiB"),
        ("{% for a in range(99999) %}hello{% endfor %}", "characters"),
    ],
)
def test_a_template_without_end_is_refused_at_a_limit(template, words):
    with_template(template)
    with pytest.raises(ha.ModelError, match=words) as refusal, Tokenizer(ha.load("model")).chat_templates() as opened:
        opened.render([{"role": "user", "content": "Hi"}])
    assert len(str(refusal.value)) < 200


def test_a_batch_padded_on_the_left_has_the_loss_of_its_texts():
    weights = small.variables(small.random_weights(table=(small.VOCABULARY, 8), positions=(8, 8)))

    def forward(input_ids, attention_mask):
        x = (weights["table"][input_ids] + weights["positions"][: input_ids.shape[1]]) * attention_mask[..., None]
        return ha.cumsum(x, 1) @ weights["table"].T

    trainer = ha.Trainer(ha.capture(forward, small_data.TOKENS, small_data.TOKENS), "causal_lm")
    tokens, mask = small.tokens(3, 8), np.tri(3, 8, 3, dtype=np.int64)[:, ::-1]
    alone = [{"input_ids": x[m > 0][None], "attention_mask": m[m > 0][None]} for x, m in zip(tokens, mask, strict=True)]
    for labels in ({}, {"labels": np.where(mask, tokens, -100)}):
        padded = trainer.evaluate({"input_ids": tokens, "attention_mask": mask, **labels})
        assert padded == pytest.approx(trainer.evaluate(alone), rel=1e-5)
