"""Fuzzers for everything that reads a user's bytes, and for valid graphs. `scripts/fuzz` runs them."""
