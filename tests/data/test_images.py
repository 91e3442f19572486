from pathlib import Path

import numpy as np
import pytest
import small_data
from PIL import Image, ImageOps
from small_data import write_picture

from holdall import InputError, ModelError

COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
CONVNEXT = {"size": 32, "crop_pct": 0.875, "resample": 3, **COLOURS}
UNCHANGED = {"do_resize": False, "do_rescale": False, "do_normalize": False}


def difference_from_transformers(pictures, path, **changes):
    import transformers

    oracle = transformers.ConvNextImageProcessorPil(**CONVNEXT | changes, do_convert_rgb=True)
    with Image.open(path) as picture:
        expected = oracle(ImageOps.exif_transpose(picture), return_tensors="np")["pixel_values"]
    found = pictures(path, small_data.image_model("model", **CONVNEXT | changes), is_training=False).read([0])
    return np.abs(found["pixel_values"] - expected).max()


def levels(pictures, path):
    """Of a picture of 32x32, as [height, width, 3]."""
    model = small_data.image_model("model", **UNCHANGED)
    return pictures(path, model, is_training=False).read([0])["pixel_values"][0].transpose(1, 2, 0)


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_set_upright(pictures, orientation, suffix):
    Image.fromarray(noise(203, 301, 3)).save(f"a.{suffix}", exif=turned(orientation))
    assert difference_from_transformers(pictures, f"a.{suffix}") < 1e-5


def test_a_png_with_its_orientation_after_its_pixels_is_set_upright(pictures):
    Image.fromarray(noise(40, 70, 3)).save("a.png", exif=turned(6))
    raw = Path("a.png").read_bytes()
    exif, pixels, end = (raw.index(name) - 4 for name in (b"eXIf", b"IDAT", b"IEND"))
    Path("a.png").write_bytes(raw[:exif] + raw[pixels:end] + raw[exif:pixels] + raw[end:])
    assert difference_from_transformers(pictures, "a.png") < 1e-5


@pytest.mark.parametrize(("orientation", "resample"), [(1, 3), (2, 2), (3, 1), (4, 5), (1, 4), (6, 0)])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_large_photo_gives_the_pixels_of_transformers(pictures, orientation, resample, progressive):
    photo = Image.fromarray(noise(300, 400, 3)).resize((2001, 1203))
    photo.save("a.jpg", exif=turned(orientation), progressive=progressive)
    assert difference_from_transformers(pictures, "a.jpg", resample=resample) < 1e-5


@pytest.mark.parametrize(("orientation", "resample"), [(5, 2), (6, 3), (7, 1), (8, 5)])
def test_a_large_photo_on_its_side_differs_by_a_rounding_at_most(pictures, orientation, resample):
    Image.fromarray(noise(300, 400, 3)).resize((2001, 1203)).save("a.jpg", exif=turned(orientation))
    assert difference_from_transformers(pictures, "a.jpg", resample=resample) < 1 / 255 / 0.2 + 1e-5


@pytest.mark.parametrize(("size", "orientation"), [((2001, 1203), 1), ((1203, 2001), 6), ((40, 65000), 1)])
def test_a_large_photo_gets_the_crops_of_the_same_pixels_in_a_png(pictures, size, orientation):
    for folder in ("jpeg", "png"):
        write_picture(f"{folder}/red/a.png")
        Path(folder, "blue").mkdir()
    Image.fromarray(noise(300, 400, 3)).resize(size).save("jpeg/blue/a.jpg", exif=turned(orientation))
    with Image.open("jpeg/blue/a.jpg") as picture:
        picture.save("png/blue/a.png", exif=turned(orientation), compress_level=0)
    for seed in "ab":
        np.testing.assert_array_equal(
            *(pictures(each).augmented([0], seed)["pixel_values"] for each in ("jpeg", "png"))
        )


