"""Holdall for PyTorch users. Importing this package does not import PyTorch."""
