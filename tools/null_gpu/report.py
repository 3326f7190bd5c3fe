"""Reads the reports that processes on the null GPU write. docs/gpu.md has the kinds of lines."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

Counts = Counter[tuple[str, str]]  # By kind and name.


def read(path: Path | str) -> Counts:
    counts: Counts = Counter()
    for line in Path(path).read_text().splitlines():
        kind, count, name = line.split("\t")
        counts[kind, name] += int(count)
    return counts


def total(counts: Counts, *kinds: str) -> int:
    return sum(count for (kind, _), count in counts.items() if kind in kinds)


def operations(counts: Counts) -> int:
    """Kernels, library calls and copies that were queued."""
    return total(counts, "kernel", "library", "copy")


def host_waits(counts: Counts) -> int:
    return total(counts, "sync")


def peak_mib(counts: Counts) -> float:
    """The most memory that the process had allocated, which is what PyTorch calls reserved."""
    return counts["peak", "device bytes"] / 2**20


def unmatched_calls(ranks: Iterable[Counts]) -> list[str]:
    """The sequences of NCCL calls that some of their ranks made fewer of than others, or none of.

    The null GPU compares the calls that meet. This finds those that never met, and that nobody waited for.
    """
    lengths = defaultdict(list)
    for counts in ranks:
        for (kind, sequence), calls in counts.items():
            if kind == "order":
                lengths[sequence].append(calls)
    # A sequence's name ends in its number of ranks.
    return [f"{name}: {calls}" for name, calls in lengths.items() if calls != calls[:1] * int(name.split()[-1])]
