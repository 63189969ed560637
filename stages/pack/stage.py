"""Documents into rows of a fixed number of tokens."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import Literal

from pipeline.census.facts import CensusPlan
from pipeline.data.fields import IDS, MASK
from pipeline.planning import nodes
from pipeline.planning.context import Context
from pipeline.planning.plan import Plan
from pipeline.stage.base import Stage
from pipeline.stage.traits import Traits
from stages.pack.packer import Packer
from stages.pack.plans import (
    Concatenated,
    Fitted,
)


@dataclasses.dataclass(frozen=True, repr=False)
class Pack(Stage):
    """Rows of up to `length` tokens, with `position_ids` that restart at each document.

    The label at a document's first token is -100. Padding that an `attention_mask` marks is
    removed, and documents without tokens are dropped. A pack's `index` is its first document's.
    After a named `Mix`, the `source` of a pack with documents of several is as in `"code+web"`.

    Args:
        strategy: `"concat"` joins the documents and cuts the result, so it loses no token and only
            the last pack is short. `"best_fit"` keeps documents whole. That is the default for rows
            that `Tokenize` has given a prompt, and `"concat"` is for all others.
        separator: A token id to put after each document. Without it, `Tokenize` ends each in EOS.
        overlong: What `"best_fit"` does with a document that is longer than a pack. By default
            that is an error if it has a prompt, and otherwise it is split.
        columns: What to pack along with `input_ids`; by default every list of numbers, and a
            processor's media fields. Other columns are left behind, but
            one that looks like a model's input is refused unless this says what to pack.
        window: The documents among which `"best_fit"` chooses; by default four times `length`, and
            at least 4,096.

    >>> from stages import FromIterable
    >>> documents = FromIterable(lambda: [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}])
    >>> for pack in documents | Pack(4):
    ...     print(pack)
    {'input_ids': [1, 2, 3, 4], 'position_ids': [0, 1, 2, 0]}
    {'input_ids': [5], 'position_ids': [0]}
    """

    length: int
    strategy: Literal["concat", "best_fit"] | None = None
    _: dataclasses.KW_ONLY
    separator: int | None = None
    overlong: Literal["split", "truncate", "error"] | None = None
    columns: Sequence[str] | None = None
    window: int | None = None
    version: str | int | None = None

    def __post_init__(self) -> None:
        self._require_count("length")
        self._require_count("separator", least=0, optional=True)
        if (self.separator or 0) >= 2**63:
            raise ValueError(f"Pack: separator must fit in 64 bits, not {self.separator}.")
        self._require_count("window", optional=True)
        self._require_choice("strategy", ("concat", "best_fit", None))
        self._require_choice("overlong", ("split", "truncate", "error", None))
        self._require_names("columns")
        if self.strategy == "concat":
            self._settled(Traits())

    def _settled(self, upstream: Traits) -> Pack:
        """This stage, with the strategy and the rule for long documents that suit its rows."""
        strategy = self.strategy or ("best_fit" if upstream.labelled else "concat")
        if strategy == "concat" and (self.overlong not in ("split", None) or self.window):
            raise ValueError("Pack: overlong and window apply to strategy='best_fit' only.")
        is_strict = strategy == "best_fit" and upstream.labelled
        settled = copy.copy(self)
        settled._settle("strategy", strategy)
        settled._settle("overlong", self.overlong or ("error" if is_strict else "split"))
        return settled

    @property
    def _nodes(self) -> tuple[nodes.Node, ...]:
        return (nodes.Join(has_separator=self.separator is not None),)

    def _traits(self, upstream: Traits) -> Traits:
        token_run = self.length if self._settled(upstream).strategy == "concat" else None
        traits = self._counting(upstream).but(packed=self, token_run=token_run)
        return traits.but(uncountable=self, multiplied=self)

    def _plan(self, upstream: Plan, context: Context) -> Plan:
        padding = upstream.layout.padding
        if padding and self.separator is not None and self.separator == padding.eos:
            raise ValueError(
                f"{self} would put a second EOS after each document, since Tokenize has added one. "
                "Leave separator out."
            )
        upstream.layout.require(self, self.columns or ())
        packer = context.once("packer", lambda: self._packer(upstream, context))
        schema = upstream.layout.schema
        reads = [IDS, MASK] if schema is None or MASK in schema.names else [IDS]
        content_key = ("tokens" if self.separator is None else "separated tokens", *reads)
        rows, indexed = self._good_rows(upstream, context), (IDS, packer.with_separators)
        lengths = CensusPlan(
            rows,
            self,
            context,
            packer.lengths,
            reads,
            content_key,
            None if MASK in reads else indexed,
        )
        lengths.keeps_text = self.columns is not None  # then one that is named is refused
        return (Concatenated if packer.strategy == "concat" else Fitted)(lengths, packer, context)

    def _packer(self, upstream: Plan, context: Context) -> Packer:
        settled = self._settled(self._upstream_traits(context))
        return Packer(self, settled, upstream.layout.known_columns)
