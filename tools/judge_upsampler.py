"""Fails unless the Imagen demo's upsampler is nearer to held-out pictures than plain interpolation is.

Run it as: tools/python tools/judge_upsampler.py RUN

It reads the run's last grid, in which pictures of the test split stand above what the upsampler made of their halves.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

SIZE = 32
CELL = 64  # The grid doubles each picture, and puts a border of 2 before it.


def psnr(pictures: np.ndarray, real: np.ndarray) -> float:
    return float(10 * np.log10(255**2 / np.square(pictures.astype(float) - real).mean()))


def main(run: Path) -> int:
    last = max((run / "samples").glob("step_*.png"), key=lambda path: int(path.stem.removeprefix("step_")))
    with Image.open(last) as picture:
        grid = np.asarray(picture)[:-2, :-2]
    cells = grid.reshape(-1, 2, CELL + 2, grid.shape[1] // (CELL + 2), CELL + 2, 3)[:, :, 2::2, :, 2::2]
    real, drawn = cells.transpose(1, 0, 3, 2, 4, 5).reshape(2, -1, SIZE, SIZE, 3)
    halves = [Image.fromarray(one).resize((SIZE // 2, SIZE // 2), Image.Resampling.BILINEAR) for one in real]
    plain = {
        kind.name.lower(): psnr(np.array([half.resize((SIZE, SIZE), kind) for half in halves]), real)
        for kind in (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)
    }
    print(f"On {len(real)} pictures the upsampler has {psnr(drawn, real):.1f} dB,", end=" ")
    print(", ".join(f"{name} {value:.1f}" for name, value in plain.items()) + ".")
    return 0 if psnr(drawn, real) > max(plain.values()) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
