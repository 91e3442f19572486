"""The objects that users hold: models, compiled models, functions and plans."""
