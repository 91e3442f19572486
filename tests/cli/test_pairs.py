"""Embedding models and rerankers, against sentence-transformers. The texts are random letters."""

import json
import random
import string
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import small_data
import small_families
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer import evaluation, losses, modules
from sklearn import metrics

import holdall as ha

RECIPE = {"optimizer": "sgd", "lr": 0.05, "batch_size": 4, "shuffle": False, "epochs": 1, "progress": False}
PROMPTS = {"query": "good, ", "document": "fine film: "}


def texts(count, seed):
    generator = random.Random(seed)
    return [" ".join(generator.choices(string.ascii_lowercase, k=generator.randint(4, 12))) for _ in range(count)]


def table(*names, count=10, **columns):
    return {name: texts(count, seed) for seed, name in enumerate(names)} | columns


def encoder(folder="encoder", head="", family="bert", **settings):
    small_families.saved(folder, family, head, vocab_size=len(small_data.WORDS), **settings)
    vocabulary = {word: number for number, word in enumerate(small_data.WORDS)}
    names = {"model_input_names": ["input_ids", "attention_mask"]} if family != "bert" else {}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=40, **names).save_pretrained(folder)
    return folder


def embedder(pooling="mean", *more, **settings):
    steps = [modules.Transformer(encoder(), max_seq_length=12), modules.Pooling(32, pooling), *more]
    SentenceTransformer(modules=steps, **settings).save("embedder", create_model_card=False)
    return "embedder"


def peer_losses(model, function, columns, labels=None, prompts=("", "", "")):
    """The losses of `RECIPE`, in which only the encoder trains."""
    found, optimizer = [], torch.optim.SGD(model[0].parameters(), RECIPE["lr"])
    for start in range(0, len(columns[0]), 4):
        batch = [[prompt + x for x in each[start : start + 4]] for each, prompt in zip(columns, prompts, strict=False)]
        inputs = batch if isinstance(model, CrossEncoder) else [*map(model.preprocess, batch)]
        (loss := function(model)(inputs, labels and torch.tensor(labels[start : start + 4]))).backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def assert_same_embeddings(folder, peer=None):
    ours = [row["embedding"] for row in ha.predict(folder, texts(5, 9), progress=False)]
    for each in filter(None, (peer, SentenceTransformer(folder))):
        np.testing.assert_allclose(ours, each.encode(texts(5, 9)), atol=1e-4)


@pytest.mark.parametrize(
    ("names", "pooling", "prompts"),
    [(("anchor", "positive"), "mean", {}), (("query", "pos", "neg_1", "neg_2"), ("cls", "max"), PROMPTS)],
)
def test_contrastive_is_the_ranking_loss_with_all_that_the_model_declares(names, pooling, prompts):
    more = [modules.Dense(64, 6), modules.Normalize()] if prompts else []
    data, peer = table(*names), SentenceTransformer(embedder(pooling, *more, prompts=prompts))
    before = [prompts.get("query", ""), *[prompts.get("document", "")] * 3]
    expected = peer_losses(peer, losses.MultipleNegativesRankingLoss, [*data.values()], prompts=before)
    assert ha.finetune("embedder", data, output="tuned", **RECIPE).losses == pytest.approx(expected, abs=1e-4)
    assert_same_embeddings("tuned", peer)
    if prompts:
        rows = ha.predict("tuned", data["query"], prompt_name="query", progress=False)
        np.testing.assert_allclose([row["embedding"] for row in rows], peer.encode_query(data["query"]), atol=1e-4)


def test_cosine_takes_scores_from_0_to_5_and_a_masked_model(capsys):
    scores = [0, 5, 2.5, 1.2, 3.8, 4, 0.4, 3, 1, 2]
    data, peer = table("sentence1", "sentence2", score=scores), SentenceTransformer(encoder(head="ForMaskedLM"))
    peer.max_seq_length = 9
    expected = peer_losses(peer, losses.CosineSimilarityLoss, [*data.values()][:2], [each / 5 for each in scores])
    done = ha.finetune("encoder", data, loss="cosine", max_length=9, output="tuned", **RECIPE)
    assert done.losses == pytest.approx(expected, abs=1e-4)
    assert "divided by 5" in capsys.readouterr().err
    assert_same_embeddings("tuned", peer)
    cosines = peer.similarity_pairwise(peer.encode(data["sentence1"]), peer.encode(data["sentence2"]))
    assert ha.evaluate("tuned", data)["spearman"] == pytest.approx(scipy.stats.spearmanr(cosines, scores)[0])


