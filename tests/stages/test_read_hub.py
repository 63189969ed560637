"""Drawn repositories give the values that `datasets.load_dataset` gives."""

import json
import random

import datasets
import pandas as pd
import pytest
import yaml
from packaging.version import Version

from stages import ReadHub
from tests import formats

# For each kind of column: values, and how a card may describe it.
CLASSES = {"class_label": {"names": {"0": "neg", "1": "pos"}}}
COLUMNS = {
    "whole": ([0, 7, -3], ["int64", "int32", "float64"]),
    "gaps": ([1, None, 20], ["int64", "float64"]),
    "real": ([0.5, 2.0, None], ["float64", "float32"]),
    "text": (["ebb, é", 'a "b"\nc', "flow", None], ["string", "large_string"]),
    "digits": (["007", "12"], ["int64"]),
    "words": (["NA", "null", "x", ""], ["string"]),
    "flag": ([True, False], ["bool"]),
    "label": (["neg", "pos"], [CLASSES, "string"]),
}


def save(path, rows):
    if path.suffix == ".tar":
        formats.write_tar(path, {f"{n}.json": json.dumps(r).encode() for n, r in enumerate(rows)})
    elif path.suffix == ".jsonl":
        formats.write_json(path, rows)
    elif path.suffix == ".parquet":
        datasets.Dataset.from_list(rows).to_parquet(path)
    elif path.suffix == ".arrow":
        with datasets.arrow_writer.ArrowWriter(path=str(path)) as writer:
            writer.write_table(datasets.Dataset.from_list(rows).data.table)
            writer.finalize()
    else:
        table = pd.DataFrame(rows, dtype=object)
        table.to_csv(path, index=False, sep="\t" if path.suffix == ".tsv" else ",")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("form", ["csv", "tsv", "jsonl", "parquet", "arrow", "tar"])
def test_the_values_are_those_of_load_dataset(tmp_path, form, seed):
    rng, folder = random.Random(f"{form} {seed}"), tmp_path / "repository"
    folder.mkdir()
    names = ["whole", *rng.sample(sorted(COLUMNS.keys() - {"whole"}), 4)]
    for number in range(2):
        columns = {
            name: rng.sample(COLUMNS[name][0] * 6, 6 * len(COLUMNS[name][0])) for name in names
        }
        rows = [dict(zip(names, row, strict=True)) for row in zip(*columns.values(), strict=False)]
        save(folder / f"train-{number}.{form}", rows)
    if seed % 2 and form != "tar":
        if (
            "label" in names
            and form.endswith("sv")
            and Version(datasets.__version__) < Version("5.2")
        ):
            pytest.skip("this version of datasets cannot read the names of classes from CSV")
        features = [{"name": name, "dtype": rng.choice(COLUMNS[name][1])} for name in names]
        card = yaml.safe_dump({"dataset_info": {"features": features}})
        (folder / "README.md").write_text(f"---\n{card}---\n")
    expected = datasets.load_dataset(str(folder), split="train", cache_dir=tmp_path / "theirs")
    assert list(ReadHub(folder)) == expected.to_list()


def test_an_error_names_only_options_that_it_has(tmp_path):
    (folder := tmp_path / "repository").mkdir()
    (folder / "train.csv").write_text("a,b\n1,2\n3,4,5\n")
    with pytest.raises(ValueError, match=r"3 fields in line 3.*FromDataset") as caught:
        len(ReadHub(folder))
    assert not any(name in str(caught.value) for name in ("ReadCsv", "skip_rows", "on_bad_file"))
