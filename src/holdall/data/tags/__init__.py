"""Texts with a tag for each word, such as those that mark entities."""
