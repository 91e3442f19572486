"""Branches, loops and sizes that depend on data: the primitives, how they are recorded, and the stages between them."""
