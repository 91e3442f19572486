"""Each family against Transformers: its logits, its training and its greedy text."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from small_families import (
    DECODERS,
    ENCODERS,
    FAMILIES,
    assert_close,
    byte_tokenizer,
    change_config,
    saved,
    tensors,
    tokens,
)

import holdall as ha
from holdall.generate.decoding import open_decoder
from holdall.runtime import Options

HEADS = ("", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
CASES = [
    *((family, "ForCausalLM") for family in DECODERS),
    *((family, head) for family in ENCODERS for head in (*HEADS, "ForMaskedLM")),
    *(("gpt2", head) for head in HEADS),
    *(("llama", head) for head in HEADS[:3]),
    *((family, head) for family in ("qwen3", "gemma3_text", "gemma3") for head in HEADS[:2]),
    *((family, "") for family in ("gemma4_text", "gemma4", "qwen3_5_text", "lfm2")),
    *(("qwen3_5", head) for head in HEADS[:3]),
    ("qwen3_5_text", HEADS[1]),
]


def padded_feed(model, reference, length=13):
    mask = (np.arange(length) < np.array([[length], [length - 4], [3]])).astype(np.int64)
    ids = np.where(mask, tokens(3, length), reference.config.get_text_config().pad_token_id)
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": tokens(3, length, seed=1) % 2}
    return {name: feed[name] for name in model.inputs}, mask.astype(bool)


@pytest.mark.parametrize(("family", "head"), CASES)
def test_the_outputs_are_those_of_transformers(tmp_path, family, head):
    reference = saved(tmp_path, family, head, dtype=torch.bfloat16, shard="20KB")
    model = ha.load(tmp_path)
    feed, is_real = padded_feed(model, reference)
    expected, outputs = reference(**tensors(feed)), ha.compile(model)(feed)
    assert {*outputs} == {name for name, each in expected.items() if torch.is_tensor(each)}
    for name, output in outputs.items():
        chosen = is_real if output.shape[:2] == is_real.shape else ...
        assert_close(output[chosen], expected[name][chosen])
    assert {*model.weights} <= {*reference.state_dict()}


def their_losses(reference, feed, labels):
    optimizer, losses = torch.optim.AdamW(reference.train().parameters(), lr=3e-3), []
    for _ in range(3):
        loss = reference(**tensors(feed), labels=torch.from_numpy(labels)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("family", FAMILIES)
def test_three_steps_give_the_losses_of_transformers_and_the_same_bits_at_the_least_budget(tmp_path, spill_dir, family):
    is_decoder, folder = family in DECODERS, tmp_path / "model"
    reference = saved(folder, family, None if is_decoder else "ForSequenceClassification", dtype=torch.bfloat16)
    model, results = ha.load(folder), []
    feed, _ = padded_feed(model, reference)
    labels = feed["input_ids"] if is_decoder else np.array([0, 1, 1])
    for budget in (None, "min"):
        loss, optimizer = "causal_lm" if is_decoder else "cross_entropy", ha.optim.AdamW(lr=3e-3)
        with closing(ha.Trainer(model, loss, optimizer, budget=budget, spill_dir=spill_dir)) as trainer:
            losses = [trainer.step({**feed, "labels": labels}) for _ in range(3)]
            results.append((losses, {name: each.tobytes() for name, each in trainer.model.weights.items()}))
    assert results[0] == results[1]
    np.testing.assert_allclose(results[0][0], their_losses(reference, feed, labels), rtol=0, atol=1e-4)


def assert_same_continuation(folder, reference, length=5, count=12):
    prompt = tokens(1, length)
    settings = transformers.GenerationConfig(
        max_new_tokens=count, min_new_tokens=count, output_logits=True, return_dict_in_generate=True
    )
    expected = reference.generate(torch.from_numpy(prompt), settings, do_sample=False)
    decoder = open_decoder(ha.load(folder), Options())
    decoder.start(prompt[0].tolist(), count)
    for logits, token in zip(expected.logits, expected.sequences[0, length:].tolist(), strict=True):
        assert_close(ours := decoder.logits(), logits[0])
        assert ours.argmax() == logits.argmax()
        decoder.append(token)


@pytest.mark.parametrize("family", DECODERS)
def test_decoding_with_a_cache_gives_the_greedy_tokens_of_transformers(tmp_path, family):
    assert_same_continuation(tmp_path, saved(tmp_path, family))


LONG = {"short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [1.1, 2.5, 4.0, 9.0]}
ORIGINAL = {"original_max_position_embeddings": 16}
OLD_FORMS = {
    "llama3": ("llama", {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, **ORIGINAL}),
    "linear": ("llama", {"type": "linear", "factor": 2.5}),
    "yarn": ("qwen2", {"type": "yarn", "factor": 4.0, **ORIGINAL}),
    "yarn in full": ("qwen3", {"rope_type": "yarn", "factor": 4, "beta_fast": 2, "truncate": False, **ORIGINAL}),
    "longrope": ("phi3", {"type": "longrope", **LONG}),
    "su": ("phi3", {"type": "su", **LONG}),
    "only in full layers": ("gemma3_text", {"rope_type": "linear", "factor": 8.0}),
}


@pytest.mark.parametrize("name", OLD_FORMS)
def test_rope_scalings_as_old_and_new_files_spell_them(tmp_path, name):
    family, scaling = OLD_FORMS[name]
    saved(tmp_path, family)
    outer = {"rope_theta": 50.0} | (ORIGINAL if family == "phi3" else {})
    change_config(tmp_path, rope_parameters=..., rope_scaling=scaling, **outer)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for _ in ("old", "new"):
        run = ha.compile(ha.load(tmp_path))
        for length in (16, 17, 50):
            assert_close(
                run({"input_ids": tokens(2, length)})["logits"], reference(torch.tensor(tokens(2, length))).logits
            )
        reference.config.save_pretrained(tmp_path)


@pytest.mark.parametrize("sizes", [{}, {"attention_k_eq_v": True, "num_global_key_value_heads": 1}])
def test_gemma4_as_it_was_published(tmp_path, sizes):
    """Those files spell the sizes of heads in older keys, and have keys and values for the layers that share them."""
    saved(tmp_path, "gemma4_text", num_kv_shared_layers=0, use_double_wide_mlp=False, **sizes)
    change_config(tmp_path, per_layer_config=..., global_head_dim=16, num_kv_shared_layers=2, **sizes)
    assert_same_continuation(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    decoder = open_decoder(ha.load(tmp_path), Options())
    decoder.start([3], 1)
    assert len(decoder.session.weights.changing) == 2


def test_a_text_is_read_again_when_it_outgrows_the_short_rotation(tmp_path):
    scaling = {"rope_type": "longrope", "partial_rotary_factor": 0.5, **{key: x[:2] for key, x in LONG.items()}}
    reference = saved(tmp_path, "phi3", original_max_position_embeddings=9, rope_parameters=scaling)
    text, decoder = tokens(1, 14), open_decoder(ha.load(tmp_path), Options())
    decoder.start(text[0, :5].tolist(), 9)
    for length in range(5, 14):
        assert_close(decoder.logits(), reference(torch.from_numpy(text[:, :length])).logits[0, -1])
        decoder.append(int(text[0, length]))


@pytest.mark.parametrize(
    ("family", "head", "settings"),
    [
        ("llama", None, {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False, "hidden_act": "gelu"}),
        (
            "qwen3",
            None,
            {"attention_bias": True, "use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0},
        ),
        ("smollm3", None, {"use_sliding_window": True, "sliding_window": 3}),
        ("gemma3_text", None, {"final_logit_softcapping": 2.0}),
        ("gemma3_text", "", {"use_bidirectional_attention": True, "sliding_window": 6}),
        ("gpt2", None, {"scale_attn_by_inverse_layer_idx": True, "n_inner": 40}),
        ("bert", "ForMaskedLM", {"tie_word_embeddings": False}),
        (
            "modernbert",
            "ForSequenceClassification",
            {"classifier_pooling": "mean", "norm_bias": True, "mlp_bias": True},
        ),
    ],
)
def test_settings_that_change_the_arithmetic(tmp_path, family, head, settings):
    reference, model = saved(tmp_path, family, head, dtype=torch.float16, **settings), ha.load(tmp_path)
    feed = {"input_ids": tokens(2, 11)}
    for name, output in ha.compile(model)(feed).items():
        assert_close(output, reference(**tensors(feed))[name])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_language_model_takes_a_mask_and_positions_if_they_are_given(tmp_path, family):
    reference, model = saved(tmp_path, family), ha.load(tmp_path)
    mask = (np.arange(9) >= np.array([[0], [4]])).astype(np.int64)
    feed = {"input_ids": tokens(2, 9), "attention_mask": mask, "position_ids": np.maximum(mask.cumsum(1) - 1, 0)}
    expected, run = reference(**tensors(feed)).logits[mask == 1], ha.compile(model)
    assert list(model.inputs) == ["input_ids"]
    assert_close(run(feed)["logits"][mask == 1], expected)
    assert_close(model(feed)["logits"].numpy()[mask == 1], expected)
    assert_close(run({"input_ids": tokens(1, 9)})["logits"][0], expected[:9])


@pytest.mark.parametrize("family", ["gpt2", "bert", "distilbert"])
def test_dropout_is_on_while_training_only(tmp_path, family):
    is_decoder = family in DECODERS
    reference = saved(tmp_path, family, None if is_decoder else "ForSequenceClassification", dropout=True)
    model = ha.load(tmp_path)
    feed, _ = padded_feed(model, reference)
    batch = {**feed, "labels": feed["input_ids"] if is_decoder else np.array([0, 1, 1])}
    with closing(ha.Trainer(model, "causal_lm" if is_decoder else "cross_entropy", ha.optim.SGD(lr=0))) as trainer:
        assert trainer.step(batch) != trainer.step(batch)
        assert trainer.evaluate([batch])["loss"] == pytest.approx(reference(**tensors(batch)).loss.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "head"), [("bert", "ForMaskedLM"), ("distilbert", ""), ("roberta", ""), ("llama", None)]
)
@pytest.mark.parametrize("pool", [None, "none"])
def test_a_new_head_is_that_of_transformers(tmp_path, family, head, pool):
    saved(tmp_path, family, head)
    with closing(ha.Trainer(ha.load(tmp_path), "cross_entropy", classes=["a", "b", "c"], pool=pool)) as trainer:
        model = trainer.model
        auto = transformers.AutoModelForTokenClassification if pool else transformers.AutoModelForSequenceClassification
        reference = auto.from_pretrained(tmp_path, num_labels=3).eval()
        reference.load_state_dict({name: torch.tensor(each) for name, each in model.weights.items()})
        assert model.metadata.settings("config.json")["architectures"] == [type(reference).__name__]
        feed, is_real = padded_feed(model, reference)
        chosen = is_real if pool else ...
        assert_close(ha.compile(model)(feed)["logits"][chosen], reference(**tensors(feed)).logits[chosen])


@pytest.mark.parametrize(("family", "side"), [("llama", "right"), ("gemma3_text", "left"), ("gpt2", "right")])
@pytest.mark.parametrize("kind", ["texts", "arrays"])
def test_a_language_model_learns_classes(tmp_path, family, side, kind):
    saved(tmp_path / "base", family, vocab_size=257, pad_token_id=256 if kind == "arrays" else None)
    tokenizer, texts, labels = byte_tokenizer(), ["good", "very bad indeed", "so good", "bad"], [1, 0, 1, 0]
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.padding_side = side
    tokenizer.save_pretrained(tmp_path / "base")
    arrays = {**tokenizer(texts, padding=True, return_tensors="np"), "labels": np.array(labels)}
    data = arrays if kind == "arrays" else [{"text": x, "label": y} for x, y in zip(texts, labels, strict=True)]
    output = tmp_path / "tuned"
    done = ha.finetune(tmp_path / "base", data, classes=2, steps=2, lr=1e-3, eval=data, output=output, progress=False)
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(output)
    expected = pytest.approx(reference(**tensors(arrays)).loss.item(), abs=1e-4)
    assert done.evaluations[-1]["loss"] == expected
    assert ha.evaluate(output, data, progress=False)["loss"] == expected


@pytest.mark.parametrize(("family", "head"), [("bert", "ForTokenClassification"), ("llama", None)])
def test_arrays_are_masked_and_need_no_token_types(tmp_path, family, head):
    reference, mask = saved(tmp_path, family, head), (np.arange(9) >= np.array([[0], [4], [2]])).astype(np.int64)
    feed, labels = {"input_ids": tokens(3, 9), "attention_mask": mask}, np.where(mask, tokens(3, 9, seed=1) % 2, -100)
    logits = reference(**tensors(feed)).logits.flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels).flatten()).item()
    data = feed | {"labels": labels}
    assert ha.evaluate(tmp_path, data, progress=False)["loss"] == pytest.approx(loss, abs=1e-4)
    assert ha.finetune(tmp_path, data, steps=1, progress=False).losses == pytest.approx([loss], abs=1e-4)


def test_the_family_that_the_manual_adds_is_that_of_transformers(tmp_path, monkeypatch):
    own = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4, "logits_scaling": 6.0}
    monkeypatch.setitem(FAMILIES, "granite", FAMILIES["llama"] | own)
    monkeypatch.setattr(ha.models, "_registered", {})
    monkeypatch.chdir(tmp_path)
    reference, names = saved("granite", "granite", "ForCausalLM"), {"ha": ha}
    exec((Path(__file__).parents[2] / "docs/families.md").read_text().split("```python")[-1].split("```")[0], names)
    feed = {"input_ids": tokens(2, 9)}
    assert_close(ha.compile(names["model"])(feed)["logits"], reference(**tensors(feed)).logits)
