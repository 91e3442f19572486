"""Compiles graphs into checked plans, and runs them."""

from holdall.runtime.options import Options
from holdall.runtime.session import Session
from holdall.runtime.summary import Plan

__all__ = ["Options", "Plan", "Session"]
