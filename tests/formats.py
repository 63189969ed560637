"""Writers for the formats that Evenfeed only reads."""

import csv
import io
import json
import struct
import tarfile

import numpy as np
import pyarrow as pa

TOKEN_TYPES = {"uint8": 1, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}


def write_json(path, rows):
    """Compressed as the suffix says."""
    with pa.output_stream(path) as file:
        file.write("".join(f"{json.dumps(row)}\n" for row in rows).encode())
    return path


def write_csv(path, rows):
    content = io.StringIO()
    csv.writer(content).writerows([["number", "json"], *rows])
    with pa.output_stream(path) as file:
        file.write(content.getvalue().encode())


def write_flat_tokens(path, documents):
    """As datatrove lays them out."""
    np.array([token for ids in documents for token in ids], "<u2").tofile(path)
    np.cumsum(list(map(len, documents)), dtype="<u8").tofile(f"{path}.index")
    path.with_suffix(".ds.metadata").write_text("any|2\n")


def write_tar(path, members, **options):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w", **options) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def write_tokens(prefix, documents, dtype="uint16", sentence=3):
    """Each document as sequences of up to `sentence` tokens."""
    split = [[ids[at : at + sentence] for at in range(0, len(ids), sentence)] for ids in documents]
    lengths = np.array([len(part) for parts in split for part in parts], "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, split)], dtype="<i8")
    header = struct.pack("<QBQQ", 1, TOKEN_TYPES[dtype], len(lengths), len(firsts))
    arrays = b"".join(array.tobytes() for array in (lengths, pointers, firsts))
    prefix.with_suffix(".idx").write_bytes(b"MMIDIDX\0\0" + header + arrays)
    np.array([token for ids in documents for token in ids], dtype).tofile(
        prefix.with_suffix(".bin")
    )
    return prefix
