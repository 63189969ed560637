"""Evenfeed's stages. Join them with `|`, beginning with a source."""

import pipeline

if not hasattr(pipeline, "__path__"):
    raise ImportError(
        f"{pipeline.__file__} hides Evenfeed's package `pipeline`. Give that file another name."
    )

from stages.batch import Batch
from stages.batch_by_tokens import BatchByTokens
from stages.cache import Cache
from stages.collate import Collate
from stages.files.read_arrow import ReadArrow
from stages.files.read_csv import ReadCsv
from stages.files.read_files import ReadFiles
from stages.files.read_hub import ReadHub
from stages.files.read_json import ReadJson
from stages.files.read_parquet import ReadParquet
from stages.files.read_tar import ReadTar
from stages.files.read_text import ReadText
from stages.files.read_tokens import ReadTokens
from stages.filter import Filter
from stages.flat_map import FlatMap
from stages.from_dataset import FromDataset
from stages.from_iterable import FromIterable
from stages.generate import Generate
from stages.global_batch import GlobalBatch
from stages.holdout import Holdout
from stages.lookup import Lookup
from stages.map import Map
from stages.mix import Mix
from stages.neighbours import Neighbours
from stages.pack import Pack
from stages.repeat import Repeat
from stages.sample import Sample
from stages.shuffle import Shuffle
from stages.split_by_node import SplitByNode
from stages.take_skip import Skip, Take
from stages.tokenize import Tokenize
from stages.zip import Zip

__all__ = [
    "Batch",
    "BatchByTokens",
    "Cache",
    "Collate",
    "Filter",
    "FlatMap",
    "FromDataset",
    "FromIterable",
    "Generate",
    "GlobalBatch",
    "Holdout",
    "Lookup",
    "Map",
    "Mix",
    "Neighbours",
    "Pack",
    "ReadArrow",
    "ReadCsv",
    "ReadFiles",
    "ReadHub",
    "ReadJson",
    "ReadParquet",
    "ReadTar",
    "ReadText",
    "ReadTokens",
    "Repeat",
    "Sample",
    "Shuffle",
    "Skip",
    "SplitByNode",
    "Take",
    "Tokenize",
    "Zip",
]
