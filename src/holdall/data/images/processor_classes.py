"""The image processors of Transformers that Holdall follows, with the settings that each has unless a file differs.

A class reads only the settings that it has a default for.
"""

from __future__ import annotations

import re
from typing import Any, TypeAlias

Settings: TypeAlias = dict[str, Any]

IMAGENET_COLOURS: Settings = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_CLIP_COLOURS: Settings = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_EFFICIENTNET_COLOURS: Settings = {"rescale_offset": False, "include_top": True}
BILINEAR, BICUBIC = 2, 3  # Pillow's numbers.

_RESIZE: Settings = {"do_resize": True, "size": 224, "default_to_square": True, "resample": BILINEAR}
_RESCALE: Settings = {"do_rescale": True, "rescale_factor": 1 / 255}
_NORMALIZE: Settings = {"do_normalize": True, "image_mean": 0.5, "image_std": 0.5}
_CROP: Settings = {"do_center_crop": False, "crop_size": None}
_PAD: Settings = {"do_pad": False, "pad_size": None}
_BASE = _RESIZE | _RESCALE | _NORMALIZE
_BICUBIC: Settings = {"resample": BICUBIC}
_SHORTER_SIDE: Settings = {"default_to_square": False, "size": {"shortest_edge": 224}}


def _square(side: int) -> Settings:
    return {"size": {"height": side, "width": side}}


def _cropping(side: int) -> Settings:
    return {"do_center_crop": True, "crop_size": side}


PLAIN = _BASE | _CROP | _PAD | _square(224)
_CLIP = PLAIN | _SHORTER_SIDE | _cropping(224) | _BICUBIC | _CLIP_COLOURS
_MOBILENET = _BASE | _SHORTER_SIDE | _cropping(224) | {"size": {"shortest_edge": 256}}
_DETECTOR = _BASE | _PAD | _SHORTER_SIDE | IMAGENET_COLOURS
_DETR = _DETECTOR | {"size": {"shortest_edge": 800, "longest_edge": 1333}, "max_size": 1333, "do_pad": True}

CLASSES: dict[str, Settings] = {
    "Beit": _BASE | _CROP | _square(224) | _BICUBIC | {"crop_size": 224},
    "Bit": _CLIP,
    "Blip": PLAIN | _square(384) | _BICUBIC | _CLIP_COLOURS,
    "ChineseCLIP": _CLIP,
    "CLIP": _CLIP,
    "ConditionalDetr": _DETR,
    "ConvNext": _BASE | _CROP | _SHORTER_SIDE | _BICUBIC | {"size": {"shortest_edge": 384}, "crop_pct": 0.875},
    "DeformableDetr": _DETR,
    "DeiT": PLAIN | _square(256) | _cropping(224) | _BICUBIC,
    "Detr": _DETR,
    "DINOv3ViT": _BASE | _CROP | _square(224) | IMAGENET_COLOURS,
    "EfficientNet": _BASE | _CROP | _square(346) | _BICUBIC | {"crop_size": 289} | _EFFICIENTNET_COLOURS,
    "Levit": PLAIN | _SHORTER_SIDE | _cropping(224) | _BICUBIC | IMAGENET_COLOURS,
    "MobileNetV1": _PAD | _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": _RESIZE | _RESCALE | _SHORTER_SIDE | _cropping(256) | _BICUBIC | {"do_flip_channel_order": True},
    "OwlViT": PLAIN | _square(768) | _BICUBIC | _CLIP_COLOURS | {"crop_size": 768},
    "PoolFormer": PLAIN | _SHORTER_SIDE | _cropping(224) | _BICUBIC | IMAGENET_COLOURS | {"crop_pct": 0.9},
    "Pvt": PLAIN | _BICUBIC | IMAGENET_COLOURS,
    "RTDetr": _DETECTOR | _square(640) | {"do_normalize": False},
    "Segformer": _BASE | _square(512) | IMAGENET_COLOURS,
    "Siglip": PLAIN | _BICUBIC | {"default_to_square": False},
    "ViT": PLAIN,
}

# For a file that names no class, the `model_type`s in config.json that imply each.
MODEL_TYPES = {
    "Beit": "beit data2vec-vision",
    "Bit": "bit dinov2 focalnet hiera",
    "Blip": "blip blip-2",
    "ChineseCLIP": "chinese_clip",
    "CLIP": "clip aimv2 aimv2_vision_model altclip groupvit metaclip_2 mlcd",
    "ConditionalDetr": "conditional_detr",
    "ConvNext": "convnext convnextv2 cvt regnet resnet",
    "DeformableDetr": "deformable_detr lw_detr",
    "DeiT": "deit",
    "Detr": "detr table-transformer",
    "DINOv3ViT": "dinov3_vit",
    "Donut": "donut-swin",
    "DPT": "dpt depth_anything",
    "EfficientNet": "efficientnet align",
    "GLPN": "glpn",
    "ImageGPT": "imagegpt",
    "Levit": "levit",
    "MobileNetV1": "mobilenet_v1",
    "MobileNetV2": "mobilenet_v2",
    "MobileViT": "mobilevit mobilevitv2",
    "OwlViT": "owlvit",
    "Owlv2": "owlv2",
    "Perceiver": "perceiver",
    "PoolFormer": "poolformer",
    "PPLCNet": "pp_lcnet",
    "Pvt": "pvt pvt_v2",
    "RTDetr": "rt_detr",
    "Sam": "sam",
    "Segformer": "segformer upernet",
    "Siglip": "siglip",
    "Siglip2": "siglip2",
    "Swin2SR": "swin2sr",
    "TextNet": "textnet",
    "TimmWrapper": "timm_wrapper",
    "ViT": "vit dinat ijepa swiftformer swin swinv2 vit_mae vit_msn",
    "Yolos": "yolos",
}


def named_class(name: object) -> str:
    """The key in `CLASSES` for any of the names that Transformers has had for a class."""
    return re.sub(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", str(name))


def implied_class(model_type: object) -> str | None:
    return next((name for name, types in MODEL_TYPES.items() if model_type in types.split()), None)