def test_bce_is_the_loss_of_a_cross_encoder_and_is_implied_by_one():
    identity = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    data = table("passage", "query", relevant=["yes", "no"] * 5)
    peer = CrossEncoder(encoder(head="ForSequenceClassification", num_labels=1, **identity))
    expected = peer_losses(peer, BinaryCrossEntropyLoss, [data["query"], data["passage"]], [1.0, 0.0] * 5)
    assert ha.finetune("encoder", data, output="tuned", **RECIPE).losses == pytest.approx(expected, abs=1e-4)
    scores = CrossEncoder("tuned").predict([*zip(data["query"], data["passage"], strict=True)])
    np.testing.assert_allclose([row["score"] for row in ha.predict("tuned", data)], scores, atol=1e-4)
    figures, true = ha.evaluate("tuned", data), [1, 0] * 5
    assert figures["spearman"] == pytest.approx(scipy.stats.spearmanr(scores, true)[0])
    assert figures["f1"] == pytest.approx(metrics.f1_score(true, scores > 0))
    assert figures["macro_f1"] == pytest.approx(metrics.f1_score(true, scores > 0, average="macro"))
    assert figures["confusion"] == metrics.confusion_matrix(true, scores > 0).tolist()


def test_a_second_column_of_classes_is_not_taken_for_positives():
    done = ha.finetune(encoder(), table("text", pos=["noun", "verb"] * 5), **RECIPE)
    assert ha.evaluate(done.model, table("text", pos=["noun", "verb"] * 5))["classes"] == ["noun", "verb"]


@pytest.mark.parametrize("lora", [None, 2])
def test_a_plain_encoder_becomes_a_reranker_from_triplets(lora):
    data = table("question", "positive", "negative")
    done = ha.finetune(encoder(), data, loss="bce", lora=lora, max_length=16, output="tuned", **RECIPE)
    assert len(done.losses) == 5
    pairs = [*zip(data["question"], data["negative"], strict=True)]
    scores = [row["score"] for row in ha.predict("tuned", pairs)]
    np.testing.assert_allclose(scores, CrossEncoder("tuned").predict(pairs), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "head", "pool"), [("bert", "ForMaskedLM", "cls"), ("llama", "ForCausalLM", None), ("bert", None, None)]
)
def test_an_adapter_is_a_folder_that_sentence_transformers_opens(family, head, pool):
    base = encoder("base", head, family) if head else embedder("lasttoken", modules.Normalize())
    done = ha.finetune(base, table("a", "b"), loss="contrastive", lora=2, pool=pool, output="tuned", **RECIPE)
    assert Path("tuned/adapter_config.json").exists()
    assert SentenceTransformer("tuned")[1].pooling_mode == (pool or "lasttoken")
    done.model.save("merged", merge=True)
    assert_same_embeddings("tuned", SentenceTransformer("merged"))


def test_the_measures_are_those_of_a_search_among_all_the_texts(monkeypatch):
    monkeypatch.setattr("holdall.train.retrieval._MOST_ROWS", 7)
    anchors, positives, negatives = texts(20, 0) + texts(10, 0), texts(25, 1) + texts(5, 1), texts(30, 2)
    peer = SentenceTransformer(embedder())
    ours = ha.evaluate("embedder", {"anchor": anchors, "positive": positives, "negative": negatives}, batch_size=8)
    matches = {a: {p for b, p in zip(anchors, positives, strict=True) if a == b} for a in anchors}
    queries, corpus = ({text: text for text in each} for each in (anchors, positives + negatives))
    theirs = evaluation.InformationRetrievalEvaluator(queries, corpus, matches, write_csv=False)(peer)
    for name in ("accuracy_at_1", "recall_at_10", "mrr_at_10", "ndcg_at_10"):
        assert ours[name] == pytest.approx(theirs[f"cosine_{name.replace('_at_', '@')}"])
    triplets = evaluation.TripletEvaluator(anchors, positives, negatives, write_csv=False)(peer)
    assert ours["triplet_accuracy"] == pytest.approx(triplets["cosine_accuracy"])


