"""Decides which files go into //containers:wheel, and writes it. containers/wheel.bzl runs this.

The Python package dalle2_trainer holds the tarball's tree, without the libraries that PyPI's torch brings.
"""

import argparse
import runpy
import subprocess
from collections.abc import Iterable
from pathlib import Path

import archive
import contents
import icu_data
import metadata
import wheel_format

PACKAGE = "dalle2_trainer"
# The packages of cpu.lock that PyTorch's wheel replaces, or that only they or the tests use.
LEFT_OUT = ("libtorch", "mkl", "onemkl", "gtest", "gmock")

Files = dict[str, bytes]
Options = argparse.Namespace

METADATA = """\
Metadata-Version: 2.1
Name: dalle2-trainer
Version: {version}
Summary: Trains DALL-E 2, Imagen and DALL-E 1. A C++ program that runs on the libraries of PyTorch's wheel.
License: MIT. The libraries in {package}/lib have their own licences, which are in {package}/share/licences.
Requires-Python: >=3.10
Requires-Dist: torch=={torch}
Description-Content-Type: text/markdown

This wheel gives the `dalle2` command. `dalle2 train` alone runs a demo, and `dalle2 --help` lists the commands.
It was built from commit {commit}.
"""


def stripped(path: Path, options: Options) -> bytes:
    return subprocess.run([options.strip, path, "-o", "-"], check=True, stdout=subprocess.PIPE).stdout


def libraries(programs: Iterable[Path], options: Options) -> Files:
    """All that `programs` need and PyTorch lacks. A wheel has no links, so each has the name that is asked for."""
    torch_wheel = options.torch_wheel
    from_torch = {path.name for path in [*torch_wheel.glob("torch/lib/*"), *torch_wheel.glob("nvidia/*/lib/*")]}
    own = {path.name for path in programs}
    direct = {name for path in programs for name in contents.needed(path)} - from_torch - own - contents.GLIBC
    tree = contents.closure(direct, options.libraries)
    sources = [entry.source for entry in tree.values() if isinstance(entry, contents.File)]
    names = direct | {name for source in sources for name in contents.needed(source)} - contents.GLIBC
    files = {}
    for name in names:
        data = archive.relocated(stripped(options.libraries / "lib" / name, options), options.libraries)
        files[f"lib/{name}"] = icu_data.without_locales(data) if name.startswith("libicudata.") else data
    return files


def notices(source: metadata.Source, options: Options) -> Files:
    """The licences and the bill of materials."""
    environments = contents.Environments(options.libraries, options.runtime, options.assets, cuda_compat=None)
    packages = [package for package in contents.packages(environments) if not package["name"].startswith(LEFT_OUT)]
    files = {"share/sbom.spdx.json": metadata.bill_of_materials(source, "wheel", packages)}
    for prefix in (options.libraries, options.runtime, options.assets):
        for name, entry in contents.licences(prefix).items():
            if isinstance(entry, contents.File) and not name.removeprefix("share/licences/").startswith(LEFT_OUT):
                files[name] = entry.source.read_bytes()
    return files


def main(options: Options) -> None:
    installed = {name: Path(path) for name, _, path in (pair.partition("=") for pair in options.install)}
    programs = {name: path for name, path in installed.items() if name.startswith(("bin/", "lib/", "libexec/"))}
    source = metadata.Source.from_status(options.status)
    built_on = runpy.run_path(str(options.torch_wheel / "torch/version.py"))
    torch = built_on["__version__"].partition("+")[0]

    files = {name: path.read_bytes() for name, path in installed.items() if name not in programs}
    files |= {name: stripped(path, options) for name, path in programs.items()}
    files |= libraries(programs.values(), options)
    files |= notices(source, options)
    files["share/ca-certificates.pem"] = (options.runtime / "ssl/cacert.pem").read_bytes()
    # The launcher compares the user's PyTorch with this file.
    files["share/torch_version.py"] = (options.torch_wheel / "torch/version.py").read_bytes()

    version = options.out.stem.split("-")[1]
    description = METADATA.format(version=version, package=PACKAGE, torch=torch, commit=source.commit)
    about = {
        "METADATA": description.encode(),
        "entry_points.txt": f"[console_scripts]\ndalle2 = {PACKAGE}.launcher:main\n".encode(),
        "licenses/LICENSE": files["share/LICENSE"],
    }
    everything = {f"{PACKAGE}/{name}": data for name, data in files.items()}
    everything |= {f"{wheel_format.dist_info(options.out)}/{name}": data for name, data in about.items()}
    wheel_format.write(options.out, everything)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--out", "--libraries", "--runtime", "--assets", "--torch_wheel", "--strip", "--status"):
        parser.add_argument(flag, type=Path, required=True)
    parser.add_argument("--install", action="append", default=[], metavar="NAME=FILE")
    main(parser.parse_args())
