"""The folder behind a stage's `store`: what it has made of another recipe's rows."""

from __future__ import annotations

import atexit
import contextlib
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock

from pipeline.keys import KEYS
from pipeline.planning.context import Context
from pipeline.planning.order import fields_of
from pipeline.planning.plan import Plan, ancestry
from pipeline.scanning.scan import Scan
from pipeline.scanning.shards import Shards
from pipeline.stage.failures import blame
from pipeline.storage.downloads import local_root
from pipeline.storage.fingerprint import fingerprint_if_possible
from pipeline.storage.reads import STORED_FOLDER
from pipeline.util.integers import span

_BATCH_ROWS = 2**16


def stored(stage: Any, context: Context) -> tuple[Any, Path]:
    """What decides the rows that a stage makes with its `table`, and the folder that it reads.

    The folder appears whole or not at all. Of the ranks on a machine, one makes it.
    """
    table, traits = stage.table, stage.table._traits_so_far()
    if cause := traits.split or traits.endless or traits.batched or next(iter(traits.random), None):
        raise ValueError(f"{stage} needs all rows of its table, each once. Take {cause} out of it.")
    traits.require_counted_files(stage)
    plan = Context(table._memory, may_read=context.may_read).bind(table._stages)[-1]
    options = {name: each for name, each in fields_of(stage).items() if each is not table}
    content = [type(stage), options, KEYS.lineage(plan)]
    sources = (each for each in ancestry(plan) if isinstance(each, Shards))
    tells_changes = all(each.identity(0) is not None for each in sources if each.size)
    key = fingerprint_if_possible(content) if tells_changes else None
    folder = local_root() / STORED_FOLDER / (key or uuid.uuid4().hex)
    if not folder.exists():
        context.about_to_read(python=True)
        _make(stage, plan, folder)
    if key is None:
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder.name, folder


def _make(stage: Any, plan: Plan, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if folder.exists():
            return
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, blame(stage):
            (draft := Path(scratch, "draft")).mkdir()
            stage.store(_batches(plan, stage), draft)
            draft.rename(folder)


def _batches(plan: Plan, stage: Any) -> Iterator[pa.RecordBatch]:
    step = max(plan.layout.window(_BATCH_ROWS * 4) // 4, 1)
    with contextlib.closing(Scan()) as scan:
        fetcher = scan.fetcher()
        for start in range(0, plan.size, step):
            rows = plan.read(span(start, min(start + step, plan.size)), fetcher)()
            yield rows.take(np.flatnonzero(~rows.failed())).to_batch(stage)
