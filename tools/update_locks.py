"""Solves each NAME.spec under third_party/ and writes NAME.lock. Run it as tools/update_locks [NAME ...]."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parent.parent / "third_party" / "conda"
PYPI_FOLDER = FOLDER.parent / "pypi"
# Solve for the oldest machine that we support and not for this one.
VIRTUAL_PACKAGES = {"CONDA_OVERRIDE_CUDA": "12.9", "CONDA_OVERRIDE_GLIBC": "2.28", "CONDA_OVERRIDE_ARCHSPEC": "x86_64"}


def lines(spec: Path) -> list[str]:
    return [line for line in spec.read_text().splitlines() if line.strip() and not line.startswith("#")]


def requirements(spec: Path) -> list[str]:
    """The lines of `spec`, with each `-r FILE` replaced by that file's."""
    found = []
    for line in lines(spec):
        found += requirements(FOLDER / line[3:]) if line.startswith("-r ") else [line]
    return found


def solve(solver: str, spec: Path) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        command = [solver, "create", "--dry-run", "--json", "--yes", "--prefix", f"{scratch}/env"]
        command += ["--override-channels", "--channel", "conda-forge", *requirements(spec)]
        done = subprocess.run(command, env=os.environ | VIRTUAL_PACKAGES, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{spec.name} does not solve:\n{done.stdout}{done.stderr}")
    packages = sorted(json.loads(done.stdout)["actions"]["LINK"], key=lambda package: package["name"])
    rows = [f"conda-forge {p['name']} {p['version']} {p['build']} {p['sha256']}\n" for p in packages]
    return f"# tools/update_locks wrote this from {spec.name}: channel, name, version, build, SHA-256.\n" + "".join(
        rows
    )


def solve_with_pip(spec: Path) -> str:
    """A requirements file with hashes. It leaves out PyTorch's Python dependencies, which a C++ build does not use."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "pip", "install", "--dry-run", "--quiet", "--ignore-installed", "--report=-"]
        command += ["--target", scratch, *lines(PYPI_FOLDER / "pip_flags.txt"), *lines(spec)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{spec.name} does not solve:\n{done.stdout}{done.stderr}")
    rows = []
    for package in json.loads(done.stdout)["install"]:
        name, version = package["metadata"]["name"], package["metadata"]["version"]
        sha256 = package["download_info"]["archive_info"]["hashes"]["sha256"]
        if name == "torch" or name.startswith("nvidia-"):
            rows.append(f"{name}=={version} --hash=sha256:{sha256}\n")
    return f"# tools/update_locks wrote this from {spec.name}.\n" + "".join(sorted(rows))


def main(solver: str, *names: str) -> None:
    specs = sorted(FOLDER.glob("*.spec")) + sorted(PYPI_FOLDER.glob("*.spec"))
    included = {line[3:] for spec in specs for line in lines(spec) if line.startswith("-r ")}
    known = {spec.stem: spec for spec in specs if spec.name not in included}
    for name in names or known:
        if name not in known:
            sys.exit(f"There is no environment {name!r}. Choose from {', '.join(known)}.")
        spec = known[name]
        lock = solve_with_pip(spec) if spec.parent == PYPI_FOLDER else solve(solver, spec)
        spec.with_suffix(".lock").write_text(lock)
        print(f"Wrote {name}.lock")


if __name__ == "__main__":
    main(*sys.argv[1:])
