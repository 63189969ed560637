"""The protocol that every stage and source is written on."""

from pipeline.stage.base import Stage

__all__ = ["Stage"]
