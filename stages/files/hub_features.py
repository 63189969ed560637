"""Files whose columns get the types that a data set's card gives them, as `datasets` casts them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from pipeline.data import columns
from pipeline.stage.source import Piece
from pipeline.storage.fingerprint import digest
from stages.files.file_set import Fields, FileSet, Shard, Types
from stages.files.footers import Format

# Their values are the same without the cast, and `datasets` has types of its own for them.
_UNCAST = ("Json", "Array2D", "Array3D", "Array4D", "Array5D")


class FeaturedFiles(FileSet):
    """Only a column whose type is not its feature's already is cast."""

    def __init__(
        self,
        shards: Sequence[Shard],
        kind: Format,
        names: Sequence[str] | None,
        constant_types: Mapping[str, pa.DataType],
        features: Mapping[str, Any],
    ) -> None:
        super().__init__(shards, kind, names, constant_types)
        from datasets import Features

        wanted = {n: features[n] for n in self.names if n in features and _is_cast(features[n])}
        schema = Features(wanted).arrow_schema
        self._features = {f.name: wanted[f.name] for f in schema if f.type != self.types[f.name]}
        types = self.types | {name: schema.field(name).type for name in self._features}
        if self._features and None not in types.values():
            self.schema = pa.schema(types)

    def identity(self, number: int) -> str:
        stored = super().identity(number)
        return digest([stored, repr(self._features)]) if self._features else stored

    def _conformed(self, piece: Piece, shard: Shard, types: Types) -> Fields:
        from datasets.table import cast_array_to_feature

        made = super()._conformed(piece, shard, types)
        for name in made.keys() & self._features.keys():
            try:
                made[name] = cast_array_to_feature(
                    columns.to_arrow(made[name]), self._features[name]
                )
            except (TypeError, ValueError, pa.ArrowException) as error:
                raise ValueError(
                    f"Column {name!r} of {shard.file.name} does not fit its feature in the card, "
                    f"{self._features[name]}: {error}"
                ) from None
        return made


def _is_cast(feature: Any) -> bool:
    return not any(f"{name}(" in repr(feature) for name in _UNCAST)
