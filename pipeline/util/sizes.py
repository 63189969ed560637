"""The sizes of the pieces that work is done in. Tests make them small, to cross every boundary.

They are no options: several decide the order of rows, or the layout of what is stored.
"""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(slots=True)
class Sizes:
    """Each name ends in its unit."""

    window_bytes: int = 256 * 2**20  # the most that a default window holds
    piece_rows: int = 4096  # decoded at a time
    cursor_bytes: int = 160 * 2**20  # for all open files, unless the windows hold more
    segment_bytes: int = 128 * 2**20  # of a window; far below 32-bit offsets
    long_block_bytes: int = 4 * 2**20  # from which a shuffle's lane does not begin inside a block
    short_pass_rows: int = 4096  # in a source whose passes are only tabulated
    weave_rows: int = 8192  # of a mix's pattern, worked out at a time
    measured_rows: int = 256  # at a time, where a census lacks them
    sample_rows: int = 64  # whose facts a state holds a hash of
    counted_rows: int = 16_384  # whose facts are looked up at a time
    census_block_rows: int = 16_384  # in a block of a census's file
    request_rows: int = 16_384  # enough for Python's cost per request to vanish
    costly_request_rows: int = 1024  # where each row is tokenized, or becomes a dict
    python_request_rows: int = 128  # few enough for a slow function to deliver smoothly
    block_bytes: int = 4 * 2**20  # of a file that has no row groups of its own
    json_step_bytes: int = 2**19  # of which such a block of JSON Lines is made
    block_files: int = 16  # few, since a folder's neighbours tend to have one label
    iterable_rows: int = 256  # taken of an iterable at a time
    dataset_block_rows: int = 1024  # in a block of a data set in memory
    cache_block_rows: int = 1024  # in a row group of a Cache
    cache_part_blocks: int = 256  # in a part of one
    written_block_rows: int = 8192  # in a row group that `write` makes
    written_part_rows: int = 1024  # the fewest in a part of it
    stored_length_ranks: int = 64  # from so many on, the number of steps is kept between runs
    slight_share: float = 1 / 16  # of a row's bytes, up to which a fact's columns are read alone
    share_tolerance: float = 0.02  # by which a mix may miss a source's share of tokens


SIZES = Sizes()
