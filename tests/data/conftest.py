import pytest
import small_data

import holdall as ha
from holdall.data.images.folders import ImageExamples
from holdall.data.request import Request
from holdall.data.text.files import open_text


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def _opener(open_examples, make_model):
    usual = make_model(make_model.__name__)

    def opened(path, model=None, is_training=True, **settings):
        return open_examples(Request(str(path), ha.load(model or usual), is_training, **settings))

    return opened


@pytest.fixture
def labelled():
    """Opens a file for a classifier of text, whose classes are neg and pos."""
    return _opener(open_text, small_data.text_model)


@pytest.fixture
def continued():
    """Opens a file for a language model."""
    return _opener(open_text, small_data.language_model)


@pytest.fixture
def pictures():
    return _opener(ImageExamples, small_data.image_model)
