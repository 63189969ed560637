"""Collating rows that have media fields, such as the pixels of a conversation's images."""

from __future__ import annotations

import dataclasses
import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.data.fields import IDS
from pipeline.data.media import Joined, Media
from pipeline.data.ragged import Ragged
from pipeline.data.rows import Item, Rows
from pipeline.planning.layout import Batches, Layout
from pipeline.stage.traits import Traits
from pipeline.util.integers import span
from stages.collate.collator import Collator

if TYPE_CHECKING:
    from stages.collate.stage import Collate


class MediaCollator:
    """A `Collator` for the tokens, which then joins the media. A batch with none lacks the keys."""

    def __init__(self, stage: Collate, upstream: Traits, layout: Layout, media: Media) -> None:
        self._stage, self._media = stage, media
        self._wanted = [name for name in media.fields if name in (stage.columns or media.fields)]
        others = stage.columns and [name for name in stage.columns if name not in media.fields]
        self._tokens = Collator(dataclasses.replace(stage, columns=others), upstream, layout)
        self._tokens.pad_values = {
            **dict.fromkeys(media.token_fields, 0),
            **self._tokens.pad_values,
        }

    def __call__(self, rows: Rows) -> Batches:
        rows, fields = self._media.apart(rows, self._stage)
        lengths, shape = Ragged.of(rows, IDS, self._stage).lengths, self._tokens.shape(IDS)
        kept = np.minimum(lengths, shape.limit or lengths)
        starts, every = (lengths - kept) * shape.cut_left, span(0, len(rows))
        shown = self._media.kept_by(rows, every, starts, kept, self._stage, "Raise max_length")
        batches = self._tokens(rows)

        def batch(run: slice, valid: Any) -> Item:
            item = batches(run, valid)
            for name in self._wanted:
                if joined := Joined.of(itertools.compress(fields[name][run], shown[run])):
                    item[name] = joined.array(is_last_use=True)
            return item

        return batch
