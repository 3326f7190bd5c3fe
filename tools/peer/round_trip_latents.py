"""The latents that `embed` stores with the real stabilityai/sd-vae-ft-mse are those of diffusers.

ci/latents runs it as: tools/peer/python tools/peer/round_trip_latents.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import torch
from diffusers import AutoencoderKL
from PIL import Image
from recording import pattern
from round_trip_common import compare, run
from torch.nn import functional

VAE = "stabilityai/sd-vae-ft-mse"
SIZE = 128


def write_images(folder: Path) -> None:
    """Smooth colours with some noise, at the size of training, so that nothing is resized."""
    folder.mkdir()
    for name in "ab":
        smooth = functional.interpolate(pattern(name, [1, 3, 6, 6]), (SIZE, SIZE), mode="bicubic")[0]
        image = (smooth + 0.1 * pattern(f"{name}.noise", smooth.shape)).clamp(-1, 1)
        Image.fromarray(((image + 1) * 127.5).byte().permute(1, 2, 0).numpy()).save(folder / f"{name}.png")


def main(folder: Path) -> None:
    write_images(folder / "images")
    keys = [f"data.url={folder}/images", f"data.image_size={SIZE}", "data.flip=true", f"encoder.vae={VAE}"]
    run("embed", f"--out={folder}/out", *keys)
    vae = AutoencoderKL.from_pretrained(VAE)
    compared = 0
    for metadata in sorted((folder / "out/metadata").iterdir()):
        rows = np.load(folder / "out/latents" / metadata.with_suffix(".npy").name.replace("metadata", "latents"))
        for name, row in zip(pyarrow.parquet.read_table(metadata)["image_path"].to_pylist(), rows, strict=True):
            image = torch.from_numpy(np.array(Image.open(folder / "images" / name))).permute(2, 0, 1) / 127.5 - 1
            posterior = vae.encode(torch.stack([image, image.flip(2)])).latent_dist
            compare(f"the means of {name}", row[:, 0], posterior.mean.flatten(2) * vae.config.scaling_factor)
            compare(f"the deviations of {name}", row[:, 1], posterior.std.flatten(2) * vae.config.scaling_factor)
            compared += 1
    assert compared == 2


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
