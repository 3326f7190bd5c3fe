"""Decides which files go into the image and the tarball, and in which layer.

Both have the same tree, which the image puts at /opt/dalle2. Only the image has the `system` layer.
"""

import fnmatch
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

INSTALLATION = "opt/dalle2"
SYSROOT = "x86_64-conda-linux-gnu/sysroot/lib64"

# The host's in the tarball, and the `system` layer's in the image.
GLIBC = {
    "ld-linux-x86-64.so.2",
    "libanl.so.1",
    "libc.so.6",
    "libdl.so.2",
    "libm.so.6",
    "libmvec.so.1",
    "libnss_dns.so.2",
    "libnss_files.so.2",
    "libpthread.so.0",
    "libresolv.so.2",
    "librt.so.1",
    "libutil.so.1",
}

# Libraries that are loaded by name at run time, so that no ELF header lists them.
LOADED_LATER = [
    "libmkl_def.so.?",
    "libmkl_mc3.so.?",
    "libmkl_avx*.so.?",
    "libmkl_vml_*.so.?",
]
LOADED_LATER_WITH_CUDA = [
    "libcudnn_*.so.?",
    "libnvrtc.so.??",
    "libnvrtc-builtins.so.??.?",
    # InfiniBand and EFA, and what AWS's libfabric and NCCL plugin need.
    "libibverbs.so.1",
    "librdmacm.so.1",
    "libefa.so.1",
    "libmlx4.so.1",
    "libmlx5.so.1",
    "libhwloc.so.15",
    "libatomic.so.1",
]
VERBS_PROVIDERS = ["efa", "mlx4", "mlx5"]

# What a `pipe:` command or a look around the container is likely to need.
PROGRAMS = ["bash", "cat", "env", "head", "ls", "mkdir", "sleep", "tail"]

# The first pattern that fits a library's name gives its layer. Large ones are split so that they download in parallel.
LIBRARY_LAYERS = [
    ("libcudnn*", "cudnn"),
    ("libcublas*", "cublas"),
    ("libtorch*", "torch"),
    ("libmkl*", "mkl"),
    ("libcurl*", "libraries"),
    ("libcu*", "cuda"),
    ("libnv*", "cuda"),
    ("libnccl*", "cuda"),
    ("*", "libraries"),
]


@dataclass(frozen=True)
class File:
    source: Path
    prefix: Path | None = None  # The conda environment that it comes from, whose path it may hold.


@dataclass(frozen=True)
class Link:
    target: str


@dataclass(frozen=True)
class Folder:
    mode: int = 0o755


Entry = File | Link | Folder | bytes
Tree = dict[str, Entry]


@dataclass(frozen=True)
class Environments:
    libraries: Path
    runtime: Path
    assets: Path  # What is compiled into the programs.
    cuda_compat: Path | None


def needed(path: Path) -> list[str]:
    """The libraries that an ELF file names."""
    with path.open("rb") as file:
        segments = [segment for segment in ELFFile(file).iter_segments() if isinstance(segment, DynamicSegment)]
        return [tag.needed for segment in segments for tag in segment.iter_tags("DT_NEEDED")]


def closure(names: Iterable[str], prefix: Path) -> Tree:
    """`names` and all that they need, as entries of one flat folder. Other names of a file become links to it."""
    tree: Tree = {}
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if name in GLIBC or name in tree:
            continue
        source = (prefix / "lib" / name).resolve()
        if not source.is_file():
            raise SystemExit(f"{name} is needed, and is not in {prefix}/lib. Add its package to the lock.")
        tree[name] = Link(source.name)
        tree[source.name] = File(source, prefix)
        waiting += needed(source)
    return tree


def under(folder: str, tree: Tree) -> Tree:
    return {f"{folder}/{name}": entry for name, entry in tree.items()}


def copy_of(folder: Path, prefix: Path | None = None) -> Tree:
    """Links that stay inside the folder remain links."""
    tree: Tree = {}
    for path in sorted(folder.rglob("*")):
        name = str(path.relative_to(folder))
        if path.is_symlink() and path.resolve().is_relative_to(folder.resolve()):
            tree[name] = Link(os.path.relpath(path.resolve(), path.parent.resolve()))
        elif path.is_file():
            tree[name] = File(path, prefix)
    return tree


