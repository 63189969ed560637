"""`Tokenize`, for text and for conversations."""

from stages.tokenize.stage import Tokenize

__all__ = ["Tokenize"]
