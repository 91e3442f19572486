"""XLM-RoBERTa: RoBERTa under another name."""

from dataclasses import replace

from holdall.models.families import roberta

FAMILY = replace(
    roberta.FAMILY,
    name="xlm-roberta",
    class_prefix="XLMRoberta",
    defaults={**roberta.FAMILY.defaults, "vocab_size": 30522},
)