def licences(prefix: Path) -> Tree:
    return under("share/licences", copy_of(prefix / "licences") | copy_of(prefix / "share/licenses"))


def library_layer(layer: str, names: list[str], environments: Environments) -> Tree:
    prefix = environments.libraries
    patterns = LOADED_LATER + (LOADED_LATER_WITH_CUDA if environments.cuda_compat else [])
    for pattern in patterns:
        matches = sorted(path.name for path in (prefix / "lib").glob(pattern))
        if not matches:
            raise SystemExit(f"Nothing in {prefix}/lib is called {pattern}. Bring containers/contents.py up to date.")
        names = names + matches

    def layer_of(name: str) -> str:
        return next(found for pattern, found in LIBRARY_LAYERS if fnmatch.fnmatch(name, pattern))

    tree = under("lib", {name: entry for name, entry in closure(names, prefix).items() if layer_of(name) == layer})
    if layer != "libraries":
        return tree
    tree["share/ca-certificates.pem"] = File(environments.runtime / "ssl/cacert.pem")
    for provider in VERBS_PROVIDERS if environments.cuda_compat else []:
        (library,) = (prefix / "lib/libibverbs").glob(f"lib{provider}-rdmav*.so")
        tree[f"lib/libibverbs/{library.name}"] = Link(f"../{library.resolve().name}")
        tree[f"etc/libibverbs.d/{provider}.driver"] = File(prefix / f"etc/libibverbs.d/{provider}.driver")
    return tree | licences(prefix) | licences(environments.runtime) | licences(environments.assets)


def compat_layer(prefix: Path) -> Tree:
    files = {name: entry for name, entry in copy_of(prefix / "cuda-compat").items() if "debugger" not in name}
    return under("cuda-compat", files) | licences(prefix)


def system_layer(runtime: Path) -> Tree:
    tree: Tree = {f"usr/lib64/{name}": File(runtime / SYSROOT / name) for name in GLIBC}
    tree |= {f"usr/bin/{name}": File(runtime / "bin" / name, runtime) for name in PROGRAMS}
    tree |= under("usr/lib", closure([n for name in PROGRAMS for n in needed(runtime / "bin" / name)], runtime))
    tree |= {name: Link(f"usr/{name}") for name in ("bin", "lib", "lib64")}
    # A runtime cannot make its mount points on a read-only root.
    tree |= {name: Folder() for name in ("dev", "home", "mnt", "opt/amazon", "proc", "root", "run", "sys", "work")}
    return tree | {
        "tmp": Folder(0o1777),
        "var/tmp": Folder(0o1777),
        "usr/bin/sh": Link("bash"),
        "usr/bin/dalle2": Link(f"/{INSTALLATION}/bin/dalle2"),
        "etc/ssl/certs/ca-certificates.crt": Link(f"/{INSTALLATION}/share/ca-certificates.pem"),
        # From there, curl finds the program's own libcurl, and that finds these certificates.
        "usr/bin/curl": Link(f"/{INSTALLATION}/libexec/curl"),
        f"{INSTALLATION}/libexec/curl": File(runtime / "bin/curl", runtime),
        f"{INSTALLATION}/ssl/cacert.pem": Link("../share/ca-certificates.pem"),
        "etc/passwd": b"root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n",
        "etc/group": b"root:x:0:\nnobody:x:65534:\n",
        "etc/nsswitch.conf": b"passwd: files\ngroup: files\nhosts: files dns\n",
        "etc/hosts": b"127.0.0.1 localhost\n",
        "etc/resolv.conf": b"",
        "etc/ld.so.conf": b"",
    }


def packages(environments: Environments) -> list[dict[str, str]]:
    """Every package of the environments that files come from, once."""
    found = {}
    for prefix in (environments.libraries, environments.runtime, environments.assets, environments.cuda_compat):
        for path in (prefix / "conda-meta").glob("*.json") if prefix else []:
            record = json.loads(path.read_text())
            found[path.stem] = {key: record.get(key) or "" for key in ("name", "version", "build", "sha256", "license")}
    return [found[name] for name in sorted(found)]
