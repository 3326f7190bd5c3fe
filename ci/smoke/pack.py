"""Writes the folder that takes the smoke test to a host with no network. ci/gpu_pack runs this, with Pillow."""

import argparse
import io
import random
import re
import shutil
import sys
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from smoke import installation
from smoke.commands import ROOT

MOST_MIB = 55
SOURCES = ("LICENSE", "ci/gpu_smoke", "ci/gpu_smoke.py", "docs/gpu_smoke.md")
CLIPART = Path("/usr/share/openclipart/png")
CLIPART_COPYRIGHT = Path("/usr/share/doc/openclipart-png/copyright")
SHARDS, SHARD_ROWS, SIDE = 4, 128, 128
CREDIT = f"""\
These are {SHARDS * SHARD_ROWS} pictures of the Open Clip Art Library (openclipart.org), from Debian's openclipart-png.
Their artists have dedicated them to the public domain. Debian's copyright file follows the list.
Each was laid on white, shrunk to {SIDE} pixels and saved as JPEG. Its caption is made of the words of its path.
"""


def clipart() -> Iterator[tuple[Path, bytes]]:
    """Square JPEGs with their sources, always in the same shuffled order."""
    files = sorted(path for path in CLIPART.rglob("*.png") if not path.is_symlink())
    random.Random(0).shuffle(files)
    Image.MAX_IMAGE_PIXELS = None  # Only the header of a huge picture is read.
    for file in files:
        with Image.open(file) as source:
            if not SIDE <= max(source.size) <= 1024:
                continue
            picture = source.convert("RGBA")
        picture.thumbnail((SIDE, SIDE))
        square = Image.new("RGB", (SIDE, SIDE), "white")
        square.paste(picture, ((SIDE - picture.width) // 2, (SIDE - picture.height) // 2), picture)
        jpeg = io.BytesIO()
        square.save(jpeg, "JPEG", quality=85)
        yield file.relative_to(CLIPART), jpeg.getvalue()


def write_pictures(folder: Path) -> None:
    folder.mkdir()
    pictures, sources = clipart(), []
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard:05d}.tar.gz", "w:gz") as archive:
            for row in range(SHARD_ROWS):
                source, jpeg = next(pictures)
                key = f"{shard:05d}{row:04d}"
                caption = " ".join(re.findall("[a-z]+", f"{source.stem} {source.parent}".lower()))
                for extension, data in ("jpg", jpeg), ("txt", caption.encode()):
                    member = tarfile.TarInfo(f"{key}.{extension}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
                sources.append(f"{key} {source}")
    (folder / "CREDIT").write_text("\n".join([CREDIT, *sources, "", CLIPART_COPYRIGHT.read_text()]))


def write_peer(packages: Path, file: Path) -> None:
    """Each package's licence is in its .dist-info folder. The worker never loads the tokenizer's large vocabulary."""
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in sorted(packages.rglob("*")):
            name = path.relative_to(packages)
            if path.is_file() and not name.is_relative_to("bin") and not name.is_relative_to("dalle2_pytorch/data"):
                archive.write(path, name)


def pack(wheel: Path, peer_packages: Path, out: Path) -> None:
    """The scripts keep their places in the checkout, so they find one another in both."""
    for source in [*(ROOT / name for name in SOURCES), *ROOT.glob("ci/smoke/*.py"), *ROOT.glob("tools/peer/bf16_*.py")]:
        copy = out / source.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, copy)
    packed = out / installation.PACKED.name
    packed.mkdir()
    shutil.copyfile(wheel, packed / wheel.name)
    write_peer(peer_packages, packed / installation.PEER_ARCHIVE.name)
    write_pictures(packed / installation.PICTURES.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "wheel", "peer_packages", "out":
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    options.out.mkdir(parents=True)
    try:
        pack(options.wheel, options.peer_packages, options.out)
        mib = sum(path.stat().st_size for path in options.out.rglob("*")) / 2**20
        if mib > MOST_MIB:
            wheel_mib = options.wheel.stat().st_size / 2**20
            sys.exit(
                f"The folder would take {mib:.1f} MiB, and the limit is {MOST_MIB}. The wheel has {wheel_mib:.1f}."
            )
    except BaseException:
        shutil.rmtree(options.out)
        raise
    print(f"Packed {mib:.1f} MiB into {options.out}.")


if __name__ == "__main__":
    main()
