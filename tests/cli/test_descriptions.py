"""Commands treat a model as what it is, against Transformers and sentence-transformers."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import small_data
import small_models as small
import tokenizers
import torch
import transformers
from small_data import WORDS, write_table

import holdall as ha
from holdall.api.model import with_metadata
from holdall.cli import main
from holdall.description import describe
from holdall.runtime import Options

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
SIZES |= {"vocab_size": len(WORDS), "initializer_range": 0.5}
TEXTS = ["good film", "A dull, bad film. " * 5, "fine", "bad film " * 300]
IDS = torch.ones(2, 5, dtype=torch.int64)


def word_pieces():
    return transformers.BertTokenizer({word: number for number, word in enumerate(WORDS)})


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Makes a folder with a module's model.onnx and its tokenizer, once for each name."""
    root, modules = tmp_path_factory.mktemp("described"), {}

    def make(name, build, inputs=("input_ids", "attention_mask")):
        if name not in modules:
            torch.manual_seed(0)
            modules[name] = build().eval()
            word_pieces().save_pretrained(root / name)
            ha.from_torch(modules[name], dict.fromkeys(inputs, IDS)).save(root / name / "model.onnx")
        return shutil.copytree(root / name, name), modules[name]

    return make


def classifier():
    return transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES))


def roberta():
    config = transformers.RobertaConfig(**SIZES, max_position_embeddings=42, pad_token_id=0)
    return transformers.RobertaForSequenceClassification(config)


def logits_of(module, *texts, length=512):
    tokens = word_pieces()(*texts, truncation=True, max_length=length, return_tensors="pt")["input_ids"]
    return module(tokens).logits[0].detach().numpy()


@pytest.mark.parametrize(
    ("name", "build", "inputs", "longest"),
    [
        ("bert", classifier, ("input_ids", "attention_mask"), 512),
        ("unmasked", classifier, ("input_ids",), 512),
        ("roberta", roberta, ("input_ids", "attention_mask"), 41),
    ],
)
def test_an_encoder_with_no_input_for_types_reads_texts_up_to_its_positions(
    made, command, name, build, inputs, longest
):
    folder, module = made(name, build, inputs)
    assert describe(ha.load(folder)).longest_input == longest
    Path("lines.txt").write_text("\n".join(TEXTS))
    assert command(f"run {folder} --input lines.txt --output logits.npy").status == 0
    expected = [logits_of(module, text, length=longest) for text in TEXTS]
    np.testing.assert_allclose(np.load("logits.npy"), expected, atol=1e-4)
    write_table("pairs.csv", [TEXTS[:2]], ("sentence1", "sentence2"))
    assert command(f"run {folder} --input pairs.csv --output logits.npy").status == 0
    np.testing.assert_allclose(np.load("logits.npy")[0], logits_of(module, *TEXTS[:2], length=longest), atol=1e-4)


def test_a_masked_model_is_refused_as_not_causal(made, command):
    sizes = SIZES | {"initializer_range": 0.02}
    folder, module = made("masked", lambda: transformers.BertForMaskedLM(transformers.BertConfig(**sizes)))
    Path("words.txt").write_text("good bad film dull " * 50)
    for is_declared in (False, True):
        if is_declared:
            module.save_pretrained(folder)
        for line in (f"train {folder}/model.onnx --data words.txt", f"generate {folder}/model.onnx --prompt good"):
            outcome = command(line)
            assert (outcome.status, "not causal" in outcome.err) == (2, True)
        with pytest.raises(ha.InputError, match="not causal"):
            ha.Trainer(ha.load(f"{folder}/model.onnx"), "causal_lm")


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("shape", [("batch", "sequence"), (1, 5), (3, "sequence")])
def test_the_probe_sees_through_dropout(is_causal, shape):
    table = ha.Variable(small.random_weights(table=(9, 4))["table"])

    def forward(ids):
        x = ha.dropout(table[ids], 0.3)
        return ha.scaled_dot_product_attention(x, x, x, is_causal=is_causal) @ table.T

    model = ha.capture(forward, ha.TensorType(np.dtype("int64"), shape))
    assert describe(model).is_causal(Options()) == is_causal


