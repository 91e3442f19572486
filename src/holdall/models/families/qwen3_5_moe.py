"""The text part of a Qwen3.5 with experts as it is published, which also sees pictures."""

from dataclasses import replace

from holdall.models.families import qwen3_5, qwen3_5_moe_text
from holdall.models.names import GENERATION

_TEXT = qwen3_5_moe_text.FAMILY
FAMILY = replace(
    qwen3_5.FAMILY,
    name="qwen3_5_moe",
    class_prefix="Qwen3_5Moe",
    body=_TEXT.body,
    heads=_TEXT.heads,
    defaults=_TEXT.defaults,
    fixed=_TEXT.fixed,
    ignored=(*qwen3_5.FAMILY.ignored, *_TEXT.ignored),
    classes={GENERATION: "Qwen3_5MoeForConditionalGeneration"},
)
