"""Model files and array files."""
