"""Checks the file that //containers:wheel wrote, without installing it. ci/wheel runs this."""

import argparse
import base64
import csv
import hashlib
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

LIMIT_MIB = 50
NOTICES = ["/licenses/LICENSE", "/share/licences/icu-", "/share/licences/libarrow-", "/share/ca-certificates.pem"]


def faults(wheel: Path, never: list[str]) -> Iterator[str]:
    if wheel.stat().st_size > LIMIT_MIB << 20:
        yield f"The wheel is larger than {LIMIT_MIB} MiB."
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        (record_name,) = (name for name in names if name.endswith(".dist-info/RECORD"))
        rows = csv.reader(archive.read(record_name).decode().splitlines())
        record = {name: (digest, size) for name, digest, size in rows}
        if sorted(record) != sorted(names):
            yield f"RECORD and the archive differ in {set(record) ^ set(names)}."
        for entry in archive.infolist():
            data = archive.read(entry)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
            if entry.filename != record_name and record.get(entry.filename) != (f"sha256={digest}", str(len(data))):
                yield f"RECORD has the wrong hash or size of {entry.filename}."
            if entry.compress_type != zipfile.ZIP_DEFLATED:
                yield f"{entry.filename} is not compressed with deflate, which all installers read."
            yield from (f"{entry.filename} names {text}." for text in never if text.encode() in data)
    yield from (f"No file is named like {notice}." for notice in NOTICES if not any(notice in name for name in names))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--never", action="append", default=[], help="A text that no file may hold.")
    options = parser.parse_args()
    print(f"{options.wheel.name}: {options.wheel.stat().st_size / 2**20:.1f} MiB")
    sys.exit("\n".join(faults(options.wheel, options.never)) or None)
