"""Writes pictures as img2dataset names them, with the `webdataset` package, and their ordered embeddings."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import webdataset
from PIL import Image


def write_shards(
    folder: Path,
    pictures: Iterable[Image.Image | bytes],
    embeddings: np.ndarray,
    shard_rows: int,
    captions: Iterable[str] = (),
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    texts = iter(captions)
    for shard, batch in enumerate(itertools.batched(pictures, shard_rows)):
        with (folder / f"{shard:05d}.tar").open("wb") as file, webdataset.TarWriter(file) as writer:
            for row, picture in enumerate(batch):
                caption = next(texts, "")
                writer.write(
                    {"__key__": f"{shard:05d}{row:04d}", "jpg": picture} | ({"txt": caption} if caption else {})
                )
        rows = embeddings[shard * shard_rows : shard * shard_rows + len(batch)]
        np.save(folder / f"img_emb_{shard:05d}.npy", rows.astype(np.float16))
