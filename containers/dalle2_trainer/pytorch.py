"""Finds the libraries of PyPI's torch without importing it, which would take seconds.

LibTorch has no stable C++ ABI. On any build but the one that dalle2 was compiled for, the programs would fail to load
or crash, so every other build is refused here.
"""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

# What starting the programs loads, by folder. PyTorch loads its other libraries from the same folders.
TORCH_LIBRARIES = ["libc10.so", "libc10_cuda.so", "libtorch_cpu.so", "libtorch_cuda.so"]
NVIDIA_LIBRARIES = [
    "cu13/lib/libcublas.so.13",
    "cu13/lib/libcublasLt.so.13",
    "cu13/lib/libcudart.so.13",
    "cu13/lib/libcufft.so.12",
    "cu13/lib/libcufile.so.0",
    "cu13/lib/libcupti.so.13",
    "cu13/lib/libcurand.so.10",
    "cu13/lib/libcusparse.so.12",
    "cu13/lib/libnvJitLink.so.13",
    "cudnn/lib/libcudnn.so.9",
    "cusparselt/lib/libcusparseLt.so.0",
    "nccl/lib/libnccl.so.2",
    "nvshmem/lib/libnvshmem_host.so.3",
]


class UnusableError(Exception):
    """Its message says which PyTorch is needed, what was found, and the cure."""


class Build(NamedTuple):
    version: str  # Without a suffix such as +cu130.
    cuda: str  # Empty for a build without CUDA.

    def __str__(self) -> str:
        return f"PyTorch {self.version} " + (f"for CUDA {self.cuda}" if self.cuda else "without CUDA")


def read_build(version_file: Path) -> Build:
    """Reads torch/version.py, whose lines are like `cuda: Optional[str] = '13.0'`."""
    text = version_file.read_text(encoding="utf-8", errors="replace")
    values = dict(re.findall(r"""^(\w+)[^=\n]*= *['"]([^'"+\n]*)""", text, re.MULTILINE))
    return Build(values.get("__version__", "of an unknown version"), values.get("cuda", ""))


def find(name: str, sites: list[Path]) -> Path | None:
    # Unlike Path.is_file of older Pythons, this is false for a folder that we may not read.
    return next((site / name for site in sites if os.path.isfile(site / name)), None)  # noqa: PTH113


def library_folders(needed: Build, sites: list[Path]) -> list[Path]:
    """The folders of the first PyTorch in `sites`, and of the NVIDIA libraries that it needs."""

    def unusable(finding: str, pip_flags: str = "--force-reinstall ") -> UnusableError:
        return UnusableError(
            f"dalle2 needs PyPI's build of {needed}, also to run on the CPU, but {finding}.\n"
            f"Install it with: {shlex.quote(sys.executable)} -m pip install {pip_flags}torch=={needed.version}\n"
            "To keep another PyTorch, install dalle2 in a virtual environment of its own."
        )

    version_file = find("torch/version.py", sites)
    if version_file is None:
        raise unusable("this Python has no PyTorch", pip_flags="")
    torch = version_file.parent
    found = read_build(version_file)
    if found != needed:
        raise unusable(f"{torch} is {found}")
    for name in TORCH_LIBRARIES:
        if not (torch / "lib" / name).is_file():
            raise unusable(f"{torch} has no lib/{name}")

    folders = [torch / "lib"]
    for name in NVIDIA_LIBRARIES:
        # pip does not install a package again that another site-packages already has.
        library = find(f"nvidia/{name}", [torch.parent, *sites])
        if library is None:
            raise unusable(f"{torch} lacks its dependency nvidia/{name}")
        folders.append(library.parent)
    return list(dict.fromkeys(folders))
