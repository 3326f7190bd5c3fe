"""Says whether negative prompts took their colour out of the demo's images, and fails below 90%.

Run it as: tools/python tools/judge_negative_prompt.py FOLDER_WITHOUT FOLDER_WITH

The folders hold images of the same prompts and seeds. Each negative prompt names red, green or blue. An image passes if
that colour's share of the shape's light has fallen by a third or more, and the shape is still the same.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from judge_shapes import describe
from PIL import Image

CHANNELS = {"red": 0, "green": 1, "blue": 2}


def share(image: Image.Image, colour: str) -> float:
    pixels = np.asarray(image.convert("RGB"), dtype=float)
    light = pixels[pixels.max(axis=2) > 120].sum(axis=0)
    return float(light[CHANNELS[colour]] / max(light.sum(), 1))


def main(plain_folder: str, guided_folder: str) -> int:
    shares: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    passed = 0
    paths = sorted(Path(guided_folder).glob("*.png"))
    for path in paths:
        with Image.open(Path(plain_folder) / path.name) as plain, Image.open(path) as guided:
            (colour,) = CHANNELS.keys() & guided.info["negative_prompt"].split()
            before, after = share(plain, colour), share(guided, colour)
            same_shape = describe(plain).split()[-1] == describe(guided).split()[-1]
            shares[guided.info["prompt"], colour].append((before, after))
        passed += same_shape and before > 0 and after <= before * 2 / 3
    for (prompt, colour), pairs in shares.items():
        before, after = np.mean(pairs, axis=0)
        print(f"In {prompt}, the share of {colour} falls from {before:.0%} to {after:.0%}.")
    print(f"{passed} of {len(paths)} lost the colour and kept their shape.")
    return 0 if paths and passed >= 0.9 * len(paths) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
