"""Writes a repository of Parquet files with the images inside, as Hugging Face's `datasets` pushes one to the hub.

It needs the `datasets` and `pillow` packages, and no others of the originals. It was recorded with datasets 5.2.0.
"""

from pathlib import Path

import datasets
from PIL import Image

FOLDER = Path(__file__).resolve().parent.parent.parent / "dalle2/tests/testdata/parquet/data"


def write(name: str, numbers: range) -> None:
    """Sample i has the flat colour that dalle2/testing/shard_set.h gives it."""
    colours = [(20 + 40 * (i % 6), 20 + 40 * (i // 6 % 6), 20) for i in numbers]
    columns = {
        "image": [Image.new("RGB", (12, 10), colour) for colour in colours],
        "text": [f"picture {i}" for i in numbers],
        "alternatives": [[f"image {i}", f"photo {i}"][: i % 3] for i in numbers],
        "label": [i % 2 for i in numbers],
    }
    datasets.Dataset.from_dict(columns).to_parquet(FOLDER / name, batch_size=5)


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    write("train-00000-of-00002.parquet", range(13))
    write("train-00001-of-00002.parquet", range(13, 24))
    write("test-00000-of-00001.parquet", range(24, 27))
