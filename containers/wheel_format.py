"""Writes a Python wheel that depends on nothing but its files' names and contents."""

import base64
import csv
import hashlib
import io
import stat
import zipfile
from pathlib import Path


def dist_info(wheel: Path) -> str:
    name, version, _ = wheel.stem.split("-", 2)
    return f"{name}-{version}.dist-info"


def record(files: dict[str, bytes], own_name: str) -> bytes:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for name, data in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        rows.writerow([name, f"sha256={digest}", len(data)])
    rows.writerow([own_name, "", ""])
    return text.getvalue().encode()


def write(wheel: Path, files: dict[str, bytes]) -> None:
    """Adds WHEEL and RECORD to `files`. The wheel's file name gives their folder and the tag."""
    folder = dist_info(wheel)
    tag = wheel.stem.split("-", 2)[2]
    description = f"Wheel-Version: 1.0\nGenerator: dalle2-pack\nRoot-Is-Purelib: false\nTag: {tag}\n"
    files = files | {f"{folder}/WHEEL": description.encode()}
    # The format asks for the metadata at the end of the archive.
    files = {name: files[name] for name in sorted(files, key=lambda name: (name.startswith(folder), name))}
    files[f"{folder}/RECORD"] = record(files, f"{folder}/RECORD")
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
            mode = 0o755 if data.startswith(b"\x7fELF") else 0o644
            entry.external_attr = (stat.S_IFREG | mode) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED, compresslevel=6)
