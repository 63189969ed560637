"""Defaults that have changed since states of versions 1 to 3, and runs that were wrong then."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pipeline.planning.order import value_of
from pipeline.planning.plan import Plan, ancestry


def advice(stages: Iterable[Any]) -> str:
    """For each stage whose default has changed, the edit that gives the rows of such a state."""
    edits = dict.fromkeys(filter(None, map(_edit_for, stages)))
    return "".join(f"If it was saved by an earlier release: {edit}. " for edit in edits)


def was_corrected(stages: Iterable[Any]) -> str | None:
    """Why these stages may give other facts than they did, with no edit that gives the old ones."""
    for stage in stages:
        if getattr(stage, "dedup", None):
            return f"{stage} took a list for one value, so its members were not kept apart"
        if type(stage).__name__ == "Tokenize":
            return f"{stage} gave other tokens: it doubled a BOS or an EOS, or lost part of a chat"
    return None


def leak_in(plan: Plan) -> str | None:
    """Why a hold-out overlapped, given its plan with the settings of such a state.

    Virtual ranks divided the window and the lanes of a fixed shuffle. That changed its order,
    unless all the rows were in one window.
    """
    for part in ancestry(plan):
        if "skipped" not in (part.order_key or {}) or part.layout.split:
            continue
        for shuffle in ancestry(part):
            options = shuffle.order_key or {}
            if options.get("fixed") and shuffle.layout.window_parts > 1:
                window = value_of(options["window"])
                if window != "all" and shuffle.size > shuffle.layout.items_in(window):
                    return (
                        "its fixed Shuffle had another order under GlobalBatch than under Batch, "
                        "so the two sides of its hold-out overlapped"
                    )
    return None


def _edit_for(stage: Any) -> str | None:
    name = type(stage).__name__
    if name == "Tokenize" and stage.add_eos is None and not stage.messages:
        return "Tokenize now ends completions and packed texts in EOS, unless add_eos=False"
    if name == "Tokenize" and stage.messages:
        return (
            "Tokenize now uses the columns tools and chat_template_kwargs, unless tools=False and "
            "template_kwargs=False, and a template tells no date, unless date= is that of the run"
        )
    if name == "Pack" and stage.strategy is None:
        return "Pack now keeps rows with a prompt whole, unless strategy='concat'"
    return None
