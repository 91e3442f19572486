"""A preprocessor's settings give the pixels of Transformers, or are refused by name."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import small_data
from PIL import Image

import holdall as ha
from holdall.data.examples import digest
from holdall.data.images.folders import ImageExamples
from holdall.data.images.preprocessor_config import declared_size, read_preprocessor, usual_settings
from holdall.data.images.processor_classes import CLASSES, MODEL_TYPES
from holdall.data.request import Request
from holdall.formats.metadata import Metadata

WITH_ORACLE = [name for name in CLASSES if name != "DINOv3ViT"]  # That one needs torchvision.
SQUARE, BOX = {"height": 32, "width": 32}, {"max_height": 30, "max_width": 44}
CHOICES = {
    "size": [40, [24, 36], SQUARE, {"shortest_edge": 37}, {"shortest_edge": 30, "longest_edge": 41}, BOX],
    "crop_size": [28, 45, {"height": 21, "width": 30}],
    "pad_size": [None, {"height": 300, "width": 310}],
    "resample": [None, *range(6)],
    "rescale_factor": [1 / 127.5, 1],
    "image_mean": [0.3, [0.4, 0.5, 0.6]],
    "image_std": [0.7, [0.2, 0.3, 0.25]],
    "crop_pct": [0.8, 0.95, 1.0],
    "max_size": [50],
    **{key: [True, False, None] for key in ("do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_pad")},
    **{key: [True, False] for key in ("do_flip_channel_order", "rescale_offset", "include_top", "default_to_square")},
}


def echo(height="height", width="width", **files):
    """A model that takes pictures, with these files in its metadata."""
    model = ha.capture(lambda pixels: pixels + 0, ha.TensorType(np.dtype("float32"), ("batch", 3, height, width)))
    return replace(model, metadata=Metadata({f"{name}.json": json.dumps(each) for name, each in files.items()}))


def picture(name="a.png", size=(67, 45), seed=0):
    Path(name).parent.mkdir(exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)).save(name)
    return name


def ours(model, path):
    examples = ImageExamples(Request(path, model, False))
    return examples.read(range(examples.count))["pixels"]


def theirs(name, settings, path):
    import transformers

    processor = getattr(transformers, f"{name}ImageProcessorPil").from_dict(settings)
    with Image.open(path) as opened:
        return processor(opened, return_tensors="np")["pixel_values"]


def assert_same(found, expected, context=""):
    assert found.shape == expected.shape, context
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=1e-5, err_msg=str(context))


@pytest.mark.parametrize("name", WITH_ORACLE)
def test_a_class_has_the_defaults_of_transformers(name):
    import transformers

    saved = json.loads(getattr(transformers, f"{name}ImageProcessorPil")().to_json_string())
    expected = theirs(name, {}, picture())
    for settings in (saved, {"feature_extractor_type": f"{name}FeatureExtractor"}):
        assert_same(ours(echo(preprocessor_config=settings), "a.png"), expected)


@pytest.mark.parametrize("name", WITH_ORACLE)
def test_random_settings_give_the_pixels_of_transformers_or_are_refused_by_name(name):
    draw, compared = random.Random(name), 0
    for seed in range(40):
        keys = [
            key for key in CHOICES if draw.random() < (0.9 if key == "size" else 0.4 if key in CLASSES[name] else 0.02)
        ]
        settings = {key: draw.choice(CHOICES[key]) for key in keys} | {"image_processor_type": f"{name}ImageProcessor"}
        path = picture(size=(draw.randint(20, 90), draw.randint(20, 90)), seed=seed)
        try:
            found = ours(echo(preprocessor_config=settings), path)
        except (ha.ModelError, ha.InputError) as error:
            assert any(f'"{key}"' in str(error) for key in CHOICES), settings
            continue
        try:
            expected = theirs(name, settings, path)
        except ValueError:  # It accepts fewer forms of `size` for some classes.
            continue
        assert_same(found, expected, settings)
        compared += 1
    assert compared >= 6


def test_every_other_class_is_refused_by_name():
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    classes = {kind: next(filter(None, each.values())) for kind, each in IMAGE_PROCESSOR_MAPPING_NAMES.items()}
    for name, kinds in MODEL_TYPES.items():
        assert all(classes[kind].startswith(f"{name}ImageProcessor") for kind in kinds.split())
    for name in {each for each in classes.values() if each.partition("ImageProcessor")[0] not in CLASSES}:
        with pytest.raises(ha.ModelError, match='"image_processor_type" asks for the steps of'):
            read_preprocessor(
                Metadata({"preprocessor_config.json": json.dumps({"image_processor_type": name})}), 3, None
            )


@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        ("MobileViT", "mobilevit", {"size": 40, "crop_size": 32, "do_flip_channels": True, "resample": 2}),
        ("EfficientNet", "efficientnet", {"size": SQUARE, "rescale_offset": True, "resample": 0}),
        ("Levit", "levit", {"size": 32, "crop_size": 32}),
        ("Detr", "detr", {"size": 32, "max_size": 40, "format": "coco_detection"}),
        ("DeiT", "deit", {"size": 256, "crop_size": 224}),
        ("ConvNext", "resnet", {"size": 384}),
        ("ViT", "vit", {"do_resize": False, "size": 224}),
    ],
)
def test_a_file_without_a_class_has_that_of_the_model(name, kind, settings):
    expected = theirs(name, settings, picture())
    for sides in ((), expected.shape[2:]):
        assert_same(ours(echo(*sides, preprocessor_config=settings, config={"model_type": kind}), "a.png"), expected)


@pytest.mark.parametrize("size", [32.0, [32.0, 32], {"height": 32.0, "width": 32.0}])
def test_a_size_may_be_written_with_a_point(size):
    assert_same(ours(echo(preprocessor_config={"size": size}), picture()), theirs("ViT", {"size": 32}, "a.png"))


def test_dinov3_resizes_without_rounding():
    import torch

    found = ours(
        echo(preprocessor_config={"image_processor_type": "DINOv3ViTImageProcessorFast", "size": 32}), picture()
    )
    levels = torch.tensor(np.array(Image.open("a.png"))).permute(2, 0, 1)[None] / 255
    resized = torch.nn.functional.interpolate(levels, (32, 32), mode="bilinear", antialias=True).numpy()
    mean, deviation = np.reshape([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], (2, 3, 1, 1))
    np.testing.assert_allclose(found, (resized - mean) / deviation, atol=1e-4)


def test_the_settings_in_a_processors_file_are_found_and_saved(pictures):
    settings = {"image_processor_type": "CLIPImageProcessor", "size": 37, "crop_size": 32}
    folder, expected = small_data.image_model("model"), theirs("CLIP", settings, picture())
    Path(folder, "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert_same(pictures("a.png", folder, False).read([0])["pixel_values"], expected)
    Path(folder, "preprocessor_config.json").unlink()
    ha.load(folder).save("saved.onnx")
    assert_same(pictures("a.png", "saved.onnx", False).read([0])["pixel_values"], expected)


def test_a_models_own_preprocessor_wins_over_a_processor_beside_it(pictures):
    ha.load(small_data.image_model("model")).save("saved.onnx")
    Path("processor_config.json").write_text(json.dumps({"image_processor": {"size": 32, "do_normalize": False}}))
    assert_same(
        pictures(picture(), "saved.onnx", False).read([0])["pixel_values"], theirs("ViT", {"size": 32}, "a.png")
    )


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"preprocessor_config": {"size": 32, "do_sharpen": True}}, '"do_sharpen": true is no setting'),
        ({"preprocessor_config": {"size": 32, "include_top": True}}, '"include_top": true is no setting'),
        ({"preprocessor_config": {"size": 40, "crop_size": 32}}, '"size": 40 may mean'),
        ({"preprocessor_config": {"size": 224}}, '"size": 224, they are not the 32x32'),
        ({"preprocessor_config": {"size": "32"}}, '"size": "32" should be'),
        ({"preprocessor_config": {"size": 32, "do_normalize": "false"}}, '"do_normalize": "false" should be'),
        ({"preprocessor_config": {"size": 32, "image_std": [1, 2]}}, '"image_std": .1, 2. should be'),
        ({"preprocessor_config": {"size": 32}, "config": {"model_type": "yolos"}}, '"model_type" asks for'),
        ({"processor_config": {"processor_class": "CLIPProcessor"}}, 'no "image_processor"'),
        ({"config": {"pretrained_cfg": {"crop_pct": 0.95}}}, '"pretrained_cfg", which is not read'),
    ],
)
def test_what_cannot_be_honoured_is_named(files, named):
    with pytest.raises(ha.ModelError, match=named):
        ours(echo(32, 32, **files), picture())


def test_any_value_of_a_setting_is_used_or_refused():
    odd = [
        None,
        True,
        -1,
        0,
        1.5,
        10**400,
        float("nan"),
        "x",
        [],
        [1],
        [[1], 2],
        {},
        {"height": 3},
        {"shortest_edge": []},
    ]
    for name, defaults in CLASSES.items():
        for key, value in ((key, value) for key in [*defaults, "image_processor_type"] for value in odd):
            settings = {"image_processor_type": name, "size": 32, "do_pad": "do_pad" in defaults, key: value}
            files = Metadata({"preprocessor_config.json": json.dumps(settings)})
            declared_size(files)
            try:
                assert np.isfinite(read_preprocessor(files, 3, None).preprocessor.scale).all()
            except ha.ModelError as error:
                assert f'"{key}"' in str(error) or key in (
                    "do_center_crop",
                    "default_to_square",
                    "image_processor_type",
                )


def test_pictures_that_keep_their_own_sizes_must_agree():
    settings = {"do_resize": False}
    picture("all/a.png"), picture("all/b.png", seed=1)
    assert ours(echo(preprocessor_config=settings), "all").shape == (2, 3, 45, 67)
    with pytest.raises(ha.InputError, match=r"a.png' becomes 67x45 pixels with \"do_resize\": false .* takes 32x32"):
        ours(echo(32, 32, preprocessor_config=settings), "all")
    picture("all/c.png", (45, 67))
    with pytest.raises(ha.InputError, match=r"c.png' becomes 45x67 .* those before it become 67x45"):
        ours(echo(preprocessor_config=settings), "all")


def test_the_digest_that_checkpoints_hold_of_a_preprocessor_is_stable():
    settings = {"image_processor_type": "ConvNextImageProcessor", "size": 32, "crop_pct": 0.875, "resample": 3}
    both = [
        Metadata({"preprocessor_config.json": json.dumps(each)}) for each in (settings, usual_settings(3, (32, 32)))
    ]
    found = [digest(read_preprocessor(files, 3, (32, 32)).preprocessor) for files in both]
    assert found == ["d02b2aed", "33fc5c95"]
