"""Image classification with augmentation: telling drawn shapes apart. One picture is corrupt."""

import io
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import nn
from training import options, train

from pipeline import Pipeline
from stages import Collate, GlobalBatch, Map, ReadFiles, Shuffle, SplitByNode

SIDE, CROP = 32, 28


def recipe(
    data: Sequence[str], classes: list[str], size: int, micro: int | None = None
) -> Pipeline:
    """Each epoch crops and flips anew, and a resumed run does so just as an unbroken one."""

    def augment(row: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        picture = ImageOps.fit(Image.open(io.BytesIO(row["bytes"])).convert("RGB"), (SIDE, SIDE))
        top, left = rng.integers(SIDE - CROP + 1, size=2)
        pixels = np.asarray(picture)[top : top + CROP, left : left + CROP][
            :, :: rng.choice([1, -1])
        ]
        return {"pixels": pixels.transpose(2, 0, 1), "label": classes.index(row["folder"])}

    return (
        ReadFiles(data)
        | Shuffle(seed=0)
        | SplitByNode()
        | Map(augment, with_rng=True, threads=2, on_error="filler")
        | GlobalBatch(size, micro)
        | Collate()
    )


class Classifier(nn.Sequential):
    """Two convolutions."""

    def __init__(self, classes: int) -> None:
        features = nn.Conv2d(3, 16, 5), nn.ReLU(), nn.Conv2d(16, 32, 5, stride=2), nn.ReLU()
        super().__init__(*features, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, classes))

    def forward(self, batch: Any) -> torch.Tensor:
        """The summed loss of the real rows. Filler has the label -100, which the loss ignores."""
        logits = super().forward(batch["pixels"] / 128 - 1)
        return nn.functional.cross_entropy(logits, batch["label"], reduction="sum")


def draw_samples(folder: Path, count: int = 300) -> None:
    """A folder of JPEGs for each shape. The last file is cut short, as by a failed download."""
    rng = np.random.default_rng(0)
    for shape in ("ellipse", "rectangle", "line"):
        (folder / shape).mkdir()
        for number in range(count):
            picture = Image.new("RGB", (48, 48), tuple(rng.integers(0, 100, 3).tolist()))
            corners = [*rng.integers(4, 16, 2).tolist(), *rng.integers(32, 44, 2).tolist()]
            getattr(ImageDraw.Draw(picture), shape)(corners, "white", width=2)
            picture.save(path := folder / shape / f"{number}.jpg")
    path.write_bytes(path.read_bytes()[:100])


def main() -> None:
    """Train on the given folders, which have a subfolder for each class, or on samples."""
    parser = options(__doc__, text=False)
    parser.set_defaults(epochs=4)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not args.data:
            draw_samples(Path(folder))
        data = args.data or [folder]
        classes = sorted({each.name for root in data for each in Path(root).glob("*/")})
        updates = recipe(data, classes, args.batch_size, args.micro)
        train(lambda: Classifier(len(classes)), updates, args.epochs)


if __name__ == "__main__":
    main()
