"""A module for each `model_type` of Transformers, which defines its `FAMILY`."""
