"""Real tokenizers, preprocessors and hub names, against Transformers and ONNX Runtime."""

import pydoc_data.topics
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import small_data
import zoo

import holdall as ha
from holdall.cli import main
from holdall.data.images.folders import ImageExamples
from holdall.data.request import Request
from holdall.data.text.files import open_text
from holdall.data.text.tokenizer import Tokenizer, with_tokenizer
from holdall.formats.downloads import fetch_companions
from holdall.formats.locations import hub_name
from holdall.formats.transformers.companions import with_companions

pytestmark = pytest.mark.models

TEXTS = ["Héllo, WORLD! It's 3.5°C.", "猫が見た 🙂  [SEP] <|endoftext|>", pydoc_data.topics.topics["assert"]]


def transformers_tokenizer(name):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(zoo.SOURCES[name].repository)


def companions_of(name, model):
    return replace(model, metadata=with_companions({}, fetch_companions(hub_name(zoo.SOURCES[name].repository))))


@pytest.mark.parametrize("name", ["distilbert", "distilgpt2", "smollm2", "minilm"])
def test_tokens_are_those_of_transformers(name):
    tokenizer = Tokenizer(with_tokenizer(ha.capture(lambda x: x, 1.0), zoo.SOURCES[name].repository))
    oracle = transformers_tokenizer(name)
    assert [tokenizer.encode(text) for text in TEXTS] == [oracle.encode(text) for text in TEXTS]
    if oracle.chat_template:
        chat = [{"role": "user", "content": TEXTS[0]}]
        with tokenizer.chat_templates() as templates:
            assert templates.render(chat) == oracle.apply_chat_template(chat, tokenize=False)


def test_running_text_gives_the_tokens_of_the_whole(tmp_path):
    text = "".join(pydoc_data.topics.topics.values())[:100_000]
    (tmp_path / "a.txt").write_text(text)
    model = companions_of("distilgpt2", ha.load(zoo.model_path("distilgpt2")))
    examples = open_text(Request(str(tmp_path / "a.txt"), model, is_training=True))
    labels = examples.read(range(examples.count))["labels"]
    assert labels[labels != -100].tolist() == transformers_tokenizer("distilgpt2").encode(text)


@pytest.mark.parametrize(("name", "kind"), [("resnet50", "ConvNext"), ("vit", "ViT")])
def test_pixels_are_those_of_transformers(name, kind, tmp_path):
    import transformers
    from PIL import Image

    path = small_data.write_picture(tmp_path / "a.jpg", (500, 375))
    examples = ImageExamples(Request(path, companions_of(name, ha.load(zoo.model_path(name))), is_training=False))
    oracle = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(zoo.SOURCES[name].repository)
    with Image.open(path) as picture:
        expected = oracle(picture, return_tensors="np")["pixel_values"]
    np.testing.assert_allclose(examples.read([0])["pixel_values"], expected, atol=1e-5)


def test_a_hub_name_gives_the_embeddings_of_onnx_runtime(tmp_path):
    table, output = small_data.write_table(tmp_path / "a.csv", [[text] for text in TEXTS], ["text"]), tmp_path / "a.npy"
    assert (
        main(["run", zoo.SOURCES["minilm"].repository, "--input", table, "--normalize", "--output", str(output)]) == 0
    )
    session, oracle = onnxruntime.InferenceSession(zoo.model_path("minilm")), transformers_tokenizer("minilm")
    means = np.array([session.run(None, dict(oracle([x], return_tensors="np")))[0][0].mean(0) for x in TEXTS])
    np.testing.assert_allclose(np.load(output), means / np.linalg.norm(means, axis=1, keepdims=True), atol=1e-5)
