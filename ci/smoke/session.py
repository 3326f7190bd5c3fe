"""Runs `dalle2` on the device under test, or on the CPU for a reference."""

import functools
import itertools
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from smoke.commands import CommandFailed, Commands, Failed, NotRun, require
from smoke.families import STEPS, Family
from smoke.inputs import Inputs
from smoke.runs import DryRun, Run, mib_after

# No command on a small model takes this long, so one that hangs leaves time for the part's other checks.
SMALL_COMMAND_SECONDS = 120
REHEARSED_GPUS, REHEARSED_GIB = 4, 80


@dataclass(frozen=True)
class Target:
    """What is tested, and on what."""

    dalle2: Sequence[str]  # The command that stands for `dalle2`.
    device: Literal["gpu", "cpu", "null_gpu"] = "gpu"
    null_gpu_library: Path | None = None
    scaled_down: bool = False  # Small models stand in for the full-size ones.
    pictures: Path | None = None
    peer_python: Sequence[str] = ()  # The command for a Python with PyTorch.
    peer_packages: Path | None = None  # A folder with DALLE2-pytorch, if that Python lacks it.

    @property
    def has_values(self) -> bool:
        return self.device != "null_gpu"

    @property
    def torch_device(self) -> str:
        return "cpu" if self.device == "cpu" else "cuda"

    @property
    def compile_backend(self) -> str:
        """aot_eager traces both passes as Inductor does, but makes no kernels. Triton's would need a real driver."""
        return "aot_eager" if self.scaled_down or self.device == "null_gpu" else "inductor"

    @property
    def variables(self) -> dict[str, str]:
        if self.device != "null_gpu":
            return {}
        return {
            "LD_PRELOAD": str(self.null_gpu_library),
            "NULL_GPU_ONES": "1",
            "NULL_GPU_DEVICES": str(REHEARSED_GPUS),
            "NULL_GPU_GIB": str(REHEARSED_GIB),
        }


