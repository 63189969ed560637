"""`Cache`, and its stored form."""

from stages.cache.stage import Cache

__all__ = ["Cache"]
