"""Graphs, types, symbolic sizes and strided layouts. Nothing here knows what an op does."""
