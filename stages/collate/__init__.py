"""`Collate`: cutting, padding and stacking."""

from stages.collate.stage import Collate

__all__ = ["Collate"]
