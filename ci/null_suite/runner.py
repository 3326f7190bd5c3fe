"""Runs `dalle2` on the null GPU, and collects the reports of its ranks."""

import itertools
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

import report
from smoke.commands import CommandFailed, Commands, require
from smoke.inputs import Inputs

# A check has a name. It fails, or returns what it found.
Checks = Iterator[tuple[str, Callable[[], str]]]

# A deadlock shows as a command that takes this long, unless the program's own watchdog ends it first.
LIMIT_SECONDS = 900


class Result(NamedTuple):
    output: str
    ranks: list[report.Counts]  # In no order.


class Runner:
    def __init__(self, build: str, dalle2: Sequence[str], library: Path, work: Path, log: TextIO) -> None:
        self.build, self.dalle2, self.library, self.work = build, dalle2, library, work
        self.commands = Commands(log)
        self.inputs = Inputs(work / "inputs", None, self._train_on_cpu)
        self._numbers = itertools.count()
        (work / "outputs").mkdir()

    def new_path(self, suffix: str = "") -> Path:
        """It is removed after the check."""
        return self.work / f"outputs/{next(self._numbers)}{suffix}"

    def remove_outputs(self) -> None:
        shutil.rmtree(self.work / "outputs")
        (self.work / "outputs").mkdir()

    def run(
        self, *arguments: str, status: int = 0, variables: Mapping[str, str] | None = None, under: Sequence[str] = ()
    ) -> Result:
        """Fails if the command ends with another status. `under` is a command that starts it."""
        reports = self.new_path()
        reports.mkdir()
        settings = {"LD_PRELOAD": str(self.library), "NULL_GPU_DEVICES": "4", "NULL_GPU_REPORT": f"{reports}/rank"}
        settings |= {"TMPDIR": str(reports.parent), **(variables or {})}
        command = [*under, *self.dalle2, *map(self.inputs.fill, arguments)]
        try:
            output = self.commands.run(command, settings, LIMIT_SECONDS)
            require(status == 0, f"The command ended with status 0, and not {status}.")
        except CommandFailed as error:
            if status == 0 or f"with status {status}:" not in str(error):
                raise
            output = error.output
        return Result(output, [report.read(file) for file in reports.iterdir()])

    def on_gpus(self, ranks: int, command: str, *arguments: str, **variables: str) -> Result:
        """Also requires that each rank used its GPU, and that the ranks made the same calls to NCCL."""
        nproc = [f"--nproc={ranks}"] if ranks > 1 else []
        if any(argument.startswith("parallel.offload=") for argument in arguments):
            variables["NULL_GPU_ONES"] = "1"
        result = self.run(command, *nproc, *arguments, "train.device=cuda", variables=variables)
        busy = sum(report.total(counts, "kernel") > 0 for counts in result.ranks)
        require(busy == ranks, f"Of {ranks} ranks, {busy} launched kernels.")
        unmatched = report.unmatched_calls(result.ranks)
        require(not unmatched, f"The ranks made different numbers of calls: {unmatched}.")
        return result

    def _train_on_cpu(self, *arguments: str) -> None:
        self.commands.run([*self.dalle2, "train", *map(self.inputs.fill, arguments), "train.device=cpu"])


def count(counts: report.Counts, kind: str, *words: str) -> int:
    """The sum of the lines of this kind whose names hold all of the words."""
    return sum(n for (other, name), n in counts.items() if other == kind and all(word in name for word in words))
