"""Exits with 1 unless the last checkpoints of two runs hold the same tensors, bit for bit."""

import array
import sys
from pathlib import Path

from smoke.runs import Run


def bits_of(folder: str) -> dict[str, bytes]:
    return {name: array.array("f", values).tobytes() for name, values in Run(Path(folder)).saved().items()}


def main() -> None:
    first, second = bits_of(sys.argv[1]), bits_of(sys.argv[2])
    different = sorted(name for name in first | second if first.get(name) != second.get(name))
    if different or not first:
        sys.exit(f"{len(different)} of {len(first)} tensors differ: {', '.join(different[:5])}")


if __name__ == "__main__":
    main()
