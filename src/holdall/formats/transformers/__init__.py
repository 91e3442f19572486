"""The files of a Transformers folder: those that describe a model, and its weights as a state dictionary."""
