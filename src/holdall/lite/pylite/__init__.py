"""The names of Lite's Python package, `megenginelite`, as subclasses of those of its C++ interface."""
