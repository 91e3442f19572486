"""The text part of a Gemma 3 that also sees pictures."""

from dataclasses import replace

from holdall.models.decoder import HEADS
from holdall.models.families import gemma3_text
from holdall.models.names import FEATURES, GENERATION, SEQUENCES

FAMILY = replace(
    gemma3_text.FAMILY,
    name="gemma3",
    class_prefix="Gemma3",
    heads={task: HEADS[task] for task in (GENERATION, SEQUENCES, FEATURES)},
    classes={GENERATION: "Gemma3ForConditionalGeneration"},
    base="model.language_model",
    section="text_config",
    renamed={"language_model.model.": "model.language_model.", "language_model.lm_head.": "lm_head."},
    ignored=("vision_config", "mm_tokens_per_image"),
)
