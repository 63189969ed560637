"""`Filter`, by a function or an expression."""

from stages.filter.stage import Filter

__all__ = ["Filter"]
