"""Evenfeed and its peers on one job, in one run. Arguments choose contenders by name."""

import functools
import sys

import contenders as c
import data
from harness import headline, isolated, medians, show, versus

CONTENDERS = {
    "Evenfeed": (c.evenfeed,),
    "Evenfeed, stock DataLoader": (c.evenfeed_stock,),
    "Evenfeed, 2 workers": (c.evenfeed, 2),
    "Evenfeed, a user's transform": (c.evenfeed_transform,),
    "hand-written loop": (c.by_hand,),
    "datasets streaming, Arrow format": (c.datasets_arrow,),
    "datasets streaming, DataLoader, pad_sequence": (c.datasets_rows, "torch"),
    "datasets streaming, DataLoader, numpy padding": (c.datasets_rows, "numpy"),
    "datasets map-style": (c.datasets_map_style,),
    "Grain, no threads": (c.grain_array_record, 0),
    "Grain, 16 threads": (c.grain_array_record, 16),
    "litdata": (c.litdata_chunks,),
    "Mosaic Streaming": (c.mosaic_shards, 0),
    "Mosaic Streaming, 2 workers": (c.mosaic_shards, 2),
    "Zephon": (c.zephon_parquet,),
    "dedup: Evenfeed": (c.evenfeed_dedup,),
    "dedup: NoDuplicatesBatchSampler": (c.no_duplicates_sampler,),
    "1 ms map: Evenfeed, 1 worker": (c.evenfeed_slow_map, 1),
    "1 ms map: Evenfeed, 2 workers": (c.evenfeed_slow_map, 2),
}
TARGETS = [
    ("Evenfeed", "hand-written loop", 1.3),
    ("Evenfeed, 2 workers", "Evenfeed", 0.9),
    ("Evenfeed, a user's transform", "Evenfeed", 0.9),
    ("Evenfeed", "datasets streaming, Arrow format", 4),
    ("Evenfeed", "datasets streaming, DataLoader, pad_sequence", 12),
    ("Evenfeed", "datasets streaming, DataLoader, numpy padding", 12),
    ("dedup: Evenfeed", "dedup: NoDuplicatesBatchSampler", 5),
    ("1 ms map: Evenfeed, 2 workers", "1 ms map: Evenfeed, 1 worker", 1.7),
]
HEADLINES = {
    "a hand-written pyarrow loop": "hand-written loop",
    "datasets, map-style": "datasets map-style",
    "datasets streaming": "datasets streaming, Arrow format",
    "litdata": "litdata",
    "Grain": "Grain, no threads",
    "Mosaic Streaming": "Mosaic Streaming",
}


def main(parts: list[str]) -> None:
    """Print the rates, then the ratios."""
    data.files("tokens")
    chosen = [name for name in CONTENDERS if not parts or any(part in name for part in parts)]
    results = medians(
        {name: functools.partial(isolated, *CONTENDERS[name]) for name in chosen}, rounds=3
    )
    for name, result in results.items():
        result["memory"] = isolated(*CONTENDERS[name], memory=True)["memory"]
    for peer, name in HEADLINES.items():
        if {name, "Evenfeed"} <= results.keys():
            headline("Tokens to batches", peer, results["Evenfeed"]["rate"] / results[name]["rate"])
    show(
        ["Contender", "Rows/s", "First batch", "Peak memory", "Conversion"],
        (
            [
                name,
                f"{r['rate']:,.0f}",
                f"{r['first']:.2f} s",
                f"{r['memory']:,.0f} MB",
                f"{r['conversion']:.1f} s" if "conversion" in r else "",
            ]
            for name, r in results.items()
        ),
    )
    show(
        ["Contender", "Against", "Ratio", "Target", "Met"],
        (
            [ours, theirs, *versus(results[ours]["rate"] / results[theirs]["rate"], target)]
            for ours, theirs, target in TARGETS
            if ours in results and theirs in results
        ),
    )


if __name__ == "__main__":
    main(sys.argv[1:])
