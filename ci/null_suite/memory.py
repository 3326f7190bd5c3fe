"""`--dry_run` against the null GPU's peak, for the full-size configs with encoders of their full size."""

import functools
import itertools
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import report
from smoke.commands import require
from smoke.runs import DryRun, Run

from null_suite.runner import Checks, Runner

MOST_EXCESS = 1.15
STEPS = 4


class Case(NamedTuple):
    config: str
    stage: str
    micro_batch: int
    overrides: tuple[str, ...]
    encoder: str = ""  # The key of the frozen model. --dry_run gets its name, and the run a blank one of its size.
    passes: int = 3


CASES = (
    Case("decoder_64px", "", 32, ("decoder.sampler.steps=2",), "clip"),
    Case("prior_vit_l14", "", 320, ("prior.sampler.steps=2",), "clip", passes=1),
    Case("upsampler_256px", "", 64, ("decoder.sampler.steps=2",)),
    Case("dalle_256px", "vae", 16, ()),
    # Its grid would be a million launches.
    Case("dalle_256px", "dalle", 4, ("grid.pictures=0",), "vae"),
    Case("imagen_256px", "base", 8, ("imagen.sampler.steps=2",), "t5"),
    Case("imagen_256px", "upsampler", 8, ("imagen.sampler.steps=2",), "t5"),
)


@functools.cache
def blank_encoder(runner: Runner, key: str) -> Path:
    folder = runner.work / f"blank_{key}"
    if key == "vae":
        flags = [
            "--config=configs/dalle_256px.textproto",
            "--stage=vae",
            f"--output_dir={folder}",
            "data.url=$pictures",
        ]
        runner.on_gpus(1, "train", *flags, "train.steps=1", "train.global_batch_size=1", "validation.samples=0")
        return folder / "vae"
    python = subprocess.run(["tools/peer/pypi_env"], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    runner.commands.run([python, "-B", "tools/peer/write_blank_encoder.py", key, str(folder)])
    return folder


def predicts_the_peak(runner: Runner, case: Case, precision: str, ranks: int) -> str:
    batch = ranks * case.passes * case.micro_batch
    arguments = [f"--config=configs/{case.config}.textproto", *([f"--stage={case.stage}"] if case.stage else [])]
    arguments += [*case.overrides, f"train.precision={precision}", f"train.global_batch_size={batch}"]
    arguments += [f"validation.samples={batch}", "data.splits={train: 0.6 val: 0.4 test: 0}", "log.every_steps=1"]
    arguments += ["parallel.zero_stage=3"] if ranks > 1 else []
    predicted = DryRun(runner.run("train", "--dry_run", f"--ranks={ranks}", *arguments).output).device_mib()

    folder = runner.new_path()
    arguments += [f"--output_dir={folder}", f"--nproc={ranks}", "data.url=$pictures", f"train.steps={STEPS}"]
    arguments += [f"encoder.{case.encoder}={blank_encoder(runner, case.encoder)}"] if case.encoder else []
    # The run ends where its checkpoint of many GiB would be written. The GPU is so large that nothing is ever freed.
    small_files = ["prlimit", f"--fsize={32 << 20}"]
    result = runner.run("train", *arguments, status=1, variables={"NULL_GPU_GIB": "400"}, under=small_files)
    require("File too large" in result.output, f"The run ended early: {result.output[-600:]}")
    run = Run(folder / case.stage)
    require(run.values("val_loss"), "The run did not validate.")
    peak = max(map(report.peak_mib, result.ranks))
    require(0 < max(run.values("peak_device_mib")) <= peak, "The run logged another peak than the null GPU saw.")
    found = f"The peak is {peak:,.0f} MiB, and --dry_run says {predicted:,.0f}: {predicted / peak:.3f} times."
    require(peak <= predicted <= MOST_EXCESS * peak, found)
    return found


def suggests_a_layout(runner: Runner, config: str) -> str:
    start = time.monotonic()
    flags = [f"--config=configs/{config}.textproto", "--ranks=8", "--device_gib=24"]
    stages = runner.run("train", "--dry_run", *flags).output.split("for 24 GiB: train.micro_batch_size=")[1:]
    seconds = time.monotonic() - start
    sizes = [DryRun(stage).device_mib() for stage in stages]
    require(len(sizes) == sum(case.config == config for case in CASES), "A stage has no layout.")
    require(max(sizes) <= 24 << 10, f"The layouts that it suggests take {sizes} MiB.")
    return f"It answers in {seconds:.1f} s."


def checks(runner: Runner) -> Checks:
    for config in dict.fromkeys(case.config for case in CASES):
        yield f"--dry_run fits {config} into 24 GiB", functools.partial(suggests_a_layout, runner, config)
    for case, precision, ranks in itertools.product(CASES, ("bf16", "fp32"), (1, 2)):
        name = f"{case.config} {case.stage}".strip() + f" in {precision}" + (" under ZeRO-3" if ranks > 1 else "")
        yield f"--dry_run for {name}", functools.partial(predicts_the_peak, runner, case, precision, ranks)
