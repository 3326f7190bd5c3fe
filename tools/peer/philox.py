"""The noise of dalle2/base/rng.h, so that an original can sample from the very noise that `dalle2 sample` uses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

BITS_32, BITS_64 = 2**32 - 1, 2**64 - 1


def _mix(x: int) -> int:
    x = (x + 0x9E3779B97F4A7C15) & BITS_64
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & BITS_64
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & BITS_64
    return x ^ (x >> 31)


def _philox(key: int, sample: int, block: int) -> list[int]:
    """Four numbers of 32 bits from Philox4x32-10 (Salmon et al., 2011)."""
    words = [block, 0, sample, 0]
    low, high = key & BITS_32, key >> 32
    for _ in range(10):
        first, second = 0xD2511F53 * words[0], 0xCD9E8D57 * words[2]
        words = [(second >> 32) ^ words[1] ^ low, second & BITS_32, (first >> 32) ^ words[3] ^ high, first & BITS_32]
        low, high = (low + 0x9E3779B9) & BITS_32, (high + 0xBB67AE85) & BITS_32
    return words


@dataclass(frozen=True)
class Rng:
    key: int

    def fork(self, purpose: str | int) -> "Rng":
        if isinstance(purpose, int):
            return Rng(_mix(_mix(self.key) ^ purpose))
        key = self.fork(len(purpose)).key
        for byte in purpose.encode():
            key = _mix(key ^ byte)
        return Rng(key)

    def normal(self, samples: int, shape: Sequence[int]) -> torch.Tensor:
        """[samples, *shape], for a shape whose number of elements is a multiple of four."""
        blocks = range(math.prod(shape) // 4)
        words = torch.tensor([[_philox(self.key, sample, block) for block in blocks] for sample in range(samples)])
        pairs = (words >> 8).float().reshape(-1, 2) / 2**24
        radius, angle = (-2 * (1 - pairs[:, 0]).log()).sqrt(), 2 * math.pi * pairs[:, 1]
        return torch.stack([radius * angle.cos(), radius * angle.sin()], 1).reshape(samples, *shape)
