"""`Batch`, and keeping rows with equal keys apart."""

from stages.batch.stage import Batch

__all__ = ["Batch"]
