"""Writes tar streams that depend on nothing but the files' names and contents."""

import re
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from contents import INSTALLATION, Entry, File, Folder, Link, Tree

BLOCK = 512
END = bytes(2 * BLOCK)


def relocated(data: bytes, prefix: Path) -> bytes:
    """`data` with the path of the environment that it was installed into replaced by the image's.

    conda writes that path into some files. In a binary it pads each C string with zeros, and so does this.
    """
    old, new = bytes(prefix), f"/{INSTALLATION}".encode()
    if old not in data:
        return data
    if b"\0" not in data:
        return data.replace(old, new)
    return re.sub(
        re.escape(old) + b"[^\0]*", lambda found: found[0].replace(old, new).ljust(len(found[0]), b"\0"), data
    )


def header(name: str, entry: Entry, size: int = 0) -> bytes:
    info = tarfile.TarInfo(name)
    info.size = size
    if isinstance(entry, Folder):
        info.type, info.mode = tarfile.DIRTYPE, entry.mode
    elif isinstance(entry, Link):
        info.type, info.mode, info.linkname = tarfile.SYMTYPE, 0o777, entry.target
    else:
        info.mode = 0o755 if isinstance(entry, File) and entry.source.stat().st_mode & 0o100 else 0o644
    return info.tobuf(tarfile.PAX_FORMAT)


def padding(size: int) -> bytes:
    return bytes(-size % BLOCK)


def members(tree: Tree) -> Iterator[bytes]:
    """The archive without its end marker, so that several can be joined."""
    parents: Tree = {str(parent): Folder() for name in tree for parent in PurePosixPath(name).parents[:-1]}
    for name, entry in sorted((parents | tree).items()):
        data = entry if isinstance(entry, bytes) else b""
        if isinstance(entry, File):
            data = entry.source.read_bytes()
            data = relocated(data, entry.prefix) if entry.prefix else data
        yield from (header(name, entry, len(data)), data, padding(len(data)))