def test_a_text_is_no_negative_of_an_anchor_that_it_matches():
    (a, b, c), (x, y, z) = texts(3, 0), texts(3, 1)
    pairs, peer = [(a, x), (a, y), (b, y), (c, a), (c, z)], SentenceTransformer(embedder())
    logits = 20 * peer.similarity(*(peer.encode(list(each)) for each in zip(*pairs, strict=True)))
    for row, column in [(0, 1), (0, 2), (0, 3), (1, 0), (1, 2), (1, 3), (2, 1), (3, 4), (4, 3)]:
        logits[row, column] = -torch.inf
    expected = torch.nn.functional.cross_entropy(logits, torch.arange(5)).item()
    assert ha.evaluate("embedder", pairs, loss="contrastive")["loss"] == pytest.approx(expected, abs=1e-4)


def test_lists_give_examples_that_are_held_out_together_and_every_budget_gives_the_same_bits(command):
    rows = [{"query": x, "pos": texts(2, x), "neg": texts(3, x + "!")} for x in texts(20, 0)]
    small_data.write_lines("mined.jsonl", rows)
    small_data.write_lines("pairs.jsonl", [{"question": x, "answer": x[::-1]} for x in texts(9, 1)])
    line = f"train {encoder(dropout=True)} --data mined.jsonl --steps 2 --output tuned --json"
    free = command(f"{line} --eval 20% --keep-best ndcg_at_10")
    assert "48 examples" in free.err and "12 held out" in free.err, free.err
    lean = command(f"{line} --eval 20% --keep-best ndcg_at_10 --budget min --no-spill")
    assert lean.figures["peak_bytes"] < free.figures["peak_bytes"] / 2
    assert (lean.figures["losses"], lean.figures["evaluations"]) == (
        free.figures["losses"],
        free.figures["evaluations"],
    )
    assert "triplet_accuracy" not in command(f"{line} --eval pairs.jsonl").figures["evaluations"][-1]
    assert command("eval tuned --data mined.jsonl --output verdicts.jsonl").status == 0
    assert "negative_similarity" in json.loads(Path("verdicts.jsonl").read_text().splitlines()[-1])


@pytest.mark.parametrize(
    ("header", "roles"),
    [
        ("id,Answer,Question,source", "anchors from 'Question', positives from 'Answer'"),
        ("id,sent0,sent1,hard_neg", "anchors from 'sent0', positives from 'sent1', negatives from 'hard_neg'"),
        ("id,negative,positive,title", "anchors from 'title', positives from 'positive', negatives from 'negative'"),
        ("id,anchor,positive,topic", "anchors from 'anchor', positives from 'positive'; not used: 'id', 'topic'"),
        ("nr,english,german,neg", "anchors from 'english', positives from 'german'"),
        ("id,text_b,genre,text_a", "anchors from 'text_a', positives from 'text_b'"),
    ],
)
def test_columns_are_known_by_their_names(command, header, roles):
    Path("pairs.csv").write_text("\n".join([header, *(f"{at},{','.join(texts(3, at))}" for at in range(4))]))
    model = small_data.text_model("encoder", names=())
    assert roles in command(f"eval {model} --data pairs.csv --loss contrastive").err


@pytest.mark.parametrize(
    ("loss", "columns", "problem"),
    [
        ("contrastive", {"label": [0, 1] * 15}, "tells them apart in 'label'; give --loss cosine"),
        ("contrastive", {"text2": ["a"] * 29 + [""]}, "row 29: 'text2' has no text"),
        ("cosine", {}, "cosine needs two texts and a score"),
        ("cosine", {"score": [0.1] * 29 + [85]}, "row 29: the score is 85, but nearly all are at most 1"),
        ("cosine", {"score": [-1, 4.5] * 15}, "row 0: the score is -1, but others go up to 4.5"),
        ("cosine", {"score": [1] * 30}, "every score in 'score' is 1"),
        ("cosine", {"label": [0, 1, 2] * 10}, "may be classes"),
        ("bce", {"label": [-1, 1] * 15}, "row 0: the score is -1"),
    ],
)
def test_what_would_train_wrongly_is_refused(loss, columns, problem):
    with pytest.raises(ha.InputError, match=problem):
        ha.finetune(small_data.text_model("encoder", names=()), table("text1", "text2", count=30, **columns), loss=loss)


def test_a_checkpoint_resumes_only_under_its_own_pooling():
    model, data = small_data.text_model("encoder", names=()), table("anchor", "positive")
    expected = ha.finetune(model, data, steps=3).losses
    ha.finetune(model, data, steps=2, checkpoint="kept")
    with pytest.raises(ha.InputError, match="pool"):
        ha.finetune(model, data, steps=3, checkpoint="kept", pool="cls")
    assert ha.finetune(model, data, steps=3, checkpoint="kept").losses == expected[2:]
