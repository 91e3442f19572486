from pathlib import Path

import numpy as np
import pytest
import small_data
from PIL import Image, ImageOps
from small_data import write_picture

from holdall import InputError, ModelError

COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
PREPROCESSORS = {
    "ViT": {"size": {"height": 32, "width": 32}, "resample": 2},
    "ConvNext": {"size": 32, "crop_pct": 0.875, "resample": 3},
    "CLIP": {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}, "resample": 3},
}


def expected_pixels(kind, path):
    import transformers

    oracle = getattr(transformers, f"{kind}ImageProcessorPil")(**PREPROCESSORS[kind], **COLOURS)
    with Image.open(path) as picture:
        return oracle(ImageOps.exif_transpose(picture).convert("RGB"), return_tensors="np")["pixel_values"]


@pytest.mark.parametrize("kind", PREPROCESSORS)
def test_pictures_are_prepared_as_transformers_does(pictures, kind):
    model = small_data.image_model("model", **PREPROCESSORS[kind], **COLOURS)
    for name, size, mode in [("a.jpg", (60, 45), "RGB"), ("b.png", (21, 90), "RGBA"), ("c.gif", (50, 50), "L")]:
        path = write_picture(name, size, mode=mode)
        found = pictures(path, model, is_training=False).read([0])["pixel_values"]
        np.testing.assert_allclose(found, expected_pixels(kind, path), atol=1e-5)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_large_photo_is_set_upright_and_barely_changed_by_decoding_it_smaller(pictures, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = write_picture("a.jpg", (800, 600), colour=(128, 128, 128), exif=exif)
    model = small_data.image_model("model", **PREPROCESSORS["ConvNext"], **COLOURS)
    found = pictures(path, model, is_training=False).read([0])["pixel_values"]
    assert np.abs(found - expected_pixels("ConvNext", path)).max() < 4 / 255 / 0.2


def test_folders_are_classes_and_litter_is_left_out(pictures):
    for name in ("dog/b.JPG", "cat/deep/a.png", "dog/a.webp", "loose.png"):
        write_picture(f"pets/{name}")
    for name in ("dog/Thumbs.db", "dog/._b.JPG", "cat/notes.txt"):
        Path("pets", name).write_text("litter")
    Path("pets/dog/again").symlink_to("..")
    examples = pictures("pets")
    assert (examples.class_names, examples.has_new_classes) == (("cat", "dog"), True)
    assert examples.read(range(examples.count))["labels"].tolist() == [0, 1, 1]
    assert "leaving out 2 file(s)" in examples.notes[1]
    before = examples.fingerprint()
    write_picture("pets/dog/b.JPG", colour=(0, 0, 0))
    assert pictures("pets").fingerprint() != before


@pytest.mark.parametrize(("name", "kept"), [("a.jpg", 0), ("a.jpg", -200), ("a.png", -200)])
def test_a_damaged_picture_is_named_before_training(pictures, name, kept):
    write_picture("pets/cat/a.jpg")
    path = Path(write_picture(f"pets/dog/{name}", (200, 200)))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=f"cannot read 'pets/dog/{name}'"):
        pictures("pets")


def test_a_wrong_folder_or_model_is_explained(pictures):
    write_picture("pets/train/cat/a.jpg")
    with pytest.raises(InputError, match="such as 'pets/train'"):
        pictures("pets")
    with pytest.raises(InputError, match="a folder of pictures for each class"):
        pictures("pets/train/cat")
    with pytest.raises(InputError, match="but the model takes 'input_ids'"):
        pictures("pets/train", small_data.text_model("words"))
    with pytest.raises(ModelError, match="does not describe"):
        pictures("pets/train", small_data.image_model("odd", size={"longest_edge": 3}))
