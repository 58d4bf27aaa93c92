"""Views of plans for people."""

from partition.report.terminal import plan_text

__all__ = ["plan_text"]
