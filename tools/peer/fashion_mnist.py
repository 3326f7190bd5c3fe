"""Trains on Fashion-MNIST on two ranks, and checks that the samples show the class that was asked for.

Run it as ci/fashion_mnist. The pictures are by Zalando Research (MIT licence), from Debian's dataset-fashion-mnist.
A sample's class is that of the nearest class mean.
"""

import argparse
import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from shards import write_shards

ROOT = Path(__file__).resolve().parent.parent.parent
SOURCE = Path("/usr/share/datasets/fashion-mnist")
SIZE = 16
SAMPLES_OF_A_CLASS = 20
LOWEST_SHARE = 0.7  # Chance is 0.1.


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    if not path.exists():
        sys.exit(f"{path} is missing. Install Debian's dataset-fashion-mnist, or give --source.")
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def read_training_set(source: Path) -> tuple[list[Image.Image], np.ndarray]:
    labels = read_idx(source / "train-labels-idx1-ubyte.gz", 8)
    pixels = read_idx(source / "train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    return [Image.fromarray(picture) for picture in pixels], labels


def nearest(pictures: np.ndarray, means: np.ndarray) -> np.ndarray:
    classes: np.ndarray = ((pictures[:, None] - means) ** 2).sum(axis=(2, 3)).argmin(axis=1)
    return classes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=SOURCE)
    parser.add_argument("--out", type=Path, default=Path("runs/fashion_mnist"))
    options = parser.parse_args()
    out: Path = options.out

    pictures, labels = read_training_set(options.source)
    classes = np.random.default_rng(0).normal(size=(10, 32))
    classes /= np.linalg.norm(classes, axis=1, keepdims=True)
    write_shards(out / "data", pictures, classes[labels], shard_rows=10000)
    np.save(out / "classes.npy", classes)

    commands = ROOT / "bazel-bin/dalle2"
    train = [f"{commands}/train", f"--config={ROOT}/configs/fashion_mnist.textproto", f"--output_dir={out}"]
    subprocess.run([*train, "--nproc=2", f"data.url={out}/data", f"evaluate.cache_dir={out}/features"], check=True)
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    distances = {line["step"]: round(line["fd_dinov2"]) for line in lines if "fd_dinov2" in line}
    print(f"fd_dinov2 by step: {distances}")
    if list(distances.values()) != sorted(distances.values(), reverse=True):
        sys.exit("It does not fall.")
    sample = [f"{commands}/sample", f"--checkpoint={out}", f"--image_embeds={out}/classes.npy"]
    subprocess.run([*sample, f"--count={SAMPLES_OF_A_CLASS}", f"--out={out}/samples.npy"], check=True)
    subprocess.run([*sample, "--count=8", f"--out={out}/classes.png"], check=True)

    real = np.array([picture.resize((SIZE, SIZE), Image.Resampling.BILINEAR) for picture in pictures]) / 255
    means = np.stack([real[labels == label].mean(axis=0) for label in range(10)])
    drawn = np.load(out / "samples.npy").mean(axis=1)
    share = (nearest(drawn, means) == np.repeat(np.arange(10), SAMPLES_OF_A_CLASS)).mean()
    print(f"{share:.1%} of {len(drawn)} samples are nearest to the mean of the class that was asked for.")
    print(f"So are {(nearest(real[:10000], means) == labels[:10000]).mean():.1%} of the real pictures.")
    if share < LOWEST_SHARE:
        sys.exit(f"That is below {LOWEST_SHARE:.0%}.")


if __name__ == "__main__":
    main()
