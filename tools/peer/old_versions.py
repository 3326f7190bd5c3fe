"""Imports an old version of one of the Python trainers, as an oracle. Its wheel is installed into the cache."""

import contextlib
import importlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from unittest import mock

import pydantic.v1

TOOLS = Path(__file__).resolve().parent.parent


def install(project: str, version: str) -> Path:
    """The folder that holds this version's package, and nothing that it depends on."""
    cache = subprocess.check_output([TOOLS / "conda_env", "--cache"], text=True).strip()
    folder = Path(cache) / "old_versions" / f"{project}-{version}"
    if not (folder / ".complete").exists():
        options = ["--quiet", "--no-deps", "--no-compile", "--upgrade", "--root-user-action=ignore"]
        subprocess.check_call(
            [sys.executable, "-m", "pip", "install", *options, "--target", folder, f"{project}=={version}"]
        )
        (folder / ".complete").touch()
    return folder


def _forget(package: str) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == package}


@contextlib.contextmanager
def old_version(project: str, version: str) -> Iterator[ModuleType]:
    """Within the block, importing the project's package gives this version. Blocks may follow each other."""
    package = project.replace("-", "_")
    folder = install(project, version)
    paths = [str(folder), str(install("einops-exts", "0.0.4"))]
    newest = _forget(package)
    try:
        with mock.patch.object(sys, "path", paths + sys.path):
            yield importlib.import_module(package)
    finally:
        _forget(package)
        sys.modules.update(newest)


def import_configs(name: str) -> ModuleType:
    """A trainer's module of configs, such as dalle2_pytorch.train_configs. Most versions wrote it for pydantic 1."""
    pydantic.v1.class_validators._FUNCS.clear()  # It refuses validators whose names an earlier version has used.
    current = sys.modules["pydantic"]
    sys.modules["pydantic"] = pydantic.v1
    try:
        return importlib.import_module(name)
    except ImportError:
        sys.modules["pydantic"] = current
        return importlib.import_module(name)
    finally:
        sys.modules["pydantic"] = current
