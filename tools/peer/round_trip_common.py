"""What the checks of ci/round_trip share. Above all, they load each export by the very lines of docs/export.md."""

import contextlib
import re
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from philox import Rng
from recording import ROOT

SAMPLING = Rng(0).fork("sample")  # Where `sample` takes its noise from, with no --seed.


def run(command: str, *arguments: str) -> str:
    return subprocess.run(
        [ROOT / "bazel-bin/dalle2" / command, *arguments], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def sample(checkpoint: Path, *flags: str) -> np.ndarray:
    run("sample", f"--checkpoint={checkpoint}", f"--out={checkpoint}.npy", *flags)
    results: np.ndarray = np.load(f"{checkpoint}.npy")
    return results


def export(checkpoint: Path, file: Path, *flags: str) -> Path:
    run("convert", "export", f"--checkpoint={checkpoint}", f"--out={file}", *flags)
    return file


def load_as_documented(file: Path) -> Any:
    """Runs the block of Python that loads a file of this name."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)
    (lines,) = (block for block in blocks if f'"{file.name}"' in block)
    names: dict[str, Any] = {}
    with contextlib.chdir(file.parent):
        exec(lines, names)
    return names["model"].eval()


def compare(what: str, ours: Any, theirs: torch.Tensor, tolerance: float = 1e-4) -> None:
    difference = float((torch.as_tensor(ours).float() - theirs).abs().max() / theirs.abs().max())
    print(f"differs by {difference:.1e} of the largest value: {what}")
    assert difference < tolerance


@contextlib.contextmanager
def noise_from(sources: Iterable[Rng]) -> Iterator[None]:
    """Each tensor of noise that Python draws comes from the next of these."""
    remaining = iter(sources)

    def draw(shape: torch.Size, **_: Any) -> torch.Tensor:
        return next(remaining).normal(shape[0], shape[1:])

    with mock.patch.object(torch, "randn", draw), mock.patch.object(torch, "randn_like", lambda like: draw(like.shape)):
        yield
