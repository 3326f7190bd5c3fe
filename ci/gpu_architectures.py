"""Checks that CUDA libraries hold machine code for given GPUs. It needs no GPU and none of NVIDIA's tools.

    tools/python ci/gpu_architectures.py --need=70,80,90 LIBRARY ...

It reads the headers of the fat binaries in each library, so it also sees code that is compressed.
"""

import argparse
import mmap
import struct
import sys
from collections import Counter
from pathlib import Path

# A fat binary starts with a magic number, its version (1) and the size of this header (16). Its own size follows.
FAT_BINARY = struct.pack("<IHH", 0xBA55ED50, 1, 16)
# An entry starts with its kind, the sizes of its header and its code, and the compute capability at byte 28.
ENTRY = struct.Struct("<H2xIQ12xI")
MACHINE_CODE = 2  # The kind of a cubin. PTX is 1.


def count_cubins(library: Path) -> Counter[int]:
    """The number of cubins for each compute capability."""
    counts: Counter[int] = Counter()
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = data.find(FAT_BINARY)
        while start >= 0:
            position = start + 16
            end = position + struct.unpack_from("<Q", data, start + 8)[0]
            # The same eight bytes may occur by chance, or in code that handles fat binaries.
            while end <= len(data) and position + ENTRY.size <= end:
                kind, header_size, code_size, capability = ENTRY.unpack_from(data, position)
                if header_size < ENTRY.size:
                    break
                if kind == MACHINE_CODE:
                    counts[capability] += 1
                position += header_size + code_size
            start = data.find(FAT_BINARY, end if position == end else start + 1)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--need", required=True, help="Compute capabilities, such as 70 for the V100.")
    parser.add_argument("libraries", type=Path, nargs="+")
    options = parser.parse_args()
    missing = []
    for library in options.libraries:
        counts = count_cubins(library)
        print(f"{library.name}: " + ", ".join(f"sm_{number} ({counts[number]})" for number in sorted(counts)))
        missing += [f"sm_{number} in {library.name}" for number in options.need.split(",") if not counts[int(number)]]
    if missing:
        sys.exit(f"There is no machine code for {', '.join(missing)}.")


if __name__ == "__main__":
    main()
