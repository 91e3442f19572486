import shutil
from pathlib import Path

import mock_hub
import numpy as np
import onnx
import pytest
import small_data
import small_models as small

import holdall as ha
from holdall import lite, ort
from holdall.data.text.tokenizer import with_tokenizer
from holdall.description import describe


def test_a_revision_is_the_same_model_after_a_push(hub, monkeypatch):
    first = hub.push("someone/tiny", small_data.text_model("first"))
    assert ha.load("someone/tiny").source.revision == first
    second = hub.push("someone/tiny", small_data.text_model("second", ("a", "b", "c")))
    hub.push("someone/tiny", "first", branch="refs/pr/1")
    for name, commit, count in [("", second, 3), (f"@{first}:onnx/model.onnx", first, 2), ("@refs/pr/1", first, 2)]:
        model = ha.load(f"someone/tiny{name}")
        assert (model.source.revision, len(describe(model).class_names), model.outputs["logits"].shape[1]) == (
            commit,
            count,
            count,
        )
    with pytest.raises(ha.ModelError, match="has no revision 'v9'"):
        ha.load("someone/tiny@v9")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert ha.load(f"someone/tiny@{first}").source.revision == first


def test_a_tokenizer_comes_from_the_revision_that_is_named(hub):
    hub.push("someone/tiny", small_data.language_model("new"))
    hub.push("someone/tiny", small_data.text_model("old"), branch="v1.0")
    assert set(with_tokenizer(small.classifier(), "someone/tiny@v1.0").metadata) == {"vocab.txt"}


@pytest.mark.parametrize("name", ["models/private", "models/private:onnx/model.onnx", "models/private@main"])
def test_a_missing_path_is_not_sent_to_the_hub(hub, name):
    hub.push("models/private", small_data.text_model("theirs"))
    Path("models").mkdir()
    with pytest.raises(ha.ModelError, match="No such file"):
        ha.load(name)
    assert not hub.requests


def test_the_serving_interfaces_never_ask_the_hub(hub):
    hub.push("someone/tiny", small_data.text_model("theirs"))
    for load in (ort.InferenceSession, lite.Network().load_model):
        with pytest.raises(ha.ModelError, match="cannot open 'someone/tiny': No such file"):
            load("someone/tiny")
    assert not hub.requests


@pytest.mark.parametrize(
    ("access", "token", "advice"),
    [
        ("gated", "", r"is gated; accept its terms .* at http://127.0.0.1:\d+/someone/tiny, then run `hf auth login`"),
        ("private", "", "if the repository is private, run `hf auth login`, or set HF_TOKEN"),
        ("private", "hf_expired", r"denies access .*\(status 401\); run `hf auth login`"),
    ],
)
def test_a_closed_repository_says_how_to_get_in(hub, monkeypatch, access, token, advice):
    hub.push("someone/tiny", small_data.text_model("theirs"), access=access)
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(ha.ModelError, match=advice):
        ha.load("someone/tiny")
    monkeypatch.setenv("HF_TOKEN", mock_hub.TOKEN)
    assert describe(ha.load("someone/tiny")).class_names == ("neg", "pos")


def with_external_data(location):
    path = Path(small_data.text_model("theirs"), "onnx/model.onnx")
    (path.parent / location).parent.mkdir(exist_ok=True)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location=location, size_threshold=64)
    return path


@pytest.mark.parametrize("location", ["weights.pb", "parts/[0].bin"])
def test_one_model_is_downloaded_with_its_external_data_and_companions(hub, location):
    path = with_external_data(location)
    for other in ("README.md", "pytorch_model.bin", "onnx/model_int8.onnx", "onnx/model.onnx.old", "other/config.json"):
        Path("theirs", other).parent.mkdir(exist_ok=True)
        Path("theirs", other).write_text("not wanted")
    hub.push("someone/tiny", "theirs")
    np.testing.assert_equal(dict(ha.load("someone/tiny").weights), dict(ha.load(path).weights))
    assert hub.downloaded == {"config.json", "vocab.txt", "onnx/model.onnx", f"onnx/{location}"}


@pytest.mark.parametrize(("location", "problem"), [("../../vocab.txt", "leads outside"), ("gone", "lacks 'onnx/gone'")])
def test_external_data_that_the_repository_cannot_have_is_refused(hub, location, problem):
    path = with_external_data("weights.pb")
    model = onnx.load(path, load_external_data=False)
    for entry in (each for tensor in model.graph.initializer for each in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    path.write_bytes(model.SerializeToString())
    hub.push("someone/tiny", "theirs")
    with pytest.raises(ha.ModelError, match=problem):
        ha.load("someone/tiny")
    assert hub.downloaded == {"config.json", "vocab.txt", "onnx/model.onnx"}


def test_a_model_among_others_does_not_get_the_files_at_the_top(hub):
    shutil.move(Path(small_data.text_model("theirs"), "onnx"), "theirs/detector")
    hub.push("someone/tiny", "theirs")
    assert dict(ha.load("someone/tiny").metadata) == {}


def test_a_download_that_was_cut_short_is_not_used_without_a_connection(hub, monkeypatch):
    hub.push("someone/tiny", small_data.image_model("theirs"))
    ha.load("someone/tiny")
    next(Path("home").rglob("preprocessor_config.json")).unlink()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(ha.ModelError, match="check the name and the connection"):
        ha.load("someone/tiny")


def test_a_repository_with_no_safe_weights_says_how_to_write_them(hub):
    shutil.rmtree(Path(small_data.text_model("theirs"), "onnx"))
    hub.push("someone/tiny", "theirs")
    with pytest.raises(ha.ModelError, match="save_pretrained"):
        ha.load("someone/tiny@main")
