"""Keeps a recorded checkpoint small: its tensors are windows of a few shared storages, and its archive is deflated."""

import math
import zipfile
import zlib
from pathlib import Path

import torch
from recording import pattern

PERIOD = 509  # A prime, so that no two rows of a matrix are equal.
LARGEST = 2**15


class Windows:
    """Gives each name a tensor of its own values. Those of one scale share a storage, which torch.save writes once."""

    def __init__(self) -> None:
        self.storages: dict[tuple[float, float], torch.Tensor] = {}

    def get(self, name: str, shape: torch.Size, scale: float, mean: float = 0) -> torch.Tensor:
        """Uniform within `scale` of `mean`."""
        if (scale, mean) not in self.storages:
            levels = ((pattern("window", [PERIOD]) * 32).floor() + 0.5) / 32
            self.storages[scale, mean] = ((levels - levels.mean()) * scale + mean).repeat(LARGEST // PERIOD + 2)
        start = zlib.crc32(name.encode()) % PERIOD
        return self.storages[scale, mean][start : start + shape.numel()].view(shape)

    def set_weights(self, module: torch.nn.Module, seed: str) -> None:
        """At about the scales of recording.set_weights, which gives the reasons."""
        for name, parameter in module.named_parameters():
            if name.endswith("freqs"):
                continue
            scale, mean = 0.25, float(name.endswith(("weight", ".g", ".gamma")) or name == "to_out.bias")
            if name.endswith("weight") and parameter.ndim > 1:
                scale, mean = 2.0 ** round(math.log(3 / parameter[0].numel(), 4)), 0
            if name == "to_out.weight":
                scale /= 16
            if "relative_attention_bias" in name:
                scale /= 64  # Some versions multiply it by 1,024.
            parameter.requires_grad_().data = self.get(seed + name, parameter.shape, scale, mean)


def deflate(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 9)
