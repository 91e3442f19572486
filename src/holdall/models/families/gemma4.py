"""The text part of a Gemma 4 that also sees pictures and hears sound."""

from dataclasses import replace

from holdall.models.families import gemma4_text
from holdall.models.names import GENERATION

FAMILY = replace(
    gemma4_text.FAMILY,
    name="gemma4",
    class_prefix="Gemma4",
    classes={GENERATION: "Gemma4ForConditionalGeneration"},
    base="model.language_model",
    section="text_config",
    ignored=("vision_config", "audio_config", "vision_soft_tokens_per_image"),
)