def test_a_photo_whose_data_ends_early_gets_room_for_all_its_grey_rows(pictures):
    raw = Path(write_picture("whole.jpg", (4000, 3000))).read_bytes()
    Path("cut.jpg").write_bytes(raw[: len(raw) // 10] + raw[-2:])
    whole, cut = (pictures(name, is_training=False).reading_bytes for name in ("whole.jpg", "cut.jpg"))
    assert whole < 24 << 20 and cut > 40 << 20


def test_a_black_stroke_on_a_transparent_ground_lies_on_white(pictures):
    drawing = np.zeros((32, 32, 4), np.uint8)
    drawing[10, :, 3] = 255
    Image.fromarray(drawing).save("a.png")
    np.testing.assert_array_equal(levels(pictures, "a.png"), np.repeat(255 - drawing[..., 3:], 3, axis=2))


@pytest.mark.parametrize(
    ("mode", "suffix", "settings"),
    [
        *((mode, "png", {}) for mode in ("1", "L", "LA", "P", "RGBA")),
        *((mode, "tif", {}) for mode in ("1", "LA", "PA", "RGBA", "CMYK", "YCbCr", "I", "F")),
        *((mode, "png", {"transparency": 7}) for mode in ("L", "P")),
        ("1", "png", {"transparency": 0}),
        ("P", "png", {"transparency": bytes(range(256))}),
        ("RGB", "png", {"transparency": tuple(noise(300, 301, 4)[0, 0, :3].tolist())}),
        ("P", "gif", {"transparency": 7}),
        ("CMYK", "jpg", {}),
        ("L", "jpg", {}),
        ("RGBA", "webp", {}),
        ("P", "bmp", {}),
        ("RGB", "ppm", {}),
    ],
)
def test_each_mode_gives_the_pixels_of_transformers(pictures, mode, suffix, settings):
    picture = Image.fromarray(noise(300, 301, 4))
    picture.paste(picture.getpixel((0, 0)), (100, 100, 150, 150))
    picture = picture if "A" in mode else picture.convert("L" if mode in "IF" else "RGB")
    picture.convert(mode).save(f"a.{suffix}", **settings)
    assert difference_from_transformers(pictures, f"a.{suffix}") < 1e-5


@pytest.mark.parametrize(
    ("dtype", "white", "suffix"),
    [("<u2", 65535, "png"), ("<u2", 65535, "tif"), (">u2", 65535, "tif"), ("<u2", 65535, "pgm"), ("f4", 1, "tif")],
)
def test_a_deep_picture_keeps_its_greys(pictures, dtype, white, suffix):
    Image.fromarray((noise(32, 32) * (white / 255)).astype(dtype)).save(f"a.{suffix}")
    np.testing.assert_array_equal(levels(pictures, f"a.{suffix}"), np.dstack([noise(32, 32)] * 3))


def test_the_transparent_grey_of_a_deep_picture_is_white(pictures):
    Image.fromarray(np.eye(32, dtype=np.uint16) * 2570).save("a.png", transparency=0)
    np.testing.assert_array_equal(levels(pictures, "a.png")[..., 0], 255 - 245 * np.eye(32))


def test_a_lab_picture_keeps_its_colours(pictures):
    Image.new("RGB", (32, 32), (200, 90, 40)).convert("LAB").save("a.tif")
    np.testing.assert_allclose(levels(pictures, "a.tif")[0, 0], (200, 90, 40), atol=3)


@pytest.mark.parametrize(("dtype", "value"), [("f4", 1.5), ("f4", -1), ("f4", np.nan), ("f4", 4000), ("i4", 4000)])
def test_a_picture_whose_white_is_unknown_is_refused(pictures, dtype, value):
    Image.fromarray((np.eye(32) * value).astype(dtype)).save("a.tif")
    with pytest.raises(InputError, match=r"'a\.tif': its values run from .* does not say which is white"):
        pictures("a.tif", is_training=False)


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


def test_a_picture_is_used_whatever_its_name(pictures):
    for name in ("cat/IMG_0001", "cat/a.jpg_large", "dog/a.png"):
        write_picture(f"pets/{name}", format="JPEG")
    assert pictures("pets").count == 3


DAMAGE = {
    "empty.jpg": lambda raw: b"",
    "short.jpg": lambda raw: raw[:-200],
    "tables.jpg": lambda raw: raw.replace(b"\xff\xc4\x00\x1f\x00\x00", b"\xff\xc4\x00\x1f\x00\xff"),
    "short.png": lambda raw: raw[:-200],
    "middle.png": lambda raw: raw[:500] + bytes(50) + raw[550:],
    "short.bmp": lambda raw: raw[:-200],
    "short.gif": lambda raw: raw[:-2000],
    "short.tif": lambda raw: raw[:-200],
    "phone.heic": lambda raw: b"\0\0\0\x18ftypheic",
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_bad_picture_is_named_before_training_or_else_counted(pictures, name):
    for good in ("cat/a.jpg", "fox/a.jpg"):
        write_picture(f"pets/{good}")
    path = Path(write_picture(f"pets/dog/{name.replace('heic', 'jpg')}", (200, 200))).rename(f"pets/dog/{name}")
    path.write_bytes(DAMAGE[name](path.read_bytes()))
    with pytest.raises(InputError, match=f"cannot read 'pets/dog/{name}'.*--skip-bad-rows"):
        pictures("pets")
    examples = pictures("pets", skip_bad_rows=True)
    assert (examples.class_names, examples.read(range(examples.count))["labels"].tolist()) == (("cat", "fox"), [0, 1])
    assert examples.notes[1].startswith(f"left out 1 bad picture(s), such as dog/{name}: ")
    with pytest.raises(InputError, match="but has only 1 bad one"):
        pictures("pets/dog", is_training=False, skip_bad_rows=True)


def test_a_link_to_a_missing_picture_is_a_bad_picture(pictures):
    write_picture("pets/cat/a.jpg")
    Path("pets/cat/b.jpg").symlink_to("gone.jpg")
    with pytest.raises(InputError, match=r"'pets/cat/b\.jpg': No such file"):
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
