"""Turns stretches of tasks into loops, by following one axis through them. It knows layouts and axes, never an op."""
