"""Continuing a text with a language model: its cache, sampling and detokenizing."""