def test_a_tagger_runs_and_trains_by_position(command):
    torch.manual_seed(0)
    config = transformers.BertConfig(**SIZES, id2label={0: "O", 1: "FILM"})
    module = transformers.BertForTokenClassification(config).eval()
    for each in (module, word_pieces()):
        each.save_pretrained("tagger")
    assert command("convert tagger tagger.onnx").status == 0
    Path("lines.txt").write_text("\n".join(TEXTS[:3]))
    rows = command("run tagger.onnx --input lines.txt --json").figures["predictions"]
    for row, text in zip(rows, TEXTS[:3], strict=True):
        scores = torch.tensor(logits_of(module, text)).softmax(-1)[1:-1]
        assert row["tokens"] == word_pieces().tokenize(text)
        assert row["labels"] == [config.id2label[best] for best in scores.argmax(1).tolist()]
        np.testing.assert_allclose(row["scores"], scores.max(1).values, atol=1e-4)
    found = "; ".join(f"{each['text']} (FILM {each['start']}-{each['end']})" for each in rows[0]["entities"])
    assert command("run tagger.onnx --input lines.txt").out.startswith(f"{found}\tgood film\n")
    assert command("run tagger.onnx --input lines.txt --output tags.csv").status == 0
    assert next(csv.DictReader(Path("tags.csv").read_text().splitlines()))["tokens"] == "good film"

    tokens = small.tokens(8, 6)
    np.savez("tags.npz", input_ids=tokens, attention_mask=tokens >= 0, token_type_ids=tokens * 0, labels=tokens % 5)
    small_data.text_model("encoder", names=())
    for name in ("tagger.onnx", "encoder"):
        losses = command(f"train {name} --data tags.npz --classes 5 --steps 20 --lr 0.05 --output a.onnx --json")
        assert losses.figures["losses"][-1] < losses.figures["losses"][0]
        assert ha.load("a.onnx").outputs["logits"].shape[2:] == (5,)
        assert len(command("run a.onnx --input lines.txt --json").figures["predictions"][0]["labels"]) == 2
    assert re.match(r"good/\d film/\d\n", command("run a.onnx --input lines.txt").out)


def encoder():
    return transformers.BertModel(transformers.BertConfig(**SIZES), add_pooling_layer=False)


@pytest.mark.parametrize(
    ("pooling", "dense", "normalizes", "prompt"),
    [
        ("cls", None, True, None),
        (("max", "weightedmean", "mean_sqrt_len_tokens"), torch.nn.Tanh(), True, None),
        ("lasttoken", torch.nn.GELU(), False, "fine, "),
    ],
)
def test_embeddings_are_those_of_sentence_transformers(made, command, pooling, dense, normalizes, prompt):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    folder, module = made("encoder", encoder)
    module.save_pretrained(folder)
    steps = [modules.Transformer(folder, max_seq_length=20), modules.Pooling(8, pooling)]
    steps += [modules.Dense(steps[1].pooling_output_dimension, 5, activation_function=dense)] if dense else []
    steps += [modules.Normalize()] * normalizes
    prompts = {"prompts": {"query": prompt}, "default_prompt_name": "query"} if prompt else {}
    peer = SentenceTransformer(modules=steps, **prompts)
    peer.save("embedder", create_model_card=False)
    Path("embedder/onnx").mkdir()
    shutil.copy(f"{folder}/model.onnx", "embedder/onnx")
    Path("lines.txt").write_text("\n".join(text.strip() for text in TEXTS))
    assert "1_Pooling/config.json" in command("convert embedder/onnx/model.onnx alone.hold").out
    for name in ("embedder", "alone.hold"):
        assert command(f"run {name} --input lines.txt --output vectors.npy").status == 0
        np.testing.assert_allclose(np.load("vectors.npy"), peer.encode(TEXTS), atol=1e-4)


def test_older_module_files_are_read_and_unknown_modules_are_refused(command):
    small_data.text_model("old", names=())
    Path("lines.txt").write_text("good film bad dull fine")
    command("run old --input lines.txt --pool cls --normalize --max-length 5 --output expected.npy")
    listed = [
        {"path": path, "type": f"sentence_transformers.models.{path[2:] or 'Transformer'}"}
        for path in ("", "1_Pooling", "2_Normalize", "3_LayerNorm")
    ]
    Path("old/modules.json").write_text(json.dumps(listed[:3]))
    assert "1_Pooling/config.json, which is not there" in command("run old --input lines.txt").err
    Path("old/1_Pooling").mkdir()
    Path("old/1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}')
    Path("old/sentence_bert_config.json").write_text('{"max_seq_length": 5}')
    assert "have over 5 tokens" in command("run old --input lines.txt --output found.npy").err
    np.testing.assert_array_equal(np.load("found.npy"), np.load("expected.npy"))
    Path("old/modules.json").write_text(json.dumps(listed))
    assert "LayerNorm" in command("run old --input lines.txt").err
    assert command("run old --input lines.txt --pool mean").status == 0


def test_a_sentence_embedding_output_is_the_embedding(command):
    table = small.random_weights(table=(len(WORDS), 4))["table"]
    rows = ha.Variable(table)
    outputs = lambda input_ids: {"token_embeddings": rows[input_ids], "sentence_embedding": rows[input_ids[:, 1]]}  # noqa: E731
    ha.capture(outputs, small_data.TOKENS).save("model.onnx")
    word_pieces().save_pretrained(".")
    Path("lines.txt").write_text("good film")
    [row] = command("run model.onnx --input lines.txt --json").figures["predictions"]
    np.testing.assert_allclose(row["embedding"], table[WORDS.index("good")])


@pytest.mark.parametrize("labels", [("a", "b", "c"), ("neg", "pos", "neg")])
def test_a_multi_label_model_that_learns_single_labels_gives_their_softmax(command, labels):
    config = Path(small_data.text_model("many"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"problem_type": "multi_label_classification"}))
    write_table("a.csv", zip(TEXTS[:3], labels, strict=True))
    assert command("train many --data a.csv --steps 1").status == 0
    command("run many-tuned.onnx --input a.csv --output logits.npy")
    scores = [row["score"] for row in command("run many-tuned.onnx --input a.csv --json").figures["predictions"]]
    np.testing.assert_allclose(scores, torch.tensor(np.load("logits.npy")).softmax(1).max(1).values, atol=1e-5)


