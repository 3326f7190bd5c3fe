"""Imports an old release of DALLE-pytorch or imagen-pytorch, with the help that originals.py gives the newest."""

import contextlib
import io
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import originals  # noqa: F401
from old_versions import old_version


@contextlib.contextmanager
def release(project: str, version: str) -> Iterator[Any]:
    """Gives the package. Within the block, `import` finds that release too, and what it prints is dropped."""
    for unused in "g_mlp_pytorch", "datasets", "gcsfs", "lion_pytorch":
        sys.modules.setdefault(unused, mock.Mock())
    with (
        mock.patch("transformers.T5Config.from_pretrained", lambda _: SimpleNamespace(d_model=768)),
        contextlib.redirect_stdout(io.StringIO()),
        old_version(project, version) as package,
    ):
        yield package
