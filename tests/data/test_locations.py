import json
import shutil
from pathlib import Path

import onnxruntime
import pytest
import small_data
import small_models as small

import holdall as ha
from holdall.data.text.tokenizer import Tokenizer, with_tokenizer
from holdall.description import describe


@pytest.mark.parametrize("name", ["theirs", "theirs/onnx", "theirs/onnx/model.onnx", "theirs/ONNX-int8/model.onnx"])
def test_companions_are_found_beside_or_above(name):
    small_data.text_model("theirs")
    shutil.copytree("theirs/onnx", "theirs/ONNX-int8")
    model = ha.load(name)
    assert describe(model).class_names == ("neg", "pos")
    assert Tokenizer(model).encode("Good film") == [2, 5, 9, 3]


@pytest.mark.parametrize("suffix", ["onnx", "hold"])
def test_a_saved_model_carries_them_along(suffix):
    ha.Trainer(ha.load(small_data.text_model("theirs")), classes=["no", "sí"]).model.save(f"saved.{suffix}")
    shutil.rmtree("theirs")
    small_data.byte_tokenizer().save("tokenizer.json")  # Another model's.
    ha.load(f"saved.{suffix}").save("again.onnx")
    model = ha.load("again.onnx")
    assert (describe(model).class_names, Tokenizer(model).encode("Good film")) == (("no", "sí"), [2, 5, 9, 3])
    served = onnxruntime.InferenceSession("again.onnx").get_modelmeta().custom_metadata_map
    assert served["vocab.txt"].split() == small_data.WORDS
    assert json.loads(served["config.json"])["id2label"] == {"0": "no", "1": "sí"}
    assert set(with_tokenizer(model, "tokenizer.json").metadata) == {"config.json", "tokenizer.json", "holdall.tuning"}


@pytest.mark.parametrize("content", ['{"password": "hunter2"}', "not JSON"])
def test_another_programs_configuration_is_left_alone(content):
    Path("config.json").write_text(content)
    small.classifier().save("model.onnx")
    assert dict(ha.load("model.onnx").metadata) == {}


def test_a_folder_needs_one_obvious_model():
    Path("models").mkdir()
    with pytest.raises(ha.ModelError, match=r"no \.onnx or \.hold file"):
        ha.load("models")
    small.classifier().save("models/a.onnx")
    assert list(ha.load("models").inputs) == ["x"]
    small.classifier().save("models/b.hold")
    with pytest.raises(ha.ModelError, match=r"has 2 models \(a.onnx, b.hold\)"):
        ha.load("models")


def test_a_hub_name_is_found_in_the_cache_without_a_connection(monkeypatch):
    repository, commit = Path("cache/models--someone--tiny").absolute(), "0" * 40
    small_data.text_model(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert describe(ha.load("someone/tiny")).class_names == ("neg", "pos")
    with pytest.raises(ha.ModelError, match="'someone/absent' is no file or folder here, and the hub did not"):
        ha.load("someone/absent")


def test_a_missing_path_that_looks_like_a_hub_name_is_a_model_error_without_the_extra(tmp_path, monkeypatch):
    (tmp_path / "huggingface_hub.py").write_text("raise ImportError('absent')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ha.ModelError, match=r"'models/typo' is no file or folder here.*\[hub\]"):
        ha.load("models/typo")


@pytest.mark.parametrize("folder", ["models", "onnx_models", "out"])
def test_the_files_above_any_other_folder_are_not_the_models(folder):
    small_data.text_model("project")
    Path("project", folder).mkdir()
    small.classifier().save(f"project/{folder}/a.onnx")
    ha.load(f"project/{folder}/a.onnx").save("saved.onnx")
    assert dict(ha.load("saved.onnx").metadata) == {}
