"""What follows from a `Tokenize`'s options: its columns, its encoder, and its EOS."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyarrow as pa

from pipeline.data import columns
from pipeline.data.datatypes import is_list, is_text, leaf_type
from pipeline.data.ragged import refuse_null
from pipeline.data.rows import Rows
from pipeline.util.memo import lazy
from stages.tokenize.encoder import Encoder, settings_of
from stages.tokenize.processor import Processor

if TYPE_CHECKING:
    from stages.tokenize.stage import Tokenize


class Setup:
    """`packed_with` is what a later `Pack` has between documents: "nothing" or "separator"."""

    def __init__(self, stage: Tokenize, packed_with: str | None) -> None:
        self.stage, self._packed_with = stage, packed_with

    def is_stale(self) -> bool:
        """Whether the tokenizer was changed after it was first used."""
        has_begun = "encoder" in vars(self)
        return has_begun and self.encoder.settings != settings_of(self.stage.tokenizer)

    @property
    def inputs(self) -> list[str]:
        """The columns that are tokenized."""
        if self.is_labelled:
            return list(dict.fromkeys(filter(None, (self.stage.prompt, *self.answers.values()))))
        return (
            [self.stage.columns]
            if isinstance(self.stage.columns, str)
            else list(self.stage.columns)
        )

    @property
    def answers(self) -> dict[str, str]:
        """For the prefix of each sequence with labels, the column that has what is to be learnt."""
        if isinstance(self.stage.completion, tuple):
            return {f"{name}_": name for name in self.stage.completion}
        return {"": str(self.stage.completion or self.stage.messages)}

    @property
    def is_labelled(self) -> bool:
        """Whether the sequences have a prompt, or turns, and so get labels."""
        return bool(self.stage.completion or self.stage.messages)

    def _wants_eos(self, encoder: Encoder) -> bool:
        """Whether sequences of plain text are to end in EOS."""
        if self.stage.add_eos is not None:
            return self.stage.add_eos
        if self._packed_with == "separator" or self.stage.messages:
            return False
        if self.stage.completion:
            return True
        is_marked = (
            self.stage.add_special_tokens and any(encoder.frame) if self._packed_with else True
        )
        return self._packed_with is not None and (encoder.eos_id is not None or not is_marked)

    @property
    def ends(self) -> bool:
        """Whether sequences of plain text end in EOS."""
        return self._wants_eos(self.encoder)

    @lazy
    def encoder(self) -> Encoder:
        """The tokenizer, loaded. Raises if it lacks what the options need."""
        encoder = Encoder(
            self.stage.tokenizer, self.stage.eos_token, self.stage.date, self.stage.engine
        )
        if self.stage.max_length:
            ends_itself = self.stage.add_special_tokens and encoder.frame[1][-1:] == [
                encoder.eos_id
            ]
            is_added = self._wants_eos(encoder) and not ends_itself
            encoder.cut_to(max(self.stage.max_length - is_added, 1))
        if (
            self.stage.add_eos or not self.stage.completion
        ):  # a completion may turn out to be a conversation
            self.require_eos(encoder)
        if self.stage.messages:
            self.require_template(encoder)
        return encoder

    @lazy
    def processor(self) -> Processor:
        """The processor, if the tokenizer is one."""
        return Processor(self.stage.tokenizer)

    def require_template(self, encoder: Encoder) -> None:
        """Raise unless the tokenizer can render conversations."""
        if not getattr(encoder.wrapper, "chat_template", None):
            raise ValueError(
                f"{self.stage} needs a transformers tokenizer that has a chat template."
            )

    def require_eos(self, encoder: Encoder) -> None:
        """Raise if an EOS is to be added, and the tokenizer has none."""
        if encoder.eos_id is None and self._wants_eos(encoder):
            ended = "its completions" if self.stage.completion else "the documents that are packed"
            instead = "" if self.stage.add_eos else f" to end {ended}, or pass add_eos=False"
            raise ValueError(
                f"{self.stage} finds no EOS token. Give one of the tokenizer's as "
                f"eos_token{instead}."
            )

    def texts(self, rows: Rows, name: str) -> pa.Array:
        """A column of text. Raises, with the row, if a value is anything else."""
        texts = rows.arrow(name, self.stage)
        refuse_null(texts, rows, name, self.stage)
        self.require_text(name, texts.type, f" in {rows.where(0)}" if len(rows) else "")
        rows.holding({name: texts}).converted(
            name, lambda each: columns.to_arrow(each).validate(full=True), self.stage
        )
        return texts

    def require_text(self, name: str, kind: pa.DataType, where: str = "") -> None:
        """Raise unless a column has a type of text."""
        if not is_text(leaf_type(kind) if pa.types.is_dictionary(kind) else kind):
            chat = is_list(kind) and pa.types.is_struct(kind.value_type)
            fix = f"For conversations, pass messages={name!r}" if chat else "Convert it with Map"
            raise TypeError(
                f"{self.stage} needs text in column {name!r}, not {kind}{where}. {fix}."
            )
