"""Runs compiled programs: the session, its weights, the arena, the spill file, and stages."""

from holdall.runtime.options import Options
from holdall.runtime.session import Session

__all__ = ["Options", "Session"]