def test_a_model_that_ends_in_a_softmax_is_not_given_a_second():
    weights, batch = small.classifier_weights(), small.labelled(6)
    variables = small.variables(weights)
    model = ha.capture(lambda x: ha.softmax(small.classifier_logits(ha, variables, x)), batch["x"])
    logits = torch.tensor(small.classifier_logits(np, weights, batch["x"]))
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(batch["labels"]))
    assert ha.Trainer(model).step(batch) == pytest.approx(expected.item(), rel=1e-5)


def test_a_decoder_that_scores_its_last_position_gets_no_padding_there(command):
    table = small.random_weights(table=(len(WORDS), 2))["table"]
    rows = ha.Variable(table)

    def last(input_ids, attention_mask):
        return ha.sum(rows[input_ids] * attention_mask[..., None], 1) * rows[input_ids[:, -1]]

    ha.capture(last, small_data.TOKENS, small_data.TOKENS).save("model.onnx")
    transformers.BertTokenizer(word_pieces().vocab, padding_side="left").save_pretrained(".")
    write_table("a.csv", [(text, 0) for text in TEXTS[:2]] + [(TEXTS[2], 1)])
    expected = np.array([table[ids].sum(0) * table[ids[-1]] for ids in word_pieces()(TEXTS[:3])["input_ids"]])
    command("run model.onnx --input a.csv --output logits.npy")
    np.testing.assert_allclose(np.load("logits.npy"), expected, atol=1e-5)
    loss = torch.nn.functional.cross_entropy(torch.tensor(expected), torch.tensor([0, 0, 1]))
    assert command("train model.onnx --data a.csv --json").figures["losses"][0] == pytest.approx(loss.item(), rel=1e-4)


def test_a_tuned_file_cuts_texts_as_its_training_did(command):
    import onnxruntime

    small_data.text_model("short")
    preset = word_pieces().backend_tokenizer
    preset.enable_truncation(8)
    preset.enable_padding(length=8)
    preset.save("short/tokenizer.json")
    write_table("a.csv", [(TEXTS[0], "pos"), (TEXTS[1], "neg"), (TEXTS[3], "pos")])
    assert re.search(
        "embedded from .*: tokenizer.json", command("train short --data a.csv --steps 1 --max-length 40").err
    )
    command("run short-tuned.onnx --input a.csv --output logits.npy")
    session = onnxruntime.InferenceSession("short-tuned.onnx")
    saved = tokenizers.Tokenizer.from_str(session.get_modelmeta().custom_metadata_map["tokenizer.json"])
    batch = saved.encode_batch([TEXTS[0], TEXTS[1], TEXTS[3]])
    names = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    [logits] = session.run(None, {name: [getattr(each, field) for each in batch] for name, field in names.items()})
    assert len(batch[0].ids) == 40
    np.testing.assert_allclose(np.load("logits.npy"), logits, atol=1e-4)


@pytest.mark.parametrize("model", ["classifier.onnx", "words.onnx --loss causal_lm"])
def test_data_in_which_no_label_counts_is_refused(command, model):
    tokens = small.tokens(20, 4)
    words = {"input_ids": tokens, "labels": np.where(np.arange(4), -100, tokens)}
    np.savez("ignored.npz", **(words if "words" in model else small.labelled(20) | {"labels": np.full(20, -100)}))
    outcome = command(f"train {model} --data ignored.npz --output tuned.onnx")
    assert (outcome.status, "-100" in outcome.err, Path("tuned.onnx").exists()) == (2, True, False)


def test_a_row_that_is_not_finite_gets_an_error_and_the_others_their_results(command):
    x = small.labelled(3)["x"]
    x[0, 2] = np.nan
    np.save("x.npy", x)
    for name in ("out.jsonl", "out.csv"):
        outcome = command(f"run classifier.onnx --input x.npy --output {name}")
        assert (outcome.status, "1 example (row 0)" in outcome.err) == (1, True)
    rows = [json.loads(line, parse_constant=pytest.fail) for line in Path("out.jsonl").read_text().splitlines()]
    assert [("error" in row, row["label"] is None) for row in rows] == [(True, True), (False, False), (False, False)]
    assert Path("out.csv").read_text().splitlines()[:2] == ["row,label,score", "0,,"]


def test_a_tuning_record_of_a_later_version_is_refused():
    model = ha.load("classifier.onnx")
    with_metadata(model, {"holdall.tuning": '{"version": 2}'}).save("later.onnx")
    assert main(["train", "later.onnx", "--data", "labelled.npz"]) == 2
