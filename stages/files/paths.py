"""The options of every source that looks for files."""

from __future__ import annotations

import copy
import dataclasses
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pipeline.core import Source
from pipeline.storage.retry import redact
from stages.files.foreign import BadFileError

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, repr=False)
class PathSource(Source):
    """It looks for its files once, for all the pipelines that are made from it."""

    paths: PathLike | Sequence[PathLike]
    _: dataclasses.KW_ONLY
    storage_options: Mapping[str, Any] | None = dataclasses.field(
        default=None, repr=False, hash=False
    )
    on_bad_file: Literal["error", "skip"] = "error"

    thread_safe = True

    def __post_init__(self) -> None:
        paths = tuple(map(os.fspath, self._patterns()))
        self._settle("paths", paths[0] if len(paths) == 1 else paths)
        self._settle("storage_options", copy.copy(self.storage_options))
        self._require_choice("on_bad_file", ("error", "skip"))
        if not paths:
            raise ValueError(f"{type(self).__name__} needs at least one path.")

    def _patterns(self) -> Sequence[Any]:
        return (self.paths,) if isinstance(self.paths, (str, os.PathLike)) else self.paths

    def _show(self, value: Any) -> str:
        if value is self.paths and isinstance(value, tuple):
            return f"[{self._show(value[0])}, and {len(value) - 1} more]"
        return super()._show(redact(value) if isinstance(value, str) else value)

    def _sift(self, results: Sequence[Any]) -> list[int]:
        """The places of the results that are no `BadFileError`. Those are raised, or warned of."""
        for error in (result for result in results if isinstance(result, BadFileError)):
            if self.on_bad_file == "error":
                skip = "" if error.is_foreign else " To go on without it, pass on_bad_file='skip'."
                raise BadFileError(f"{error}.{skip}")
            warnings.warn(f"{error}. It is skipped.", stacklevel=1)
        good = [at for at, result in enumerate(results) if not isinstance(result, BadFileError)]
        if not good:
            raise BadFileError(f"None of the {len(results)} files of {self} can be read.")
        return good
