"""Adapters as PEFT keeps them: a folder with a config, and a safetensors file of factors."""

from holdall.models.names import ANSWERS, FEATURES, GENERATION, SEQUENCES, TAGS

ADAPTER_FILES = ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."  # Before a module's name, in the name of each of its tensors.
TASK_TYPES = {
    "CAUSAL_LM": GENERATION,
    "SEQ_CLS": SEQUENCES,
    "TOKEN_CLS": TAGS,
    "QUESTION_ANS": ANSWERS,
    "FEATURE_EXTRACTION": FEATURES,
}
# PEFT has no place for what a training changes in config.json, so that goes in the metadata of the factors' file.
SETTINGS_KEY, TUNED_SETTINGS = "holdall.config", ("id2label", "label2id", "problem_type", "pad_token_id")
