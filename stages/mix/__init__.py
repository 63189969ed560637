"""`Mix`, and the order in which it weaves its sources."""

from stages.mix.stage import Mix

__all__ = ["Mix"]
