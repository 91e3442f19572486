"""Errors, sizes as text, and the other small things that every layer uses."""
