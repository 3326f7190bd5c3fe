"""Unpacks an image, verifies its digests, and asks its own dynamic loader to resolve each program and library in it.

It needs root, for chroot. With --run it then runs a command inside.
"""

import argparse
import hashlib
import io
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

LOADER = "/lib64/ld-linux-x86-64.so.2"


def unpack(image: Path, root: Path) -> None:
    with tarfile.open(image) as archive:

        def read(name: str) -> bytes:
            file = archive.extractfile(name)
            assert file is not None, name
            return file.read()

        def blob(descriptor: dict[str, Any]) -> bytes:
            data = read("blobs/" + descriptor["digest"].replace(":", "/"))
            assert descriptor["digest"] == "sha256:" + hashlib.sha256(data).hexdigest(), descriptor
            return data

        manifest = json.loads(blob(json.loads(read("index.json"))["manifests"][0]))
        for layer, step in zip(manifest["layers"], json.loads(blob(manifest["config"]))["history"], strict=True):
            with tarfile.open(fileobj=io.BytesIO(blob(layer)), mode="r|gz", bufsize=1 << 20) as files:
                files.extractall(root, filter="tar")
            print(f"{layer['size'] / 1e6:8.1f} MB  {step['created_by']}")


def faults(root: Path, never: list[str]) -> list[str]:
    found = []
    size = 0
    for path in sorted(root.rglob("*")):
        name = f"/{path.relative_to(root)}"
        if path.is_symlink():
            target = path.readlink()
            if not (root / target.relative_to("/") if target.is_absolute() else path).exists():
                found.append(f"{name} is a link to nothing")
        elif path.is_file():
            data = path.read_bytes()
            size += len(data)
            found += [f"{name} names {text}" for text in never if text.encode() in data]
            if data.startswith(b"\x7fELF") and path.name != Path(LOADER).name:
                # A library is found through the run path of the program that loads it.
                search = ["--library-path", f"/opt/dalle2/lib:{Path(name).parent}"] if ".so" in name else []
                # Without /proc, the loader can expand $ORIGIN only for a program that it is given by name.
                done = subprocess.run(["chroot", root, LOADER, *search, "--list", name], capture_output=True, text=True)
                if done.returncode != 0 or "not found" in done.stdout:
                    found.append(f"{name} does not resolve: {done.stderr}{done.stdout}")
    print(f"{size / 1e6:8.1f} MB  unpacked")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("--never", action="append", default=[], help="text that no file may hold")
    parser.add_argument("--run", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        unpack(options.image, Path(root))
        if found := faults(Path(root), options.never):
            sys.exit("\n".join(found))
        if options.run:
            mounts = 'mount --bind /proc "$0/proc" && mount --rbind /dev "$0/dev" && exec chroot "$0" "$@"'
            subprocess.run(["unshare", "--mount", "sh", "-c", mounts, root, *options.run], check=True)


if __name__ == "__main__":
    main()
