"""The text part of a Qwen3.5 as it is published, which also sees pictures."""

from dataclasses import replace

from holdall.models.decoder import HEADS
from holdall.models.families import qwen3_5_text
from holdall.models.names import GENERATION

FAMILY = replace(
    qwen3_5_text.FAMILY,
    name="qwen3_5",
    class_prefix="Qwen3_5",
    heads=HEADS,
    classes={GENERATION: "Qwen3_5ForConditionalGeneration"},
    base="model.language_model",
    section="text_config",
    renamed={f"model.{x}.": f"model.language_model.{x}." for x in ("embed_tokens", "layers", "norm")},
    text_base="model",
    ignored=(*qwen3_5_text.FAMILY.ignored, "vision_config", "language_model_only"),
)