class Session:
    def __init__(self, target: Target, commands: Commands, work: Path, out: Path) -> None:
        self.target, self.commands, self.work, self.out = target, commands, work, out
        self.inputs = Inputs(work / "inputs", target.pictures, functools.partial(self.run, "train", on_cpu=True))
        self._numbers = itertools.count()
        self._runs: dict[tuple[object, ...], Run] = {}

    @property
    def amp(self) -> str:
        """The override for the device's fastest 16 bits. On a CPU, `amp` would mean fp32."""
        return "train.precision=" + ("bf16" if self.target.device == "cpu" else "amp")

    def new_path(self, suffix: str = "") -> Path:
        return self.work / f"{next(self._numbers)}{suffix}"

    def run(
        self,
        command: str,
        *arguments: str,
        on_cpu: bool = False,
        variables: dict[str, str] | None = None,
        limit: float = SMALL_COMMAND_SECONDS,
        **options: Any,
    ) -> str:
        """Runs a command that takes train.device, and returns its output."""
        device = "cpu" if on_cpu else self.target.torch_device
        line = [*self.target.dalle2, command, *map(self.inputs.fill, arguments), f"train.device={device}"]
        variables = {} if on_cpu else self.target.variables | (variables or {})
        try:
            output = self.commands.run(line, variables, limit, **options)
        except CommandFailed as error:
            if "train.precision is bf16, which" in error.output:
                raise NotRun("This GPU has no bf16.") from error
            raise
        if self.target.device == "gpu" and "Running on Null GPU" in output:
            raise Failed("This is the null GPU, on which nothing can pass. Rehearse on it with --null_gpu.")
        return output

    def train(self, family: Family, *overrides: str, on_cpu: bool = False) -> Run:
        """A whole run of the family's small model. Checks that ask for the same run share it."""
        key = (family, overrides, on_cpu)
        if key not in self._runs:
            flags = [self.inputs.config_flag(family), f"checkpoint.every_steps={STEPS - 1}"]
            run = self.train_in(self.new_path(), *flags, *overrides, on_cpu=on_cpu)
            require(run.values("step") == list(range(1, STEPS + 1)), f"The run did not log {STEPS} steps.")
            has_grid = (run.folder / f"samples/step_{STEPS}.png").exists()
            require(has_grid or not family.has_grid, "The run wrote no grid.")
            self._runs[key] = run
        return self._runs[key]

    def repeat_last_step(self, run: Run, family: Family, *overrides: str, on_cpu: bool = False) -> Run:
        """Takes the last step of a run from train() again, in a copy. Only these overrides apply to it."""
        folder = self.new_path()
        shutil.copytree(run.folder, folder, symlinks=True, ignore=shutil.ignore_patterns(f"step_{STEPS}"))
        repeated = self.train_in(folder, self.inputs.config_flag(family), "grid.pictures=0", *overrides, on_cpu=on_cpu)
        require(re.search(rf"Resuming from \S*step_{STEPS - 1}\b", repeated.output), "The last step was not repeated.")
        return repeated

    def train_in(self, folder: Path, *arguments: str, **options: Any) -> Run:
        return Run(folder, self.run("train", f"--output_dir={folder}", *arguments, **options))

    def first_steps(self, steps: int, *arguments: str, stage: str = "") -> Run:
        """Trains a large model, and kills it before it has written a checkpoint of many GiB."""
        folder = self.new_path()
        run = Run(folder / stage)
        flags = [f"--output_dir={folder}", f"--max_steps={steps}", "log.every_steps=1"]
        output = self.run("train", *arguments, *flags, limit=float("inf"), until=lambda: len(run.steps()) >= steps)
        shutil.rmtree(run.folder / "checkpoints", ignore_errors=True)
        require(len(run.steps()) == steps, f"The run did not log {steps} steps.")
        return run._replace(output=output)

    def dry_run(self, *arguments: str) -> DryRun:
        return DryRun(self.run("train", "--dry_run", *arguments))

    def doctor(self, ranks: int, under: Sequence[str] = ()) -> str:
        flags = [f"--nproc={ranks}", f"--output_dir={self.work}"]
        flags += ["--require_gpus"] if self.target.device != "cpu" else []
        variables = self.target.variables | ({"CUDA_VISIBLE_DEVICES": ""} if self.target.device == "cpu" else {})
        try:
            command = [*under, *self.target.dalle2, "doctor", *flags]
            output = self.commands.run(command, variables, SMALL_COMMAND_SECONDS)
        except CommandFailed as error:
            # doctor tries a convolution, so it rightly fails the null GPU. Any other failure counts.
            failures = [line for line in error.output.splitlines() if line.startswith("FAILED")]
            if self.target.has_values or not failures or not all("computes wrong results" in one for one in failures):
                raise
            return error.output
        require(self.target.has_values, "doctor did not notice that the null GPU computes nothing.")
        return output

    @functools.cached_property
    def gpu_mib(self) -> float:
        if self.target.device == "null_gpu":
            return 1024 * REHEARSED_GIB
        try:
            diagnosis = self.doctor(ranks=1)
        except CommandFailed as error:
            # The GPU may be sound although another of doctor's checks fails.
            diagnosis = error.output
        return mib_after(r"^ok +GPUs +.*, ", diagnosis)

    @functools.cached_property
    def gpus(self) -> int:
        if self.target.device != "gpu":
            return REHEARSED_GPUS
        if not shutil.which("nvidia-smi"):
            raise NotRun("The GPUs cannot be counted without nvidia-smi.")
        listed = self.commands.run(["nvidia-smi", "--list-gpus"], limit=SMALL_COMMAND_SECONDS)
        count = sum(line.startswith("GPU ") for line in listed.splitlines())
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return count if visible is None else min(count, len([name for name in visible.split(",") if name]))

    def need_gpus(self, count: int) -> None:
        if count > 1 and self.gpus < count:
            raise NotRun(f"It needs {count} GPUs, and this host has {self.gpus}.")

    def need_peer(self) -> None:
        if not self.target.peer_python:
            raise NotRun("DALLE2-pytorch could not be installed. Use a network once, or a folder from ci/gpu_pack.")
