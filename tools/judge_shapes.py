"""Says how many PNG files show the shape that the prompt in their metadata names, and fails below 90%.

Run it as: tools/python tools/judge_shapes.py FILE...

It looks only at the pixels: the colour's hue, the extent, and how much of its bounding box each part fills.
"""

import sys

import numpy as np
from PIL import Image

HUES = {
    "red": (1, 0, 0),
    "green": (0, 1, 0),
    "blue": (0, 0, 1),
    "yellow": (1, 1, 0),
    "purple": (0.7, 0, 1),
    "white": (1, 1, 1),
}


def describe(picture: Image.Image) -> str:
    # The shorter side gets 192 pixels.
    width, height = (side * 192 // min(picture.size) for side in picture.size)
    pixels = np.asarray(picture.convert("RGB").resize((width, height), Image.Resampling.BILINEAR), dtype=float)
    inside = pixels.max(axis=2) > 120
    if inside.sum() < 500:
        return "nothing"
    mean = pixels[inside].mean(axis=0)
    colour = min(HUES, key=lambda name: float(np.linalg.norm(mean / mean.max() - HUES[name])))
    rows, columns = np.nonzero(inside)
    box = inside[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    if width != height and max(box.shape) > 1.25 * min(box.shape):
        return "a stretched shape"
    y, x = np.meshgrid(np.linspace(-1, 1, box.shape[0]), np.linspace(-1, 1, box.shape[1]), indexing="ij")
    outlines = {
        "circle": x * x + y * y < 1,
        "square": np.ones_like(box),
        "triangle": 2 * abs(x) < y + 1,
        "cross": np.minimum(abs(x), abs(y)) < 1 / 3,
    }
    overlaps = {name: (box & outline).sum() / (box | outline).sum() for name, outline in outlines.items()}
    shape = max(overlaps, key=lambda name: overlaps[name])
    size = "large" if max(box.shape) > 0.68 * 192 else "small"
    return f"a {size} {colour} {shape if overlaps[shape] > 0.7 else 'blot'}"


def main(paths: list[str]) -> int:
    right = 0
    for path in paths:
        with Image.open(path) as picture:
            seen, prompt = describe(picture), picture.info["prompt"]
        right += seen == prompt
        if seen != prompt:
            print(f"{path} should be {prompt}, and is {seen}.")
    print(f"{right} of {len(paths)} are right.")
    return 0 if paths and right >= 0.9 * len(paths) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
