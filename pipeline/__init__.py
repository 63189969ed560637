"""Evenfeed's core: pipelines that know exactly what they will yield. The stages are in `stages`."""

from typing import TYPE_CHECKING, Any

from pipeline.core import Pipeline
from pipeline.evaluation import gather
from pipeline.schedule import Meta
from pipeline.stage import Stage

if TYPE_CHECKING:
    from pipeline.loader import Loader

__all__ = ["Loader", "Meta", "Pipeline", "Stage", "gather"]


def __getattr__(name: str) -> Any:
    if name == "Loader":  # it imports torch, which takes seconds
        from pipeline.loader import Loader

        return Loader
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
