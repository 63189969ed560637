"""Evenfeed's core: pipelines that know exactly what they will yield. The stages are in `stages`."""

from typing import TYPE_CHECKING, Any

from pipeline.core import Pipeline, Source
from pipeline.epoch.schedule import Meta
from pipeline.stage.arranging import RowError
from pipeline.stage.base import Stage
from pipeline.torch.evaluation import gather
from pipeline.util.warning import CostWarning, EvenfeedWarning, SkipWarning

if TYPE_CHECKING:
    from pipeline.torch.loader import Loader

__all__ = [
    "CostWarning",
    "EvenfeedWarning",
    "Loader",
    "Meta",
    "Pipeline",
    "RowError",
    "SkipWarning",
    "Source",
    "Stage",
    "gather",
]


def __getattr__(name: str) -> Any:
    if name == "Loader":  # it imports torch, which takes seconds
        from pipeline.torch.loader import Loader

        return Loader
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
