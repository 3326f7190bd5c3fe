"""Reads what `dalle2 train` leaves in its folder, and what its --dry_run prints."""

import json
import math
import re
from pathlib import Path
from typing import NamedTuple

from smoke.commands import Failed, require
from smoke.tensor_files import read_safetensors


class Run(NamedTuple):
    folder: Path
    output: str = ""

    def steps(self) -> list[dict[str, float | None]]:
        """The whole lines of metrics.jsonl. The run may still be writing it."""
        file = self.folder / "metrics.jsonl"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def values(self, key: str) -> list[float]:
        """The key's value at each step that has it. One that was not finite is NaN."""
        found = [step[key] for step in self.steps() if key in step]
        require(found, f"metrics.jsonl has no {key}.")
        return [math.nan if value is None else value for value in found]

    def saved(self, prefix: str = "", step: int | None = None) -> dict[str, list[float]]:
        """A checkpoint's tensors whose names have the prefix, joined from the ranks' pieces. Default: the last step."""
        folder = self.folder / f"checkpoints/step_{step or self.steps()[-1]['step']}"
        files = {file.name: read_safetensors(file) for file in folder.glob("*.safetensors")}
        require(files, f"There is no checkpoint {folder.name}.")
        tensors = {}
        for entry in (folder / "manifest.textproto").read_text().split("\ntensors {")[1:]:
            name = find(r'name: "(.*)"', entry)[1]
            pieces = re.findall(r'file: "(.*)"\s+key: "(.*)"\s+begin: (\d+)', entry)
            if name.startswith(prefix):
                pieces.sort(key=lambda piece: int(piece[2]))
                tensors[name] = [value for file, key, _ in pieces for value in files[file][key]]
        require(any(tensors.values()), f"The checkpoint {folder.name} has no tensor named {prefix}*.")
        return tensors

    def precision(self) -> str:
        return find(r"Running on .*, (fp32|bf16|fp16)\.", self.output)[1]


def find(pattern: str, output: str) -> re.Match[str]:
    found = re.search(pattern, output, re.MULTILINE)
    if found is None:
        raise Failed(f"The output has nothing like {pattern!r}.")
    return found


def mib_after(pattern: str, output: str) -> float:
    """Reads a size such as "1.5 GiB" that follows the pattern."""
    number, unit = find(pattern + r"([\d.]+) ([KMGT])iB", output).groups()
    return float(number) * math.pow(1024, "KMGT".index(unit) - 1)


class DryRun(NamedTuple):
    output: str

    def parameters(self) -> int:
        return int(find(r"^parameters: ([\d,]+)", self.output)[1].replace(",", ""))

    def gflop_a_sample(self) -> float:
        return float(find(r"(\S+) GFLOP a sample", self.output)[1])

    def device_mib(self) -> float:
        return mib_after(r"^ *device: ", self.output)
