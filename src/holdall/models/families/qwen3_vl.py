"""The text part of a Qwen3 that also sees pictures."""

from dataclasses import replace

from holdall.models.decoder import HEADS
from holdall.models.families import qwen3
from holdall.models.names import FEATURES, GENERATION

FAMILY = replace(
    qwen3.FAMILY,
    name="qwen3_vl",
    class_prefix="Qwen3VL",
    heads={task: HEADS[task] for task in (GENERATION, FEATURES)},
    defaults={**qwen3.FAMILY.defaults, "rope_theta": 5e5, "max_position_embeddings": 128000},
    fixed={"use_sliding_window": False},
    classes={GENERATION: "Qwen3VLForConditionalGeneration"},
    base="model.language_model",
    section="text_config",
    ignored=("vision_config",),
)
